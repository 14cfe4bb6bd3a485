"""The one rollout: a model acts in many environments side by side, turn by turn, until each episode is over.

A prompt with a reward function is an environment of one turn.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from course_lib.core import fast, ranks
from course_lib.core.chat import continuations, openings, prompt_tokens
from course_lib.core.episodes import Episodes, Tokens, build_episodes, per_action
from course_lib.core.errors import WorkbookError, first_line
from course_lib.core.heads import Critic
from course_lib.core.messages import holds_messages
from course_lib.core.models import LanguageModel
from course_lib.core.rewards import Reward, scores_apart
from course_lib.core.sampler import Choices, Step, sample


class Environment(Protocol):
    def reset(self, **row: Any) -> str:
        """The first text that the agent reads."""

    def step(self, action: str) -> tuple[str, float, bool]:
        """The next text, the reward for this turn, and whether the episode is over."""


@torch.no_grad()
def rollout(
    model: LanguageModel,
    starts: Sequence[Any],
    reward: Reward | None = None,
    *,
    environment: Callable[[], Environment] | None = None,
    max_new_tokens: int | Sequence[int] = 20,
    max_turns: int = 8,
    reference: LanguageModel | None = None,
    critic: Critic | None = None,
    seed: int | Sequence[int] | None = None,
    batch_size: int | None = 32,
    exact: bool = True,
) -> Episodes:
    """An episode for each of `starts`, sampled from `model` itself, with no temperature and no top-k.

    `starts` are prompts, as texts, conversations or tokens, and `reward` scores their responses. Or they are dicts,
    each given to the `reset` of a new `environment()`. `max_new_tokens` limits a turn, for all episodes or for each.

    The notes hold each action's `log_prob`; with a `reference`, its `reference_log_prob`; and with a `critic`, the
    `value` before it. With no `seed`, one is drawn from torch. Processes share the work, and each gets all episodes.

    In 16 bits the sampler rounds otherwise than a training pass, so `log_prob` takes a pass more, unless not `exact`.
    """
    if isinstance(starts, str) or len(starts) == 0 or max_turns < 1:
        raise WorkbookError("A rollout needs a list of prompts, or of rows for its environment, and at least one turn.")
    if reward is not None and environment is not None:
        raise WorkbookError("An environment gives its own rewards. Give reward or environment, not both.")
    if not isinstance(critic, Critic | None):
        raise WorkbookError("critic must be a course_lib.core.heads.Critic. Apply a head of your own in forward.")
    world = _OneTurn(model, reward) if environment is None else _ManyTurns(model, environment)
    limits = torch.as_tensor(max_new_tokens).expand(len(starts))
    room = model.context - int(limits.max())  # the longest context that any turn still fits after
    seeds = np.atleast_1d(int(torch.randint(2**31, ())) if seed is None else seed).tolist()
    # Unless the sampler's numbers are those of a training pass, the first ratio of new to old would not be 1.
    trusts_sampler = fast.is_on() and (model.is_exact or not exact) and (critic is None or critic.trunk is None)

    def observe(step: Step, choices: Choices, taken: Int[Tensor, "rows"]) -> dict[str, Tensor]:
        if not trusts_sampler:
            return {}
        log_probs = step.log_probs(taken[:, None])[:, 0]
        return {"log_prob": log_probs} | ({} if critic is None else {"value": critic.head(step.hidden)})

    contexts, turns = dict(enumerate(world.reset(starts))), list[tuple[list[int], Episodes]]()
    while contexts and len(turns) < max_turns:
        rows, turn_seed = list(contexts), [*seeds, len(turns)] if turns else seeds
        written = sample(
            model, [*contexts.values()], max_new_tokens=int(limits[rows].max()), seed=turn_seed, observe=observe
        )
        written, replies = world.step(rows, _cut(model, written, limits[rows]))
        turns.append((rows, written))
        if all(reply is None for reply in replies):
            break
        contexts = {
            row: [*contexts[row], *response, *reply]
            for row, response, reply in zip(rows, written.responses, replies, strict=True)
            if reply is not None and len(contexts[row]) + len(response) + len(reply) <= room
        }

    episodes = _joined(turns, model.eos_id) if len(turns) > 1 else turns[0][1]
    if not trusts_sampler:
        episodes = episodes.with_notes(**_measured(model, critic, episodes, batch_size))
    if reference is not None:
        episodes = episodes.with_notes(reference_log_prob=reference.all_log_probs(episodes, batch_size))
    return episodes


class _OneTurn:
    def __init__(self, model: LanguageModel, reward: Reward | None) -> None:
        self.model, self.reward = model, reward

    def reset(self, prompts: Sequence[Any]) -> list[list[int]]:
        if any(isinstance(prompt, Mapping) for prompt in prompts):
            raise WorkbookError("Rows are for an environment. Give one, or give prompts.")
        are_words = [isinstance(one, str) or holds_messages(one) for one in prompts]
        encoded = iter(prompt_tokens(self.model, list(itertools.compress(prompts, are_words))))
        self.prompts = [next(encoded) if is_words else one for one, is_words in zip(prompts, are_words, strict=True)]
        return [list(prompt) or [self.model.eos_id] for prompt in self.prompts]

    def step(self, rows: list[int], written: Episodes) -> tuple[Episodes, list[Tokens | None]]:
        """The turns with their rewards, and the tokens of each reply: None where the episode is over."""
        if self.reward is not None:
            scores = scores_apart(self.reward, self.model, written, self.prompts)
            written = written.with_scores(scores.pop("reward"))
            written = written.with_notes(
                **{name: one[:, None].expand_as(written.rewards) for name, one in scores.items()}
            )
        return written, [None] * len(rows)


class _ManyTurns:
    """Each environment lives on one process."""

    def __init__(self, model: LanguageModel, make: Callable[[], Environment]) -> None:
        self.model, self.make, self.environments, self.turn = model, make, dict[int, Environment](), 0

    def reset(self, starts: Sequence[Mapping[str, Any]]) -> list[list[int]]:
        def begin(row: int) -> str:
            self.environments[row] = self.make()
            if not isinstance(text := self.environments[row].reset(**starts[row]), str):
                raise TypeError(f"reset must return a text, not {text!r:.60}")
            return text

        texts = self._each(begin, range(len(starts)))
        return [tokens or [self.model.eos_id] for tokens in self.model.encode_prompts(texts)]

    def step(self, rows: list[int], written: Episodes) -> tuple[Episodes, list[Tokens | None]]:
        actions = dict(zip(rows, continuations(self.model, written), strict=True))

        def act(row: int) -> tuple[str, float, bool]:
            match self.environments[row].step(actions[row]):
                case (str() as text, reward, is_over) if math.isfinite(reward):
                    return text, float(reward), bool(is_over)
                case other:
                    raise TypeError(
                        f"step must return a text, a finite reward and whether it is over, not {other!r:.60}"
                    )

        self.turn += 1
        texts, rewards, are_over = zip(*self._each(act, rows), strict=True)
        replies = [
            None if is_over else reply for reply, is_over in zip(self.model.encode(texts), are_over, strict=True)
        ]
        return replace(written.with_scores(rewards), ended=torch.tensor(are_over)), list(replies)

    def _each(self, call: Callable[[int], Any], rows: Sequence[int]) -> list[Any]:
        mine = {}
        with ranks.own_randomness():
            for row in (row for row in rows if row % ranks.count() == ranks.index()):
                try:
                    mine[row] = call(row)
                except Exception as error:  # a user's environment may raise anything
                    where = f"at turn {self.turn}" if self.turn else "at its start"
                    cause = f"{type(error).__name__}: {first_line(error)}"
                    raise WorkbookError(f"The environment of episode {row} failed {where}. {cause}") from error
        results = {row: result for theirs in ranks.gather(mine) for row, result in theirs.items()}
        return [results[row] for row in rows]


def _cut(model: LanguageModel, written: Episodes, limits: Int[Tensor, "batch"]) -> Episodes:
    if (written.action_mask.sum(1) <= limits).all():
        return written
    responses = [response[:limit] for response, limit in zip(written.responses, limits.tolist(), strict=True)]
    cut = build_episodes(openings(written, len(written)), responses, model.eos_id, stop_ids=model.stop_ids)
    mask = cut.action_mask
    return cut.with_notes(**{name: note[:, : mask.shape[1]] * mask for name, note in written.notes.items()})


def _joined(turns: list[tuple[list[int], Episodes]], eos_id: int) -> Episodes:
    """A later turn has the earlier ones as its prompt, so their actions already lie in the right places."""
    first, width = turns[0][1], max(turn.tokens.shape[1] for _, turn in turns)
    tokens, lengths, ended = torch.full((len(first), width), eos_id), first.lengths.clone(), first.ended.clone()
    columns: dict[str, Tensor] = {}
    for rows, turn in turns:
        tokens[rows, : turn.tokens.shape[1]], lengths[rows], ended[rows] = turn.tokens, turn.lengths, turn.ended
        for name, values in {"mask": turn.action_mask, "rewards": turn.rewards, **turn.notes}.items():
            columns.setdefault(name, values.new_zeros(len(first), width - 1))[rows, : values.shape[1]] += values
    return Episodes(tokens, lengths, columns.pop("mask"), columns.pop("rewards"), ended, columns)


def _measured(model: LanguageModel, critic: Critic | None, episodes: Episodes, size: int | None) -> dict[str, Tensor]:
    def measure(batch: Episodes) -> Float[Tensor, "actions notes"]:
        states = model.states(batch)
        values = [] if critic is None else [critic(batch, states)]
        return torch.stack([model.log_probs(batch, states), *values], dim=1)

    notes = per_action(measure, episodes, size, model.reading_order(episodes))
    return dict(zip(("log_prob", "value"), notes.unbind(2), strict=False))
