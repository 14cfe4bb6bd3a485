"""Group relative policy optimisation (Shao et al. 2024, arXiv 2402.03300): PPO with a group's mean in place of V."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor

from course_lib.core import fast
from course_lib.core.episodes import Episodes
from course_lib.core.errors import WorkbookError
from course_lib.core.rollouts import rollout
from course_lib.methods.online import OnlineConfig, OnlineLearner, describe, fitting_sizes, sampled_kl
from course_lib.methods.ppo import kl_estimate, policy_loss
from course_lib.policies.adapters import Lora, Tuning
from course_lib.runtime.config import Count, NonNegative, Positive, Range
from course_lib.runtime.shipped import is_shipped
from course_lib.runtime.trainee import Terms, Update


@dataclass(frozen=True)
class GRPOConfig(OnlineConfig):
    group_size: Annotated[int, Range(2)] = 8  # episodes for each prompt
    minibatch_size: Count | None = None  # None is the whole batch
    epochs: Count = 1
    lr: Positive = 5e-4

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
        return super().idle() | ({"lora": "tuning is 'full'"} if self.tuning == "full" else {})


def group_advantages(scores: Float[Tensor, "prompts group"], is_scaled: bool) -> Float[Tensor, "prompts group"]:
    """Each score less the mean of its own prompt's; if `is_scaled`, in units of their deviation."""
    is_tied = (scores == scores[:, :1]).all(1, keepdim=True)  # the mean of equal numbers may round to another
    centred = torch.where(is_tied, 0.0, scores - scores.mean(1, keepdim=True))
    return centred / (scores.std(1, keepdim=True) + 1e-4) if is_scaled else centred


class GRPO(OnlineLearner):
    """`GRPO(base, prompts, reward, **settings)`. A subclass may replace either formula."""

    name, defaults, limit = "grpo", GRPOConfig(), "max_new_tokens"
    config: GRPOConfig

    group_advantages = staticmethod(group_advantages)
    policy_loss = staticmethod(policy_loss)

    def step(self, number: int, update: Update) -> dict[str, float]:
        config = self.config
        prompts = self.next_prompts(config.batch_size // config.group_size, number)
        episodes = rollout(
            self.model,
            [prompt for prompt in prompts for _ in range(config.group_size)],
            self.reward,
            max_new_tokens=config.max_new_tokens,
            reference=self.reference if self.needs_reference else None,
            seed=(self.seed, number),
            batch_size=config.microbatch_size or config.minibatch_size,
            exact=not self.is_on_policy,
        )
        scores = episodes.returns.view(len(prompts), config.group_size)
        advantages = self.group_advantages(scores, config.scale_rewards == "group").flatten()
        has_zero_loss = (advantages == 0) & (not self.needs_reference)  # such an episode needs no pass

        for batch in self.minibatches(episodes.with_notes(advantage=advantages, has_zero_loss=has_zero_loss), number):
            update(batch)
        return self.health(episodes) | {"tied_share": float((scores == scores[:, :1]).all(1).float().mean())}

    def forward(self, batch: Episodes) -> Terms:
        log_probs = self.model.log_probs(batch)
        old_log_probs = log_probs.detach() if self.is_on_policy else batch.note("log_prob")
        clipped = self.policy_loss(log_probs, old_log_probs, batch.note("advantage"), self.config.clip)
        kl = torch.zeros_like(clipped)
        if self.config.kl_coef > 0:
            kl = (log_probs - old_log_probs).exp() * kl_estimate(log_probs - batch.note("reference_log_prob"))
        return {"loss": clipped + self.config.kl_coef * kl, "policy_loss": clipped, "kl_loss": kl}

    def health(self, episodes: Episodes) -> dict[str, float]:
        """If the loss had no use for the reference, it reads one group, for the log's sake."""
        if self.needs_reference:
            return describe(episodes)
        group = episodes[: self.config.group_size]
        kl = sampled_kl(group.with_notes(reference_log_prob=self.reference.all_log_probs(group)))
        return describe(episodes) | {"kl": float(kl)}

    @property
    def is_unchanged(self) -> bool:
        """A method of your own may read any note, or train twice on an episode, so nothing is left out for it."""
        return fast.is_on() and is_shipped(self.step, self.minibatches, self.forward, self.policy_loss)

    @property
    def is_on_policy(self) -> bool:
        """With one update a step, the policy that sampled is the one being trained."""
        config = self.config
        return config.epochs == 1 and config.minibatch_size in (None, config.batch_size) and self.is_unchanged

    @property
    def needs_reference(self) -> bool:
        return self.config.kl_coef > 0 or not self.is_unchanged


# Departures from the paper, both as in TRL's defaults:
# - The loss is averaged over all of a batch's tokens, so a token of a long response counts as much as any other.
# - The KL estimate is weighted by the ratio, which makes its gradient that of KL(π ‖ π_ref).
