"""Put off an interrupt or SIGTERM until the step has ended and a checkpoint is saved, unless the step hangs."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from course_lib.core import ranks, torchrun

GRACE_SECONDS = 5.0  # for a step to reach its first update. Schedulers follow SIGTERM with SIGKILL after 10 to 30

_received: list[int] = []
_stop_files: list[Path] = []


def is_requested() -> bool:
    return bool(_received) or any(path.exists() for path in _stop_files)


@contextmanager
def deferred(advice: Callable[[], str]) -> Iterator[None]:
    """Let a signal take effect when the block ends; a second interrupt does so at once.

    If the block is cut short in any way, `advice` says how to go on.
    """
    if threading.current_thread() is not threading.main_thread():  # no other is ever sent a signal
        yield
        return

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in _received:
            raise KeyboardInterrupt
        if not _received:
            _tell("Stopping after this step, with a checkpoint. Interrupt again to stop at once.")
        _received.append(number)

    previous = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        try:
            with _outliving_the_front_end():
                yield
        finally:
            if _received or sys.exception():
                _tell(advice())
            for number, handler in previous.items():
                signal.signal(number, handler)
            received = sorted(set(_received), reverse=True)
            _received.clear()
            for deferred_signal in received:
                signal.raise_signal(deferred_signal)
    except KeyboardInterrupt as interrupt:  # a notebook shows one sentence, not a traceback that looks like a crash
        interrupt._render_traceback_ = lambda: ["Training has stopped."]  # type: ignore[attr-defined]
        raise


def _tell(notice: str) -> None:
    if notice and torchrun.rank() == 0:
        with suppress(OSError, RuntimeError):  # nobody may be listening, or the signal may land inside a print
            print(notice, file=sys.stderr, flush=True)


@contextmanager
def watchdog(may_abandon: Callable[[], bool]) -> Iterator[None]:
    """Raise `StepAbandoned` in the block if it is slow to obey a request to stop, at a moment when `may_abandon()`."""
    if threading.current_thread() is not threading.main_thread() or os.name == "nt":
        yield
        return
    has_ended = threading.Event()

    def watch() -> None:
        deadline = time.monotonic() + GRACE_SECONDS
        while not has_ended.wait(0.2):
            if not is_requested():
                deadline = time.monotonic() + GRACE_SECONDS
            elif time.monotonic() > deadline:
                # Only a signal wakes the main thread from a blocking call. Users' code has no use for this one.
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)

    def abandon(*_: object) -> None:
        if may_abandon() and ranks.can_raise_together():
            raise ranks.StepAbandoned

    previous = signal.signal(signal.SIGURG, abandon)
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()
        signal.signal(signal.SIGURG, previous)


@contextmanager
def _outliving_the_front_end() -> Iterator[None]:
    """Put off ipykernel's own exit, which comes within a second of papermill dying of SIGTERM."""
    poller: Any = sys.modules.get("ipykernel.parentpoller")
    if poller is None:
        yield
        return
    poller.os = SimpleNamespace(**vars(os) | {"_exit": lambda status: _received.append(signal.SIGTERM)})
    try:
        yield
    finally:
        poller.os = os


def listen_in_worker(stop_file: Path) -> None:
    """Take the kernel's request to stop from a file, and a scheduler's from SIGTERM."""
    _stop_files.append(stop_file)
    signal.signal(signal.SIGTERM, lambda number, _: _received.append(number))
