"""Training ILQL's heads, and as much of the trunk as is unfrozen, on rewarded episodes."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from course_lib.core.episodes import Episodes, returns_to_go
from course_lib.core.models import LanguageModel
from course_lib.methods import symptoms
from course_lib.methods.cloning import cloning_loss
from course_lib.methods.ilql.cache import cache_states
from course_lib.methods.ilql.config import ILQLConfig, Steering
from course_lib.methods.ilql.heads import ValueHeads
from course_lib.methods.ilql.losses import expectile_loss, q_targets
from course_lib.methods.ilql.policy import ILQLPolicy
from course_lib.methods.policy import openings, sample_table
from course_lib.runtime.digests import digest
from course_lib.runtime.identity import computed
from course_lib.runtime.learner import Learner, Terms, shuffled_rows
from course_lib.runtime.metrics import Record
from course_lib.runtime.run import Run
from course_lib.runtime.seeding import seeded
from course_lib.runtime.training import train

Evaluate = Callable[[ILQLPolicy], dict[str, float]]


@dataclass(frozen=True)
class Parts:
    """The pieces of the loss that a learner may replace with their own."""

    q_targets: Callable[..., Tensor] = q_targets
    expectile_loss: Callable[..., Tensor] = expectile_loss


class ILQLLearner(Learner[Episodes]):
    config: ILQLConfig
    spread_of = ("q", "v", "advantage")

    def __init__(
        self,
        model: LanguageModel,
        episodes: Episodes,
        config: ILQLConfig,
        seed: int = 0,
        steering: Steering | None = None,
        parts: Parts | None = None,
        evaluate: Evaluate | None = None,
    ) -> None:
        self.is_frozen = config.n_layers_unfrozen == 0
        super().__init__(model if self.is_frozen else copy.deepcopy(model), episodes, config, seed)
        self.model.unfreeze(config.n_layers_unfrozen)
        vocab, width = model.embeddings.shape
        with seeded(seed):
            self.heads = ValueHeads(vocab, width, config.heads, config.n_q_heads, config.rank)
        for head in self.heads.q_heads:
            head.dtype = model.output_dtype  # type: ignore[assignment]
        self.policy = ILQLPolicy(self.model, self.heads.to(model.device), steering)
        self.parts, self.evaluator = parts or Parts(), evaluate
        self.supplied = {"loss": self.parts}
        returns = episodes.at_actions(returns_to_go(episodes.rewards))
        self._bounds = min(float(returns.min()), 0), max(float(returns.max()), 0)  # discounting pulls toward 0
        self._flaws = symptoms.of_episodes(episodes)

    def forward(self, batch: Episodes) -> Terms:
        config, heads, embeddings = self.config, self.heads, self.model.embeddings
        hidden = self.states_of(batch)
        actions, previous = batch.actions, batch.previous

        v = heads.value(hidden)
        q_bar = heads.target_q(hidden, embeddings, actions[:, None])[:, 0]
        targets = self.parts.q_targets(batch.at_actions(batch.rewards), v, batch.is_last, config.gamma)
        terms = {"v_loss": self.parts.expectile_loss(q_bar, v, config.tau)}

        if config.cql_scale > 0:  # only this term needs Q of every token, which is the dearest part by far
            legal = partial(self.model.mask_illegal, previous=previous)
            q, soft_maximum = heads.q_and_soft_maximum(hidden, embeddings, actions, legal)
            terms["cql_loss"] = (soft_maximum - q).sum(0)  # −log softmax(Q) at the action
        else:
            q = heads.q(hidden, embeddings, actions[:, None])[..., 0]
        terms["q_loss"] = ((q - targets) ** 2).sum(0)
        if config.awac_scale > 0 and not self.is_frozen:
            terms["lm_loss"] = cloning_loss(self.model.logits(hidden, previous), actions)

        scales = {"cql_loss": config.cql_scale, "lm_loss": config.awac_scale}
        loss = torch.stack([scales.get(name, 1.0) * term for name, term in terms.items()]).sum(0)
        return {"loss": loss, **terms, "q": q_bar, "v": v, "advantage": q_bar - v}

    def states_of(self, batch: Episodes) -> Float[Tensor, "actions width"]:
        if not self.is_frozen:
            return self.model.states(batch)
        return self._cache[batch.at_actions(batch.notes["cache_row"]).cpu()].to(self.model.device).float()

    def calibrate(self) -> None:
        some = self.episodes[shuffled_rows(len(self.episodes), 128, 1, self.seed)]
        states = [self.model.states(some[first : first + 32].to(self.model.device)) for first in range(0, 128, 32)]
        returns = self.episodes.at_actions(returns_to_go(self.episodes.rewards))
        self.heads.calibrate(torch.cat(states), self.model.embeddings, returns)

    def start(self) -> None:
        if self.is_frozen:  # its states never change, so they are computed once
            self.episodes, self._cache = cache_states(self.model, self.episodes, "Caching hidden states")

    def sharded_units(self) -> list[nn.Module]:
        return [*super().sharded_units(), *self.heads.q_heads, *self.heads.target_heads]

    def symptoms(self, log: list[Record]) -> list[str]:
        return self._flaws + symptoms.of_values(log, *self._bounds)

    def samples(self) -> dict[str, list[Any]]:
        return sample_table(self.policy, openings(self.episodes))

    def learning_rates(self) -> dict[nn.Module, float]:
        return {self.heads: self.config.lr, self.model: self.config.trunk_lr or self.config.lr}

    def after_update(self, step: int) -> None:
        if step % self.config.sync_every == 0:
            self.heads.move_targets(self.config.alpha)

    def evaluate(self) -> dict[str, float]:
        return self.evaluator(self.policy) if self.evaluator else {}

    def identity(self) -> dict[str, Any]:
        episodes = self.episodes  # their rewards may be a model's, and so are known apart from their text
        unrewarded = replace(episodes, rewards=torch.zeros_like(episodes.rewards))
        return {"data": digest(unrewarded), "rewards": computed(digest(episodes.rewards), episodes.returns.tolist())}


def fit_ilql(
    model: LanguageModel,
    episodes: Episodes,
    config: ILQLConfig,
    run: Run | None = None,
    *,
    stage: str = "ilql",
    seed: int = 0,
    steering: Steering | None = None,
    parts: Parts | None = None,
    evaluate: Evaluate | None = None,
) -> ILQLPolicy:
    """A policy that steers toward high reward. The weights of `model` are left as they are."""
    learner = ILQLLearner(model, episodes, config, seed, steering, parts, evaluate)
    train(learner, run, stage)
    learner.requires_grad_(False)
    return learner.policy
