"""Which precision a model computes in, and that sampling in it leaves the model alone."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch.testing import assert_close

from course_lib import WorkbookError
from course_lib.core import pretrained
from course_lib.core.judges import Classifier
from course_lib.core.pretrained import load_language_model
from course_lib.core.sampler import sample
from course_lib.policies.text_policy import TextPolicy


def test_sampling_never_touches_the_weights(either_kind):
    either_kind.dtype = either_kind.output_dtype = torch.bfloat16
    before = [(weight.dtype, weight.data_ptr()) for weight in either_kind.parameters()]

    def observe(*_):
        assert [(weight.dtype, weight.data_ptr()) for weight in either_kind.parameters()] == before
        return {}

    assert sample(either_kind, [[5, 6]], max_new_tokens=3, observe=observe).n_actions


def test_threads_share_a_policy(model, monkeypatch):
    monkeypatch.setattr("course_lib.core.fast.layers.WIDE", 0)  # so that padding is skipped, as in a real model
    model.dtype = model.output_dtype = torch.bfloat16
    before, policy = {name: weight.clone() for name, weight in model.state_dict().items()}, TextPolicy(model)
    jobs = [["a<eos>" * n, "b", "c" * (20 - n)][: 2 + n % 2] for n in range(1, 13)] * 3
    with ThreadPoolExecutor(4) as threads:
        texts = list(threads.map(lambda prompts: policy.generate(prompts, max_new_tokens=4), jobs))
    assert texts == [policy.generate(prompts, max_new_tokens=4) for prompts in jobs]
    assert_close(model.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("name", "kind", "load"),
    [
        ("gpt2", transformers.AutoModelForCausalLM, load_language_model),
        ("classifier", transformers.AutoModelForSequenceClassification, Classifier),
    ],
)
def test_a_named_precision_that_overflows_is_refused(name, kind, load, tiny, tmp_path):
    network = kind.from_pretrained(tiny / name)
    next(w for n, w in network.named_parameters() if "c_fc.weight" in n or "intermediate.dense.weight" in n).data *= 1e6
    network.save_pretrained(shutil.copytree(tiny / name, tmp_path / name))
    load(tmp_path / name, "fp32")
    with pytest.raises(WorkbookError, match=r"overflows in fp16.*Set precision"):
        load(tmp_path / name, "fp16")


@pytest.mark.parametrize(("precision", "error", "is_used"), [("auto", 0, True), ("auto", 1, False), ("fp32", 0, False)])
def test_tf32_is_used_where_the_probe_allows_it_and_only_there(precision, error, is_used, tiny, episodes, monkeypatch):
    seen, switch = [], torch.backends.cuda.matmul

    def rounding(module, inputs, output):
        if isinstance(module, torch.nn.LayerNorm):
            seen.append(switch.fp32_precision == "tf32")
            return output * (1 + error * seen[-1])

    monkeypatch.setattr(pretrained, "has_tf32", lambda device: True)
    monkeypatch.setattr(pretrained, "has_native_bf16", lambda device: False)
    with torch.nn.modules.module.register_module_forward_hook(rounding):
        model = load_language_model(tiny / "gpt2", precision)
        model.log_probs(episodes)
    assert seen[-1] == model.uses_tf32 == is_used != model.is_exact
    assert switch.fp32_precision != "tf32"
