"""Work that a step leaves out, against the same step with WORKBOOK_FAST=0."""

import random
from types import SimpleNamespace

import pytest
import torch
from accelerate import Accelerator
from torch.testing import assert_close

from course_lib.core.episodes import Pairs, build_episodes
from course_lib.core.fast.packing import pack
from course_lib.core.layers import blocks_of
from course_lib.core.pretrained import load_language_model
from course_lib.methods.cloning import Cloning
from course_lib.methods.dpo import DPO
from course_lib.methods.grpo import GRPO
from course_lib.methods.ppo import PPO, policy_loss
from course_lib.methods.reward_model import BradleyTerry
from course_lib.policies.adapters import Lora, adapted_layers, add_adapter
from course_lib.runtime.engine import Engine
from course_lib.runtime.loop import train_step
from course_lib.runtime.recomputing import recomputing
from course_lib.runtime.run import Run
from course_lib.runtime.trainee import transformer_blocks
from course_lib.runtime.updates import Updates

PROMPTS = ["Once upon a time", "Once more", "A"]
TOKENS = [[5, 6, 7, 8], [5, 6, 9], [3]]
PAIRS = Pairs(build_episodes(TOKENS, [[1, 2], [4], [1, 2, 0]], 0), build_episodes(TOKENS, [[1, 3, 0], [2], [7]], 0))
GROUPS = {"batch_size": 12, "group_size": 4, "max_new_tokens": 5}


def tied_but_for_once(texts):
    return [float(sum(text.encode()) % 7) if text.startswith("Once") else 1.0 for text in texts]


LEARNERS = {
    "cloning": lambda base, **more: Cloning(base, PAIRS.chosen, batch_size=6, tuning="lora", **more),
    "dpo": lambda base, **more: DPO(base, PAIRS, batch_size=3, **more),
    "reward": lambda base, **more: BradleyTerry(base, PAIRS, batch_size=3, **more),
    "grpo": lambda base, **more: GRPO(base, PROMPTS, tied_but_for_once, **GROUPS | more),
    "grpo without kl": lambda base, **more: GRPO(base, PROMPTS, tied_but_for_once, **GROUPS, kl_coef=0, **more),
    "ppo": lambda base, **more: PPO(base, PROMPTS, tied_but_for_once, batch_size=6, response_length=(2, 5), **more),
}


@pytest.fixture(autouse=True)
def shortcuts_even_for_tiny_models(monkeypatch):
    monkeypatch.setattr("course_lib.core.fast.WIDE", 0)


def one_step(learner, is_recomputed=False):
    """The gradient of each update, which is not applied; the log's line; and the tokens that each block has read."""
    torch.manual_seed(0)
    with torch.no_grad():
        weights = [weight.normal_(std=0.05) for weight in learner.parameters() if weight.requires_grad]
        learner.calibrate()
        learner.start()
    engine, gradients, read = Engine(learner, Accelerator(cpu=True)), [], [[], []]

    def note_gradient(step):
        gradients.append(torch.cat([weight.grad.flatten() for weight in weights]))
        learner.zero_grad()

    for block, counts in zip(blocks_of(learner.model.stacks[0]), read, strict=True):
        norm = next(part for part in block.children() if "Norm" in type(part).__name__)  # the reference's too
        norm.register_forward_hook(lambda _, inputs, __, counts=counts: counts.append(inputs[0].shape[:-1].numel()))
    engine.update, updates = note_gradient, Updates(engine)
    with recomputing(transformer_blocks(learner) if is_recomputed else []):
        train_step(updates, 1)
    return SimpleNamespace(gradients=torch.stack(gradients), log=updates.summary(1), read=read)


def fast_and_plain(monkeypatch, make, is_recomputed=False):
    for is_fast in ("1", "0"):
        monkeypatch.setenv("WORKBOOK_FAST", is_fast)
        yield one_step(make(), is_recomputed)


def test_a_hand_worked_packing():
    packing = pack(torch.tensor([[4, 5, 7], [1, 2, 0], [4, 5, 6], [4, 5, 7]]), torch.tensor([3, 2, 3, 2]))
    assert packing.tokens.tolist() == [1, 2, 4, 5, 6, 7]
    assert packing.positions.tolist() == [0, 1, 0, 1, 2, 2]
    assert packing.places[[0, 2]].tolist() == [[2, 3, 5], [2, 3, 4]]


@pytest.mark.parametrize("seed", range(20))
def test_a_packing_has_a_token_for_each_distinct_beginning(seed):
    generator = random.Random(seed)
    tokens = torch.tensor([generator.choices(range(2), k=6) for _ in range(generator.randint(1, 12))])
    lengths = torch.tensor([generator.randint(1, 6) for _ in tokens])
    packing, place_of = pack(tokens, lengths), {}
    for row, length, places in zip(tokens.tolist(), lengths.tolist(), packing.places.tolist(), strict=True):
        for position, place in enumerate(places[:length]):
            assert place_of.setdefault(tuple(row[: position + 1]), place) == place
            assert (packing.tokens[place], packing.positions[place]) == (row[position], position)
    assert sorted(place_of.values()) == packing.places[packing.rows, packing.positions].tolist()
    assert sorted(place_of.values()) == [*range(len(place_of))]
    assert (packing.positions < lengths[packing.rows]).all()

    read_by_each_query = [
        (int(query), keys[: column + 1] if call.mask is None else keys[call.mask[row, 0, column]])
        for call in packing.calls
        for row, keys in enumerate(call.keys)
        for column, query in enumerate(call.queries[row])
    ]
    for beginning, place in place_of.items():
        query, read = read_by_each_query[packing.outputs[place]]
        assert (query, read.tolist()) == (place, [place_of[beginning[: n + 1]] for n in range(len(beginning))])


def test_only_the_first_of_a_group_has_its_prompt_among_the_queries():
    tokens = torch.tensor([[prompt] * 10 + [answer] * 2 for prompt in (1, 2) for answer in range(3, 7)])
    assert [call.queries.shape for call in pack(tokens, torch.full((8,), 12)).calls] == [(2, 12), (6, 2)]


@pytest.mark.parametrize("method", LEARNERS)
@pytest.mark.parametrize(
    ("family", "precision", "is_recomputed", "settings"),
    [
        ("gpt2", "fp32", False, {}),
        ("llama", "fp32", True, {"top_blocks": 1}),
        pytest.param("neox", "fp32", True, {"microbatch_size": 2}, marks=pytest.mark.slow),
        pytest.param("llama", "bf16", True, {}, marks=pytest.mark.slow),
        pytest.param("gpt2", "fp32", False, {"top_blocks": 1, "microbatch_size": 2}, marks=pytest.mark.slow),
        ("neox", "bf16", False, {"top_blocks": 1}),
    ],
)
def test_a_step_reads_less_for_the_same_loss_and_gradient(
    tiny, monkeypatch, method, family, precision, is_recomputed, settings
):
    # In bf16, rounding would now and then change a sample. These draws depend on the seed alone.
    monkeypatch.setattr("course_lib.core.sampler.draw", lambda probs, uniform: (uniform * 256).long())

    def make():
        return LEARNERS[method](load_language_model(tiny / family, precision), **settings)

    ours, plain = fast_and_plain(monkeypatch, make, is_recomputed)
    rounding = 1e-4 if precision == "fp32" else 0.05
    assert (ours.gradients - plain.gradients).norm() < rounding * plain.gradients.norm()
    assert ours.log["loss"] == pytest.approx(plain.log["loss"], rel=rounding, abs=rounding)
    assert ours.log.keys() == plain.log.keys()
    assert sum(ours.read[0]) < sum(plain.read[0])


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("grpo without kl", {}),
        pytest.param("grpo", {"top_blocks": 1, "gradient_checkpointing": True}, marks=pytest.mark.slow),
        pytest.param("dpo", {"sharding": "fsdp"}, marks=pytest.mark.slow),
        pytest.param("grpo without kl", {"sharding": "fsdp", "top_blocks": 1}, marks=pytest.mark.slow),
        pytest.param("grpo", {"sharding": "zero3", "top_blocks": 1}, marks=pytest.mark.slow, id="zero3"),
        pytest.param("dpo", {"sharding": "zero2"}, marks=pytest.mark.slow, id="zero2"),
    ],
)
def test_two_processes_that_pack_learn_what_one_plain_one_does(tiny, tmp_path, monkeypatch, method, settings):
    def learned(name, n_processes, **more):
        learner = LEARNERS[method](load_language_model(tiny / "wide", "fp32"), steps=3, microbatch_size=2, **more)
        policy = learner.fit(Run("test", {}, tmp_path / name, num_processes=n_processes))
        return torch.cat([weight.flatten() for name, weight in policy.model.named_parameters() if "lora_B" in name])

    ours = learned("ours", 2, **settings)
    monkeypatch.setenv("WORKBOOK_FAST", "0")
    plain = learned("plain", 1, **settings | {"sharding": None})
    assert (ours - plain).norm() < 0.01 * plain.norm()


def test_frozen_blocks_read_a_batch_once_for_the_reference_and_every_epoch(any_model):
    lower, top = one_step(LEARNERS["grpo"](any_model, top_blocks=1, epochs=3)).read
    assert top[: len(lower)] == lower  # in sampling, and then for the reference
    assert top[len(lower) :] == 3 * lower[-1:]


def test_frozen_blocks_also_serve_a_critic_and_a_reward_model(tiny, monkeypatch):
    def make():
        base = load_language_model(tiny / "gpt2", "fp32")
        reward = BradleyTerry(base, PAIRS, batch_size=3, top_blocks=1, steps=3, lr=0.01).fit()
        return PPO(base, PROMPTS, reward, batch_size=6, response_length=(2, 5), top_blocks=1, value="adapter")

    ours, plain = fast_and_plain(monkeypatch, make)
    assert (ours.gradients - plain.gradients).norm() < 1e-3 * plain.gradients.norm()
    lower, top = ours.read
    assert len(top) == len(lower) + 3 + 2 * 2  # after the reward model: policy, critic, reference, and 2 epochs


def test_adapters_on_the_top_blocks_only(either_kind):
    names = adapted_layers(add_adapter(either_kind, Lora(top_blocks=1)))
    assert names
    assert {next(part for part in name.split(".") if part.isdigit()) for name in names} == {"1"}
    too_many, every = (adapted_layers(add_adapter(either_kind, Lora(top_blocks=count))) for count in (3, 2))
    assert too_many.keys() == every.keys()


class WithEntropyBonus(GRPO):
    @staticmethod
    def policy_loss(log_probs, *others):
        return policy_loss(log_probs, *others) + 0.1 * log_probs


@pytest.mark.parametrize("kind", [GRPO, WithEntropyBonus])
def test_tied_groups_are_left_out_only_of_the_shipped_loss(tiny, monkeypatch, kind):
    def make():
        return kind(load_language_model(tiny / "gpt2", "fp32"), ["A", "B"], tied_but_for_once, **GROUPS, kl_coef=0)

    ours, plain = fast_and_plain(monkeypatch, make)
    assert_close(ours.gradients, plain.gradients, atol=1e-5, rtol=1e-4)
    assert bool(ours.gradients.any()) == (kind is WithEntropyBonus)
    assert (min(ours.read[0][GROUPS["max_new_tokens"] :]) <= 5) == (kind is GRPO)  # after sampling, one episode


class TwiceOnEach(GRPO):
    def step(self, number, update):
        return super().step(number, lambda batch: [update(batch), update(batch)])


def test_a_step_of_ones_own_that_updates_twice_is_clipped_like_two_epochs(any_model):
    settings = GROUPS | {"steps": 1, "lr": 0.05, "warmup": 0}
    own = TwiceOnEach(any_model, PROMPTS, tied_but_for_once, **settings).fit()
    shipped = GRPO(any_model, PROMPTS, tied_but_for_once, **settings, epochs=2).fit()
    assert_close(own.model.state_dict(), shipped.model.state_dict())


@pytest.mark.parametrize(("epochs", "n_passes"), [(1, 2), (2, 4)])
def test_in_bf16_one_update_needs_no_pass_for_the_old_log_probabilities(tiny, epochs, n_passes):
    step = one_step(LEARNERS["grpo"](load_language_model(tiny / "gpt2", "bf16"), epochs=epochs))
    assert len(step.read[0]) == GROUPS["max_new_tokens"] + n_passes


@torch.no_grad()
def test_both_sides_of_pairs_read_together(any_model):
    apart = [any_model.all_log_probs(side, 1) for side in (PAIRS.chosen, PAIRS.rejected)]
    assert_close(any_model.paired_log_probs(PAIRS, 2), apart, atol=1e-4, rtol=1e-4)
