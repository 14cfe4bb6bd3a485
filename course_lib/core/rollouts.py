"""The one rollout: a model writes episodes, which come back with their rewards and what training needs to know.

A prompt with a reward function is an environment of one turn, whose episodes are all scored at once.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from course_lib.core import fast
from course_lib.core.chat import openings, prompt_tokens
from course_lib.core.environments import MAX_TURNS, MakeEnvironment, as_starts, check_environment
from course_lib.core.episodes import Episodes, build_episodes, per_action
from course_lib.core.errors import WorkbookError
from course_lib.core.heads import Critic
from course_lib.core.messages import holds_messages
from course_lib.core.models import LanguageModel
from course_lib.core.rewards import Reward, scores_apart
from course_lib.core.sampler import Choices, Step, sample
from course_lib.core.turns import play, transcript_episodes


@torch.no_grad()
def rollout(
    model: LanguageModel,
    starts: Sequence[Any],
    reward: Reward | None = None,
    *,
    environment: MakeEnvironment | None = None,
    max_new_tokens: int | Sequence[int] = 20,
    max_turns: int = MAX_TURNS,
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
    `value` before it; and in an environment, its `turn`. With no `seed`, one is drawn from torch. Processes share the
    work, and each gets all episodes.

    In 16 bits the sampler rounds otherwise than a training pass, so `log_prob` takes a pass more, unless not `exact`.
    """
    if isinstance(starts, str) or len(starts) == 0 or max_turns < 1:
        raise WorkbookError("A rollout needs a list of prompts, or of rows for its environment, and at least one turn.")
    if reward is not None and environment is not None:
        raise WorkbookError("An environment gives its own rewards. Give reward or environment, not both.")
    if not isinstance(critic, Critic | None):
        raise WorkbookError("critic must be a course_lib.core.heads.Critic. Apply a head of your own in forward.")
    limits = torch.as_tensor(max_new_tokens).expand(len(starts))
    seeds = np.atleast_1d(int(torch.randint(2**31, ())) if seed is None else seed).tolist()
    # Unless the sampler's numbers are those of a training pass, the first ratio of new to old would not be 1.
    trusts_sampler = fast.is_on() and (model.is_exact or not exact) and (critic is None or critic.trunk is None)

    def observe(step: Step, choices: Choices, taken: Int[Tensor, "rows"]) -> dict[str, Tensor]:
        if not trusts_sampler:
            return {}
        log_probs = step.log_probs(taken[:, None])[:, 0]
        return {"log_prob": log_probs} | ({} if critic is None else {"value": critic.head(step.hidden)})

    write = partial(sample, model, max_new_tokens=int(limits.max()), seed=seeds, observe=observe)
    if environment is None:
        episodes = _one_turn(model, write, reward, starts, limits)
    else:
        check_environment(environment)
        played = play(model, write, environment, as_starts(starts), limits.tolist(), max_turns, seeds)
        episodes = transcript_episodes(model, played)

    if not trusts_sampler:
        episodes = episodes.with_notes(**_measured(model, critic, episodes, batch_size))
    if reference is not None:
        episodes = episodes.with_notes(reference_log_prob=reference.all_log_probs(episodes, batch_size))
    return episodes


def _one_turn(
    model: LanguageModel,
    write: Callable[[list[Any]], Episodes],
    reward: Reward | None,
    starts: Sequence[Any],
    limits: Int[Tensor, "batch"],
) -> Episodes:
    if any(isinstance(start, Mapping) for start in starts):
        raise WorkbookError("Rows are for an environment. Give one, or give prompts.")
    are_words = [isinstance(one, str) or holds_messages(one) for one in starts]
    encoded = iter(prompt_tokens(model, list(itertools.compress(starts, are_words))))
    prompts = [next(encoded) if is_words else one for one, is_words in zip(starts, are_words, strict=True)]
    episodes = _cut(model, write(prompts), limits)
    if reward is None:
        return episodes
    scores = scores_apart(reward, model, episodes, prompts)
    episodes = episodes.with_scores(scores.pop("reward"))
    return episodes.with_notes(**{name: one[:, None].expand_as(episodes.rewards) for name, one in scores.items()})


def _cut(model: LanguageModel, written: Episodes, limits: Int[Tensor, "batch"]) -> Episodes:
    if (written.action_mask.sum(1) <= limits).all():
        return written
    responses = [response[:limit] for response, limit in zip(written.responses, limits.tolist(), strict=True)]
    cut = build_episodes(openings(written, len(written)), responses, model.eos_id, stop_ids=model.stop_ids)
    mask = cut.action_mask
    return cut.with_notes(**{name: note[:, : mask.shape[1]] * mask for name, note in written.notes.items()})


def _measured(model: LanguageModel, critic: Critic | None, episodes: Episodes, size: int | None) -> dict[str, Tensor]:
    def measure(batch: Episodes) -> Float[Tensor, "actions notes"]:
        states = model.states(batch)
        values = [] if critic is None else [critic(batch, states)]
        return torch.stack([model.log_probs(batch, states), *values], dim=1)

    notes = per_action(measure, episodes, size, model.reading_order(episodes))
    return dict(zip(("log_prob", "value"), notes.unbind(2), strict=False))
