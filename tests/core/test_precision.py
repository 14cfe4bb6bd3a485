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
from course_lib.core.pretrained import load_language_model, save_language_model
from course_lib.core.sampler import sample
from course_lib.policies.adapters import Lora, add_adapter
from course_lib.policies.text_policy import TextPolicy


def test_sampling_never_touches_the_weights(either_kind):
    either_kind.dtype = either_kind.output_dtype = torch.bfloat16
    before = [(weight.dtype, weight.data_ptr()) for weight in either_kind.parameters()]

    def observe(*_):
        assert [(weight.dtype, weight.data_ptr()) for weight in either_kind.parameters()] == before
        return {}

    assert sample(either_kind, [[5, 6]], max_new_tokens=3, observe=observe).n_actions


def test_threads_share_a_policy(model, monkeypatch):
    monkeypatch.setattr("course_lib.core.fast.WIDE", 0)  # so that rows are packed, as in a real model
    model.dtype = model.output_dtype = torch.bfloat16
    before, policy = {name: weight.clone() for name, weight in model.state_dict().items()}, TextPolicy(model)
    jobs = [["a<eos>" * n, "b", "c" * (20 - n)][: 2 + n % 2] for n in range(1, 13)] * 3
    with ThreadPoolExecutor(4) as threads:
        texts = list(threads.map(lambda prompts: policy.generate(prompts, max_new_tokens=4, seed=0), jobs))
    assert texts == [policy.generate(prompts, max_new_tokens=4, seed=0) for prompts in jobs]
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


@pytest.mark.filterwarnings("ignore:With its weights rounded")
@pytest.mark.parametrize("is_fast", ["1", "0"])
@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
def test_16_bits_give_the_numbers_of_rounded_weights_and_keep_no_copy(
    tiny, tmp_path, family, is_fast, episodes, monkeypatch
):
    monkeypatch.setenv("WORKBOOK_FAST", is_fast)
    monkeypatch.setattr("course_lib.core.halves.WEIGHTS_AT_ONCE", 100)
    narrow = load_language_model(tiny / family, "fp32", 16, seq2seq=True)
    save_language_model(narrow, tmp_path)
    wide = load_language_model(tmp_path, "fp32", seq2seq=True)
    assert (narrow.bits, wide.bits) == (16, None)
    assert {weight.dtype for weight in narrow.parameters() if weight.ndim > 1} == {torch.bfloat16}

    ours, theirs = (add_adapter(base, Lora(rank=3)) for base in (narrow, wide))
    adapters = [[weight for weight in model.parameters() if weight.requires_grad] for model in (ours, theirs)]
    for one, other in zip(*adapters, strict=True):
        other.data.copy_(one.data.normal_(std=0.05))
    kept, shapes = [], {shape for w in narrow.parameters() if w.ndim > 1 for shape in (w.shape, w.T.shape)}
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        log_probs = ours.log_probs(episodes[:4])
    assert not [x for x in kept if x.shape in shapes and x.dtype == torch.float32 and not x.requires_grad][1:]
    expected, rounding = theirs.log_probs(episodes[:4]), 0.05 if family == "t5" else 1e-3  # T5 rounds to its weights
    assert_close(log_probs, expected, atol=rounding, rtol=0)
    (log_probs + expected).sum().backward()
    found, true = (torch.cat([w.grad.flatten() for w in side if w.grad is not None]) for side in adapters)
    assert found.dtype == torch.float32
    assert (found - true).norm() < rounding * true.norm()


@pytest.mark.filterwarnings("ignore:With its weights rounded", "ignore:In bf16")
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("bits", "again"), [(16, 16), (8, None), (4, 4), (4, None)])
def test_a_model_in_fewer_bits_is_saved_and_loads_again(tiny, tmp_path, precision, bits, again, episodes):
    model = load_language_model(tiny / "llama", precision, bits)
    save_language_model(model, tmp_path)
    loaded = load_language_model(tmp_path, precision, again)
    assert model.bits == loaded.bits == bits
    assert_close(loaded.log_probs(episodes), model.log_probs(episodes), atol=1e-5, rtol=0)
    assert sample(loaded, [[5], [6, 7]], max_new_tokens=3).n_actions


def test_16_bits_warn_only_where_they_cost_accuracy(recwarn):
    load_language_model("distilbert/distilgpt2", bits=16)
    assert not [warning for warning in recwarn if "nats" in str(warning.message)]
    with pytest.warns(UserWarning, match="rounded to 16 bits.* off by"):
        load_language_model("EleutherAI/pythia-70m", bits=16)


def test_a_path_may_start_at_home(tiny, monkeypatch):
    monkeypatch.setenv("HOME", str(tiny))
    assert load_language_model("~/gpt2").network.name_or_path == str(tiny / "gpt2")
    assert len(Classifier("~/classifier").log_odds(["good"])) == 1
