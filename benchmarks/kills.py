"""Kill each method's training again and again with SIGKILL, and compare its end with that of a run left alone.

    python benchmarks/kills.py [--kills 50] [--processes 1] [METHOD ...]

Every other kill waits for a checkpoint to be half written. On several processes the victim is one of the workers, and
every tenth time the kernel. It exits with 1 unless all weights are equal bit for bit.
"""

import argparse
import multiprocessing
import random
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import peft.tuners.lora.bnb  # noqa: F401  (seconds that each new kernel is spared)
import psutil
import torch
from tiny_runs import CONFIGS, train

from course_lib.runtime.checkpoints import WEIGHTS, Checkpoints
from course_lib.runtime.run import Run

FORK = multiprocessing.get_context("fork")  # this process does no work in torch, so it can be forked


def be_a_kernel(methods: list[str], folder: Path, n_processes: int, steps: int) -> None:
    """As a user would: after a failure, the same call again."""
    torch.set_num_threads(1)
    for method in methods:
        for name in ("alone", "killed"):
            while True:
                run = Run("kills", {}, folder / method / name, num_processes=n_processes)
                try:
                    train(method, run, is_noisy=True, steps=steps, checkpoint_every=2, log_every=2)
                    break
                except RuntimeError as error:
                    if "without a word" not in str(error):
                        raise


def wait_until(condition, kernel: multiprocessing.Process) -> None:
    while not condition():
        if not kernel.is_alive():
            sys.exit(f"Training ended before all the kills were made, with the status {kernel.exitcode}.")
        time.sleep(0.0005)


def kill_and_resume(methods: list[str], folder: Path, n_kills: int, n_processes: int) -> dict[str, int]:
    """Returns how many kills left a half-written checkpoint, by method."""
    generator, torn = random.Random(0), dict.fromkeys(methods, 0)

    def start(remaining: list[str]) -> multiprocessing.Process:
        kernel = FORK.Process(target=be_a_kernel, args=(remaining, folder, n_processes, 8 + 8 * n_kills))
        kernel.start()
        return kernel

    kernel = start(methods)
    for index, method in enumerate(methods):
        checkpoints = Checkpoints(folder / method / "killed" / "checkpoints" / method)

        def is_saving(checkpoints: Checkpoints = checkpoints) -> bool:
            return any(checkpoints.folder.glob(".step-*.partial"))

        for kill in range(n_kills):
            done = checkpoints.latest_step()
            wait_until(lambda done=done, checkpoints=checkpoints: checkpoints.latest_step() > done, kernel)
            family = psutil.Process(kernel.pid).children(recursive=True)
            hits_kernel = n_processes == 1 or (index * n_kills + kill) % 10 == 0
            victim = psutil.Process(kernel.pid) if hits_kernel else generator.choice(family[-n_processes:])
            wait_until(is_saving, kernel) if kill % 2 else time.sleep(generator.uniform(0, 0.02))
            victim.kill()
            for process in family if hits_kernel else family[1:]:  # the agent outlives a worker, and only that
                wait_for_the_end(process)
            torn[method] += is_saving()
            if hits_kernel:
                kernel.join()
                kernel = start(methods[index:])
    kernel.join()
    return torn


def wait_for_the_end(process: psutil.Process) -> None:
    deadline = time.monotonic() + 60
    with suppress(psutil.NoSuchProcess):
        while process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                sys.exit(f"{process} lives on.")
            time.sleep(0.001)


def final_weights(run: Path, method: str) -> tuple[int, bytes]:
    checkpoints = Checkpoints(run / "checkpoints" / method)
    return checkpoints.latest_step(), (checkpoints.path(checkpoints.latest_step()) / WEIGHTS).read_bytes()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=list(CONFIGS))
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--processes", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        torn = kill_and_resume(arguments.methods, Path(scratch), arguments.kills, arguments.processes)
        is_equal = {
            method: len({final_weights(Path(scratch, method, name), method) for name in ("alone", "killed")}) == 1
            for method in arguments.methods
        }
    print("| Method | Kills | In the middle of a save | Equal weights |\n|---|---|---|---|")
    for method, equal in is_equal.items():
        print(f"| {method} | {arguments.kills} | {torn[method]} | {'yes' if equal else 'NO'} |")
    sys.exit(not all(is_equal.values()))
