"""Random numbers that depend on a few seeds alone, so that resuming needs no generator's state."""

import itertools
import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

import numpy as np
import torch

from course_lib.core.devices import best_device

_current: ContextVar[tuple[tuple[int, ...], Iterator[int]] | None] = ContextVar("seeds", default=None)


@contextmanager
def seeded(*seeds: int, stream: int | None = None) -> Iterator[None]:
    """Seed torch, numpy and Python inside the block, and leave the caller's random numbers as they were.

    Trailing zeros change nothing, so a block that calls `apart` names a `stream`, lest the first process repeat it.
    """
    seed = int(np.random.SeedSequence(seeds, spawn_key=() if stream is None else (stream,)).generate_state(1)[0])
    python_state, numpy_state = random.getstate(), np.random.get_state()  # a user's reward may draw on these
    with torch.random.fork_rng(devices=[torch.cuda.current_device()] if torch.cuda.is_available() else []):
        random.seed(seed)
        np.random.seed(seed)
        if best_device().type == "cpu":
            torch.default_generator.manual_seed(seed)  # a hundred times quicker than seeding every kind of device
        else:
            torch.manual_seed(seed)
        outer = _current.set((seeds, itertools.count()))
        try:
            yield
        finally:
            _current.reset(outer)
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def apart(rank: int) -> AbstractContextManager[None]:
    """Inside `seeded`: random numbers for one process alone, new at each call, which leave the block's own unused."""
    if (current := _current.get()) is None:
        return nullcontext()
    seeds, calls = current
    return seeded(*seeds, rank, next(calls))
