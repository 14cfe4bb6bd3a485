"""Kill each method's training again and again with SIGKILL, and compare its end with that of a run left alone.

    python benchmarks/kills.py [--kills 50] [--processes 1] [METHOD ...]

Every other kill waits for a checkpoint to be half written. On several processes the victim is one of the workers, and
every tenth time the kernel. It exits with 1 unless some were made, and all weights are equal bit for bit.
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
    """As a user would: after a failure, the same call again, with resume=True."""
    torch.set_num_threads(1)
    for method in methods:
        for name in ("alone", "killed"):
            while True:
                run = Run("kills", {}, folder / method / name, resume=True, num_processes=n_processes)
                try:
                    train(method, run, is_noisy=True, steps=steps, checkpoint_every=2, log_every=2)
                    break
                except RuntimeError as error:
                    if "without a word" not in str(error):
                        raise


def wait_until(condition, kernel: multiprocessing.Process) -> None:
    while not condition():
        if not kernel.is_alive() and not condition():
            sys.exit(f"Training ended before all the kills were made, with the status {kernel.exitcode}.")
        time.sleep(0.0005)


def kill_and_resume(methods: list[str], folder: Path, n_kills: int, n_processes: int) -> dict[str, list[bool]]:
    """For each method's kills, whether each left a half-written checkpoint. A busy machine may fit in fewer."""
    generator, steps = random.Random(0), 8 + 8 * n_kills
    kills: dict[str, list[bool]] = {method: [] for method in methods}

    def start(remaining: list[str]) -> multiprocessing.Process:
        kernel = FORK.Process(target=be_a_kernel, args=(remaining, folder, n_processes, steps))
        kernel.start()
        return kernel

    kernel = start(methods)
    for index, method in enumerate(methods):
        stored = Checkpoints(folder / method / "killed" / "checkpoints" / method)
        for kill in range(n_kills):
            done = min(stored.latest_step(), steps - 1)
            wait_until(lambda done=done, stored=stored: stored.latest_step() > done, kernel)
            family = psutil.Process(kernel.pid).children(recursive=True)
            if kill % 2:
                wait_until(lambda stored=stored: is_saving(stored) or stored.latest_step() == steps, kernel)
            else:
                time.sleep(generator.uniform(0, 0.02))
            if stored.latest_step() >= steps - 2:
                break
            hits_kernel = n_processes == 1 or (index * n_kills + kill) % 10 == 0
            (psutil.Process(kernel.pid) if hits_kernel else generator.choice(family[-n_processes:])).kill()
            for process in family if hits_kernel else family[1:]:  # the agent outlives a worker, and only that
                wait_for_the_end(process)
            kills[method].append(is_saving(stored))
            if hits_kernel:
                kernel.join()
                kernel = start(methods[index:])
    kernel.join()
    return kills


def is_saving(checkpoints: Checkpoints) -> bool:
    return any(checkpoints.folder.glob(".step-*.partial"))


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
        kills = kill_and_resume(arguments.methods, Path(scratch), arguments.kills, arguments.processes)
        is_equal = {
            method: len({final_weights(Path(scratch, method, name), method) for name in ("alone", "killed")}) == 1
            for method in arguments.methods
        }
    print("| Method | Kills | In the middle of a save | Equal weights |\n|---|---|---|---|")
    for method, equal in is_equal.items():
        print(f"| {method} | {len(kills[method])} | {sum(kills[method])} | {'yes' if equal else 'NO'} |")
    sys.exit(not all(is_equal.values()) or not any(kills.values()))
