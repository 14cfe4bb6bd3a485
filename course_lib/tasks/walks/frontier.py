"""The KL-regularised objective on the walks: its exact gradient, its optima, and the frontier that they form."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from course_lib.core.episodes import Episodes
from course_lib.core.models import LanguageModel
from course_lib.tasks.walks import solver
from course_lib.tasks.walks.graph import GOAL, Graph
from course_lib.tasks.walks.language import network_policy
from course_lib.tasks.walks.solver import Policy


def start_prompts(graph: Graph) -> list[str]:
    """Return a prompt for each node but the goal."""
    return [str(node) for node in range(1, graph.n_nodes)]


@dataclass(frozen=True)
class Objective:
    """E[return] − kl_coef · KL(policy ‖ reference), for policies on `graph.histories`."""

    graph: Graph
    reference: Policy
    kl_coef: float

    @cached_property
    def optimum(self) -> Policy:
        # A coefficient of 0 is the limit of small ones.
        return solver.regularised_optimum(self.graph.histories, self.reference, max(self.kl_coef, 1e-3))[0]

    def kl_and_return(self, policy: Policy) -> tuple[float, float]:
        tree = self.graph.histories
        return solver.kl(tree, policy, self.reference), solver.mean_return(tree, policy)

    def of(self, policy: Policy) -> float:
        kl, mean_return = self.kl_and_return(policy)
        return mean_return - self.kl_coef * kl

    def gap_closed(self, policy: Policy) -> float:
        """Return 0 for the reference, and 1 for the optimum."""
        start = self.of(self.reference)
        return (self.of(policy) - start) / (self.of(self.optimum) - start)


def gap_closed(graph: Graph, model: LanguageModel, reference: LanguageModel, kl_coef: float) -> float:
    """Return how far `model` has come in E[return] − kl_coef · KL: 0 is the `reference`, and 1 the exact optimum."""
    return Objective(graph, network_policy(reference, graph), kl_coef).gap_closed(network_policy(model, graph))


def exact_gradient(graph: Graph, policy: Policy) -> Float[Tensor, "states nodes"]:
    """Return the gradient of the mean return, with respect to a table of logits that gives `policy`."""
    values = solver.policy_values(graph.states, policy)
    return solver.visits(graph.states, policy)[:, None] * policy * (values.q - values.v[:, None])


def estimated_gradient(
    graph: Graph, policy: Policy, walks: Episodes, weights: Float[Tensor, "batch time"]
) -> Float[Tensor, "states nodes"]:
    """Return the mean over `walks` of Σ weight · ∇ log π(action | state), for the same table."""
    logits = policy.log().requires_grad_()
    log_probs = logits.log_softmax(1)[graph.states_in(walks), walks.actions]
    return torch.autograd.grad((walks.at_actions(weights) * log_probs).sum() / len(walks), logits)[0]


class Point(NamedTuple):
    kl: float
    reward: float


class Frontier:
    """The most return that a policy can have at each KL from the random walker. `kls` and `rewards` trace it."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.reference = graph, solver.uniform_policy(graph.states)
        self.kl_coefs = np.geomspace(1000, 0.05, 300)
        optima = (solver.regularised_optimum(graph.states, self.reference, c)[0] for c in self.kl_coefs.tolist())
        self.kls, self.rewards = np.array([self.point(self.reference), *map(self.point, optima)]).T
        self.best = float(solver.optimal_values(graph.states).v[graph.states.starts].mean())
        self.range = self.best - self.rewards[0]

    def point(self, policy: Policy) -> Point:
        """Return the exact KL and mean return of a policy on the graph's states or on its histories."""
        states = self.graph.states if len(policy) == len(self.reference) else self.graph.histories
        return Point(solver.kl(states, policy, solver.uniform_policy(states)), solver.mean_return(states, policy))

    def gap(self, point: Point) -> float:
        """Return how far a point lies below the frontier, as a share of the range from the reference to the best."""
        return float((np.interp(point.kl, np.maximum.accumulate(self.kls), self.rewards) - point.reward) / self.range)

    def kl_coef_for(self, share: float) -> float:
        """Return the penalty whose optimum gains this share of the range."""
        return float(f"{np.interp(self.rewards[0] + share * self.range, self.rewards[1:], self.kl_coefs):.3g}")

    @cached_property
    def chances(self) -> Float[Tensor, "starts returns"]:
        """The reference's chance of each return from each start, the lowest return first."""
        states, rows = self.graph.states, []
        for start in range(1, self.graph.n_nodes):
            arrives = solver.visits(states, self.reference, start) * self.reference[:, GOAL]
            in_time = torch.stack([arrives[level].sum() for level in states.levels])
            rows.append(torch.cat([(1 - in_time.sum(0, keepdim=True)).clamp(min=0), in_time]))
        return torch.stack(rows)

    def best_of(self, n: int, chances_of_best: Callable[..., Tensor]) -> Point:
        """Return best-of-n's point. Walks of equal return keep their odds, so its KL is that of the returns alone."""
        chances = chances_of_best(self.chances, n)
        kl = torch.where((chances > 0) & (self.chances > 0), chances * (chances / self.chances).log(), 0.0).sum(1)
        return Point(float(kl.mean()), float((chances @ torch.arange(-self.graph.max_moves - 1.0, 0)).mean()))


def chances_of_best(chances: Float[Tensor, "prompts rewards"], n: int) -> Float[Tensor, "prompts rewards"]:
    """Return the chance of each reward being the highest of `n` draws. Rewards run from the lowest to the highest."""
    at_most = chances.cumsum(1) ** n
    return at_most.diff(dim=1, prepend=torch.zeros(len(chances), 1))
