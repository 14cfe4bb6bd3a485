"""Dividing rows among processes. Every process makes the same call, does its share, and gets the whole result.

With one process, all of this comes down to a loop over batches.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from jaxtyping import Int, Shaped
from torch import Tensor
from tqdm import tqdm

from course_lib.core.devices import within_memory
from course_lib.core.seeding import apart

T = TypeVar("T")
Indices = Int[Tensor, "rows"]
Report = Callable[[int], None]  # is told how much is done

ROWS_WORTH_A_LAUNCH = 256
# A run on several processes sets this in its kernel: it does a job on the workers, and returns the result.
workers: Callable[[Callable[[Report], Any], Report], Any] | None = None

_is_alone = ContextVar("is_alone", default=False)  # inside its own share, a process divides nothing further
_bar: ContextVar[Any] = ContextVar("bar", default=None)


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() and not _is_alone.get() else 1


def index() -> int:
    return dist.get_rank() if count() > 1 else 0


def gather(value: T) -> list[T]:
    """Every process's value. Tensors in it must be on the CPU."""
    values = [value] * count()
    if count() > 1:
        dist.all_gather_object(values, value)
    return values


def anyone(flag: bool) -> bool:
    """Whether it holds on any process, even from inside a share."""
    if not (dist.is_available() and dist.is_initialized()):
        return flag
    votes = torch.tensor(int(flag), device="cuda" if dist.get_backend() == "nccl" else "cpu")
    dist.all_reduce(votes)
    return bool(votes)


def own_randomness() -> AbstractContextManager[None]:
    """For a process's own share of some work, such as a random reward. Outside it, all go on drawing alike."""
    return apart(index()) if count() > 1 else nullcontext()


def own_slice(weight: Tensor) -> Tensor:
    """For arithmetic among weights that are sharded alike. DeepSpeed keeps each process's slice beside the weight."""
    return getattr(weight, "ds_tensor", weight)


def is_lost_peer(error: BaseException) -> bool:
    """Whether an error says only that another process has gone."""
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "/gloo/" in str(error))


def deal(rows: Indices, size: int | None) -> list[tuple[Indices, bool]]:
    """This process's batches, and whether each counts.

    Gradients and sharded weights are exchanged in every pass, so all processes must make as many passes. One that has
    run out of rows repeats a row, which counts for nothing.
    """
    mine, most = rows[index() :: count()], -(-len(rows) // count())
    size, spare = size or max(most, 1), (mine if len(mine) else rows)[:1]
    return [(mine[at : at + size], True) if at < len(mine) else (spare, False) for at in range(0, most, size)]


def each_shared(
    work: Callable[[Indices], T], rows: Indices, size: int | None, label: str | None = None, is_cheap: bool = False
) -> Iterator[tuple[Indices, T]]:
    """Each batch of at most `size` rows, with `work` of it, whichever process did that. `label` names a progress bar.

    A kernel that has workers hands them the job, unless it is short or `is_cheap`.
    """
    with progress_bar(label, len(rows)) as bar:
        if workers and len(rows) >= ROWS_WORTH_A_LAUNCH and not is_cheap and not _is_alone.get():
            yield from workers(partial(_collect, work, rows, size), lambda done: bar.update(done - bar.n))
            return
        done = 0
        for batch, counts in deal(rows, size):
            randomness, was_alone, outer_bar = own_randomness(), _is_alone.set(True), _bar.set(bar)
            try:
                with randomness:
                    result = within_memory(work, batch)
            finally:
                _is_alone.reset(was_alone)
                _bar.reset(outer_bar)
            for theirs in filter(None, gather((batch, result) if counts else None)):
                done += len(theirs[0])
                yield theirs
            bar.update(done - bar.n)


def shared(
    work: Callable[[Indices], Shaped[Tensor, "rows ..."]], rows: Indices, size: int | None, label: str | None = None
) -> Shaped[Tensor, "all ..."]:
    """`work`'s result for rows 0, 1, 2..., on the CPU. `rows` holds each of them once, in the order to batch them."""
    results = torch.empty(0)
    for batch, result in each_shared(lambda some: work(some).cpu(), rows, size, label):
        # Filled in place: small results kept between large temporaries would fragment the heap by gigabytes.
        results = results if len(results) else result.new_empty(len(rows), *result.shape[1:])
        results[batch] = result
    return results


def tick(n_rows: int) -> None:
    """Slow `work` may move the progress bar before its batch is done."""
    if (bar := _bar.get()) is not None:
        bar.update(n_rows)


@torch.no_grad()
def _collect(work: Callable[[Indices], T], rows: Indices, size: int | None, report: Report) -> list[tuple[Indices, T]]:
    """Whole batches are dealt, if there are several: a score's last digit then does not depend on the processes."""
    batches = rows.split(size) if size and len(rows) > size else rows.tensor_split(count())
    results = []
    for which, result in each_shared(lambda one: work(batches[int(one)]), torch.arange(len(batches)), 1):
        results.append((batches[int(which)], result))
        report(sum(len(batch) for batch, _ in results))
    return results


def in_live_notebook() -> bool:
    """Whether a person is at the notebook. Headless runners tell the kernel that nobody can type."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    kernel = getattr(shell, "kernel", None)
    return kernel is not None and bool(kernel.get_parent().get("content", {}).get("allow_stdin"))


def progress_bar(label: str | None, total: int, initial: int = 0) -> Any:
    """A bar that goes away when it is done. With no label, nothing is shown."""
    options: dict[str, Any] = {"desc": label, "total": total, "initial": initial, "leave": False, "disable": not label}
    if in_live_notebook():
        from tqdm.notebook import tqdm as widget_bar

        return widget_bar(**options)
    return tqdm(mininterval=1, ncols=100, position=0, **options)
