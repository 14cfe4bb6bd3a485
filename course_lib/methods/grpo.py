"""Group relative policy optimisation (Shao et al. 2024, arXiv 2402.03300): PPO with a group's mean in place of V.

It departs from the paper as TRL's defaults do:
- The loss is averaged over all of a batch's tokens, so a token of a long response counts as much as any other.
- The KL estimate is weighted by the ratio, which makes its gradient that of KL(π ‖ π_ref).
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor

from course_lib.core.episodes import Episodes
from course_lib.core.errors import WorkbookError
from course_lib.core.models import LanguageModel
from course_lib.core.sampler import sample
from course_lib.methods import symptoms
from course_lib.methods.adapter_policy import tuned_policy
from course_lib.methods.adapters import Lora, Tuning, trainable_copy
from course_lib.methods.online import (
    describe,
    encoded_prompts,
    fitting_sizes,
    idle_online,
    minibatches,
    note_log_prob,
    scored_table,
)
from course_lib.methods.policy import Sampling, TextPolicy
from course_lib.methods.ppo.maths import kl_estimate, policy_loss
from course_lib.methods.rewards import Reward, detached, score
from course_lib.runtime.config import Count, NonNegative, Positive, Range, TrainingConfig
from course_lib.runtime.digests import digest
from course_lib.runtime.learner import Learner, Terms, shuffled_rows
from course_lib.runtime.metrics import Record
from course_lib.runtime.run import Run
from course_lib.runtime.seeding import seeded
from course_lib.runtime.training import train


@dataclass(frozen=True)
class GRPOConfig(TrainingConfig):
    """A step samples `batch_size` episodes, `group_size` for each prompt."""

    steps: Count = 100
    batch_size: Count = 64
    group_size: Annotated[int, Range(2)] = 8
    minibatch_size: Count | None = None  # None is the whole batch
    epochs: Count = 1
    lr: Positive = 5e-4
    log_every: Count = 1
    eval_every: Count = 10
    checkpoint_every: Count = 10

    max_new_tokens: Count = 20
    scale_rewards: Literal["group", "none"] = "group"  # whether to divide by each group's deviation
    kl_coef: NonNegative = 0.04
    clip: Positive = 0.2
    tuning: Tuning = "lora"
    lora: Lora = field(default_factory=Lora)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, size in (("group_size", self.group_size), ("minibatch_size", self.minibatch_size)):
            if size and self.batch_size % size:
                raise WorkbookError(f"{name} ({size}) must divide batch_size ({self.batch_size}).")

    def following(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return fitting_sizes(self, given, {"group_size": 2, "minibatch_size": 1})

    def idle(self) -> dict[str, str]:
        return super().idle() | idle_online(self.tuning == "lora")


def group_advantages(scores: Float[Tensor, "prompts group"], is_scaled: bool) -> Float[Tensor, "prompts group"]:
    """Each score less the mean of its own prompt's; if `is_scaled`, in units of their deviation."""
    is_tied = (scores == scores[:, :1]).all(1, keepdim=True)  # the mean of equal numbers may round to another
    centred = torch.where(is_tied, 0.0, scores - scores.mean(1, keepdim=True))
    return centred / (scores.std(1, keepdim=True) + 1e-4) if is_scaled else centred


class GRPOLearner(Learner[Episodes]):
    config: GRPOConfig

    def __init__(
        self,
        base: LanguageModel,
        prompts: Sequence[str],
        reward: Reward,
        config: GRPOConfig,
        seed: int = 0,
        advantages: Callable[..., Tensor] = group_advantages,
    ) -> None:
        self.prompts, longest = encoded_prompts(base, prompts, config.max_new_tokens, "max_new_tokens")
        with seeded(seed):
            super().__init__(trainable_copy(base, config.tuning, config.lora), longest, config, seed)
        self.reference, self.reward, self.advantages = base, detached(reward), advantages
        self.policy = tuned_policy(self.model, base, config.tuning, Sampling(config.max_new_tokens, seed=seed))
        self.supplied = {"reward": reward, "loss": advantages}

    def batches(self, step: int) -> Iterator[Episodes]:
        config = self.config
        rows = shuffled_rows(len(self.prompts), config.batch_size // config.group_size, step, self.seed)
        episodes = self.roll_out([self.prompts[row] for row in rows.repeat_interleave(config.group_size)], step)
        scores = episodes.returns.view(-1, config.group_size)
        advantages = self.advantages(scores, config.scale_rewards == "group")
        episodes = episodes.with_notes(advantage=advantages.reshape(-1, 1) * episodes.action_mask)
        self.step_metrics = describe(episodes) | {"tied_share": float((scores == scores[:, :1]).all(1).float().mean())}
        yield from minibatches(episodes, config.minibatch_size, config.epochs, self.seed + step)

    def forward(self, batch: Episodes) -> Terms:
        old = {name: batch.at_actions(note) for name, note in batch.notes.items()}
        log_probs = self.model.log_probs(batch)
        clipped = policy_loss(log_probs, old["log_prob"], old["advantage"], self.config.clip)
        kl = (log_probs - old["log_prob"]).exp() * kl_estimate(log_probs - old["reference_log_prob"])
        return {"loss": clipped + self.config.kl_coef * kl, "policy_loss": clipped, "kl_loss": kl}

    @torch.no_grad()
    def roll_out(self, prompts: list[list[int]], step: int) -> Episodes:
        """Scored episodes, with `log_prob` and `reference_log_prob` in their notes."""
        config, model = self.config, self.model
        size = config.microbatch_size or config.minibatch_size
        episodes = sample(
            model, prompts, max_new_tokens=config.max_new_tokens, seed=(self.seed, step), observe=note_log_prob
        )
        log_probs = episodes.notes["log_prob"] if model.is_exact else model.all_log_probs(episodes, size)
        scored = episodes.with_scores(score(self.reward, model, episodes))
        return scored.with_notes(log_prob=log_probs, reference_log_prob=self.reference.all_log_probs(episodes, size))

    def symptoms(self, log: list[Record]) -> list[str]:
        return symptoms.of_online_training(log)

    def samples(self) -> dict[str, list[Any]]:
        return scored_table(self.policy, self.prompts, self.reward)

    def identity(self) -> dict[str, Any]:
        return {"data": digest(self.prompts)}


def fit_grpo(
    base: LanguageModel,
    prompts: Sequence[str],
    reward: Reward,
    config: GRPOConfig,
    run: Run | None = None,
    *,
    stage: str = "grpo",
    seed: int = 0,
    advantages: Callable[..., Tensor] = group_advantages,
) -> TextPolicy:
    """A policy that earns more reward than `base`, which stays as it is and serves as the reference."""
    learner = GRPOLearner(base, prompts, reward, config, seed, advantages)
    train(learner, run, stage)
    learner.model.requires_grad_(False)
    return learner.policy
