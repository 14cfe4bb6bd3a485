import dataclasses
import os

import pytest
import torch
from torch.testing import assert_close

from course_lib import WorkbookError, load_policy
from course_lib.classroom.lessons.lesson5_rlhf import PROFILES as SUMMARIES
from course_lib.core.episodes import build_episodes
from course_lib.core.pretrained import load_language_model
from course_lib.methods.ppo import PPO, PPOConfig, policy_loss
from course_lib.policies.adapters import Lora
from course_lib.runtime.checkpoints import Checkpoints
from course_lib.runtime.run import Run
from course_lib.tasks.judging import judge
from course_lib.tasks.walks.frontier import Objective, start_prompts
from course_lib.tasks.walks.graph import random_graph
from course_lib.tasks.walks.language import TransformerConfig, network_policy, walk_transformer

PROMPTS = ["a", "bcd", ""]
QUICK = PPOConfig(steps=2, batch_size=6, minibatch_size=3, lr=3e-3, head_lr=1e-3, kl_coef=0.2, response_length=(4, 4))


def letters(prompts, responses):
    return [sum(map(str.isascii, response)) for response in responses]


@pytest.mark.parametrize(
    "changes", [{"tuning": "full"}, pytest.param({"value": "adapter", "lr": 3e-3}, marks=pytest.mark.slow)]
)
def test_it_reaches_the_exact_regularised_optimum(changes):
    graph = random_graph(0, n_nodes=8, edge_probability=0.25, max_moves=5)
    reference = walk_transformer(graph, TransformerConfig(width=32))
    torch.nn.init.normal_(reference.embeddings, std=0.2, generator=torch.manual_seed(0))  # which LoRA cannot grow
    config = PPOConfig(steps=40, batch_size=256, epochs=2, lr=5e-3, head_lr=0.03, kl_coef=1, response_length=(5, 5))
    config = config.updated({"minibatch_size": None, "schedule": "cosine"} | changes)
    policy = PPO(reference, start_prompts(graph), graph.returns_of, config).fit()
    assert Objective(graph, network_policy(reference, graph), 1).gap_closed(network_policy(policy.model, graph)) > 0.97


@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_the_first_ratio_is_one_despite_dropout(tiny, tuning):
    base = load_language_model(tiny / "gpt2", "fp32", resid_pdrop=0.5, attn_pdrop=0.5, embd_pdrop=0.5)
    gaps = []

    class Spied(PPO):
        def policy_loss(self, log_probs, old_log_probs, *rest):
            gaps.append(float((log_probs.detach() - old_log_probs).abs().max()))
            return policy_loss(log_probs, old_log_probs, *rest)

    config = dataclasses.replace(QUICK, tuning=tuning, lora=Lora(dropout=0.5))
    Spied(base, PROMPTS, letters, config).fit()
    assert len(gaps) == 8
    assert max(gaps[0], gaps[4]) < 1e-4 < min(gaps[1], gaps[5])


def test_the_controller_is_given_the_kl_of_a_whole_episode(model, first_step):
    zeros, given = torch.zeros(1, 4), []
    episodes = build_episodes([[1]], [[2, 3, 4, 5]], 0).with_notes(
        log_prob=zeros, reference_log_prob=zeros - 0.5, value=zeros
    )
    learner = PPO(model, ["a"], letters, batch_size=1, kl_control="adaptive")
    learner.collect, learner.adapted_kl_coef = lambda _: episodes, lambda c, kl, *_: given.append(kl) or 7
    first_step(learner)
    assert (given, learner.kl_coef) == ([2.0], 7)


@pytest.mark.parametrize(("kl_goal", "kl_coef"), [(4, 0.1), (2, 0.1), (1, 1.6)])
def test_a_rising_coefficient_is_charged_on_the_batch_that_raised_it(model, first_step, kl_goal, kl_coef):
    zeros = torch.zeros(1, 4)
    episodes = build_episodes([[1]], [[2, 3, 4, 5]], 0).with_notes(
        log_prob=zeros, reference_log_prob=zeros - 0.5, value=zeros
    )
    learner = PPO(model, ["a"], letters, batch_size=1, kl_control="rising", kl_coef=0.1, kl_goal=kl_goal, lam=1)
    learner.collect = lambda _: episodes
    batches, _ = first_step(learner)
    assert batches[0].notes["returns"][0, 0] == pytest.approx(-2 * kl_coef)


def test_the_baseline_and_the_penalty_for_not_ending_come_off_the_score(model):
    zeros = torch.zeros(2, 2)
    episodes = build_episodes([[1], [1]], [[2, 0], [2, 3]], 0).with_scores([5, 5])
    episodes = episodes.with_notes(log_prob=zeros, reference_log_prob=zeros, value=zeros)
    learner = PPO(model, ["a"], letters, PPOConfig(reward_baseline=1, missing_eos_penalty=3, lam=1))
    notes = learner.with_advantages(episodes).notes
    assert notes["returns"].tolist() == [[4, 4], [1, 1]]
    assert_close(notes["advantage"], torch.tensor([[1.0, 1], [-1, -1]]))


def test_response_lengths_cover_their_range(model):
    model.allowed = (torch.arange(257) > 0).expand(257, 257)
    config = PPOConfig(response_length=(2, 4), microbatch_size=7)
    episodes = PPO(model, ["a", "bc"], letters, config).collect(1)
    assert set(map(len, episodes.responses)) == {2, 3, 4}
    assert_close(episodes.at_actions(episodes.notes["log_prob"]), model.log_probs(episodes))


@pytest.mark.parametrize(("target_kl", "updates"), [(None, 4), (1e-9, 2)])
def test_updates_stop_early_at_target_kl(model, tmp_path, target_kl, updates):
    run = Run("test", {}, tmp_path)
    PPO(model, PROMPTS, letters, dataclasses.replace(QUICK, target_kl=target_kl)).fit(run)
    assert [record["updates"] for record in run.log("ppo").read()] == [updates] * 2


def test_accumulation_changes_nothing(model, episodes):
    whole, pieces = (PPO(model, PROMPTS, letters, QUICK.updated({"microbatch_size": size})).fit() for size in (None, 1))
    assert_close(pieces.model.log_probs(episodes), whole.model.log_probs(episodes), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("loading", "changes"),
    [
        (("fp32",), {"optimizer": "adafactor"}),
        (("fp32",), {"tuning": "full"}),
        pytest.param(("fp32",), {"layers": "attention", "lr": 0.03}, marks=pytest.mark.slow),
        pytest.param(("bf16",), {}, marks=pytest.mark.slow),
        pytest.param(("fp16",), {}, marks=pytest.mark.slow),
        pytest.param(("fp32", 8), {}, marks=pytest.mark.slow),
        (("auto", 4), {"value": "adapter"}),
    ],
)
def test_each_option_learns_saves_and_loads_and_leaves_the_base_alone(tiny, tmp_path, episodes, loading, changes):
    base = load_language_model(tiny / "llama", *loading)
    before, eight_tokens = base.hidden(episodes.tokens, episodes.attention_mask), torch.arange(257) < 8
    base.allowed = eight_tokens.expand(257, 257)
    config = QUICK.updated({"steps": 12, "batch_size": 32, "minibatch_size": 32, "kl_coef": 0.01, "lr": 0.01} | changes)
    run = Run("test", {}, tmp_path)
    policy = PPO(base, PROMPTS, lambda texts: [text.count("!") for text in texts], config).fit(run)
    rewards = [record["reward"] for record in run.log("ppo").read()]
    assert sum(rewards[-3:]) / 3 > sum(rewards[:3]) / 3 + 1
    assert_close(base.hidden(episodes.tokens, episodes.attention_mask), before, atol=0, rtol=0)

    policy.save(tmp_path / "mine")
    loaded = load_policy(tmp_path / "mine").model
    assert loaded.bits == base.bits
    episodes = policy.sample(PROMPTS)
    assert (loaded.log_probs(episodes) - policy.model.log_probs(episodes)).abs().mean() < 0.1


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda texts: [float("nan")] * len(texts), "gave nan for 'prompt"),
        (lambda texts: [1.0], "1 values for 6 texts, such as 'prompt"),
        (lambda texts: ["good"] * len(texts), "list of numbers.*'prompt"),
        (lambda texts: 1 / 0, "(?s)ZeroDivisionError.*'prompt"),
    ],
)
def test_a_bad_reward_shows_the_text_and_the_run_can_go_on(model, tmp_path, monkeypatch, answer, cause):
    monkeypatch.setenv("BREAKS_AT", "4")

    class Flaky:
        calls = 0

        def __call__(self, texts):
            self.calls += 1
            return answer(texts) if str(self.calls) == os.environ.get("BREAKS_AT") else list(map(len, texts))

    config = QUICK.updated({"steps": 4, "checkpoint_every": 1, "kl_control": "adaptive", "kl_horizon": 6})
    with pytest.raises(WorkbookError, match=cause):
        PPO(model, ["prompt"], Flaky(), config).fit(Run("test", {}, tmp_path))
    assert Checkpoints(tmp_path / "checkpoints" / "ppo").latest_step() == 2

    monkeypatch.delenv("BREAKS_AT")
    resumed = PPO(model, ["prompt"], Flaky(), config).fit(Run("test", {}, tmp_path, resume=True))
    whole = PPO(model, ["prompt"], Flaky(), config).fit()
    assert_close(resumed.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)


def test_an_earlier_checkpoint_is_not_blamed_for_what_came_later(model, tmp_path, monkeypatch):
    monkeypatch.setattr(PPO, "symptoms", lambda _, log: [f"Up to step {record['step']}" for record in log[-1:]])
    config, run, said = (
        QUICK.updated({"steps": 3, "checkpoint_every": 1, "keep_every": 1}),
        Run("test", {}, tmp_path),
        [],
    )
    run.warn = said.append
    for at_step in (None, 1):
        PPO(model, PROMPTS, letters, config).fit(run, at_step=at_step)
    assert said[-2:] == ["Up to step 3", "Up to step 1"]


def test_an_earlier_checkpoint_is_the_policy_of_that_step(model, tmp_path):
    config = QUICK.updated({"schedule": "constant", "warmup": 0, "checkpoint_every": 1})
    earlier = PPO(model, PROMPTS, letters, config).fit(Run("test", {}, tmp_path), at_step=1)
    assert_close(
        earlier.model.state_dict(), PPO(model, PROMPTS, letters, config.updated({"steps": 1})).fit().model.state_dict()
    )


def test_the_judged_kl_is_over_the_whole_vocabulary(model):
    policy = PPO(model, PROMPTS, letters, QUICK).fit()
    q, p = (one.network(torch.tensor(model.encode(["ab"]))).logits[0, -1].softmax(0) for one in (policy.model, model))
    judged = judge(policy, model, ["ab"], {"letters": letters}, max_new_tokens=1, temperature=0)
    assert judged.metrics["kl"] == pytest.approx(float(q @ (q / p).log()), rel=1e-3)
    assert judged.episodes.responses == [[int(q.argmax())]]

    many = judge(policy, model, PROMPTS * 15, {}).episodes  # more than are read at once
    assert_close(many.at_actions(many.notes["log_prob"]), model.log_probs(many))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"load_in_4bit": True, "load_in_8bit": True}, "both set"),
        ({"gold_loading": {"load_in_4bit": True, "load_in_8bit": True}}, "both set"),
        ({"load_in_4bit": True, "tuning": "full"}, "cannot be trained"),
        ({"minibatch_size": 5, "batch_size": 32}, "must divide"),
        ({"response_length": [9, 3]}, "shortest, longest"),
        ({"kl_control": "adaptive", "kl_coef": 0}, "cannot start from 0"),
    ],
)
def test_contradictory_settings_are_refused(changes, cause):
    with pytest.raises(WorkbookError, match=cause):
        SUMMARIES.config("laptop", changes)


def test_a_prompt_with_no_room_for_its_response_is_refused_before_training(model):
    with pytest.raises(WorkbookError, match="over the model's limit"):
        PPO(model, ["a", "x" * 126], letters, QUICK)


def test_a_kl_coef_that_is_given_is_fixed_unless_a_control_is_chosen(model):
    assert (
        PPOConfig().kl_control == PPOConfig(kl_coef=0.1, kl_control="rising").updated({"lr": 1}).kl_control == "rising"
    )
    given = (
        PPOConfig(kl_coef=0.1),
        PPOConfig().updated({"kl_coef": 0.1}),
        PPO(model, ["a"], letters, kl_coef=0.1).config,
    )
    assert [config.kl_control for config in given] == ["fixed"] * 3
    assert PPOConfig(kl_control="adaptive").updated({"kl_coef": 0.1}).kl_control == "adaptive"
