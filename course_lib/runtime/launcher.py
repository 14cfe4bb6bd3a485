"""A machine's agent: a process in which torch has done no work, and which can therefore fork a job's workers."""

import json
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # looks for GPUs without starting CUDA, which would spoil the fork

from accelerate import notebook_launcher

from course_lib.runtime import stopping
from course_lib.runtime.nodes import kept_alive, split_address
from course_lib.runtime.worker import work

FORK = multiprocessing.get_context("fork")


def join(address: str) -> None:
    """Work for the kernel at this address, and for each that follows it there."""
    host, port = split_address(address)
    while True:
        with suppress(OSError):  # nobody is listening yet
            link = kept_alive(socket.create_connection((host, port), timeout=10))
            with stopping.deferred():  # this machine's workers are needed until the kernel has saved and gone
                serve(Connection(link.detach()))
        time.sleep(0.5)


def serve(kernel: Connection) -> None:
    """Do one job after another, until the kernel is gone."""
    for module in ("course_lib.runtime.loop", "transformers.modeling_utils"):  # once, and not in every worker
        import_module(module)
    with kernel, suppress(EOFError, ConnectionError):
        while True:
            order, (lifeline, held) = json.loads(kernel.recv_bytes()), FORK.Pipe(duplex=False)
            launcher = FORK.Process(target=_launch, args=(order, lifeline, [held, kernel]))
            launcher.start()
            try:
                while launcher.is_alive() and not kernel.poll():
                    if stopping.is_requested():
                        with suppress(OSError):
                            Path(order["folder"], "stop").touch()
                    wait([kernel, launcher.sentinel], timeout=1)
                kernel.send_bytes(str(launcher.exitcode).encode())
                kernel.recv_bytes()
            finally:
                launcher.kill()
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(launcher.pid, signal.SIGKILL)  # type: ignore[arg-type]
                launcher.join()
            kernel.send_bytes(b"ended")


def _launch(order: dict[str, Any], lifeline: Connection, the_agents: list[Connection]) -> None:
    os.setpgid(0, 0)  # a group of its own, which one signal ends
    for connection in the_agents:
        connection.close()
    threading.Thread(target=_end_with_the_agent, args=(lifeline,), daemon=True).start()

    folder, n_processes, node = Path(order["folder"]), order["num_processes"], order["node_rank"]
    if not folder.is_dir() or folder.stat().st_uid != os.getuid() or folder.stat().st_mode & 0o077:
        sys.exit(f"{folder} is missing here, or is not this user's alone. Every node must see the run's folder.")
    with (folder / f"output-{node}.txt").open("wb") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    os.environ.update(order["environment"] | {"OMP_NUM_THREADS": str(order["threads"])})
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # DeepSpeed builds its kernels with ninja
    os.environ["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = "1200"  # seconds for a last checkpoint, after SIGTERM
    sys.path[:0] = order["path"]
    with suppress(FileNotFoundError):
        os.chdir(order["cwd"])

    if n_processes == 1:  # notebook_launcher would take this for a job with no peers
        place = {"RANK": node, "WORLD_SIZE": order["num_nodes"], "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
        place |= {"MASTER_ADDR": order["host"], "MASTER_PORT": order["port"]}
        os.environ.update({name: str(value) for name, value in place.items()})
    notebook_launcher(
        work,
        (folder,),
        num_processes=n_processes,
        num_nodes=order["num_nodes"],
        node_rank=node,
        master_addr=order["host"],
        use_port=str(order["port"]),
    )


def _end_with_the_agent(lifeline: Connection) -> None:
    """The agent holds the other end and never writes to it, so it turns readable when the agent dies."""
    lifeline.poll(None)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    # A scheduler's SIGTERM reaches every process. The agent must stay while the workers save; it ends with the kernel.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    serve(Connection(os.dup(0)))
