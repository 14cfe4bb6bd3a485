"""ILQL's settings: those of training, and those of sampling."""

from dataclasses import dataclass
from typing import Annotated, Literal

from course_lib.methods.policy import Sampling
from course_lib.runtime.config import Count, NonNegative, OpenShare, Positive, Range, Share, TrainingConfig, Whole

Order = Literal["auto", "steer_first", "top_k_first"]


@dataclass(frozen=True)
class ILQLConfig(TrainingConfig):
    tau: OpenShare = 0.7  # the expectile: 0.5 learns the data's average, and near 1 its best
    gamma: Share = 1.0
    cql_scale: NonNegative = 0.1  # weight of the conservative term
    awac_scale: NonNegative = 1.0  # weight of the language-model term, which a frozen trunk has no use for
    alpha: Annotated[float, Range(1e-6, 1)] = 0.1  # how far the target heads move toward the Q heads...
    sync_every: Count = 1  # ...every so many steps
    heads: Literal["dense", "factored"] = "dense"
    n_q_heads: Annotated[int, Range(1, 2)] = 2
    rank: Count = 64  # of a factored head
    n_layers_unfrozen: Whole | None = None  # 0 freezes the trunk, and None trains all of it
    trunk_lr: Positive | None = None  # None is `lr`; a pretrained trunk needs far less than new heads do

    def idle(self) -> dict[str, str]:
        frozen = dict.fromkeys(("trunk_lr", "awac_scale") * (self.n_layers_unfrozen == 0), "n_layers_unfrozen is 0")
        return super().idle() | frozen | ({"rank": "heads is 'dense'"} if self.heads == "dense" else {})


@dataclass(frozen=True)
class Steering(Sampling):
    beta: Annotated[float, Range(-1e6, 1e6)] = 1.0  # below 0, it steers toward low reward
    order: Order = "auto"  # "auto" is steer_first for dense heads, and top_k_first for factored ones
