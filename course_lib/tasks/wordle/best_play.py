"""The best play, by dynamic programming; and many games at once, with any player's return measured against it.

A state is the set of possible words, with the number of guesses left. Words, sets and states are numbered.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from course_lib.core.errors import WorkbookError
from course_lib.core.sampler import draw
from course_lib.tasks.wordle.rules import MAX_GUESSES, coloured_row

GOOD_ENOUGH = 0.15  # of a guess


class Positions(NamedTuple):
    """What a player may know of some games that have all had as many turns."""

    guesses: Int[Tensor, "games turns"]
    rows: Int[Tensor, "games turns"]  # of colours
    sets: Int[Tensor, "games"]
    states: Int[Tensor, "games"]


Player = Callable[[Positions], Float[Tensor, "games words"]]  # the probability of each guess


class Games(NamedTuple):
    secrets: Int[Tensor, "games"]
    guesses: Int[Tensor, "games 6"]  # −1 after the end
    states: Int[Tensor, "games 6"]  # before each guess
    regrets: Float[Tensor, "games 6"]  # V* less the mean Q* of the player's choice, at each position that it met


def optimal_q(
    possible: Bool[Tensor, "sets words"], v_after: Float[Tensor, "sets guesses secrets"]
) -> Float[Tensor, "sets guesses"]:
    """Return Q* of each guess, given V* of the state that it leaves for each secret."""
    chances = possible / possible.sum(1, keepdim=True)
    is_wrong = 1 - torch.eye(possible.shape[1])
    outcomes = is_wrong * (-1 + v_after)
    return (outcomes * chances[:, None]).sum(2)


class Solver:
    """Solve Wordle on these words. `q` holds Q* of each state and guess, and `optimum` is the best mean return."""

    def __init__(self, words: Sequence[str]) -> None:
        if len(words) > 62:
            raise WorkbookError(f"The solver takes at most 62 words, which fit in an integer's bits, not {len(words)}.")
        self.words = list(words)
        self.colour_rows = sorted({coloured_row(guess, secret) for guess in words for secret in words})
        self.row_of = torch.tensor([[self.colour_rows.index(coloured_row(g, s)) for s in words] for g in words])
        self.possible, self.after = _reachable_sets(self.row_of)
        v, by_turn = torch.zeros(len(self.possible)), list[Tensor]()
        for _ in range(MAX_GUESSES):  # backward from the last guess
            by_turn.insert(0, optimal_q(self.possible, v[self.after]))
            v = by_turn[0].amax(1)
        self.q, self.optimum = torch.cat(by_turn), float(v[0])

    def positions(self, guesses: Int[Tensor, "games turns"], secrets: Int[Tensor, "games"]) -> Positions:
        sets = torch.zeros_like(secrets)
        for column in guesses.T:
            sets = self.after[sets, column, secrets]
        states = guesses.shape[1] * len(self.possible) + sets
        return Positions(guesses, self.row_of[guesses, secrets[:, None]], sets, states)

    def q_at(self, positions: Positions) -> Float[Tensor, "games words"]:
        return self.q[positions.states]

    def play(self, player: Player, n_games: int, seed: int | Sequence[int]) -> Games:
        """Return the games of this player. The secrets take turns."""
        secrets = torch.arange(n_games) % len(self.words)
        guesses, regrets = torch.full((n_games, MAX_GUESSES), -1), torch.zeros(n_games, MAX_GUESSES)
        uniforms = torch.tensor(1 - np.random.default_rng(seed).random(guesses.shape), dtype=torch.float32)
        states, going = torch.zeros_like(guesses), torch.arange(n_games)
        for turn in range(MAX_GUESSES):
            positions = self.positions(guesses[going, :turn], secrets[going])
            probs, q = player(positions), self.q_at(positions)
            states[going, turn] = positions.states
            regrets[going, turn] = (probs * (q.amax(1, keepdim=True) - q)).sum(1)
            guesses[going, turn] = draw(probs, uniforms[going, turn])
            if len(going := going[guesses[going, turn] != secrets[going]]) == 0:
                break
        return Games(secrets, guesses, states, regrets)

    def expert(self, positions: Positions, tolerance: float = 1e-5) -> Float[Tensor, "games words"]:
        """Choose any guess whose Q* is within `tolerance` of the best."""
        q = self.q_at(positions)
        return F.normalize((q > q.amax(1, keepdim=True) - tolerance).float(), p=1)

    def casual(self, positions: Positions) -> Float[Tensor, "games words"]:
        """Choose a word that is still possible half the time, and otherwise any word."""
        return F.normalize(self.possible[positions.sets].float(), p=1) / 2 + 1 / (2 * len(self.words))

    def repeater(self, positions: Positions) -> Float[Tensor, "games words"]:
        """Make two good guesses, and then only repeat them."""
        if positions.guesses.shape[1] < 2:
            return self.expert(positions, GOOD_ENOUGH)
        return F.one_hot(positions.guesses[:, :2], len(self.words)).float().mean(1)


def _reachable_sets(
    row_of: Int[Tensor, "guesses secrets"],
) -> tuple[Bool[Tensor, "sets words"], Int[Tensor, "sets guesses secrets"]]:
    """Return the sets that can arise, the whole list first, and the set that each guess leaves for each secret."""
    bits = 2 ** torch.arange(len(row_of))
    look_alike = ((row_of[:, :, None] == row_of[:, None, :]) * bits).sum(2).flatten().tolist()
    sets = [int(bits.sum())]  # each is an integer with a bit for each word
    numbers, after = {sets[0]: 0}, []
    for one in sets:
        for smaller in (one & alike or one for alike in look_alike):  # a secret that is not possible changes nothing
            if smaller not in numbers:
                numbers[smaller] = len(sets)
                sets.append(smaller)
            after.append(numbers[smaller])
    return torch.tensor(sets)[:, None] & bits > 0, torch.tensor(after).view(len(sets), *row_of.shape)
