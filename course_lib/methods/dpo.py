"""Direct preference optimisation (Rafailov et al. 2023, arXiv 2305.18290).

It departs from the paper only in training a LoRA adapter by default.
"""

from typing import Any

import torch.nn.functional as F
from jaxtyping import Float
from pydantic.dataclasses import dataclass
from torch import Tensor

from course_lib.core.episodes import Episodes, Pairs
from course_lib.core.models import LanguageModel
from course_lib.methods.cloning import DEFAULT_SAMPLING
from course_lib.methods.learner import TuningConfig
from course_lib.methods.offline_learner import OfflineLearner, steps_for
from course_lib.methods.reward_model import accuracy
from course_lib.policies.adapters import adapter_dropout
from course_lib.runtime.config import Count, Positive
from course_lib.runtime.trainee import Terms, Update


@dataclass(frozen=True)
class DPOConfig(TuningConfig):
    """`batch_size` counts pairs."""

    batch_size: Count = 16
    microbatch_size: Count | None = 4
    sort_batches: Count = 8
    lr: Positive = 3e-4

    kl_coef: Positive = 0.1  # the paper's β

    def default_steps(self, n_rows: int) -> int:
        return steps_for(n_rows, self.batch_size, epochs=1, fewest=30, most=5000)


def dpo_loss(
    chosen: Float[Tensor, "pairs"], rejected: Float[Tensor, "pairs"], kl_coef: float
) -> Float[Tensor, "pairs"]:
    """Return the Bradley-Terry loss, with `kl_coef` times a whole response's log(π / π_ref) as its reward."""
    return -F.logsigmoid(kl_coef * (chosen - rejected))


class DPO(OfflineLearner):
    """`DPO(base, pairs, **settings)`. A subclass may replace `loss`."""

    name = "dpo"
    defaults = DPOConfig()
    default_sampling = DEFAULT_SAMPLING
    data_type = Pairs
    table_call = "train_dpo"
    average = "episode"
    config: DPOConfig

    loss = staticmethod(dpo_loss)

    def __init__(
        self, base: LanguageModel, pairs: Pairs, config: Any = None, *, held_out: Pairs | None = None, **options: Any
    ) -> None:
        super().__init__(base, pairs, config, **options)
        self.pairs = pairs
        self.held_out = held_out

    def start(self) -> None:
        """Compute the reference's log-probabilities once, since it never changes."""
        self.pairs = self.with_reference(self.pairs)
        if self.held_out:
            self.held_out = self.with_reference(self.held_out)

    def with_reference(self, pairs: Pairs) -> Pairs:
        n_episodes = 2 * (self.config.microbatch_size or self.config.batch_size)
        chosen, rejected = self.reference.paired_log_probs(pairs, n_episodes)
        return Pairs(
            pairs.chosen.with_notes(reference_log_prob=chosen),
            pairs.rejected.with_notes(reference_log_prob=rejected),
        )

    def step(self, number: int, update: Update) -> None:
        update(self.next_batch(self.pairs, number))

    def forward(self, batch: Pairs) -> Terms:
        with adapter_dropout(self.model):
            chosen, rejected = self.model.of_pairs(self.log_ratios, batch)
        return {
            "loss": self.loss(chosen, rejected, self.config.kl_coef),
            "accuracy": accuracy(chosen, rejected),
            "chosen_log_ratio": chosen,
            "rejected_log_ratio": rejected,
        }

    def log_ratios(self, episodes: Episodes) -> Float[Tensor, "batch"]:
        """Return log(π / π_ref) of each whole response."""
        log_probs = episodes.at_positions(self.model.log_probs(episodes))
        return (log_probs - episodes.notes["reference_log_prob"]).sum(1)

    def evaluate(self) -> dict[str, float]:
        if not self.held_out:
            return super().evaluate()
        chosen_log_probs, rejected_log_probs = self.model.paired_log_probs(self.held_out)
        chosen = (chosen_log_probs - self.held_out.chosen.notes["reference_log_prob"]).sum(1)
        rejected = (rejected_log_probs - self.held_out.rejected.notes["reference_log_prob"]).sum(1)
        return super().evaluate() | {"held_out_accuracy": float(accuracy(chosen, rejected).mean())}
