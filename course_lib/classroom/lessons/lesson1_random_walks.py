"""Lesson 1: settings, exercises, and the plot of filtered cloning."""

from collections.abc import Mapping
from typing import Annotated

import torch
from jaxtyping import Bool, Float
from matplotlib.axes import Axes
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from course_lib.classroom.checker import Exercise
from course_lib.classroom.parameters import LessonConfig, Profiles
from course_lib.classroom.plots import EXACT
from course_lib.core.episodes import returns_to_go
from course_lib.methods.cloning import CloningConfig, cloning_loss
from course_lib.runtime.config import Count
from course_lib.tasks.small_models import WHOLE_BATCHES, TransformerConfig
from course_lib.tasks.walks.solver import best_value


@dataclass(frozen=True)
class RandomWalksLesson(LessonConfig):
    n_walks: Count = 1000
    best_share: Annotated[float, Field(ge=1e-6, le=1)] = 0.1  # of each start's walks, which filtered cloning keeps
    cloning: CloningConfig = CloningConfig(eval_every=20, **WHOLE_BATCHES)
    transformer: TransformerConfig = TransformerConfig()


PUBLISHED_WALKS = {"n_layers": 6, "width": 144, "n_heads": 12, "batch_size": 500, "lr": 1e-3, "weight_decay": 0}
PROFILES = Profiles(RandomWalksLesson(), smoke={"n_walks": 100, "steps": 20}, full=PUBLISHED_WALKS | {"steps": 400})

RETURNS_TO_GO = Exercise(
    returns_to_go,
    lambda: (-torch.randint(0, 3, (2, 4)).float(),),
    {
        "This sums the rewards so far. A return looks ahead, to the end of the episode.": lambda r: r.cumsum(1),
        "This leaves out the action's own reward.": lambda r: returns_to_go(r) - r,
        "The sums are right, but in reverse order. Flip them back.": lambda r: r.flip(1).cumsum(1),
        "This gives every action the whole episode's return. Earlier rewards should not count.": (
            lambda r: r.sum(1, keepdim=True).expand_as(r)
        ),
    },
    "cumsum adds from left to right, and flip reverses an axis.",
)


def _moves() -> tuple[Float[Tensor, "states moves"], Bool[Tensor, "states moves"]]:
    return -torch.randint(1, 10, (3, 4)).float(), torch.rand(3, 4).argsort(1) < 2


BEST_VALUE = Exercise(
    best_value,
    _moves,
    {
        "This also considers moves that have no edge.": lambda q, legal: q.amax(1),
        "Illegal moves now have a Q of 0, which beats every real Q, since those are costs. Give them −∞.": (
            lambda q, legal: (q * legal).amax(1)
        ),
        "This is the random walker's value: the mean of the legal moves, not the best.": (
            lambda q, legal: (q * legal).sum(1) / legal.sum(1)
        ),
        "This is the best move. Return its Q.": lambda q, legal: q.masked_fill(~legal, -torch.inf).argmax(1),
    },
    "masked_fill can put −∞ where a move is illegal, and amax takes the largest along an axis.",
)

CLONING_LOSS = Exercise(
    cloning_loss,
    lambda: (torch.randn(3, 4, requires_grad=True), torch.randint(4, (3,))),
    {
        "This is the log-probability. Training lowers the loss, so it needs a minus sign.": (
            lambda logits, actions: -cloning_loss(logits, actions)
        ),
        "Logits are not yet log-probabilities: normalise them with log_softmax.": (
            lambda logits, actions: -logits.gather(1, actions[:, None])[:, 0]
        ),
        "This is the probability, without the logarithm.": lambda logits, actions: (
            -(-cloning_loss(logits, actions)).exp()
        ),
        "Return a loss for each action. The training loop takes the mean.": (
            lambda logits, actions: cloning_loss(logits, actions).mean()
        ),
    },
    "Take log_softmax over the vocabulary, then index row i at actions[i].",
    make_extreme_case=lambda: ((100 * torch.randn(3, 4)).requires_grad_(), torch.randint(4, (3,))),
)


def draw_filters(ax: Axes, grades: Mapping[str, Mapping[float, float]]) -> None:
    """Draw each filter's optimality against the share of the walks that it keeps."""
    for name, curve in grades.items():
        ax.plot(list(curve), list(curve.values()), marker=".", label=f"the best {name}")
    ax.axhline(1, label="best policy", **EXACT)
    ax.set(xlabel="share of the walks kept", ylabel="optimality", ylim=(0, 1.05), xscale="log")
    ax.set_xticks([0.01, 0.03, 0.1, 0.3, 1], ["1%", "3%", "10%", "30%", "all"])
    ax.minorticks_off()
    ax.legend(loc="best")
