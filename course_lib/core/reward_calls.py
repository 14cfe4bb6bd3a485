"""Calling a user's reward function: what it is given, which its signature decides, and what it must return."""

import asyncio
import inspect
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from course_lib.core import ranks
from course_lib.core.chat import Prompt
from course_lib.core.errors import WorkbookError, first_line
from course_lib.core.messages import Row

Scores = dict[str, Float[Tensor, "batch"]]  # "reward", and whatever is logged beside it; NaN where that does not apply
ALWAYS_OFFERED = ("prompts", "completions", "completion_ids", "responses", "trainer_state", "log_metric", "log_extra")
RESPONSES = "response|completion|output|repl"  # what the second of two parameters may well be named
TEXTS_AT_ONCE = 256  # a function may run a model on all that it is given, so it must not be given too much


class Written(NamedTuple):
    """An episode, in each form that a function may ask for."""

    text: str
    prompt: str = ""
    response: str = ""
    row: Row = Row("")  # with the response
    tokens: Sequence[int] = ()  # its actions


def call_in_pieces(reward: Callable[..., Any], written: list[Written], may_pass: bool = False) -> Scores:
    def call(rows: ranks.Indices) -> dict[str, list[float]]:
        return _checked_call(reward, [written[row] for row in rows.tolist()], may_pass)

    scores: Scores = defaultdict(partial(torch.full, (len(written),), torch.nan))
    label = "Scoring" if len(written) > TEXTS_AT_ONCE else None
    for rows, columns in ranks.each_shared(call, torch.arange(len(written)), TEXTS_AT_ONCE, label, share_errors=True):
        for name, values in columns.items():
            scores[name][rows] = torch.tensor(values)
    return dict(scores)


def _checked_call(reward: Callable[..., Any], written: list[Written], may_pass: bool) -> dict[str, list[float]]:
    """The rewards, with NaN for None where that `may_pass`; and whatever the function logged."""
    texts, logged = [one.text for one in written], dict[str, float]()
    if is_by_name(reward, written[0].row.columns):
        call, may_pass = partial(reward, **_by_name(reward, written, logged)), True
    elif hasattr(reward, "score_rows"):  # a model, which may have a chat template of its own
        call = partial(
            reward.score_rows, [one.row if one.row.is_chat or one.prompt else Row("", one.text) for one in written]
        )
    elif takes_two(reward):
        call = partial(reward, [one.prompt for one in written], [one.response for one in written])
    else:
        call = partial(reward, texts)
    try:
        answer = call()
        if inspect.iscoroutine(answer):
            thread = ThreadPoolExecutor(1)  # a notebook's own thread is running an event loop already
            running = thread.submit(asyncio.run, answer)
            thread.shutdown(wait=False)  # a stop must not wait for a function that hangs
            answer = running.result()
    except Exception as error:  # a user's function may raise anything
        raise WorkbookError(
            f"The reward function raised {type(error).__name__}: {first_line(error)}\nIts first text was {texts[0]!r}."
        ) from error
    try:
        # Going through a dict or a data frame would give its keys. A set has no order, and a string is one value.
        if isinstance(answer, Set | str | bytes) or (hasattr(answer, "keys") and getattr(answer, "ndim", 0) != 1):
            raise TypeError(f"a {type(answer).__name__} is no list")
        values = [None if value is None and may_pass else float(value) for value in answer]
    except (TypeError, ValueError, RuntimeError) as error:
        raise WorkbookError(
            f"The reward function must return a list of numbers, not {answer!r:.100}. Its first text was {texts[0]!r}."
        ) from error
    if len(values) != len(texts):
        raise WorkbookError(
            f"The reward function gave {len(values)} values for {len(texts)} texts, such as {texts[0]!r}."
        )
    for text, value in zip(texts, values, strict=True):
        if value is not None and not abs(value) < torch.finfo(torch.float32).max:
            raise WorkbookError(f"The reward function gave {value} for {text!r}. Rewards must be finite.")
    rewards = [math.nan if value is None else value for value in values]
    return {"reward": rewards} | {f"reward/{name}": [value] * len(texts) for name, value in logged.items()}


def is_by_name(function: Callable[..., Any], columns: Collection[str] = ()) -> bool:
    """Whether it is written for TRL, which gives a reward everything by name."""
    names, required, takes_any = _signature(function)
    asks_for_a_column = takes_any or any(name in columns for name in names)
    is_trls = "completion_ids" in names or ("completions" in names and asks_for_a_column)
    return (
        is_trls or len(required) > 2 or str(inspect.signature(getattr(function, "forward", function))).startswith("(**")
    )


def check_arguments(function: Callable[..., Any], columns: Collection[str], where: str = "the data") -> None:
    """Refuse a function that needs a missing column. Warn of one that will get other things than it names."""
    names, required, _ = _signature(function)
    if is_by_name(function, columns):
        if missing := [name for name in required if name not in (*ALWAYS_OFFERED, *columns)]:
            raise WorkbookError(
                f"The reward function needs {missing[0]!r}, which is no column of {where}. It can have: "
                f"{', '.join([*ALWAYS_OFFERED[:3], *columns])}."
            )
        return
    asks_for_a_column = takes_two(function) and required[1] in columns and not re.match(RESPONSES, required[1])
    if names[:1] == ["completions"] or asks_for_a_column:
        gets = "the prompts and the responses" if takes_two(function) else "whole texts, each with its prompt"
        warnings.warn(
            f"A reward that takes {' and '.join(required)} will get {gets}. To have it called by name, give it "
            f"completions and **kwargs. The table's other columns are: {', '.join(columns) or 'none'}.",
            stacklevel=2,
        )


def with_progress(prompts: Sequence[Any], done: int, steps: int) -> list[Any]:
    """So that a reward can follow a schedule, by the `trainer_state` that TRL gives it."""
    state = {"trainer_state": SimpleNamespace(global_step=done, max_steps=steps)}
    return [
        Prompt(one, replace(one.row, columns={**one.row.columns, **state})) if isinstance(one, Prompt) else one
        for one in prompts
    ]


def _by_name(function: Callable[..., Any], written: list[Written], logged: dict[str, float]) -> dict[str, Any]:
    rows = [one.row for one in written]
    columns = dict.fromkeys(name for row in rows for name in row.columns)
    offered: dict[str, Any] = {name: [row.columns.get(name) for row in rows] for name in columns}
    offered |= {
        "prompts": [row.prompt for row in rows],
        "completions": [row.response for row in rows],
        "completion_ids": [list(one.tokens) for one in written],
        "trainer_state": offered.get("trainer_state", [SimpleNamespace(global_step=0, max_steps=1)])[0],
        "log_metric": lambda name, value: logged.update({name: float(value)}),
        "log_extra": lambda column, values: None,  # TRL adds these to a table of samples
    }
    names, _, takes_any = _signature(function)
    check_arguments(function, list(columns))
    offered |= {"responses": [one.response for one in written]} if "responses" in names else {}
    # Copies, so that a function which adds to a conversation does not change the data.
    return {name: deepcopy(value) for name, value in offered.items() if takes_any or name in names}


def _signature(function: Callable[..., Any]) -> tuple[list[str], list[str], bool]:
    """The names of its parameters, those that are required, and whether it takes any other by name."""
    parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    named = [one for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]
    required = [one.name for one in named if one.default is one.empty]
    return [one.name for one in named], required, any(one.kind is one.VAR_KEYWORD for one in parameters)


def takes_two(function: Callable[..., Any]) -> bool:
    return len(_signature(function)[1]) == 2
