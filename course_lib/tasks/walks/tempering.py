"""Temperature on the walks: a walker with habits, and exactly what weighted cloning of its walks would learn."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from course_lib.core.episodes import length_mask
from course_lib.methods.lhts import LHTSConfig, centred_suffixes, importance_weights
from course_lib.tasks.walks import solver
from course_lib.tasks.walks.graph import END, Graph
from course_lib.tasks.walks.solver import Policy


def uneven_chances(graph: Graph, seed: int) -> Float[Tensor, "nodes nodes"]:
    """Return a random chance for each edge. With equal ones, per-token temperature would change nothing."""
    liking = graph.edges * torch.from_numpy(np.random.default_rng([seed, 2]).uniform(0.2, 1, graph.edges.shape)).float()
    return liking / liking.sum(1, keepdim=True)


def per_token_temperature(policy: Float[Tensor, "states tokens"], temperature: float) -> Float[Tensor, "states tokens"]:
    """Return the policy with each state's probabilities raised to the power 1/T, and normalised."""
    sharpened = policy ** (1 / temperature)
    return sharpened / sharpened.sum(1, keepdim=True)


@dataclass(frozen=True)
class AllWalks:
    """Every finished walk on a graph, and its probability under `scorer`, a policy on `graph.histories`."""

    graph: Graph
    scorer: Policy

    @cached_property
    def moves(self) -> tuple[Int[Tensor, "walks time"], Int[Tensor, "walks time"], Bool[Tensor, "walks time"]]:
        """The history that each move is made from, where it goes, and a mask of the real moves."""
        tree = self.graph.histories
        last, to = (tree.legal & (tree.next == END)).nonzero().T
        lengths = self.graph.max_moves + 1 - tree.moves_left[last]
        actions = tree.tokens[last].roll(-1, dims=1).scatter(1, lengths[:, None] - 1, to[:, None])
        path = [tree.starts[tree.tokens[last, 0] - 1]]
        for move in actions.T[:-1]:
            path.append(tree.next[path[-1], move])
        mask = length_mask(lengths)
        return torch.stack(path, dim=1)[:, : mask.shape[1]], actions[:, : mask.shape[1]], mask

    def log_probs(self, policy: Policy) -> Float[Tensor, "walks time"]:
        histories, actions, mask = self.moves
        return torch.where(mask, policy[histories, actions].log(), 0.0)

    def probabilities(self, policy: Policy) -> Float[Tensor, "walks"]:
        """Return the probability of each walk, given its start."""
        return self.log_probs(policy).sum(1).exp()

    @cached_property
    def starts(self) -> Int[Tensor, "walks"]:
        return self.graph.histories.node[self.moves[0][:, 0]]

    def kl_from_target(self, policy: Policy, temperature: float) -> float:
        """Return KL(p^(1/T), normalised for each start ‖ policy), averaged over the starts."""
        tree = self.graph.histories
        return solver.kl(tree, solver.tempered_policy(tree, self.scorer, temperature), policy)

    def limit(self, config: LHTSConfig) -> tuple[Policy, float]:
        """Return what the paper's form learns from endless samples, with no KL term; and its effective sample size."""
        histories, actions, mask = self.moves
        chances = mask * self.probabilities(self.scorer)[:, None]

        def exact_mean(values: Tensor, _: Tensor) -> Tensor:
            return (chances * values).sum(0) / chances.sum(0)

        centred = centred_suffixes(self.log_probs(self.scorer), mask, config.horizon, config.baseline, exact_mean)
        weights, chance = importance_weights(centred[mask].double(), config.temperature, config.clip), chances[mask]
        counts = torch.zeros_like(self.scorer, dtype=torch.float64)
        counts.index_put_((histories[mask], actions[mask]), chance * weights, accumulate=True)
        share = (chance * weights).sum() ** 2 / (chance * weights**2).sum() / chance.sum()
        return (counts / counts.sum(1, keepdim=True)).float(), float(share)
