"""Step through a user's environment, and report its errors with the row and the turn."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from reprlib import repr as brief
from typing import Any, Protocol

from course_lib.core.errors import WorkbookError, first_line
from course_lib.core.messages import Message, holds_messages, parsed, read_messages
from course_lib.core.seeding import seeded

MAX_TURNS = 8  # the default of max_turns


class Environment(Protocol):
    def reset(self, **row: Any) -> str | list[Message]:
        """Return the first observation: a string, or messages if there is a system prompt."""

    def step(self, action: str) -> tuple[str, float, bool]:
        """Return the next observation, this turn's reward, and whether the episode is over."""


MakeEnvironment = Callable[[], Environment]


class Start(dict[str, Any]):
    """The arguments of one `reset`. `where` names the row, and `options` go to the chat template."""

    def __init__(self, row: Mapping[str, Any], where: str) -> None:
        super().__init__(row)
        self.where = where
        self.options = parsed(self.pop("chat_template_kwargs", None) or {})
        if not isinstance(self.options, Mapping):
            raise WorkbookError(f"{where}: chat_template_kwargs is {self.options!r:.60}, which is no dict.")


def as_starts(rows: Sequence[Any]) -> list[Start]:
    if isinstance(rows, str) or len(rows) == 0 or not all(isinstance(row, Mapping) for row in rows):
        raise WorkbookError("An environment starts from rows: a list of dicts, each of which is given to its reset.")
    return [row if isinstance(row, Start) else Start(row, f"Row {n} of the table") for n, row in enumerate(rows, 1)]


def check_environment(environment: Any) -> None:
    if not callable(environment) or (hasattr(environment, "step") and not isinstance(environment, type)):
        raise WorkbookError(
            f"environment must be a class, or a function that makes one, not {environment!r:.60}. Episodes go on side "
            "by side, so each needs one of its own. To give it arguments, use functools.partial(YourClass, ...)."
        )


class LiveEpisode:
    """An episode in progress. The environment's RNG is seeded by `seeds` and the turn."""

    def __init__(self, make: MakeEnvironment, start: Start, seeds: Sequence[int]) -> None:
        self.where = start.where
        self.seeds = seeds
        self.rewards: list[float] = []
        self.is_over = False
        with self._running_turn(0):
            self.environment = make()
            self.messages = _parse_reset(self.environment.reset(**deepcopy(dict(start))))  # episodes share rows

    def step(self, action: str) -> str:
        """Take the action, record the turn, and return the next observation."""
        with self._running_turn(len(self.rewards) + 1):
            text, reward, self.is_over = _parse_step(self.environment.step(action))
        self.rewards.append(reward)
        self.messages.append({"role": "assistant", "content": action})
        if text or not self.is_over:
            self.messages.append({"role": "user", "content": text})
        return text

    @contextmanager
    def _running_turn(self, turn: int) -> Iterator[None]:
        try:
            with seeded(*self.seeds, stream=2 + turn):
                yield
        except Exception as error:  # a user's environment may raise anything
            when = f"at turn {turn}" if turn else "in reset, before turn 1"
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise WorkbookError(f"{self.where}: the environment failed {when}. {cause}") from error


def _parse_reset(returned: Any) -> list[Message]:
    if isinstance(returned, str):
        return [{"role": "user", "content": returned}]
    if not (isinstance(returned, list) and holds_messages(returned)):
        raise TypeError(f"reset must return a text, or a list of messages, not {returned!r:.60}")
    messages = read_messages(returned, "What reset returned")
    if any(message["role"] == "assistant" for message in messages):
        raise ValueError("reset's messages have a turn of the assistant's, but every such turn must be played")
    return messages


def _parse_step(returned: Any) -> tuple[str, float, bool]:
    match returned:
        case (str() as text, reward, is_over) if hasattr(reward, "__float__") and math.isfinite(reward):
            if not isinstance(is_over, float) and is_over in (True, False):  # a float is a misplaced reward
                return text, float(reward), bool(is_over)
    raise TypeError(f"step must return a text, a finite reward, and True or False for the end, not {brief(returned)}")


def cuts(
    wheres: Sequence[str], turns: Sequence[int], ended: Sequence[bool], max_turns: int
) -> Iterator[tuple[str, str]]:
    """Yield a label and a summary for each reason why episodes were truncated."""
    for reason, is_at_limit in ((f"at max_turns ({max_turns})", True), ("by the model's context", False)):
        cut = [n for n, count in enumerate(turns) if not ended[n] and (count >= max_turns) == is_at_limit]
        if cut:
            first = f"{wheres[cut[0]]}, after turn {turns[cut[0]]}"
            yield f"episodes cut {reason}", f"{len(cut)} of {len(turns)} (first: {first})"
