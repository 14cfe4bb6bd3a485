"""A copy of the log, with tables of samples, for TensorBoard or Weights & Biases. It goes through accelerate."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from accelerate import Accelerator

from course_lib.runtime.config import TrainingConfig
from course_lib.runtime.digests import digest
from course_lib.runtime.metrics import MetricLog

Table = dict[str, list[Any]]  # by column


@dataclass(frozen=True)
class Recorder:
    log: MetricLog
    accelerator: Accelerator

    def __call__(self, step: int, values: dict[str, float], samples: Table | None = None) -> None:
        if not self.accelerator.is_main_process:
            return
        self.log.append(step, values)
        for tracker in self.accelerator.trackers:
            if samples and tracker.name == "wandb":
                tracker.log_table(
                    "samples", list(samples), list(map(list, zip(*samples.values(), strict=True))), step=step
                )
            elif samples:
                tracker.log({"samples": markdown(samples)}, step)
            tracker.log(values, step)


@contextmanager
def recording(log: MetricLog, accelerator: Accelerator, config: TrainingConfig, done: int) -> Iterator[Recorder]:
    """A stage that is resumed after `done` steps goes on with the same curves."""
    folder = log.path.parent.resolve()
    project = os.environ.get("WANDB_PROJECT", "rl-workbook") if config.tracker == "wandb" else log.stage
    attempt = len(list(folder.glob("attempt-*")))
    wandb = {"name": f"{folder.name}/{log.stage}", "id": digest(folder, log.stage, attempt), "resume": "allow"}
    options = {
        "tensorboard": {"purge_step": done + 1 if done else 0},
        "wandb": wandb | {"dir": folder, "config": config.flat(), "settings": {"silent": True, "console": "off"}},
    }
    accelerator.init_trackers(project, init_kwargs=options)
    try:
        yield Recorder(log, accelerator)
    finally:
        for tracker in accelerator.trackers:
            tracker.finish()


def markdown(table: Table) -> str:
    """With every mark written as an entity, so that a sample stays text."""

    def cell(value: Any) -> str:
        text = f"{value:.3f}" if isinstance(value, float) else str(value).replace("\n", "↵")
        return re.sub(r"[^\w ,.]|_", lambda mark: f"&#{ord(mark[0])};", text)

    rows = [map(cell, table), ["---"] * len(table), *(map(cell, row) for row in zip(*table.values(), strict=True))]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
