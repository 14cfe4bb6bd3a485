"""Direct preference optimisation (Rafailov et al. 2023, arXiv 2305.18290)."""

from dataclasses import field
from typing import Any

import torch.nn.functional as F
from jaxtyping import Float
from pydantic.dataclasses import dataclass
from torch import Tensor

from course_lib.core.chat import openings
from course_lib.core.episodes import Episodes, Pairs
from course_lib.core.models import LanguageModel
from course_lib.methods.learner import Learner
from course_lib.methods.reward_model import accuracy
from course_lib.policies.adapters import Lora, Tuning, adapter_dropout
from course_lib.policies.text_policy import Sampling, sample_table
from course_lib.runtime.config import Positive, TrainingConfig
from course_lib.runtime.trainee import Terms, Update


@dataclass(frozen=True)
class DPOConfig(TrainingConfig):
    """`batch_size` counts pairs."""

    kl_coef: Positive = 0.1  # the paper's β
    tuning: Tuning = "lora"
    lora: Lora = field(default_factory=Lora)

    def unused_settings(self) -> dict[str, str]:
        return super().unused_settings() | ({"lora": "tuning is 'full'"} if self.tuning == "full" else {})


def dpo_loss(
    chosen: Float[Tensor, "pairs"], rejected: Float[Tensor, "pairs"], kl_coef: float
) -> Float[Tensor, "pairs"]:
    """Bradley and Terry's loss, with `kl_coef` times a whole response's log(π / π_ref) as its reward."""
    return -F.logsigmoid(kl_coef * (chosen - rejected))


class DPO(Learner):
    """`DPO(base, pairs, **settings)`. A subclass may replace `loss`."""

    name, defaults, average = "dpo", DPOConfig(), "episode"
    config: DPOConfig

    loss = staticmethod(dpo_loss)

    def __init__(
        self,
        base: LanguageModel,
        pairs: Pairs,
        config: Any = None,
        *,
        held_out: Pairs | None = None,
        sampling: Sampling | None = None,
        **options: Any,
    ) -> None:
        super().__init__(base, config, **options)
        self.pairs, self.held_out, self.sampling = pairs, held_out, sampling or Sampling()

    def start(self) -> None:
        """The reference never changes, so it reads the data only once."""
        size = 2 * (self.config.microbatch_size or self.config.batch_size)

        def noted(pairs: Pairs) -> Pairs:
            chosen, rejected = self.reference.paired_log_probs(pairs, size)
            return Pairs(
                pairs.chosen.with_notes(reference_log_prob=chosen),
                pairs.rejected.with_notes(reference_log_prob=rejected),
            )

        self.pairs, self.held_out = noted(self.pairs), noted(self.held_out) if self.held_out else None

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
        """log(π / π_ref) of each whole response."""
        return (episodes.at_positions(self.model.log_probs(episodes)) - episodes.notes["reference_log_prob"]).sum(1)

    def evaluate(self) -> dict[str, float]:
        if not self.held_out:
            return super().evaluate()
        sides, log_probs = (self.held_out.chosen, self.held_out.rejected), self.model.paired_log_probs(self.held_out)
        ratios = [(one - side.notes["reference_log_prob"]).sum(1) for one, side in zip(log_probs, sides, strict=True)]
        return super().evaluate() | {"held_out_accuracy": float(accuracy(*ratios).mean())}

    def samples(self) -> dict[str, list[Any]]:
        return sample_table(self.policy, openings(self.pairs.chosen))

    def data(self) -> tuple[Any, ...]:
        return (self.pairs,)


# It departs from the paper only in training a LoRA adapter by default.
