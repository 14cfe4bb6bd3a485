"""The one training loop. It runs alike in a notebook's kernel and in each of several processes."""

import math
import time
from collections.abc import Iterator

import torch
from accelerate import Accelerator
from accelerate.utils import DistributedDataParallelKwargs

from course_lib.core import ranks
from course_lib.core.devices import best_device
from course_lib.core.episodes import Episodes
from course_lib.core.errors import WorkbookError, first_line
from course_lib.core.fast.frozen_blocks import sharing_blocks
from course_lib.core.models import LanguageModel
from course_lib.core.rollouts import recording_rollouts
from course_lib.core.seeding import seeded
from course_lib.runtime import stopping
from course_lib.runtime.checkpoints import Checkpoints
from course_lib.runtime.config import TrainingConfig
from course_lib.runtime.engine import Engine
from course_lib.runtime.metrics import MetricLog, Recorder, best_line, recording
from course_lib.runtime.recomputing import recomputing
from course_lib.runtime.rollout_log import RolloutLog, with_advantages
from course_lib.runtime.state_watch import StateWatch
from course_lib.runtime.trainee import Trainee, transformer_blocks
from course_lib.runtime.updates import Updates, check_same_batch

UNEVALUATED = "evaluation_failed"  # marks a line of the log, which resuming completes


def awaits_evaluation(log: MetricLog) -> bool:
    return any(UNEVALUATED in line for line in log.read()[-1:])


def fit(learner: Trainee, checkpoints: Checkpoints, log: MetricLog, rollouts: RolloutLog, report: ranks.Report) -> None:
    """Train from the latest checkpoint, whose weights `learner` has, to the last step or until asked to stop."""
    config, resume_step = learner.config, checkpoints.latest_step()
    accelerator = Accelerator(
        cpu=best_device().type == "cpu",
        mixed_precision="no",  # each model chooses its own, whatever `accelerate launch` was told
        kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False)],
        log_with=config.tracker,
        project_dir=log.path.parent / config.tracker if config.tracker else None,
    )
    for part in learner.modules():
        if isinstance(part, LanguageModel):
            part.is_sharded = config.is_sharded
    watch = StateWatch(learner)
    engine = engine_for(config)(learner, accelerator)
    if resume_step:
        engine.load_optimizer(checkpoints.path(resume_step))

    with (
        recomputing(transformer_blocks(learner) if config.gradient_checkpointing else []),
        recording(log, accelerator, config, resume_step) as logger,
    ):
        Loop(engine, watch, checkpoints, logger, rollouts).run(report)
    ranks.barrier()  # the last checkpoint is there for all to read


class Loop:
    def __init__(
        self, engine: Engine, watch: StateWatch, checkpoints: Checkpoints, logger: Recorder, rollouts: RolloutLog
    ) -> None:
        self.engine, self.watch = engine, watch
        self.checkpoints, self.logger, self.rollouts = checkpoints, logger, rollouts
        self.learner, self.config = engine.learner, engine.config
        self.updates = Updates(engine)
        self.step = self.first_step = self.saved_step = checkpoints.latest_step()  # `step` is the last whole one
        log = logger.log.read()
        self.is_new = not log  # and so not resumed, though it may be a branch
        self.train_seconds = max((line.get("train_seconds", 0.0) for line in log), default=0.0)
        self.best = best_line(log)
        self.unlogged_seconds = 0.0
        self.is_saving = False

    def run(self, report: ranks.Report) -> None:
        try:
            with stopping.watchdog(self._is_between_steps):
                self._take_steps(report)
        except (Exception, KeyboardInterrupt, ranks.StepAbandoned) as error:
            on_all_ranks = ranks.count() == 1 or isinstance(error, ranks.SharedError | ranks.StepAbandoned)
            if on_all_ranks and self.step > self.saved_step and self._is_between_steps():
                self._save()
                ranks.barrier()  # no process may end the job before the first has written
            if not isinstance(error, ranks.StepAbandoned):
                raise

    def _is_between_steps(self) -> bool:
        """Whether the weights are those of the last whole step, and no checkpoint is half written."""
        return not (self.updates.has_touched_weights or self.is_saving)

    def _take_steps(self, report: ranks.Report) -> None:
        config, began = self.config, time.perf_counter()
        with torch.no_grad():
            self.learner.start()
        self.train_seconds += time.perf_counter() - began
        if self.is_new:
            self._log({}, evaluates=True)
        elif awaits_evaluation(self.logger.log):
            line = self.logger.log.read()[-1]
            ranks.barrier()
            if ranks.index() == 0:
                self.logger.log.rewind(self.step - 1)
            self._log({name: line[name] for name in line if name not in ("stage", "step", UNEVALUATED)}, evaluates=True)

        while self.step < config.steps:
            began = time.perf_counter()
            with self.watch.step():
                sampled = train_step(self.updates, self.step + 1)
            if sampled and config.save_rollouts and ranks.index() == 0:
                self.rollouts.write(self.step + 1, self.learner.model, sampled, getattr(config, "group_size", None))
            self.step += 1
            self.updates.has_touched_weights = False
            self.unlogged_seconds += time.perf_counter() - began

            is_last = self.step == config.steps
            if is_last and self.first_step == 0 and self.updates.count == 0:
                raise WorkbookError("No step has called update(batch), so nothing was learned.")
            if is_last or self._is_due(config.eval_every, config.log_every):
                self._log(self._summarize(), evaluates=is_last or self._is_due(config.eval_every))
            stops = ranks.anyone(stopping.is_requested())
            is_best = self.step == self.best.get("step")
            if is_last or is_best or stops or self._is_due(config.checkpoint_every, config.keep_interval):
                self._save()
            report(self.step)
            if stops:
                break

    def _is_due(self, *intervals: int | None) -> bool:
        return any(self.step % interval == 0 for interval in intervals if interval)

    def _summarize(self) -> dict[str, float]:
        """Return the log's values for the steps since its last line."""
        values = self.updates.summary(self.unlogged_seconds) | {"lr": self.engine.optimizer.param_groups[0]["lr"]}
        if self.engine.is_scaled:
            values["loss_scale"] = self.engine.loss_scale
        self.train_seconds += self.unlogged_seconds
        self.unlogged_seconds = 0.0
        return values | {"train_seconds": self.train_seconds}

    @torch.no_grad()
    def _log(self, values: dict[str, float], evaluates: bool) -> None:
        """Write a line of the log, even if evaluation fails. Every process takes part in evaluation."""
        samples = None
        try:
            if evaluates:
                with seeded(self.learner.seed, self.step):
                    values = values | self.learner.evaluate()
                    values |= self._note_best(values)
                    samples = self.learner.samples() if self.config.tracker else None
        except BaseException:
            self.logger(self.step, values | {UNEVALUATED: True})
            raise
        if values:
            self.logger(self.step, values, samples)

    def _note_best(self, values: dict[str, float]) -> dict[str, float]:
        """Compare the learner's `criterion`, if it has one, with the best so far. Return the best step, for the log."""
        if self.learner.criterion is None or (self.is_new and self.step == self.first_step):
            return {}
        name, sign = self.learner.criterion
        value = ranks.gather(values.get(name, math.nan))[0]  # so that all processes decide alike
        if math.isfinite(value) and (not self.best or sign * value > sign * self.best[name]):
            self.best = {"step": self.step, name: value}
        return {"best_step": self.best["step"]} if self.best else {}

    def _save(self) -> None:
        if self.first_step == 0 and self.updates.count == 0:  # nothing has been learned
            return
        self.is_saving = True  # and stays so after a failure, which a second try would only repeat
        self.watch.check_checkpoint()
        self.engine.check_weights_in_sync(self.step)
        try:
            self.checkpoints.save(self.step, self.engine.save, keep=self._is_due(self.config.keep_interval))
            if ranks.index() == 0:
                self.checkpoints.prune(self.config.keep_checkpoints, self.best.get("step"))
        except Exception as error:  # on a full disk, safetensors and torch each raise their own kinds
            if ranks.is_lost_peer(error) or isinstance(error, torch.OutOfMemoryError):
                raise
            raise WorkbookError(
                f"Cannot save step {self.step} in {self.checkpoints.folder}: {first_line(error)}\n"
                "If the disk is full, make room."
            ) from error
        self.is_saving = False
        self.saved_step = self.step


@torch.no_grad()
def train_step(updates: Updates, step: int) -> list[Episodes]:
    """Take one step. Return the rollouts that it sampled from the policy, with their advantages."""
    learner = updates.engine.learner
    updates.step, updates.sampled_batches = step, []
    updates.engine.set_learning_rate(schedule(learner.config, step))
    with (
        seeded(learner.seed, step, stream=1),
        sharing_blocks(learner.model, *learner.modules()),
        recording_rollouts(learner.model) as rollouts,
    ):
        metrics = learner.step(step, updates)
    if isinstance(metrics, Iterator):
        raise WorkbookError("step must not yield its batches. Call update(batch) on each.")
    check_same_batch([], step)
    updates.add_metrics(metrics)
    return with_advantages(rollouts, updates.sampled_batches)


def engine_for(config: TrainingConfig) -> type[Engine]:
    if config.sharding == "fsdp":
        from course_lib.runtime.fsdp import FSDPEngine

        return FSDPEngine
    if config.uses_deepspeed:
        from course_lib.runtime.zero import ZeroEngine

        return ZeroEngine
    return Engine


def schedule(config: TrainingConfig, step: int) -> float:
    """Return the share of the peak learning rate. It depends on the step alone, not on processes or on resuming."""
    warmup = round(config.warmup * config.steps)
    if step <= warmup:
        return step / warmup
    elapsed = (step - warmup - 1) / (config.steps - warmup)
    factors = {"constant": 1.0, "linear": 1 - elapsed, "cosine": (1 + math.cos(math.pi * elapsed)) / 2}
    return factors[config.schedule]
