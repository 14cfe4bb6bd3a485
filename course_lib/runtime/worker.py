"""What each of a job's processes does: find its peers and its device, open the job, and leave a result or a failure."""

import os
import time
import traceback
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import cloudpickle
import torch
import torch.distributed as dist
from accelerate import PartialState

from course_lib.core import ranks
from course_lib.core.devices import GPUFullError, within_memory
from course_lib.core.errors import WorkbookError
from course_lib.runtime import sending, stopping
from course_lib.runtime.storage import write_text

PATIENCE = timedelta(hours=2)  # with a peer that is writing a large checkpoint, or waiting for a slow reward


def work(folder: Path) -> None:
    def report(done: int) -> None:
        if ranks.index() == 0:
            with suppress(OSError):  # a full disk is better explained by the next checkpoint
                write_text(folder / "progress", str(done), durable=False)

    try:
        stopping.listen_in_worker(folder / "stop")
        result = within_memory(lambda: sending.load(folder / "job.pickle", _join_peers())(report))
        if ranks.index() == 0:
            (folder / "result.partial").write_bytes(cloudpickle.dumps(result))
            (folder / "result.partial").rename(folder / "result.pickle")
        dist.barrier()
        dist.destroy_process_group()
    except Exception as error:
        kind, text = _account_of(error)
        # Room was set aside for it, since the cause may be a full disk.
        (folder / "room").unlink(missing_ok=True)
        write_text(folder / f"failure-{time.time_ns()}.{kind}", text)
        raise


def _account_of(error: Exception) -> tuple[str, str]:
    """The kind of failure, and what the kernel is to say."""
    if not isinstance(error, WorkbookError):
        return "lost" if ranks.is_lost_peer(error) else "trace", "".join(traceback.format_exception(error))
    # A cause is, say, the exception of a user's reward function.
    cause = "\n\n" + "".join(traceback.format_exception(error.__cause__)) if error.__cause__ else ""
    return "memory" if isinstance(error, GPUFullError) else "message", f"{error}{cause}"


def _join_peers() -> torch.device:
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    has_gpu = torch.cuda.is_available()
    if has_gpu:
        local_rank = int(os.environ["LOCAL_RANK"])
        if local_rank >= torch.cuda.device_count():
            raise WorkbookError(
                f"num_processes is {os.environ['LOCAL_WORLD_SIZE']}, but the number of GPUs on one node is "
                f"{torch.cuda.device_count()}. Lower it."
            )
        torch.cuda.set_device(local_rank)
    dist.init_process_group("nccl" if has_gpu else "gloo", timeout=PATIENCE)
    PartialState(cpu=not has_gpu)  # without `cpu`, each CPU worker believes that it is alone
    return torch.device("cuda", local_rank) if has_gpu else torch.device("cpu")
