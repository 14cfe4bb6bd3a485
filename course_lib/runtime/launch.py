"""Running a job on several processes, from a kernel that has already used torch.

Forking such a kernel hangs, because its thread pools don't survive the fork. So the job is pickled (with cloudpickle,
which takes along functions written in a cell), and a fresh process on each machine, `launcher.py`, starts the workers.
Everything else passes through files in the job's folder. `sending.py` sees to the devices.
"""

import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import torch

from course_lib.core.devices import GPUFullError, best_device
from course_lib.core.errors import WorkbookError, first_line
from course_lib.core.ranks import Report
from course_lib.runtime import nodes, sending, stopping

T = TypeVar("T")


def check_processes(num_processes: int) -> None:
    if num_processes * nodes.count() == 1:
        return
    device = best_device().type
    if device == "mps" or os.name == "nt":
        raise WorkbookError("Several processes are not supported on Apple GPUs or Windows. Set num_processes to 1.")
    if device == "cuda" and num_processes > (gpus := torch.cuda.device_count()):
        raise WorkbookError(f"num_processes is {num_processes}, but the number of GPUs is {gpus}. Lower it.")


def launch(num_processes: int, where: Path, job: Callable[[Report], T], report: Report = lambda done: None) -> T:
    """Call `job` on so many processes of each machine, and return the first one's result. What it reports comes here.

    The job's files lie in `where`, which every machine must be able to reach.
    """
    check_processes(num_processes)
    where.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".job-", dir=where.resolve(), ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch)
        _store(job, folder / "job.pickle")
        order = {
            "folder": scratch,
            "num_processes": num_processes,
            "threads": max(1, torch.get_num_threads() // num_processes),
            "cwd": os.getcwd(),
            "path": sys.path,
        }
        # A worker needs the kernel's GPU. The job was stored first, so it still says what belongs on one.
        with sending.parked(sending.all_tensors()), nodes.working_on(order) as agents:
            has_failed = _watch(agents, folder, report)
        if has_failed:
            raise _failure(folder)
        with (folder / "result.pickle").open("rb") as file:
            return cloudpickle.load(file)  # written a moment ago, in a folder that only this user can enter


def _store(job: Any, path: Path) -> None:
    try:
        path.with_name("room").write_bytes(bytes(2**16))
        sending.store(job, path)
    except (TypeError, cloudpickle.pickle.PicklingError) as error:
        raise WorkbookError(
            f"The job cannot be sent to other processes: {first_line(error)}. "
            "Make sure that your functions use no open file, connection or widget."
        ) from error
    except (OSError, RuntimeError) as error:
        raise WorkbookError(f"Cannot write {path}: {first_line(error)}. If the disk is full, make room.") from error


def _watch(agents: list[Connection], folder: Path, report: Report) -> bool:
    """Wait until every machine has finished, or until any worker has failed, and say whether one has."""
    working, reported = list(agents), None
    while working:
        answered = wait(working, timeout=0.1)
        has_died = not all(nodes.has_succeeded(agent) for agent in working if agent in answered)
        working = [agent for agent in working if agent not in answered]
        # SIGTERM makes the launcher report a failure, even when its workers have all saved and ended well.
        if any(folder.glob("failure-*")) or (has_died and not (folder / "result.pickle").exists()):
            return True
        if stopping.is_requested():
            (folder / "stop").touch()
        with suppress(FileNotFoundError):
            if (done := int((folder / "progress").read_text())) != reported:
                report(reported := done)
    return False


def _failure(folder: Path) -> Exception:
    """The first worker to fail has the cause; the others only lost their peer."""
    failures = sorted(folder.glob("failure-*"), key=lambda path: (path.suffix == ".lost", path.name))
    text = failures[0].read_text(encoding="utf-8") if failures else ""
    if failures and failures[0].suffix == ".memory":
        return GPUFullError(text)
    if failures and failures[0].suffix != ".lost":
        return WorkbookError(text) if failures[0].suffix == ".message" else RuntimeError(f"A worker failed.\n{text}")
    output = "".join(path.read_text(errors="replace")[-2000:] for path in sorted(folder.glob("output-*")))
    return RuntimeError(f"A worker ended without a word, perhaps for lack of memory.\n{text[-500:]}\n{output}")
