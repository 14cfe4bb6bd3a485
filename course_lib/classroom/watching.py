"""Watching a learner's code while it is checked: how long it runs, where it fails, and whether it borrows."""

import ctypes
import inspect
import itertools
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

TOO_LONG = "It took too long. Does a loop never end?"
MAX_EVENTS = 100_000  # watching calls slows Python down, and the first few tell


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raise `TimeoutError` inside the block once it has computed for so long. A pause at a breakpoint is free."""
    thread, is_over = ctypes.c_ulong(threading.get_ident()), threading.Event()
    starts = {clock: clock() for clock in (time.monotonic, time.process_time)}

    def watch() -> None:
        while not is_over.wait(seconds / 10):
            if all(clock() - start > seconds for clock, start in starts.items()):
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(TimeoutError))  # on Windows too

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        is_over.set()
        watcher.join()


def own_line(error: BaseException, attempt: Any) -> str:
    """Return the learner's last line in the traceback, or "". Theirs are those from the module of `attempt`."""
    module = getattr(getattr(attempt, "func", attempt), "__module__", None)
    own = [pair for pair in traceback.walk_tb(error.__traceback__) if pair[0].f_globals.get("__name__") == module]
    last = traceback.StackSummary.extract(own[-1:])
    return "".join(f"At line {at.lineno}, in {at.name}: {at.line}".removesuffix(": ") for at in last)


@contextmanager
def borrowing(attempt: Any, solution: Any) -> Iterator[list[bool]]:
    """Yield a list that stays empty, unless `attempt` is the solution, inherits from it or calls it in the block."""
    yours, ours, events = _codes(attempt), _codes(solution), itertools.count()
    found = [True] * bool(yours & ours)

    def watch(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and id(frame.f_code) in ours:
            found.extend(True for caller, _ in traceback.walk_stack(frame) if id(caller.f_code) in yours)
        if found or next(events) > MAX_EVENTS:
            sys.setprofile(None)

    previous = sys.getprofile()
    sys.setprofile(watch)
    try:
        yield found
    finally:
        sys.setprofile(previous)


def _codes(answer: Any) -> set[int]:
    """Return the ids of the code of a function, a partial one, or a class's methods."""
    answer = getattr(answer, "func", answer)
    functions = [one for _, one in inspect.getmembers(answer)] if inspect.isclass(answer) else [answer]
    return {id(inspect.unwrap(one).__code__) for one in functions if inspect.isfunction(one)}
