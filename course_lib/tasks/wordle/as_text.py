"""Wordle as text, for a small transformer. A guess is one token, and so is its coloured row.

start tale tale:.G.G name name:.GGG game
"""

from collections.abc import Iterable

import torch
from jaxtyping import Float, Int
from torch import Tensor

from course_lib.core.episodes import Episodes
from course_lib.core.models import LanguageModel
from course_lib.policies.steering import ILQLPolicy
from course_lib.policies.text_policy import TextPolicy
from course_lib.tasks.small_models import TransformerConfig, small_transformer
from course_lib.tasks.wordle.best_play import Games, Player, Positions, Solver
from course_lib.tasks.wordle.rules import MAX_GUESSES, START


def wordle_transformer(solver: Solver, seed: int) -> LanguageModel:
    """Return an untrained model that may write only the listed words."""
    vocabulary = [START, *solver.words, *solver.colour_rows]
    allowed = torch.zeros(len(vocabulary), len(vocabulary), dtype=torch.bool)
    allowed[:, _guesses(solver)] = True
    model = small_transformer(vocabulary, 2 * MAX_GUESSES, TransformerConfig(n_layers=2, n_heads=2), seed, allowed)
    model.chat_format = "bare"
    return model


def as_episodes(solver: Solver, games: Iterable[Games]) -> Episodes:
    """Return the games as tokens. Only guesses are actions, and the note `state` has the solver's state before each."""
    secrets, guesses, states, _ = map(torch.cat, zip(*games, strict=True))
    is_played, is_right = guesses >= 0, guesses == secrets[:, None]
    tokens = _tokens(solver, solver.positions(guesses, secrets))[:, :-1]
    lengths = 2 * is_played.sum(1)
    by_turn = (is_played, is_right.float() - is_played.float(), states)
    action_mask, rewards, states = (torch.stack([one, torch.zeros_like(one)], 2).flatten(1)[:, :-1] for one in by_turn)
    tokens = tokens * (torch.arange(tokens.shape[1]) < lengths[:, None])
    return Episodes(tokens, lengths, action_mask, rewards, torch.ones(len(tokens), dtype=torch.bool), {"state": states})


def as_player(solver: Solver, policy: TextPolicy, beta: float = 0) -> Player:
    """Return the policy as a player for the solver, at temperature 1. `beta` steers an ILQL policy."""

    @torch.no_grad()
    def choose(positions: Positions) -> Float[Tensor, "games words"]:
        distinct, which = _tokens(solver, positions).unique(dim=0, return_inverse=True)
        hidden = _hidden(policy.model, distinct)
        scores = policy.model.logits(hidden, distinct[:, -1].to(hidden.device))
        if isinstance(policy, ILQLPolicy):
            scores = scores + beta * policy.advantage(hidden)
        return scores[:, _guesses(solver)].softmax(1).cpu()[which]

    return choose


@torch.no_grad()
def learned_q(solver: Solver, policy: ILQLPolicy, positions: Positions) -> Float[Tensor, "games words"]:
    hidden = _hidden(policy.model, _tokens(solver, positions))
    return policy.heads.target_q(hidden, policy.model.embeddings)[:, _guesses(solver)].cpu()


def _guesses(solver: Solver) -> slice:
    return slice(1, 1 + len(solver.words))


def _tokens(solver: Solver, positions: Positions) -> Int[Tensor, "games time"]:
    turns = torch.stack([1 + positions.guesses, 1 + len(solver.words) + positions.rows], dim=2).flatten(1)
    return torch.nn.functional.pad(turns, (1, 0))


def _hidden(model: LanguageModel, tokens: Int[Tensor, "games time"]) -> Float[Tensor, "games width"]:
    return model.hidden(tokens.to(model.device), None)[:, -1]
