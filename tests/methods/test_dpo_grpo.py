"""DPO against TRL's own trainer, on the same model and tokens; choosing pairs; and the offline classes' rules."""

import copy

import pytest
import torch
import trl
from datasets import Dataset
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from course_lib import WorkbookError, load_policy, train_dpo, train_grpo
from course_lib.core.episodes import Pairs, build_episodes
from course_lib.core.pretrained import load_language_model
from course_lib.methods.cloning import Cloning
from course_lib.methods.dpo import DPO, DPOConfig, dpo_loss
from course_lib.methods.ilql import ILQL
from course_lib.methods.reward_model import BradleyTerry
from course_lib.tasks.selecting import best_for_each_prompt, labelled_pairs

PLAIN = {"use_cpu": True, "bf16": False, "report_to": "none", "gradient_checkpointing": False, "disable_dropout": True}


def move_alike(theirs, ours):
    torch.manual_seed(0)
    for their_weight, our_weight in zip(theirs.parameters(), ours.parameters(), strict=True):
        our_weight.data = their_weight.data.add_(0.05 * torch.randn_like(their_weight)).clone()


def assert_same_loss(their_loss, theirs, our_loss, ours):
    assert_close(our_loss, their_loss, atol=1e-4, rtol=1e-4)
    gradients = [
        torch.autograd.grad(loss, list(m.parameters())) for loss, m in ((our_loss, ours), (their_loss, theirs))
    ]
    assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_dpo_is_trls(model, tiny, tmp_path):
    rows = {"prompt": ["a", "bcd"], "chosen": ["ef", "g"], "rejected": ["h", "ijklm"]}
    network = AutoModelForCausalLM.from_pretrained(tiny / "gpt2")
    trainer = trl.DPOTrainer(
        network, copy.deepcopy(network), trl.DPOConfig(tmp_path, beta=0.3, **PLAIN),
        train_dataset=Dataset.from_dict(rows), processing_class=model.tokenizer,
    )  # fmt: skip
    prompts = model.encode(rows["prompt"])
    sides = ([[*tokens, 0] for tokens in model.encode(rows[side])] for side in ("chosen", "rejected"))
    pairs = Pairs(*(build_episodes(prompts, side, 0) for side in sides))
    learner = DPO(model, pairs, DPOConfig(kl_coef=0.3, tuning="full"))
    learner.start()
    move_alike(trainer.model, learner.model)
    their_loss = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    assert_same_loss(their_loss, trainer.model, learner(learner.pairs)["loss"].mean(), learner.model)


def test_by_hand():
    assert dpo_loss(torch.tensor([3.0]), torch.tensor([1.0]), 0.5).item() == pytest.approx(0.31326, abs=1e-5)


def test_labels_follow_the_sigmoid_and_the_filter_is_by_prompt():
    episodes = build_episodes([[1], [1], [2], [2]] * 1000, [[3], [4]] * 2000, 0).with_scores([1, 0, 7, 9] * 1000)
    first_won = (labelled_pairs(episodes, 0).chosen.tokens[:, 1] == 3).float().view(-1, 2).mean(0)
    assert first_won.tolist() == pytest.approx([0.731, 0.119], abs=0.04)
    assert sorted(best_for_each_prompt(episodes[:8], 0.25).returns.tolist()) == [1, 9]


@pytest.mark.parametrize("method", ["dpo", "grpo"])
def test_one_call_learns_and_its_policy_opens_again(method, tiny, tmp_path):
    def n_letters(texts):
        return [sum("a" <= letter <= "z" for letter in text) for text in texts]

    settings = {"output_dir": tmp_path, "steps": 30, "lr": 0.02, "tuning": "full", "max_new_tokens": 4}
    if method == "dpo":
        rows = {
            "chosen": [f"{n}{chr(97 + n % 26) * 3}" for n in range(52)],
            "rejected": [f"{n}#{n}" for n in range(52)],
        }
        policy = train_dpo(tiny / "gpt2", rows, **settings)
    else:
        policy = train_grpo(tiny / "gpt2", {"prompt": list("0123456789")}, n_letters, **settings)
    texts = policy.generate(["7"] * 64, seed=0)
    assert sum(n_letters(texts)) > 64  # an untrained model writes about 26
    assert load_policy(tmp_path).generate(["7"] * 64, seed=0) == texts


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (Cloning, "Cloning takes Episodes.*train_bc"),
        (ILQL, "ILQL takes Episodes.*train_ilql"),
        (DPO, "DPO takes Pairs.*train_dpo"),
        (BradleyTerry, "BradleyTerry takes Pairs.*train_reward_model"),
    ],
)
def test_the_wrong_kind_of_data_is_refused_with_the_call_that_takes_it(method, message, model, episodes):
    other_kind = Pairs(episodes, episodes) if method in (Cloning, ILQL) else episodes
    for data in (["a text"], [{"chosen": "a", "rejected": "b"}], "rows.csv", None, other_kind):
        with pytest.raises(WorkbookError, match=message):
            method(model, data)


@pytest.mark.parametrize(("method", "steps"), [(Cloning, 250), (ILQL, 1500), (DPO, 125), (BradleyTerry, 125)])
def test_the_steps_grow_with_the_data_unless_they_or_a_config_are_given(method, steps, model):
    episodes, others = (build_episodes([[1]] * 1000, [[token]] * 1000, 0) for token in (2, 3))
    data = episodes if method in (Cloning, ILQL) else Pairs(episodes, others)
    assert method(model, data, batch_size="8").config.steps == steps
    assert method(model, data, steps=7).config.steps == 7
    assert method(model, data, method.defaults).config == method.defaults


def test_cloning_a_base_in_fewer_bits_trains_an_adapter(tiny, model, episodes):
    assert Cloning(load_language_model(tiny / "gpt2", "fp32", 16), episodes).config.tuning == "lora"
    assert Cloning(model, episodes).config.tuning == "full"
