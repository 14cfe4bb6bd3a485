"""The one training loop. It runs alike in a notebook's kernel and in each of several worker processes."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import DistributedDataParallelKwargs
from torch import Tensor

from course_lib.core import ranks
from course_lib.core.devices import best_device, tf32_products
from course_lib.core.errors import WorkbookError, first_line
from course_lib.core.models import LanguageModel
from course_lib.runtime import stopping
from course_lib.runtime.checkpoints import LOG, Checkpoints
from course_lib.runtime.config import TrainingConfig
from course_lib.runtime.engines.replicated import Engine
from course_lib.runtime.learner import Batch, Learner
from course_lib.runtime.metrics import MetricLog
from course_lib.runtime.recomputing import recomputing
from course_lib.runtime.seeding import seeded
from course_lib.runtime.tracking import Recorder, recording

Seen = dict[str, list[Tensor]]  # each term's values since the last line of the log


def fit(learner: Learner, checkpoints: Checkpoints, log: MetricLog, report: ranks.Report) -> None:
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
    engine = engine_for(config)(learner, accelerator)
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
        recomputing(learner.blocks() if config.gradient_checkpointing else []),
        recording(log, accelerator, config, done) as record,
    ):
        if not done:
            evaluate(learner, 0, {}, record, checkpoints)
        seen: Seen = defaultdict(list)
        seconds = 0.0
        for step in range(done + 1, config.steps + 1):
            began = time.perf_counter()
            train_step(engine, step, seen)
            seconds += time.perf_counter() - began

            is_last = step == config.steps
            evaluates = is_last or step % config.eval_every == 0
            if evaluates or step % config.log_every == 0:
                values = {**summarise(seen, learner.spread_of, seconds), "lr": engine.optimizer.param_groups[0]["lr"]}
                values |= {"loss_scale": engine.loss_scale} if engine.is_scaled else {}
                values["train_seconds"] = before = before + seconds
                if evaluates:
                    evaluate(learner, step, values, record, checkpoints)
                else:
                    with writing(step, checkpoints):
                        record(step, values)
                seen, seconds = defaultdict(list), 0.0
            stops = ranks.anyone(stopping.is_requested())
            if is_last or stops or any(step % n == 0 for n in (config.checkpoint_every, config.keep_every) if n):
                engine.check_agreement(step)
                with writing(step, checkpoints):
                    checkpoints.save(step, save, config.keep_checkpoints, config.keep_every)
            report(step)
            if stops:
                break


def train_step(engine: Engine, step: int, seen: Seen) -> None:
    learner = engine.learner
    engine.set_learning_rate(schedule(learner.config, step))
    with seeded(learner.seed, step, ranks.index()):
        for batch in learner.batches(step):
            accumulate_gradients(engine, batch, seen)
            if (norm := engine.update(step)) is not None:
                seen["grad_norm"].append(norm.reshape(1))
    for name, value in learner.step_metrics.items():
        seen[name].append(torch.tensor([value]))


def accumulate_gradients(engine: Engine, batch: Batch, seen: Seen) -> None:
    """Leave in `.grad` the gradient of the mean loss over the whole batch's actions, however it is split up."""
    # Dividing by the whole batch's count weighs every action alike; the processes' gradients are then averaged.
    scale = ranks.count() / batch.n_actions
    pieces = ranks.deal(torch.arange(len(batch)), engine.config.microbatch_size)
    for index, (rows, counts) in enumerate(pieces):
        with engine.accumulating(is_last=index == len(pieces) - 1):
            terms = engine.model(batch[rows].to(engine.accelerator.device))
            with tf32_products(engine.learner.model.uses_tf32):
                engine.backward(terms["loss"].sum() * scale * counts)
        for name, values in terms.items():
            seen[name].append(values.detach() if counts else values.detach()[:0])


@torch.no_grad()
def evaluate(learner: Learner, step: int, values: dict[str, float], record: Recorder, checkpoints: Checkpoints) -> None:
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
        from course_lib.runtime.engines.fsdp import FSDPEngine

        return FSDPEngine
    if config.uses_deepspeed:
        from course_lib.runtime.engines.zero import ZeroEngine

        return ZeroEngine
    return Engine


def summarise(seen: Seen, spread_of: tuple[str, ...], seconds: float) -> dict[str, float]:
    """Each term's mean over the actions of all processes."""
    everyones = ranks.gather({name: torch.cat(values).float().cpu() for name, values in seen.items()})
    terms = {name: torch.cat([theirs[name] for theirs in everyones]) for name in seen}
    summary = {name: values.mean() for name, values in terms.items()}
    for name in spread_of:
        values = terms[name]
        summary |= {f"{name}_min": values.min(), f"{name}_max": values.max(), f"{name}_std": values.std(correction=0)}
    return {name: float(value) for name, value in summary.items()} | {"tokens_per_second": len(terms["loss"]) / seconds}


def schedule(config: TrainingConfig, step: int) -> float:
    """The share of the peak learning rate. It depends on the step alone, not on the processes or on resuming."""
    warmup = round(config.warmup * config.steps)
    if step <= warmup:
        return step / warmup
    elapsed = (step - warmup - 1) / (config.steps - warmup)
    factors = {"constant": 1.0, "linear": 1 - elapsed, "cosine": (1 + math.cos(math.pi * elapsed)) / 2}
    return factors[config.schedule]
