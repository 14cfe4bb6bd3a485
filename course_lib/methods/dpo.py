"""Direct preference optimisation (Rafailov et al. 2023, arXiv 2305.18290).

Unlike the paper, it trains a LoRA adapter by default.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from course_lib.core.episodes import Episodes, per_action
from course_lib.core.models import LanguageModel
from course_lib.methods.adapter_policy import tuned_policy
from course_lib.methods.adapters import Lora, Tuning, adapter_dropout, trainable_copy
from course_lib.methods.policy import Sampling, TextPolicy, openings, sample_table
from course_lib.methods.preferences.pairs import Pairs
from course_lib.methods.preferences.training import accuracy
from course_lib.runtime.config import Positive, TrainingConfig
from course_lib.runtime.learner import Learner, Terms
from course_lib.runtime.run import Run
from course_lib.runtime.seeding import seeded
from course_lib.runtime.training import train


@dataclass(frozen=True)
class DPOConfig(TrainingConfig):
    """`batch_size` counts pairs."""

    kl_coef: Positive = 0.1  # the paper's β
    tuning: Tuning = "lora"
    lora: Lora = field(default_factory=Lora)

    def idle(self) -> dict[str, str]:
        return super().idle() | ({"lora": "tuning is 'full'"} if self.tuning == "full" else {})


def dpo_loss(
    chosen: Float[Tensor, "pairs"], rejected: Float[Tensor, "pairs"], kl_coef: float
) -> Float[Tensor, "pairs"]:
    """Bradley and Terry's loss, with `kl_coef` times a whole response's log(π / π_ref) as its reward."""
    return -F.logsigmoid(kl_coef * (chosen - rejected))


class DPOLearner(Learner[Pairs]):
    config: DPOConfig

    def __init__(
        self,
        base: LanguageModel,
        pairs: Pairs,
        config: DPOConfig,
        seed: int = 0,
        sampling: Sampling | None = None,
        held_out: Pairs | None = None,
        loss: Callable[..., Tensor] = dpo_loss,
    ) -> None:
        with seeded(seed):
            super().__init__(trainable_copy(base, config.tuning, config.lora), pairs, config, seed)
        self.reference, self.held_out, self.loss = base, held_out, loss
        self.supplied = {"loss": loss}
        self.policy = tuned_policy(self.model, base, config.tuning, sampling)

    def forward(self, batch: Pairs) -> Terms:
        with adapter_dropout(self.model):
            chosen, rejected = (self.log_ratios(side).sum(1) for side in (batch.chosen, batch.rejected))
        return {
            "loss": self.loss(chosen, rejected, self.config.kl_coef),
            "accuracy": accuracy(chosen, rejected),
            "chosen_log_ratio": chosen,
            "rejected_log_ratio": rejected,
        }

    def log_ratios(self, episodes: Episodes) -> Float[Tensor, "batch time-1"]:
        return episodes.at_positions(self.model.log_probs(episodes)) - episodes.notes["reference_log_prob"]

    def start(self) -> None:
        self.episodes = self._with_reference(self.episodes)
        self.held_out = self._with_reference(self.held_out) if self.held_out else None

    def evaluate(self) -> dict[str, float]:
        if not self.held_out:
            return {}

        def of_actions(batch: Episodes) -> Float[Tensor, "actions"]:
            return batch.at_actions(self.log_ratios(batch.to(self.model.device)))

        sides = (self.held_out.chosen, self.held_out.rejected)
        return {"held_out_accuracy": float(accuracy(*(per_action(of_actions, s, 16).sum(1) for s in sides)).mean())}

    def samples(self) -> dict[str, list[Any]]:
        return sample_table(self.policy, openings(self.episodes.chosen))

    @torch.no_grad()
    def _with_reference(self, pairs: Pairs) -> Pairs:
        def noted(episodes: Episodes) -> Episodes:
            size = 4 * (self.config.microbatch_size or self.config.batch_size)
            return episodes.with_notes(reference_log_prob=self.reference.all_log_probs(episodes, size))

        return Pairs(noted(pairs.chosen), noted(pairs.rejected))


def fit_dpo(
    base: LanguageModel,
    pairs: Pairs,
    config: DPOConfig,
    run: Run | None = None,
    *,
    stage: str = "dpo",
    seed: int = 0,
    sampling: Sampling | None = None,
    held_out: Pairs | None = None,
    loss: Callable[..., Tensor] = dpo_loss,
) -> TextPolicy:
    """A policy that prefers what was chosen. `base` stays as it is, and serves as the reference."""
    learner = DPOLearner(base, pairs, config, seed, sampling, held_out, loss)
    train(learner, run, stage)
    learner.model.requires_grad_(False)
    return learner.policy
