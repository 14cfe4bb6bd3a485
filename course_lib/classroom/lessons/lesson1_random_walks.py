"""Lesson 1: settings, exercises, and filtered cloning at each of its settings."""

from typing import Annotated

import torch
from jaxtyping import Bool, Float
from matplotlib.axes import Axes
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from course_lib.classroom.checker import Exercise
from course_lib.classroom.parameters import LessonConfig
from course_lib.classroom.plots import EXACT
from course_lib.core.episodes import Episodes, returns_to_go
from course_lib.methods.cloning import CloningConfig, cloning_loss
from course_lib.runtime.config import Count
from course_lib.tasks.selecting import best_for_each_prompt
from course_lib.tasks.small_models import WHOLE_BATCHES
from course_lib.tasks.walks import solver
from course_lib.tasks.walks.graph import Graph, best_episodes, random_graph
from course_lib.tasks.walks.language import TransformerConfig
from course_lib.tasks.walks.solver import best_value


@dataclass(frozen=True)
class RandomWalksLesson(LessonConfig):
    n_walks: Count = 1000
    best_share: Annotated[float, Field(ge=1e-6, le=1)] = 0.1  # of each start's walks, which filtered cloning keeps
    cloning: CloningConfig = CloningConfig(
        steps=400, batch_size=64, lr=1.5e-3, weight_decay=0.3, eval_every=20, **WHOLE_BATCHES
    )
    transformer: TransformerConfig = TransformerConfig()


PUBLISHED_WALKS = {"n_layers": 6, "width": 144, "n_heads": 12, "batch_size": 500, "lr": 1e-3, "weight_decay": 0}


PROFILES = {
    "smoke": RandomWalksLesson().updated({"n_walks": 100, "steps": 20}),
    "laptop": RandomWalksLesson(),
    "full": RandomWalksLesson().updated(PUBLISHED_WALKS),
}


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


HARD_GRAPH = random_graph(18)  # of the first 40, the one on which a table's ILQL led filtered cloning most
FILTERS = {"overall": best_episodes, "from each start": best_for_each_prompt}
SHARES = (0.01, 0.02, 0.03, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0)
Grades = dict[tuple[str, float], float]  # the optimality for each filter and share


def wrong_way_walks(graph: Graph, n_walks: int, seed: int) -> Episodes:
    """Of a walker to whom a move that leads no nearer the goal is four times as tempting as one that does."""
    odds = graph.edges * torch.where(graph.distances < graph.distances[:, None], 1.0, 4.0).double()
    return graph.random_walks(n_walks, seed, odds / odds.sum(1, keepdim=True))


def filtered_by_counting(graph: Graph, walks: Episodes, is_greedy: bool = False) -> Grades:
    """Filtered cloning with a table of counts in place of the network, at every setting."""
    grades = {}
    for name, keep in FILTERS.items():
        for share in sorted({*SHARES, float(walks.ended.float().mean())}):  # one keeps just the walks that arrive
            policy = solver.counted_policy(graph, keep(walks, share))
            policy = solver.greedy_policy(graph.states, policy) if is_greedy else policy
            grades[name, share] = solver.optimality(graph.states, policy)
    return grades


def draw_filters(ax: Axes, grades: Grades) -> None:
    for name in FILTERS:
        curve = {share: grade for (kind, share), grade in grades.items() if kind == name}
        ax.plot(list(curve), list(curve.values()), marker=".", label=f"the best {name}")
    ax.axhline(1, label="best policy", **EXACT)
    ax.set(xlabel="share of the walks kept", ylabel="optimality", ylim=(0, 1.05), xscale="log")
    ax.set_xticks([0.01, 0.03, 0.1, 0.3, 1], ["1%", "3%", "10%", "30%", "all"])
    ax.legend(loc="best")


def shortest_walk(graph: Graph, start: int) -> list[int]:
    walk = [start]
    while 0 < graph.distances[walk[-1]] < torch.inf:
        walk.append(int(graph.distances.where(graph.edges[walk[-1]], torch.inf).argmin()))
    return walk
