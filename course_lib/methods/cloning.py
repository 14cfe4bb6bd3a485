"""Behavioral cloning: raise the likelihood of the data's actions. On text, this is ordinary fine-tuning."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from course_lib.core.episodes import Episodes
from course_lib.core.models import LanguageModel, blocks_of
from course_lib.methods import symptoms
from course_lib.methods.adapters import Lora, Tuning, adapter_dropout, merged, trainable_copy
from course_lib.methods.policy import TextPolicy, openings, sample_table
from course_lib.runtime.config import Count, Positive, Share, TrainingConfig
from course_lib.runtime.learner import Learner, Terms
from course_lib.runtime.metrics import Record
from course_lib.runtime.run import Run
from course_lib.runtime.seeding import seeded
from course_lib.runtime.training import train

Loss = Callable[[Tensor, Tensor], Tensor]
Evaluate = Callable[[LanguageModel], dict[str, float]]


@dataclass(frozen=True)
class CloningConfig(TrainingConfig):
    tuning: Tuning = "full"
    n_layers_unfrozen: Count | None = None  # of full tuning; None trains everything
    train_embeddings: bool = True  # the input and output matrices, which are nearly half of a small model
    frozen_encoder_share: Share = 0.0  # of an encoder's blocks, from the bottom; these then need no backward pass
    encoder_lr: Positive | None = None  # None is `lr`
    short_first: Share = 0.0  # this share of the steps, at the start, sees only the shorter half of the episodes
    lora: Lora = field(default_factory=Lora)

    def idle(self) -> dict[str, str]:
        unused = ("lora",) if self.tuning == "full" else ("n_layers_unfrozen", "train_embeddings")
        return super().idle() | dict.fromkeys(unused, f"tuning is {self.tuning!r}")


def cloning_loss(logits: Float[Tensor, "actions vocab"], actions: Int[Tensor, "actions"]) -> Float[Tensor, "actions"]:
    """−log π(action | state). Row i of `logits` is from the state *before* action i."""
    return F.cross_entropy(logits, actions, reduction="none")


class CloningLearner(Learner[Episodes]):
    config: CloningConfig

    def __init__(
        self,
        model: LanguageModel,
        episodes: Episodes,
        config: CloningConfig,
        seed: int,
        loss: Loss,
        evaluate: Evaluate | None,
    ) -> None:
        with seeded(seed):
            student = trainable_copy(model, config.tuning, config.lora, config.n_layers_unfrozen)
        if not config.train_embeddings:
            student.network.get_input_embeddings().requires_grad_(False)
            student.network.get_output_embeddings().requires_grad_(False)
        if not model.is_causal:
            blocks = blocks_of(student.stacks[0])
            blocks[: round(config.frozen_encoder_share * len(blocks))].requires_grad_(False)
        super().__init__(student, episodes, config, seed)
        self.loss, self.evaluator, self._flaws = loss, evaluate, symptoms.of_episodes(episodes)
        self.supplied = {"loss": loss}

    def forward(self, batch: Episodes) -> Terms:
        with adapter_dropout(self.model):
            logits = self.model.logits(self.model.states(batch), batch.previous)
        return {"loss": self.loss(logits, batch.actions)}

    def rows(self, step: int) -> Int[Tensor, "rows"]:
        rows = super().rows(step)
        is_early = step <= self.config.short_first * self.config.steps
        return rows[self.episodes.lengths <= self.episodes.lengths.median()] if is_early else rows

    def learning_rates(self) -> dict[nn.Module, float]:
        encoder = {} if self.model.is_causal else {self.model.stacks[0]: self.config.encoder_lr or self.config.lr}
        return encoder | super().learning_rates()

    def evaluate(self) -> dict[str, float]:
        return self.evaluator(self.model) if self.evaluator else {}

    def symptoms(self, log: list[Record]) -> list[str]:
        return self._flaws

    def samples(self) -> dict[str, list[Any]]:
        return sample_table(TextPolicy(self.model), openings(self.episodes))


def fit_cloning(
    model: LanguageModel,
    episodes: Episodes,
    config: CloningConfig,
    run: Run | None = None,
    *,
    stage: str = "cloning",
    seed: int = 0,
    loss: Loss = cloning_loss,
    evaluate: Evaluate | None = None,
) -> LanguageModel:
    """A copy of `model` that has learned to imitate `episodes`. Rewards play no part."""
    learner = CloningLearner(model, episodes, config, seed, loss, evaluate)
    train(learner, run, stage)
    return merged(learner.model) if config.tuning == "lora" else learner.model.requires_grad_(False)
