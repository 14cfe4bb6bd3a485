"""Lesson 2: settings and exercises."""

import torch
from jaxtyping import Bool, Float
from pydantic.dataclasses import dataclass
from torch import Tensor

from course_lib.classroom.checker import Exercise, between
from course_lib.classroom.lessons.lesson1_random_walks import PUBLISHED_WALKS
from course_lib.classroom.parameters import LessonConfig, Profiles
from course_lib.methods.cloning import CloningConfig
from course_lib.methods.ilql import ILQLConfig, expectile_loss, q_targets
from course_lib.policies.steering import Steering
from course_lib.runtime.config import Count
from course_lib.tasks.small_models import DENSE_ILQL, WHOLE_BATCHES, TransformerConfig


@dataclass(frozen=True)
class ILQLLesson(LessonConfig):
    n_walks: Count = 1000
    ilql: ILQLConfig = ILQLConfig(batch_size=64, weight_decay=0.3, trunk_lr=None, **DENSE_ILQL)
    steering: Steering = Steering(max_new_tokens=9)
    transformer: TransformerConfig = TransformerConfig()
    filtered: CloningConfig = CloningConfig(batch_size=64, weight_decay=0.3, **WHOLE_BATCHES)


PUBLISHED_ILQL = {"steps": 2000, "tau": 0.7, "gamma": 0.99, "cql_scale": 0.1, "alpha": 0.1, "sync_every": 10}
PROFILES = Profiles(
    ILQLLesson(),
    smoke={"n_walks": 100, "steps": 20, "filtered.steps": 10},
    full=PUBLISHED_WALKS | PUBLISHED_ILQL | {"filtered": {"steps": 400, "batch_size": 500, "lr": 1e-3}},
)

EXPECTILE_LOSS = Exercise(
    expectile_loss,
    lambda: (torch.randn(5, requires_grad=True), torch.randn(5, requires_grad=True), between(0.6, 0.95)),
    {
        "The weights are swapped, so V would learn the worst moves. τ goes with a Q above V.": (
            lambda q, v, tau: expectile_loss(q, v, 1 - tau)
        ),
        "This is the plain squared error, so V would learn the average. Weigh the two sides by τ and 1 − τ.": (
            lambda q, v, tau: (q.detach() - v) ** 2
        ),
        "Without the square this is a quantile, not an expectile.": (
            lambda q, v, tau: torch.where(q > v, tau, 1 - tau) * (q.detach() - v).abs()
        ),
        "The values are right, but this loss would also pull Q toward V. Detach q.": (
            lambda q, v, tau: torch.where(q > v, tau, 1 - tau) * (q - v) ** 2
        ),
        "Return a loss for each action. The training loop takes the mean.": (
            lambda q, v, tau: expectile_loss(q, v, tau).mean()
        ),
    },
    "torch.where(condition, tau, 1 - tau) gives each action its weight.",
)


def _episode_ends() -> Bool[Tensor, "actions"]:
    return torch.cat([torch.rand(4) < 0.3, torch.tensor([True])])


Q_TARGETS = Exercise(
    q_targets,
    lambda: (torch.randn(5), torch.randn(5, requires_grad=True), _episode_ends(), between(0.5, 0.95)),
    {
        "This is V of the state before the action. The target needs V of the next state.": (
            lambda r, v, is_last, gamma: r + gamma * v.detach() * ~is_last
        ),
        "After an episode's last action, this reads V from the next episode. Nothing follows the end: use 0.": (
            lambda r, v, is_last, gamma: r + gamma * v.detach().roll(-1)
        ),
        "This shifts the wrong way, to V of the previous state.": (
            lambda r, v, is_last, gamma: r + gamma * v.detach().roll(1) * ~is_last
        ),
        "The discount gamma is missing.": lambda r, v, is_last, gamma: q_targets(r, v, is_last, 1.0),
        "The values are right, but a target must stay put: the Q loss would drag V along. Detach v.": (
            lambda r, v, is_last, gamma: r + gamma * v.roll(-1) * ~is_last
        ),
    },
    "v.roll(-1) puts v[i + 1] at place i. Then deal with the places where an episode ends.",
)


def steered_probabilities(
    logits: Float[Tensor, "rows vocab"], advantage: Float[Tensor, "rows vocab"], beta: float, temperature: float
) -> Float[Tensor, "rows vocab"]:
    """Return the language model's probabilities, tilted by the advantage."""
    return ((logits + beta * advantage) / temperature).softmax(1)


STEERED_PROBABILITIES = Exercise(
    steered_probabilities,
    lambda: (torch.randn(2, 4), torch.randn(2, 4), between(-2, 3), between(0.5, 1.5)),
    {
        "This steers toward low reward. Add the advantage.": lambda z, a, beta, t: steered_probabilities(
            z, a, -beta, t
        ),
        "The temperature should divide the advantage too.": lambda z, a, beta, t: (z / t + beta * a).softmax(1),
        "The temperature is missing.": lambda z, a, beta, t: steered_probabilities(z, a, beta, 1.0),
        "This adds the advantage to probabilities. Add it to their logarithms.": (
            lambda z, a, beta, t: steered_probabilities(z.softmax(1), a, beta, t)
        ),
    },
    "Logits are log π up to a constant in each row, which the softmax ignores.",
    make_extreme_case=lambda: (torch.randn(2, 4), 5 * torch.randn(2, 4), 20.0, 1.0),
)
