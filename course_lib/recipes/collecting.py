"""`collect`: games in an environment, as a table to learn from."""

import json
import warnings
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import datasets
import torch

from course_lib.core.environments import MAX_TURNS, LiveEpisode, MakeEnvironment, Start, check_environment, cuts
from course_lib.core.errors import WorkbookError, first_line
from course_lib.core.messages import Message
from course_lib.core.seeding import seeded
from course_lib.core.turns import n_cut_turns, play, transcript_episodes
from course_lib.data.tables import read_starts, with_encoding
from course_lib.policies.loading import ModelSource, playing_policy
from course_lib.runtime.config import Count, Whole, parse

Player = Callable[[list[Message]], str]


def collect(
    policy: ModelSource | Player,
    environment: MakeEnvironment,
    data: Any,
    *,
    max_turns: int = MAX_TURNS,
    seed: int = 0,
    encoding: str | None = None,
    **sampling: Any,
) -> datasets.Dataset:
    """Play an episode from each row of `data`. Return `messages` and `rewards`, which `train_ilql` and `train_bc` take.

    `policy` is a policy, a model, the name or folder of either, or a function from the messages so far to the next
    action. `rewards` has a number for each of the agent's turns. `sampling` is as for the policy's `generate`.
    """
    check_environment(environment)
    max_turns, seed = parse(max_turns, Count, "max_turns"), parse(seed, Whole, "seed")
    starts = read_starts(with_encoding(data, encoding))
    if callable(policy) and not isinstance(policy, torch.nn.Module):
        if sampling:
            raise WorkbookError(f"{next(iter(sampling))}= would have no effect, since the policy is a function.")
        games = [_play_alone(policy, environment, start, max_turns, seed, row) for row, start in enumerate(starts)]
        outcomes = [(game.messages, game.rewards, game.is_over) for game in games]
    else:
        own = playing_policy(policy)
        limits = [own.sampling.updated(sampling).max_new_tokens] * len(starts)
        write = partial(own.continued, **sampling, seed=seed)
        played = play(own.model, write, environment, starts, limits, max_turns, [seed], "Playing")
        if n_cut := n_cut_turns(own.model, transcript_episodes(own.model, played)):
            cause = f"{n_cut} of the agent's turns were cut at {limits[0]} tokens"
            warnings.warn(f"{cause}, and played as they stood. max_new_tokens allows more.", stacklevel=2)
        outcomes = [(one.messages, one.rewards, one.ended) for one in played]

    messages, rewards, ended = zip(*outcomes, strict=True)
    for name, count in cuts([start.where for start in starts], list(map(len, rewards)), ended, max_turns):
        warnings.warn(f"{name.capitalize()}: {count}. They are kept, with their rewards so far.", stacklevel=2)
    options = [json.dumps(start.options) for start in starts]  # so that training writes the turns alike
    more = {"chat_template_kwargs": options} if any(start.options for start in starts) else {}
    return datasets.Dataset.from_dict({"messages": list(messages), "rewards": list(rewards), **more})


def _play_alone(
    player: Player, environment: MakeEnvironment, start: Start, max_turns: int, seed: int, row: int
) -> LiveEpisode:
    game = LiveEpisode(environment, start, [seed, row])
    with seeded(seed, row):
        while not game.is_over and (turn := len(game.rewards) + 1) <= max_turns:
            try:
                if not isinstance(action := player(deepcopy(game.messages)), str):
                    raise TypeError(f"it must return a text, not {action!r:.60}")
            except Exception as error:  # a user's function may raise anything
                cause = f"{type(error).__name__}: {first_line(error)}"
                raise WorkbookError(f"{start.where}: the policy failed at turn {turn}. {cause}") from error
            game.step(action)
    return game
