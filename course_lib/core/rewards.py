"""Scoring episodes with a reward model, a classifier, or any function of text."""

import inspect
from collections.abc import Callable, Set
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from course_lib.core import ranks
from course_lib.core.chat import continuations, prompt_texts, whole_texts
from course_lib.core.episodes import Episodes
from course_lib.core.errors import WorkbookError, first_line
from course_lib.core.models import LanguageModel


class EpisodeReward(nn.Module):
    """A reward model on the policy's own base, which can therefore read its tokens."""

    @torch.no_grad()
    def score(self, episodes: Episodes) -> Float[Tensor, "batch"]:
        """`forward` for any number of episodes, a few at a time."""
        return ranks.shared(lambda rows: self(episodes[rows]), episodes.lengths.argsort(stable=True).cpu(), 32)


Reward = EpisodeReward | Callable[..., Any]  # a function takes `texts`, or `prompts` and `responses`
TEXTS_AT_ONCE = 256  # a function may run a model on all that it is given, so it must not be given too much


@torch.no_grad()
def score(reward: Reward, model: LanguageModel, episodes: Episodes) -> Float[Tensor, "batch"]:
    """Only a reward model on the same base is shown tokens. Any other may have another tokenizer, so it gets text."""
    if isinstance(reward, EpisodeReward):
        return reward.score(episodes)
    if not callable(reward):
        raise WorkbookError(f"A reward must be a function of texts, a Classifier or a RewardModel, not {reward!r:.60}.")
    texts = whole_texts(model, episodes)
    arguments = (prompt_texts(model, episodes), continuations(model, episodes)) if _takes_two(reward) else (texts,)
    return _call_in_pieces(reward, arguments, texts)


def differences(
    prefix_scores: Float[Tensor, "batch time"], action_mask: Bool[Tensor, "batch time-1"]
) -> Float[Tensor, "batch time-1"]:
    """Each action's reward is the change in the score that its token made. Column t scores the text up to token t."""
    return torch.where(action_mask, prefix_scores[:, 1:] - prefix_scores[:, :-1], 0.0)


@torch.no_grad()
def with_dense_rewards(
    reward: Reward, model: LanguageModel, episodes: Episodes, differences: Callable[..., Tensor] = differences
) -> Episodes:
    """`reward` scores every beginning of every text, so it reads as many texts as there are actions."""
    if isinstance(reward, EpisodeReward) or _takes_two(reward):
        raise WorkbookError("Dense rewards need a function of one list of texts.")
    # The state before each action, and the last. What others say in between is put down to the action before it.
    needed = F.pad(episodes.action_mask, (0, 1)).scatter(1, episodes.lengths[:, None] - 1, True)
    rows = episodes.tokens.tolist()
    texts = model.decode([rows[row][: last + 1] for row, last in needed.nonzero().tolist()])
    distinct = sorted(dict.fromkeys(texts), key=len)
    scored = dict(zip(distinct, _call_in_pieces(reward, (distinct,), distinct).tolist(), strict=True))
    next_needed = (needed.flatten().cumsum(0).view_as(needed) - needed.long()).clamp(max=len(texts) - 1)
    scores = torch.tensor([scored[text] for text in texts])[next_needed]
    return replace(episodes, rewards=differences(scores, episodes.action_mask))


def _call_in_pieces(reward: Callable[..., Any], arguments: tuple[list[str], ...], texts: list[str]) -> Tensor:
    def call(rows: ranks.Rows) -> Tensor:
        some = [[column[row] for row in rows.tolist()] for column in (texts, *arguments)]
        return _checked_call(reward, some[1:], some[0])

    label = "Scoring" if len(texts) > TEXTS_AT_ONCE else None
    return ranks.shared(call, torch.arange(len(texts)), TEXTS_AT_ONCE, label)


def _checked_call(reward: Callable[..., Any], arguments: list[list[str]], texts: list[str]) -> Tensor:
    try:
        answer = reward(*arguments)
    except Exception as error:  # a user's function may raise anything
        raise WorkbookError(
            f"The reward function raised {type(error).__name__}: {first_line(error)}\nIts first text was {texts[0]!r}."
        ) from error
    try:
        # Going through a dict or a data frame would give its keys. A set has no order, and a string is one value.
        if isinstance(answer, Set | str | bytes) or (hasattr(answer, "keys") and getattr(answer, "ndim", 0) != 1):
            raise TypeError(f"a {type(answer).__name__} is no list")
        scores = torch.tensor([float(value) for value in answer])
    except (TypeError, ValueError, RuntimeError) as error:
        raise WorkbookError(
            f"The reward function must return a list of numbers, not {answer!r:.100}. Its first text was {texts[0]!r}."
        ) from error
    if len(scores) != len(texts):
        raise WorkbookError(
            f"The reward function gave {len(scores)} values for {len(texts)} texts, such as {texts[0]!r}."
        )
    for text, value in zip(texts, scores, strict=True):
        if not value.isfinite():
            raise WorkbookError(f"The reward function gave {value.item()} for {text!r}. Rewards must be finite.")
    return scores


def _takes_two(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    return sum(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters) == 2
