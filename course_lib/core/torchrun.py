"""Processes that `torchrun` or `accelerate launch` has started, each of which runs the user's whole program."""

import os
import pickle
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import TypeVar

import torch.distributed as dist

from course_lib.core.devices import best_device

T = TypeVar("T")

TIMEOUT = timedelta(hours=2)  # for a peer that is writing a large checkpoint, or waiting for a slow reward

_calls: Counter[str] = Counter()


def world_size() -> int:
    """Return how many processes run this program: 1 unless a launcher has started it."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1


def rank() -> int:
    return int(os.environ["RANK"]) if world_size() > 1 else 0


def init_process_group() -> None:
    """Connect to the other processes, unless that has been done."""
    from accelerate import PartialState  # takes a second, which a program on one process need not pay yet

    on_gpu = best_device().type == "cuda"
    if not dist.is_initialized():
        dist.init_process_group("nccl" if on_gpu else "gloo", None, TIMEOUT, world_size(), rank(), _store())
    PartialState(cpu=not on_gpu)  # without `cpu`, each CPU process believes that it is alone


def on_rank_zero(key: str, work: Callable[[], T]) -> T:
    """Call `work` on rank 0 alone, and give every rank its result or its exception.

    `key` says which piece of work this is. Rank 0 never waits, so a program may also put the call under `if rank == 0`.
    """
    if world_size() == 1:
        return work()
    _calls[key] += 1
    key = f"{key}/{_calls[key]}"
    if rank() > 0:
        result, error = pickle.loads(_store().get(key))  # from a peer, as all that torch.distributed sends is
        if error is not None:
            raise error
        return result
    store = _store()
    try:
        result = work()
    except Exception as error:
        store.set(key, pickle.dumps((None, error)))  # type: ignore[arg-type]
        raise
    store.set(key, pickle.dumps((result, None)))  # type: ignore[arg-type]
    return result


@cache
def _store() -> dist.Store:
    """Connect to the launcher's key-value store."""
    store, _, _ = next(dist.rendezvous("env://", timeout=TIMEOUT))
    # One launch may start several programs in turn, such as a kernel for each lesson. Each needs keys of its own.
    program = store.add(f"course_lib/programs/{rank()}", 1)
    return dist.PrefixStore(f"course_lib/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{program}", store)
