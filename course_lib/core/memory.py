"""Running out of GPU memory: say what to change, and give the memory back, so that the kernel need not be restarted."""

import gc
import re
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from course_lib.core.errors import WorkbookError, first_line

T = TypeVar("T")

ADVICE = (
    "The GPU is full. In training, lower microbatch_size, set gradient_checkpointing, or use several GPUs and set "
    "sharding. With the first two, and the run's folder as output_dir, it goes on from the last checkpoint.\n"
    "In sampling and scoring, use shorter texts or a smaller model. A reward function can take a few texts at a time."
)


class GPUFullError(WorkbookError):
    def _render_traceback_(self) -> list[str]:
        """A notebook keeps its last traceback, and with it the models of every call that the error passed through."""
        traceback.clear_frames(self.__traceback__)
        _free_memory()
        return super()._render_traceback_()


def within_memory(work: Callable[..., T], *arguments: Any) -> T:
    """`work(*arguments)`, or a `GPUFullError` that holds none of the work's tensors."""
    try:
        return work(*arguments)
    except Exception as error:
        if not _is_for_lack_of_memory(error):
            raise
        complaint = first_line(error)
    _free_memory()  # only here, past the `except`, is the first error gone, with its frames and their activations
    raise GPUFullError(f"{complaint}\n{ADVICE}")


def _is_for_lack_of_memory(error: BaseException | None) -> bool:
    if isinstance(error, torch.OutOfMemoryError | GPUFullError):
        return True
    if isinstance(error, WorkbookError):  # such as the one that quotes a reward function's error
        return _is_for_lack_of_memory(error.__cause__)
    # Only torch's own allocator raises that kind. The driver, cuBLAS, NCCL and Apple's GPUs say it in words.
    return isinstance(error, RuntimeError) and bool(re.search("out of memory|_ALLOC_FAILED", str(error)))


def _free_memory() -> None:
    gc.collect()  # a model's layers refer to themselves, so it goes only with a collection
    torch.cuda.empty_cache()
