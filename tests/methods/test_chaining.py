"""Training on from a policy, and exporting one, with plain `transformers` and `peft` as the truth."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

from course_lib import WorkbookError, load_policy
from course_lib.core.pretrained import load_language_model
from course_lib.methods.ilql import ILQL
from course_lib.policies.adapters import Lora, add_adapter
from course_lib.policies.loading import name_of_model, starting_model
from course_lib.policies.text_policy import AdapterPolicy, TextPolicy
from course_lib.runtime.digests import digest

TOKENS = torch.tensor([[5, 6, 7, 8]])
FORMAT_1 = Path(__file__).parents[1] / "format_1"


def trained(model, std=0.1):
    torch.manual_seed(0)
    for weight in model.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight, std=std)
    return model.requires_grad_(False)


def lora_policy(base, **settings):
    return AdapterPolicy(trained(add_adapter(base, Lora(**settings))), base)


def logits(model):
    return model.logits(model.hidden(TOKENS, None)[0], TOKENS[0]).log_softmax(-1)


def their_logits(network):
    return network(TOKENS).logits[0].log_softmax(-1)


def peft_adapter(tiny, folder, **settings):
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 2, "init_lora_weights": False, "task_type": "CAUSAL_LM"} | settings)
    network = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(tiny / "llama"), config)
    network.save_pretrained(folder)
    return network


def test_a_policy_and_each_of_its_folders_give_the_same_start(model, tmp_path, monkeypatch):
    policy = lora_policy(model)
    policy.model.chat_format, policy.model.string_prompt = "format_1", "unexpected"
    before = digest(policy.model)
    policy.save(tmp_path / "first" / "policy")
    truth = their_logits(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "first" / "policy" / "adapter"))
    (tmp_path / "first").rename(tmp_path / "dpo")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))

    starts = [starting_model(one) for one in (policy, policy.model, "~/dpo", "~/dpo/policy", "~/dpo/policy/adapter")]
    assert len({(digest(start), start.dtype) for start in starts}) == 1
    assert {(start.chat_format, start.string_prompt) for start in starts} == {("plain", "unexpected")}
    assert_close(logits(starts[0]), truth, atol=1e-3, rtol=1e-3)
    assert (digest(policy.model), policy.model.chat_format) == (before, "format_1")
    assert [name_of_model(one) for one in ("~/dpo", policy)] == ["~/dpo", f"policy {before}"]
    with pytest.warns(UserWarning, match="without the trained adapter.*dpo.policy"):
        assert digest(starting_model("~/dpo/policy/model")) == digest(model)

    lora_policy(starts[2]).save(tmp_path / "next")
    shutil.rmtree(tmp_path / "dpo")
    assert digest(load_policy(tmp_path / "next").base) == digest(starts[0])


def test_the_given_model_keeps_its_flags_and_attributes(model):
    start = starting_model(TextPolicy(model.requires_grad_(True)), "bf16")
    start.string_prompt = "user_turn"
    assert not any(weight.requires_grad for weight in start.parameters()) and start.dtype == torch.bfloat16
    assert all(weight.requires_grad for weight in model.parameters())
    assert (model.dtype, model.string_prompt) == (torch.float32, "text")


def test_a_released_policy_is_a_start():
    policy, start = load_policy(FORMAT_1 / "adapter"), starting_model(FORMAT_1 / "adapter")
    assert TextPolicy(start, policy.sampling).generate(["1", "3"]) == policy.generate(["1", "3"])


def test_plain_pefts_adapter_is_a_start_with_the_tokenizer_beside_it(tiny, tmp_path):
    theirs = peft_adapter(tiny, tmp_path, use_rslora=True, rank_pattern={"v_proj": 3})
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny / "llama")
    tokenizer.chat_template = "{% for one in messages %}{{ one.content + eos_token }}{% endfor %}"
    tokenizer.save_pretrained(tmp_path)
    start = starting_model(tmp_path, "fp32")
    assert_close(logits(start), their_logits(theirs), atol=1e-4, rtol=1e-4)
    assert start.template.tokenizer.chat_template == tokenizer.chat_template


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"target_modules": ["lm_head"]}, "lm_head"),
    ],
)
def test_an_adapter_that_would_be_misread_is_refused(tiny, tmp_path, settings, cause):
    peft_adapter(tiny, tmp_path, **settings)
    with pytest.raises(WorkbookError, match=f"{cause}.*merge_and_unload"):
        starting_model(tmp_path)


def test_what_is_no_start_says_why(tiny, model, episodes, tmp_path):
    (tmp_path / "begun").mkdir()
    (tmp_path / "begun" / "run.json").write_text(json.dumps({"format": 1}))
    causes = [
        (ILQL(model, episodes).policy, "ILQL.*train_bc"),
        (FORMAT_1 / "ilql", "ILQL.*train_bc"),
        (FORMAT_1 / "reward", "is a reward model"),
        (tmp_path / "begun", "unfinished"),
        (tmp_path / "begnu" / "policy", "no folder.*Did you mean .*begun.policy"),
        (TextPolicy(load_language_model(tiny / "t5", "fp32", seq2seq=True)), "encoder-decoder"),
        (model.network, "must be a Hub id"),
    ]
    for source, cause in causes:
        with pytest.raises(WorkbookError, match=cause):
            starting_model(source)
    with pytest.warns(UserWarning, match="without the ILQL heads"):
        starting_model(FORMAT_1 / "ilql" / "policy" / "model")
