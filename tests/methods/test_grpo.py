"""GRPO's variants against TRL's trainers, on the same model and tokens, and against hand-worked values."""

import warnings

import pytest
import torch
import trl
from accelerate import Accelerator
from datasets import Dataset
from torch.testing import assert_close

from course_lib import WorkbookError, train_grpo
from course_lib.core.episodes import build_episodes
from course_lib.methods.grpo import GRPO, VARIANTS, GRPOConfig, group_advantages, kl_loss
from course_lib.methods.symptoms import group_symptoms
from course_lib.runtime.engine import Engine
from course_lib.runtime.updates import accumulate_gradients

PLAIN = {"use_cpu": True, "bf16": False, "report_to": "none", "gradient_checkpointing": False, "disable_dropout": True}
SIZES = {"per_device_train_batch_size": 6, "num_generations": 3, "max_completion_length": 7, "num_iterations": 2}
PROMPTS = ["aaa"] * 3 + ["bcd"] * 3
RESPONSES = [[9, 0], [20, 21, 22, 23, 24], [30, 31, 0], [0], [40, 41, 42, 0], [50, 51, 52, 53, 54]]  # two are cut off
SCORES = [4.0, 1.0, 3.0, 9.0, 0.5, 0.0]
IN_TRL = {
    "grpo": {"loss_type": "grpo"},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "dapo": {},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence"},
    "cispo": {"loss_type": "cispo", "epsilon_high": 1.07},  # which there is the cap itself
    "rloo": {},
}


def move(model, scale):
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.data.add_(scale * torch.randn_like(weight))


def trls_gradient(loss_type, settings, model, folder, scratch):
    """It samples `RESPONSES` from a policy that has left the reference, and has moved again by the update."""
    name = "RLOO" if loss_type == "rloo" else "GRPO"
    settings = {"beta": 0.3, "epsilon": 0.03, "epsilon_high": 0.07} | IN_TRL[loss_type] | settings
    trainer = getattr(trl, f"{name}Trainer")(
        str(folder), lambda **_: SCORES, getattr(trl, f"{name}Config")(scratch, **settings, **SIZES, **PLAIN),
        Dataset.from_dict({"prompt": ["aaa", "bcd"]}), processing_class=model.tokenizer,
    )  # fmt: skip
    sample = trainer._generate_single_turn
    trainer._generate_single_turn = lambda *given, **more: (
        (RESPONSES, *sampled[1:]) if isinstance(sampled := sample(*given, **more), tuple) else RESPONSES
    )
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    move(trainer.model, 0.05)
    batch = trainer._generate_and_score_completions([{"prompt": text} for text in PROMPTS])
    move(trainer.model, -0.02)
    return torch.autograd.grad(trainer.compute_loss(trainer.model, batch), list(trainer.model.parameters()))


def our_gradient(loss_type, settings, model, scores=SCORES):
    sizes = {"batch_size": 6, "group_size": 3, "max_new_tokens": 7, "epochs": 2, "microbatch_size": 4, "tuning": "full"}
    settings = {"kl_coef": 0.3, "clip": 0.03, "clip_high": 0.07} | settings
    learner = GRPO(model, ["a"], len, loss_type=loss_type, **sizes, **settings)
    episodes = build_episodes(model.encode(PROMPTS), RESPONSES, 0).with_scores(scores)
    move(learner.model, 0.05)
    notes = {"log_prob": learner.model.all_log_probs(episodes), "reference_log_prob": model.all_log_probs(episodes)}
    move(learner.model, -0.02)
    batch = learner.kept(learner.with_advantages(episodes.with_notes(**notes)))
    accumulate_gradients(Engine(learner, Accelerator(cpu=True)), batch)
    return tuple(weight.grad for weight in learner.model.parameters())


@pytest.mark.parametrize(
    ("loss_type", "ours", "theirs"),
    [
        *((name, {}, {}) for name in VARIANTS),
        *(
            (name, {"mask_truncated": True}, {"mask_truncated_completions": True})
            for name in VARIANTS
            if name != "rloo"
        ),
        ("rloo", {"mask_truncated": True, "kl_coef": 0}, {"mask_truncated_completions": True, "beta": 0}),
        ("dapo", {"scale_rewards": "none"}, {"scale_rewards": "none"}),
        ("dapo", {"clip_high": None}, {"epsilon_high": None}),
        ("grpo", {"kl_estimator": "k3"}, {"use_bias_correction_kl": False}),
    ],
)
def test_each_variant_has_trls_gradient(loss_type, ours, theirs, model, tiny, tmp_path):
    wanted = trls_gradient(loss_type, theirs, model, tiny / "gpt2", tmp_path)
    assert_close(our_gradient(loss_type, ours, model), wanted, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("loss_type", VARIANTS)
def test_the_upper_clip_takes_part_in_that_comparison(loss_type, model):
    clipped, free = (our_gradient(loss_type, {"clip_high": high}, model)[0] for high in (0.07, 100))
    assert (clipped - free).norm() > 0.01 * free.norm()


@pytest.mark.parametrize(("loss_type", "factor"), [("dapo", 20 / 10), ("grpo", 6 / 3), ("dr_grpo", 6 / 3)])
def test_dropping_a_tied_group_only_takes_it_out_of_the_mean(loss_type, factor, model):
    kept, dropped = (
        our_gradient(loss_type, {"kl_coef": 0, "drop_tied": drops}, model, [1, 4, 2, 3, 3, 3])
        for drops in (False, True)
    )
    assert kept[0].any()
    assert_close(dropped, tuple(factor * gradient for gradient in kept), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("setting", ["drop_tied", "mask_truncated"])
def test_a_batch_with_nothing_left_makes_no_update(setting, model, first_step):
    learner = GRPO(model, ["a"], lambda texts: [1.0] * len(texts), batch_size=8, max_new_tokens=1, **{setting: True})
    batches, metrics = first_step(learner)
    assert (batches, metrics["tied_share"], metrics["ended_share"]) == ([], 1, 0)


def test_by_hand():
    assert group_advantages(torch.tensor([[1.0, 3], [5, 5]]), False).tolist() == [[-1, 1], [0, 0]]
    assert group_advantages(torch.tensor([[5.0, 5]]), True).tolist() == [[0, 0]]
    now, old, reference = torch.tensor([[0.5], [0.4], [0.25]]).log()
    estimates = [kl_loss(now, old, reference, name).item() for name in ("k1", "k2", "k3", "weighted_k3")]
    assert estimates == pytest.approx([0.6931, 0.2402, 0.1931, 0.2414], abs=1e-4)
    with pytest.raises(WorkbookError, match=r"group_size \(5\) must divide batch_size \(64\)"):
        GRPOConfig(group_size=5, batch_size=64)


def test_a_group_shares_its_prompt_and_its_advantages_cancel(model, first_step):
    config = GRPOConfig(batch_size=12, group_size=4, scale_rewards="none")
    (batch,), _ = first_step(GRPO(model, ["a", "b", "c"], lambda texts: [sum(map(ord, t)) for t in texts], config))
    for first in batch.tokens[:, 0].unique():
        group = batch[batch.tokens[:, 0] == first]
        assert_close(group.notes["advantage"][:, 0], group.returns - group.returns.mean(), atol=0.1, rtol=1e-5)
        assert len(group) == 4


def n_letters(texts):
    return [sum("a" <= letter <= "z" for letter in text) for text in texts]


@pytest.mark.parametrize(
    "loss_type", [name if name == "dapo" else pytest.param(name, marks=pytest.mark.slow) for name in VARIANTS]
)
def test_each_variant_learns_through_the_public_call(loss_type, tiny, tmp_path):
    settings = {"steps": 15, "lr": 0.02, "tuning": "full", "max_new_tokens": 4, "kl_coef": 0.01, "drop_tied": True}
    prompts = {"prompt": list("0123456789")}
    policy = train_grpo(tiny / "gpt2", prompts, n_letters, output_dir=tmp_path, loss_type=loss_type, **settings)
    assert sum(n_letters(policy.generate(["7"] * 64))) > 64  # an untrained model writes about 26


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"clip_high": 0.28, "minibatch_size": None}, "one update a step"),
        ({"kl_estimator": "k2", "loss_type": "rloo"}, "no KL term"),
        ({"scale_rewards": "none", "loss_type": "dr_grpo"}, "never scales"),
    ],
)
def test_a_setting_that_does_nothing_says_so(settings, said):
    with pytest.warns(UserWarning, match=said):
        GRPOConfig(**settings).warn_of_unused(settings, GRPOConfig())
    with warnings.catch_warnings(action="error"):
        GRPOConfig(clip_high=0.28, epochs=2).warn_of_unused({"clip_high": 0.28}, GRPOConfig())


def test_a_cold_start_is_a_symptom_and_a_solved_task_is_not():
    def said(tied, ended=1.0, masks=False):
        return " ".join(group_symptoms([{"tied_share": one, "ended_share": ended} for one in tied], masks))

    assert "same reward" in said([1.0] * 5)
    assert not said([1.0] * 4) and not said([0.1] * 3 + [1.0] * 200)
    assert "cut off" in said([0.0] * 5, 0.1, masks=True) and not said([0.0] * 5, 0.1)


@pytest.mark.parametrize(
    ("given", "sizes"),
    [
        ({"batch_size": 12}, (12, 6, 12)),
        ({"group_size": 5}, (65, 5, 65)),
        ({"minibatch_size": "24"}, (72, 8, 24)),
        ({"batch_size": 128, "minibatch_size": None}, (128, 8, None)),
    ],
)
def test_the_sizes_that_are_not_given_fit_those_that_are(given, sizes):
    for config in (GRPOConfig(**given), GRPOConfig().updated(given)):
        assert (config.batch_size, config.group_size, config.minibatch_size) == sizes


def test_a_subclass_gets_every_note_and_every_episode(model, first_step):
    class Mine(GRPO):
        pass

    for method, is_complete in ((GRPO, False), (Mine, True)):
        learner = method(model, ["a"], lambda texts: [1.0] * len(texts), batch_size=8, max_new_tokens=2, kl_coef=0)
        (batch,), _ = first_step(learner)
        assert ("reference_log_prob" in batch.notes) == is_complete
        assert bool(batch.notes["has_zero_loss"].any()) != is_complete


def test_an_edit_that_updates_twice_cannot_lose_its_clipping_unseen(model, first_step, monkeypatch):
    monkeypatch.setattr(GRPO, "minibatches", lambda self, episodes, number: [episodes, episodes])
    with pytest.raises(WorkbookError, match="set epochs, or subclass"):
        first_step(GRPO(model, ["a"], n_letters, batch_size=8, max_new_tokens=2))
