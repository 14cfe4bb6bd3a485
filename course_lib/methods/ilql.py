"""Implicit language Q-learning (Snell et al. 2022, arXiv 2206.11871).

The heads, and sampling with them, are in `policies/steering.py`.
"""

from functools import partial
from typing import Annotated, Any, Literal

import torch
from jaxtyping import Bool, Float
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor, nn

from course_lib.core.chat import openings
from course_lib.core.episodes import Episodes, returns_to_go
from course_lib.core.fast.caches import FrozenStates
from course_lib.core.models import LanguageModel
from course_lib.methods import symptoms
from course_lib.methods.cloning import cloning_loss
from course_lib.methods.learner import Learner, shuffled_rows
from course_lib.policies.adapters import full_copy
from course_lib.policies.steering import ILQLPolicy, Steering, ValueHeads
from course_lib.policies.text_policy import sample_table
from course_lib.runtime.config import Count, NonNegative, OpenShare, Positive, Share, TrainingConfig, Whole
from course_lib.runtime.metrics import Record
from course_lib.runtime.storage import cache_folder
from course_lib.runtime.trainee import Terms, Update


@dataclass(frozen=True)
class ILQLConfig(TrainingConfig):
    tau: OpenShare = 0.7  # the expectile: 0.5 learns the data's average, and near 1 its best
    gamma: Share = 1.0
    td_lambda: Share = 0.0  # 0 is the paper's target, of one step. Near 1, a reward reaches early actions without V
    cql_scale: NonNegative = 0.1  # weight of the conservative term
    awac_scale: NonNegative = 1.0  # weight of the language-model term, which a frozen trunk has no use for
    alpha: Annotated[float, Field(ge=1e-6, le=1)] = 0.1  # how far the target heads move toward the Q heads...
    sync_every: Count = 1  # ...every so many steps
    heads: Literal["dense", "factored"] = "dense"
    n_q_heads: Annotated[int, Field(ge=1, le=2)] = 2
    rank: Count = 64  # of a factored head
    n_layers_unfrozen: Whole | None = None  # 0 freezes the trunk, and None trains all of it
    trunk_lr: Positive | None = None  # None is `lr`; a pretrained trunk needs far less than new heads do

    def unused_settings(self) -> dict[str, str]:
        frozen = dict.fromkeys(("trunk_lr", "awac_scale") * (self.n_layers_unfrozen == 0), "n_layers_unfrozen is 0")
        return super().unused_settings() | frozen | ({"rank": "heads is 'dense'"} if self.heads == "dense" else {})


def q_targets(
    rewards: Float[Tensor, "actions"], v: Float[Tensor, "actions"], is_last: Bool[Tensor, "actions"], gamma: float
) -> Float[Tensor, "actions"]:
    """r + γ·V(s′). `v[i]` is the value *before* action i, so V(s′) is `v[i + 1]`, or 0 at an episode's end."""
    v_next = torch.where(is_last, 0.0, v.roll(-1))
    return rewards + gamma * v_next.detach()


def lambda_returns(
    targets: Float[Tensor, "actions"], v: Float[Tensor, "actions"], episodes: Episodes, decay: float
) -> Float[Tensor, "actions"]:
    """V, plus the TD errors from here to the episode's end, each weighed `decay` = γλ times the one before it."""
    errors, is_action = episodes.by_response(targets - v.detach())
    steps = torch.ones_like(errors[0]).cumsum(0)
    return v.detach() + (errors @ (decay ** (steps[:, None] - steps).abs()).tril())[is_action]


def expectile_loss(q: Float[Tensor, "actions"], v: Float[Tensor, "actions"], tau: float) -> Float[Tensor, "actions"]:
    """Squared error that weighs a Q above V by τ, and one below by 1 − τ. Both are of the state *before* the action."""
    gap = q.detach() - v
    return torch.where(gap > 0, tau, 1 - tau) * gap**2


class ILQL(Learner):
    """`ILQL(base, episodes, **settings)`, on rewarded episodes. A subclass may replace either formula."""

    name, defaults = "ilql", ILQLConfig()
    config: ILQLConfig
    spread_of = ("q", "v", "advantage")

    q_targets = staticmethod(q_targets)
    expectile_loss = staticmethod(expectile_loss)

    def __init__(
        self,
        base: LanguageModel,
        episodes: Episodes,
        config: Any = None,
        *,
        steering: Steering | None = None,
        **options: Any,
    ) -> None:
        super().__init__(base, config, **options)
        self.episodes, self.sampling, self.flaws = episodes, steering, symptoms.of_episodes(episodes)
        self.returns = episodes.at_actions(returns_to_go(episodes.rewards))

    def build(self, base: LanguageModel) -> None:
        config, (vocab, width) = self.config, base.embeddings.shape
        self.is_frozen = config.n_layers_unfrozen == 0
        self.model = base if self.is_frozen else full_copy(base, "Set n_layers_unfrozen to 0")
        self.model.unfreeze(config.n_layers_unfrozen)
        self.heads = ValueHeads(vocab, width, config.heads, config.n_q_heads, config.rank)
        for head in self.heads.q_heads:
            head.dtype = base.output_dtype  # type: ignore[assignment]

    def start(self) -> None:
        if self.is_frozen:  # its states never change, so they are computed once
            self.frozen_states = FrozenStates(self.model, self.episodes, cache_folder())

    def step(self, number: int, update: Update) -> None:
        episodes = self.frozen_states.episodes if self.is_frozen else self.episodes
        update(self.next_batch(episodes, number))
        if number % self.config.sync_every == 0:
            self.heads.move_targets(self.config.alpha)

    def forward(self, batch: Episodes) -> Terms:
        config, heads, embeddings = self.config, self.heads, self.model.embeddings
        hidden = self.frozen_states(batch) if self.is_frozen else self.model.states(batch)
        actions, previous = batch.actions, batch.previous

        v = heads.value(hidden)
        q_bar = heads.target_q(hidden, embeddings, actions[:, None])[:, 0]
        targets = self.q_targets(batch.at_actions(batch.rewards), v, batch.is_last, config.gamma)
        if config.td_lambda > 0:
            targets = lambda_returns(targets, v, batch, config.gamma * config.td_lambda)
        terms = {"v_loss": self.expectile_loss(q_bar, v, config.tau)}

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

    def calibrate(self) -> None:
        some = self.episodes[shuffled_rows(len(self.episodes), 128, 1, self.seed)]
        states = [self.model.states(some[first : first + 32]) for first in range(0, 128, 32)]
        self.heads.calibrate(torch.cat(states), self.model.embeddings, self.returns)

    def learning_rates(self) -> dict[nn.Module, float]:
        return {self.heads: self.config.lr, self.model: self.config.trunk_lr or self.config.lr}

    @property
    def policy(self) -> ILQLPolicy:
        return ILQLPolicy(self.model, self.heads, self.sampling)

    def symptoms(self, log: list[Record]) -> list[str]:
        lowest, highest = min(float(self.returns.min()), 0), max(float(self.returns.max()), 0)  # γ pulls toward 0
        return self.flaws + symptoms.of_values(log, lowest, highest)

    def samples(self) -> dict[str, list[Any]]:
        return sample_table(self.policy, openings(self.episodes))

    def data(self) -> tuple[Any, ...]:
        return (self.episodes,)


# Departures from the paper:
# - One trunk carries the language model, the value heads and their targets. The paper trains three transformers.
# - Only the heads have target networks.
# - Factored heads, λ-returns, and steering among the language model's top k, are additions.
