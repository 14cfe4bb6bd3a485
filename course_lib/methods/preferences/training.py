"""Training a reward model on comparisons."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from course_lib.core.errors import WorkbookError
from course_lib.core.models import LanguageModel
from course_lib.methods.adapters import Lora, adapter_dropout, add_adapter
from course_lib.methods.policy import N_SAMPLES, whole_texts
from course_lib.methods.preferences.model import RewardModel
from course_lib.methods.preferences.pairs import Pairs
from course_lib.methods.rewards import Reward, score
from course_lib.runtime.config import TrainingConfig
from course_lib.runtime.learner import Learner, Terms, shuffled_rows
from course_lib.runtime.metrics import Record
from course_lib.runtime.run import Run
from course_lib.runtime.seeding import seeded
from course_lib.runtime.training import train

Loss = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class RewardConfig(TrainingConfig):
    lora: Lora = field(default_factory=Lora)


def bradley_terry_loss(chosen: Float[Tensor, "pairs"], rejected: Float[Tensor, "pairs"]) -> Float[Tensor, "pairs"]:
    """−log P(chosen is preferred), where that probability is the sigmoid of the gap between the two rewards."""
    return -F.logsigmoid(chosen - rejected)


def accuracy(chosen: Float[Tensor, "pairs"], rejected: Float[Tensor, "pairs"]) -> Float[Tensor, "pairs"]:
    """1 where the chosen one scores higher, and a half for a tie."""
    return ((chosen - rejected).sign() + 1) / 2


def pair_accuracy(reward: Reward, model: LanguageModel, pairs: Pairs) -> float:
    return float(accuracy(score(reward, model, pairs.chosen), score(reward, model, pairs.rejected)).mean())


class RewardLearner(Learner[Pairs]):
    def __init__(
        self, base: LanguageModel, pairs: Pairs, config: RewardConfig, seed: int, held_out: Pairs | None, loss: Loss
    ) -> None:
        with seeded(seed):
            super().__init__(add_adapter(base, config.lora), pairs, config, seed)
        if (distinct := pairs.distinct()) is None:
            raise WorkbookError("In every pair, both texts are the same once they are cut. Allow them more tokens.")
        self.distinct, self.n_dropped = distinct, len(pairs) - len(distinct)
        self.reward, self.held_out, self.loss = RewardModel(self.model), held_out and held_out.distinct(), loss
        self.supplied = {"loss": loss}

    def forward(self, batch: Pairs) -> Terms:
        with adapter_dropout(self.model):
            chosen, rejected = self.reward(batch.chosen), self.reward(batch.rejected)
        return {"loss": self.loss(chosen, rejected), "accuracy": accuracy(chosen, rejected)}

    def calibrate(self) -> None:
        some = self.episodes.chosen[shuffled_rows(len(self.episodes), 16, 1, self.seed).unique()]
        self.reward.head.scale.calibrate(self.model.states(some.to(self.model.device)))

    def start(self) -> None:
        self.episodes = self.distinct

    def symptoms(self, log: list[Record]) -> list[str]:
        found = f"Pairs dropped, since both texts are the same once they are cut: {self.n_dropped}."
        return [found] if self.n_dropped else []

    def samples(self) -> dict[str, list[Any]]:
        pairs = (self.held_out or self.episodes)[:N_SAMPLES]
        table: dict[str, list[Any]] = {}
        for name, side in (("chosen", pairs.chosen), ("rejected", pairs.rejected)):
            table |= {name: whole_texts(self.model, side), f"{name} reward": self.reward.score(side).tolist()}
        return table

    def evaluate(self) -> dict[str, float]:
        return {"held_out_accuracy": pair_accuracy(self.reward, self.model, self.held_out)} if self.held_out else {}


def fit_reward_model(
    base: LanguageModel,
    pairs: Pairs,
    config: RewardConfig,
    run: Run | None = None,
    *,
    stage: str = "reward",
    seed: int = 0,
    held_out: Pairs | None = None,
    loss: Loss = bradley_terry_loss,
) -> RewardModel:
    """An adapter on `base`, which stays as it is. Comparisons fix no zero, so the mean reward is made 0."""
    learner = RewardLearner(base, pairs, config, seed, held_out, loss)
    train(learner, run, stage)
    reward, some = learner.reward.requires_grad_(False), pairs[:64]
    reward.head.bias.sub_(float(reward.score(some.chosen).mean() + reward.score(some.rejected).mean()) / 2)
    return reward
