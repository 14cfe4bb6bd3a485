"""The one training loop. It runs alike in a notebook's kernel and in each of several worker processes."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import DistributedDataParallelKwargs

from course_lib.core import ranks
from course_lib.core.devices import best_device
from course_lib.core.errors import WorkbookError, first_line
from course_lib.core.fast.frozen_blocks import sharing_blocks
from course_lib.core.fast.layers import recomputing
from course_lib.core.models import LanguageModel
from course_lib.core.seeding import seeded
from course_lib.runtime import stopping
from course_lib.runtime.checkpoints import LOG, Checkpoints
from course_lib.runtime.config import TrainingConfig
from course_lib.runtime.engine import Engine
from course_lib.runtime.metrics import MetricLog, Recorder, recording
from course_lib.runtime.trainee import StateWatch, Trainee, transformer_blocks
from course_lib.runtime.updates import Updates, check_alike


def fit(learner: Trainee, checkpoints: Checkpoints, log: MetricLog, report: ranks.Report) -> None:
    """Train from the latest checkpoint, whose weights `learner` has, to the last step or until asked to stop."""
    config, done = learner.config, checkpoints.latest_step()
    accelerator = Accelerator(
        cpu=best_device().type == "cpu",
        kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False)],
        log_with=config.tracker,
        project_dir=log.path.parent / config.tracker if config.tracker else None,
    )
    for model in (part for part in learner.modules() if isinstance(part, LanguageModel)):
        model.is_sharded = config.is_sharded
    watch, engine = StateWatch(learner), engine_for(config)(learner, accelerator)
    if done:
        engine.load_optimizer(checkpoints.path(done))
    began = time.perf_counter()
    with torch.no_grad():
        learner.start()
    before = time.perf_counter() - began + max((line.get("train_seconds", 0.0) for line in log.read()), default=0.0)

    def save(folder: Path) -> None:
        engine.save(folder)
        if ranks.index() == 0:
            log.copy_to(folder / LOG)

    with (
        recomputing(transformer_blocks(learner) if config.gradient_checkpointing else []),
        recording(log, accelerator, config, done) as record,
    ):
        if not done:
            evaluate(learner, 0, {}, record, checkpoints)
        updates, seconds = Updates(engine), 0.0
        for step in range(done + 1, config.steps + 1):
            began = time.perf_counter()
            with watch.step():
                train_step(updates, step)
            seconds += time.perf_counter() - began

            is_last = step == config.steps
            evaluates = is_last or step % config.eval_every == 0
            if evaluates or step % config.log_every == 0:
                values = {**updates.summary(seconds), "lr": engine.optimizer.param_groups[0]["lr"]}
                values |= {"loss_scale": engine.loss_scale} if engine.is_scaled else {}
                values["train_seconds"] = before = before + seconds
                if evaluates:
                    evaluate(learner, step, values, record, checkpoints)
                else:
                    with writing(step, checkpoints):
                        record(step, values)
                seconds = 0.0
            stops = ranks.anyone(stopping.is_requested())
            if is_last or stops or any(step % n == 0 for n in (config.checkpoint_every, config.keep_every) if n):
                if is_last and not done and not updates.count:
                    raise WorkbookError("No step has called update(batch), so nothing was learned.")
                watch.check_checkpoint()
                engine.check_agreement(step)
                with writing(step, checkpoints):
                    checkpoints.save(step, save, config.keep_checkpoints, config.keep_every)
            report(step)
            if stops:
                break


@torch.no_grad()
def train_step(updates: Updates, step: int) -> None:
    learner, updates.step = updates.engine.learner, step
    updates.engine.set_learning_rate(schedule(learner.config, step))
    with seeded(learner.seed, step, stream=1), sharing_blocks(learner.model, *learner.modules()):
        metrics = learner.step(step, updates)
    if isinstance(metrics, Iterator):
        raise WorkbookError("step must not yield its batches. Call update(batch) on each.")
    check_alike([], step)
    updates.note(metrics)


@torch.no_grad()
def evaluate(learner: Trainee, step: int, values: dict[str, float], record: Recorder, checkpoints: Checkpoints) -> None:
    """Every process takes part: the sampler and the judges divide the rows among them."""
    with seeded(learner.seed, step):
        values, samples = values | learner.evaluate(), learner.samples() if learner.config.tracker else None
    if values:
        with writing(step, checkpoints):
            record(step, values, samples)


@contextmanager
def writing(step: int, checkpoints: Checkpoints) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # on a full disk, safetensors and torch each raise their own kinds
        if ranks.is_lost_peer(error) or isinstance(error, torch.OutOfMemoryError):
            raise
        before = f"the checkpoint of step {done}" if (done := checkpoints.latest_step()) else "the start"
        raise WorkbookError(
            f"Cannot save step {step} in {checkpoints.folder}: {first_line(error)}\n"
            f"If the disk is full, make room. Running it again goes on from {before}."
        ) from error


def engine_for(config: TrainingConfig) -> type[Engine]:
    if config.sharding == "fsdp":
        from course_lib.runtime.fsdp import FSDPEngine

        return FSDPEngine
    if config.uses_deepspeed:
        from course_lib.runtime.zero import ZeroEngine

        return ZeroEngine
    return Engine


def schedule(config: TrainingConfig, step: int) -> float:
    """The share of the peak learning rate. It depends on the step alone, not on the processes or on resuming."""
    warmup = round(config.warmup * config.steps)
    if step <= warmup:
        return step / warmup
    elapsed = (step - warmup - 1) / (config.steps - warmup)
    factors = {"constant": 1.0, "linear": 1 - elapsed, "cosine": (1 + math.cos(math.pi * elapsed)) / 2}
    return factors[config.schedule]
