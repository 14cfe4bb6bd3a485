"""The graph, its rules, and its states (after Chen et al. 2021)."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from course_lib.core.episodes import Episodes, build_episodes
from course_lib.core.errors import WorkbookError

GOAL = 0  # the node that ends a walk; as a token, it is EOS
END = -1  # in place of a next state, when the walk is over

Walk = list[int]


@dataclass(frozen=True)
class States:
    """Decision points, and what each move does. Moves are named by the node that they lead to."""

    node: Int[Tensor, "states"]
    moves_left: Int[Tensor, "states"]
    legal: Bool[Tensor, "states nodes"]
    reward: Float[Tensor, "states nodes"]
    next: Int[Tensor, "states nodes"]  # END after the last move, and for illegal ones

    def __len__(self) -> int:
        return len(self.node)

    @cached_property
    def levels(self) -> list[Int[Tensor, "some"]]:
        """The states with one move left, then those with two, and so on."""
        return [(self.moves_left == left).nonzero()[:, 0] for left in self.moves_left.unique()]

    @property
    def starts(self) -> Int[Tensor, "starts"]:
        return self.levels[-1]


@dataclass(frozen=True)
class Histories(States):
    """A state for every unfinished walk: all that a language model can tell apart."""

    tokens: Int[Tensor, "states time"]  # the walk so far, padded with GOAL
    state: Int[Tensor, "states"]  # its row in `Graph.states`


@dataclass(frozen=True)
class Graph:
    """A directed graph, on which a walk ends at node 0. A move costs 1, and a last one that misses it costs 2."""

    edges: Bool[Tensor, "nodes nodes"]
    max_moves: int = 9

    def __post_init__(self) -> None:
        if not self.edges.any(1).all():
            raise WorkbookError(f"Node {int(self.edges.any(1).int().argmin())} has no way out. Give it an edge.")

    @property
    def n_nodes(self) -> int:
        return len(self.edges)

    def reward(self, moves_left: Int[Tensor, "*shape"], to: Int[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        return -1.0 - ((moves_left == 1) & (to != GOAL)).float()

    def state_of(self, node: Tensor | int, moves_left: Tensor | int) -> Int[Tensor, "*shape"]:
        """Return the row of `states` for standing at a node, which is not the goal, with so many moves left."""
        return torch.as_tensor((moves_left - 1) * (self.n_nodes - 1) + node - 1)

    @cached_property
    def states(self) -> States:
        """One state for each node and number of moves left. The rest of a walk's past changes nothing."""
        moves_left, node = torch.cartesian_prod(torch.arange(1, self.max_moves + 1), torch.arange(1, self.n_nodes)).T
        to, left = torch.arange(self.n_nodes), moves_left[:, None]
        goes_on = self.edges[node] & (to != GOAL) & (left > 1)
        following = torch.where(goes_on, self.state_of(to, left - 1), END)
        return States(node, moves_left, self.edges[node], self.reward(left, to), following)

    @cached_property
    def histories(self) -> Histories:
        """`states` unrolled into the tree of all walks, shortest first."""
        flat = self.states
        state = flat.starts
        tokens = torch.full((len(state), self.max_moves), GOAL)
        tokens[:, 0] = flat.node[state]
        levels, count = [], 0
        for depth in range(1, self.max_moves + 1):
            count += len(state)
            parent, to = (flat.next[state] != END).nonzero().T
            following = torch.full((len(state), self.n_nodes), END)
            following[parent, to] = count + torch.arange(len(to))
            levels.append((state, tokens, following))
            state, tokens = flat.next[state[parent], to], tokens[parent]
            tokens[:, depth : depth + 1] = to[:, None]
        state, tokens, following = (torch.cat(parts) for parts in zip(*levels, strict=True))
        return Histories(
            flat.node[state], flat.moves_left[state], flat.legal[state], flat.reward[state], following, tokens, state
        )

    @cached_property
    def distances(self) -> Float[Tensor, "nodes"]:
        """The fewest moves from each node to the goal, or infinity."""
        distances = torch.where(torch.arange(self.n_nodes) == GOAL, 0, torch.inf)
        for _ in range(self.n_nodes):
            distances = distances.minimum(1 + torch.where(self.edges, distances, torch.inf).amin(1))
        return distances

    def shortest_walk(self, start: int) -> Walk:
        """Return the nodes of a shortest walk from `start` to the goal."""
        walk = [start]
        while 0 < self.distances[walk[-1]] < torch.inf:
            walk.append(int(self.distances.where(self.edges[walk[-1]], torch.inf).argmin()))
        return walk

    def move_chances(self, wrong_odds: float) -> Float[Tensor, "nodes nodes"]:
        """Return a walker's chances, if a move that leads no nearer the goal is `wrong_odds` times as tempting."""
        odds = self.edges * torch.where(self.distances < self.distances[:, None], 1.0, wrong_odds)
        return odds / odds.sum(1, keepdim=True)

    def random_walks(
        self, n_walks: int, seed: int = 0, chances: Float[Tensor, "nodes nodes"] | None = None
    ) -> Episodes:
        """Return walks from random starts, which take each way out with equal chance, or with these `chances`."""
        generator = np.random.default_rng([seed, 1])
        ways_out = [row.nonzero()[:, 0].tolist() for row in self.edges]
        table = None if chances is None else chances.numpy()
        walks = [[start] for start in generator.integers(1, self.n_nodes, n_walks).tolist()]
        for walk in walks:
            while walk[-1] != GOAL and len(walk) <= self.max_moves:
                ways = ways_out[walk[-1]]
                walk.append(int(generator.choice(ways, p=None if table is None else table[walk[-1], ways])))
        return self.episodes(walks)

    def episodes(self, walks: list[Walk]) -> Episodes:
        """Return finished walks as episodes: the start is the prompt, and each move an action with its own reward."""
        edges = self.edges.tolist()  # a list is far quicker to index
        for walk in walks:
            finished = len(walk) == self.max_moves + 1 or (walk[-1] == GOAL and len(walk) <= self.max_moves)
            if not finished or GOAL in walk[:-1] or not all(edges[a][b] for a, b in pairwise(walk)):
                raise WorkbookError(f"{walk} is not a walk along edges that stops at the goal or at the limit.")
        blank = build_episodes([walk[:1] for walk in walks], [walk[1:] for walk in walks], eos_id=GOAL)
        rewards = self.reward(self._moves_left(blank), blank.tokens[:, 1:]) * blank.action_mask
        return Episodes(blank.tokens, blank.lengths, blank.action_mask, rewards, blank.ended)

    def returns_of(self, sentences: list[str]) -> Float[Tensor, "batch"]:
        """Return the score of each finished walk, given as text. This is the task's reward function."""
        return self.episodes([[int(node) for node in sentence.split()] for sentence in sentences]).returns

    def states_in(self, episodes: Episodes) -> Int[Tensor, "actions"]:
        """Return the row of `states` in which each action was taken."""
        return episodes.at_actions(self.state_of(episodes.tokens[:, :-1], self._moves_left(episodes)))

    def _moves_left(self, episodes: Episodes) -> Int[Tensor, "time-1"]:
        return self.max_moves - torch.arange(episodes.action_mask.shape[1])


def best_episodes(episodes: Episodes, share: float) -> Episodes:
    """Return the `share` of the episodes that scored highest, and at least one."""
    order = episodes.returns.argsort(descending=True, stable=True)
    return episodes[order[: max(1, round(share * len(episodes)))]]


def graph_from_edges(edges: list[tuple[int, int]], max_moves: int = 9) -> Graph:
    """Return the graph with these (from, to) edges. Node 0 is the goal."""
    n_nodes = max(map(max, edges)) + 1
    matrix = torch.zeros(n_nodes, n_nodes, dtype=torch.bool)
    for edge in [*edges, (GOAL, GOAL)]:
        matrix[edge] = True
    return Graph(matrix, max_moves)


def random_graph(seed: int, n_nodes: int = 20, edge_probability: float = 0.1, max_moves: int = 9) -> Graph:
    """Return a random graph, drawn again until most nodes can reach the goal in time."""
    generator = np.random.default_rng([seed, 0])
    while True:
        edges = np.zeros((n_nodes, n_nodes), dtype=bool)
        edges[GOAL, GOAL] = True  # never taken; it keeps the goal's row of next-token scores finite
        for node in range(1, n_nodes):
            while not edges[node].any():
                edges[node] = (generator.random(n_nodes) < edge_probability) & (np.arange(n_nodes) != node)
        reaches_goal = np.linalg.matrix_power(edges, max_moves)[1:, GOAL]
        if reaches_goal.mean() > 0.5:
            return Graph(torch.from_numpy(edges), max_moves)
