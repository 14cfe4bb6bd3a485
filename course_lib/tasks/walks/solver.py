"""Exact answers, by working back from the last move.

Each function takes `graph.states`, or `graph.histories` for a policy that looks at the whole walk, as a network does.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from course_lib.core.episodes import Episodes
from course_lib.tasks.walks.graph import END, Graph, States

Policy = Float[Tensor, "states nodes"]  # the probability of each move in each state
Summary = Callable[[Float[Tensor, "some nodes"], Int[Tensor, "some"]], Float[Tensor, "some"]]


class Values(NamedTuple):
    v: Float[Tensor, "states"]
    q: Float[Tensor, "states nodes"]  # meaningless for illegal moves


def backup(states: States, summary: Summary, gamma: float = 1.0, reward: Tensor | None = None) -> Values:
    """Return V and Q. Q is a move's reward plus V of where it leads, and V is a `summary` of a state's Qs."""
    reward = states.reward if reward is None else reward
    v, q = torch.zeros(len(states) + 1), torch.zeros(states.legal.shape)  # v[END], the extra entry, stays 0
    for rows in states.levels:
        q[rows] = reward[rows] + gamma * v[states.next[rows]]
        v[rows] = summary(q[rows], rows)
    return Values(v[:END], q)


def policy_values(states: States, policy: Policy, gamma: float = 1.0, reward: Tensor | None = None) -> Values:
    """Return the values of following `policy`."""
    return backup(states, lambda q, rows: (policy[rows] * q).sum(1), gamma, reward)


def best_value(q: Float[Tensor, "states nodes"], legal: Bool[Tensor, "states nodes"]) -> Float[Tensor, "states"]:
    """Return the highest Q among each state's legal moves."""
    return q.masked_fill(~legal, -torch.inf).amax(1)


def optimal_values(states: States, gamma: float = 1.0) -> Values:
    """Return the values of always making the best move."""
    return backup(states, lambda q, rows: best_value(q, states.legal[rows]), gamma)


def expectile(
    values: Float[Tensor, "*rows n"], weights: Float[Tensor, "*rows n"], tau: float
) -> Float[Tensor, "*rows"]:
    """Return the point at which the values above, weighted τ, balance the values below, weighted 1 − τ."""
    low, high = values.amin(-1, keepdim=True), values.amax(-1, keepdim=True)
    for _ in range(30):  # bisection
        middle = (low + high) / 2
        gap = values - middle
        too_low = (weights * torch.where(gap > 0, tau, 1 - tau) * gap).sum(-1, keepdim=True) > 0
        low, high = torch.where(too_low, middle, low), torch.where(too_low, high, middle)
    return low[..., 0]


def expectile_values(states: States, behaviour: Policy, tau: float, gamma: float = 1.0) -> Values:
    """Return the values that implicit Q-learning converges to, on unlimited data from `behaviour`."""
    return backup(states, lambda q, rows: expectile(q, behaviour[rows], tau), gamma)


def regularised_optimum(
    states: States, reference: Policy, kl_coef: float, reward: Tensor | None = None
) -> tuple[Policy, Values]:
    """Return the policy that maximises E[return] − kl_coef · KL(policy ‖ reference), and that objective's values."""
    log_reference = reference.log()
    values = backup(states, lambda q, rows: kl_coef * (log_reference[rows] + q / kl_coef).logsumexp(1), reward=reward)
    return (log_reference + values.q / kl_coef).softmax(1), values


def tempered_policy(states: States, policy: Policy, temperature: float) -> Policy:
    """Return the policy under which a whole walk x has probability proportional to p(x)^(1/temperature)."""
    log_p = torch.where(policy > 0, policy.log(), 0.0)
    return regularised_optimum(states, policy, 1.0, reward=(1 / temperature - 1) * log_p)[0]


def kl(states: States, policy: Policy, reference: Policy) -> float:
    """Return KL(policy ‖ reference) of whole walks, in nats, averaged over the starts."""
    log_ratio = torch.where(policy > 0, policy.log() - reference.log(), 0.0)
    chance = visits(states, policy)
    return float((chance * (policy * log_ratio).sum(1))[chance > 0].sum())


def visits(states: States, policy: Policy, start: int | None = None) -> Float[Tensor, "states"]:
    """Return the chance of passing through each state, from the node `start` or from a random one."""
    chance = torch.zeros(len(states) + 1)
    first = states.starts if start is None else states.starts[states.node[states.starts] == start]
    chance[first] = 1 / len(first)
    for rows in reversed(states.levels):
        chance.index_put_((states.next[rows],), chance[rows, None] * policy[rows], accumulate=True)
    return chance[:END]


def mean_return(states: States, policy: Policy) -> float:
    """Return the policy's expected return, averaged over the starts."""
    return float(policy_values(states, policy).v[states.starts].mean())


def optimality(states: States, policy: Policy) -> float:
    """Return 1 for a policy that always takes a shortest path, and 0 for one that never arrives."""
    worst_cost = len(states.levels) + 1
    best_return = float(optimal_values(states).v[states.starts].mean())
    return (worst_cost + mean_return(states, policy)) / (worst_cost + best_return)


def uniform_policy(states: States) -> Policy:
    """Return the random walker, who takes each way out with equal chance."""
    return states.legal / states.legal.sum(1, keepdim=True)


def moves_made(states: States, policy: Policy) -> Float[Tensor, "nodes nodes"]:
    """Return the share of the policy's moves from each node that go to each other."""
    n_nodes = policy.shape[1]
    flow = torch.zeros(n_nodes, n_nodes).index_add_(0, states.node, visits(states, policy)[:, None] * policy)
    return flow / flow.sum(1, keepdim=True).clamp(min=1e-12)


def greedy_policy(states: States, q: Float[Tensor, "states nodes"]) -> Policy:
    """Return the policy that takes the legal move of highest Q, and breaks ties at random."""
    q = q.masked_fill(~states.legal, -torch.inf)
    best = (q == q.amax(1, keepdim=True)) & states.legal  # every Q may be −∞, in a state with no data
    return best / best.sum(1, keepdim=True)


def counted_policy(graph: Graph, episodes: Episodes) -> Policy:
    """Return a clone made by counting these walks' moves at each node. Where they never came, it moves at random."""
    counts = torch.zeros(graph.edges.shape)
    counts.index_put_((episodes.previous, episodes.actions), torch.tensor(1.0), accumulate=True)
    counts = torch.where(counts.any(1, keepdim=True), counts, graph.edges.float())
    return (counts / counts.sum(1, keepdim=True))[graph.states.node]
