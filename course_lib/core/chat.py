"""Between texts and episodes. A conversation is a series of turns, and only the agent's tokens are actions."""

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from course_lib.core.episodes import Episodes, build_episodes
from course_lib.core.errors import WorkbookError
from course_lib.core.models import LanguageModel

AGENT_ROLES = ("assistant", "agent", "model", "gpt", "bot")
AGENT_CUE = "Assistant:"


class Turn(NamedTuple):
    text: str
    is_agent: bool


def conversation_turns(messages: Any, where: str) -> list[Turn]:
    """`messages` is a list of {"role", "content"}, or that as JSON. Written as "User: Hello\\nAssistant: Hi"."""
    try:
        messages = json.loads(messages) if isinstance(messages, str) else messages
    except (ValueError, RecursionError):
        messages = None
    if not isinstance(messages, list) or not all(
        isinstance(one, Mapping) and isinstance(one.get("role"), str) and isinstance(one.get("content"), str)
        for one in messages
    ):
        raise WorkbookError(f'{where} is not a list of messages, such as [{{"role": "user", "content": "Hello"}}].')
    turns: list[Turn] = []
    for message in messages:
        role, content = message["role"].strip().lower(), message["content"]
        gap = "\n" * bool(turns and turns[-1].is_agent)  # its EOS is no part of the text that a reward reads
        if role in AGENT_ROLES:
            turns += [Turn(gap + AGENT_CUE, False), Turn(f" {content}", True)]
        else:
            turns.append(Turn(f"{gap}{role.capitalize()}: {content}\n", False))
    return turns


Marked = list[tuple[int, bool]]  # each token, and whether it is an action


def marked_tokens(model: LanguageModel, rows: Sequence[Sequence[Turn]]) -> list[Marked]:
    """Each of the agent's turns ends with EOS, which is how it gives the word back."""
    if not model.is_causal and any([turn.is_agent for turn in row] != [False, True] for row in rows):
        raise WorkbookError("An encoder-decoder needs rows of one prompt and one response. Name both columns.")
    openings = model.encode_prompts([row[0].text for row in rows])
    later = iter(model.encode([turn.text for row in rows for turn in row[1:]]))
    marked = []
    for row, opening in zip(rows, openings, strict=True):
        turns = zip(row, [opening, *itertools.islice(later, len(row) - 1)], strict=True)
        marked.append([(token, turn.is_agent) for turn, ids in turns for token in ids + [model.eos_id] * turn.is_agent])
    return marked


def turn_episodes(model: LanguageModel, rows: Sequence[Marked], max_tokens: int) -> Episodes:
    """The first token of a text with no prompt serves as its prompt, as the user's first words will in `generate`."""
    starts = [max(1, [is_action for _, is_action in row].index(True)) if len(row) > 1 else 0 for row in rows]
    episodes = build_episodes(
        [[token for token, _ in row[:start]] for row, start in zip(rows, starts, strict=True)],
        [[token for token, _ in row[start:]] for row, start in zip(rows, starts, strict=True)],
        model.eos_id,
        min(max_tokens, model.context),
    )
    kept = zip(rows, starts, episodes.action_mask.sum(1).tolist(), strict=True)
    is_action = torch.tensor([flag for row, start, count in kept for _, flag in row[start : start + count]])
    return replace(episodes, action_mask=episodes.at_positions(is_action))


def conversation_prompt(model: LanguageModel, messages: Any, where: str) -> list[int]:
    """The tokens after which the agent speaks next."""
    (row,) = marked_tokens(model, [[*conversation_turns(messages, where), Turn(AGENT_CUE, False)]])
    return [token for token, _ in row]


def whole_texts(model: LanguageModel, episodes: Episodes) -> list[str]:
    return model.decode([row[:length].tolist() for row, length in zip(episodes.tokens, episodes.lengths, strict=True)])


def prompt_texts(model: LanguageModel, episodes: Episodes) -> list[str]:
    rows = zip(episodes.tokens, episodes.prompt_lengths, strict=True)
    return model.decode([row[:length].tolist() for row, length in rows])


def continuations(model: LanguageModel, episodes: Episodes) -> list[str]:
    """Cut from the whole text, since some tokenizers drop the space before a response that is decoded alone."""
    if not model.is_causal:  # its response is a text of its own
        return model.decode(episodes.responses)
    texts = zip(whole_texts(model, episodes), prompt_texts(model, episodes), strict=True)
    return [whole[len(prompt) :] for whole, prompt in texts]


def openings(episodes: Episodes, count: int = 8) -> list[list[int]]:
    """The prompts of the first few episodes."""
    some = episodes[:count]
    return [row[:length].tolist() for row, length in zip(some.tokens, some.prompt_lengths, strict=True)]


def prompt_tokens(model: LanguageModel, prompts: Sequence[Any]) -> list[list[int]]:
    if isinstance(prompts, str) or not all(isinstance(prompt, str | list) for prompt in prompts):
        raise WorkbookError('prompts must be a list of strings, such as ["The film was"], or of conversations.')
    plain = iter(model.encode_prompts([prompt for prompt in prompts if isinstance(prompt, str)]))
    return [
        next(plain) if isinstance(prompt, str) else conversation_prompt(model, prompt, f"Prompt {index}")
        for index, prompt in enumerate(prompts)
    ]
