"""Tell which rows share a prompt, so that no held-out row has one that training saw."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from course_lib.core.errors import WorkbookError
from course_lib.core.messages import Row, through_last_reply
from course_lib.data.texts import Texts

Key = tuple[str, ...]  # the words of each turn, so that a string equals the same question as a message


def prompt_keys(texts: Texts) -> list[Key]:
    """Return each row's prompt. A text that has none stands for itself."""
    if texts.rejected:
        return [_pair_key(*pair) for pair in zip(texts.rows, texts.rejected, strict=True)]
    turns = map(_turns, texts.rows)
    if texts.turn_rewards:  # games may all open alike, and only their last turn is evaluated
        return [(*prompt, *response[:-1]) for prompt, response in turns]
    return [prompt or response for prompt, response in turns]


def _turns(row: Row) -> tuple[Key, Key]:
    """Return the turns of the prompt, and those of the response through the assistant's last."""
    row = row.as_chat() if row.response else row
    if row.is_chat:
        sides = [[turn["content"] for turn in side] for side in (row.prompt, through_last_reply(row.response))]
    else:
        sides = [[*(turn["content"] for turn in row.lead), row.prompt], [row.response]]
    prompt, response = (tuple(text.strip() for text in side if text) for side in sides)
    return prompt, response


def _pair_key(chosen: Row, rejected: Row) -> Key:
    """Return the turns before a pair's sides differ. Of two texts with no prompt, return their shared first words."""
    (prompt, better), (_, worse) = _turns(chosen), _turns(rejected)
    if prompt:
        return (*prompt, *shared_start(better[:-1], worse[:-1]))
    return tuple(shared_start(chosen.response.split(), rejected.response.split())) or better


def shared_start(first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    return [item for item, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]


def unseen_rows(held_out: Texts, training: Texts) -> Texts:
    """Return the rows of `held_out` whose prompt is not in `training`, even as the start of a longer conversation."""
    seen = set(prompt_keys(training))
    for prompt, response in map(_turns, training.rows):
        turns = prompt + response
        seen.update(turns[:end] for end in range(1, len(turns)))
    is_seen = [key in seen for key in prompt_keys(held_out)]
    check_held_out(is_seen)
    return without(held_out, is_seen, "a prompt that is in data")


def check_held_out(is_seen: Sequence[bool]) -> None:
    if all(is_seen):
        raise WorkbookError(
            "Every row of eval_data has a prompt that is in data too, so none is held out. Give rows with other "
            "prompts, or leave eval_data out."
        )


def without(texts: Texts, is_dropped: Sequence[bool], reason: str) -> Texts:
    """Return the other rows, with the places of these listed in `dropped`."""
    places = [row.where for row, drop in zip(texts.rows, is_dropped, strict=True) if drop]
    kept = texts[[index for index, drop in enumerate(is_dropped) if not drop]]
    return replace(kept, dropped=texts.dropped | {reason: texts.dropped.get(reason, []) + places}) if places else texts
