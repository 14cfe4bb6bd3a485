"""Training one stage of a run: here or on several processes, from the start or from a checkpoint, or not at all."""

import tempfile
from collections.abc import Callable
from contextlib import closing
from functools import partial

import torch

from course_lib.core.errors import WorkbookError
from course_lib.core.memory import within_memory
from course_lib.core.progress import progress_bar
from course_lib.runtime import sending, stopping
from course_lib.runtime.checkpoints import Checkpoints
from course_lib.runtime.digests import digest
from course_lib.runtime.engines.zero_settings import users_settings
from course_lib.runtime.learner import Learner
from course_lib.runtime.loop import fit
from course_lib.runtime.metrics import MetricLog, Record
from course_lib.runtime.run import Run
from course_lib.runtime.seeding import seeded


def train(learner: Learner, run: Run | None, stage: str, at_step: int | None = None) -> list[Record]:
    """Train `learner` in place, and return its log. A finished stage is only loaded. With no run, nothing is kept.

    It is left with the weights of the checkpoint `at_step`, by default the last.
    """
    if run is None:
        with tempfile.TemporaryDirectory() as scratch, closing(Run(stage, {}, scratch, is_local=True)) as own:
            return train(learner, own, stage, at_step)

    config = learner.config
    check_sharding(learner)
    theirs = {"deepspeed_settings": digest(users_settings(config))} if config.deepspeed_config else {}
    run.enter_stage(stage, learner.identity() | theirs)
    checkpoints, log = Checkpoints(run.directory / "checkpoints" / stage), run.log(stage)

    said: set[str] = set()

    def show(records: list[Record]) -> None:
        run.monitor(records)
        so_far = [record for record in records if at_step is None or record["step"] <= at_step]
        for symptom in sorted(set(learner.symptoms(so_far)) - said):
            run.warn(symptom)
            said.add(symptom)

    if (done := checkpoints.latest_sound_step()) < config.steps:
        log.rewind(done or -1)
        if done:
            checkpoints.load(learner.changing_weights())
        else:
            with torch.no_grad(), seeded(learner.seed):
                learner.calibrate()
        with run.training(), stopping.deferred():
            _fit(learner, run, checkpoints, log, done, show)
        if checkpoints.latest_step() < config.steps:
            raise WorkbookError(f"Training was told to stop, and saved step {checkpoints.latest_step()} of {stage}.")

    run.world_size = max(run.world_size, checkpoints.load(learner.changing_weights(), at_step))
    show(records := log.read())
    return records


def _fit(
    learner: Learner,
    run: Run,
    checkpoints: Checkpoints,
    log: MetricLog,
    done: int,
    show: Callable[[list[Record]], None],
) -> None:
    config, device, news = learner.config, learner.model.device, log.follow()
    with progress_bar(f"Training {log.stage}", config.steps, done) as bar:

        def report(step: int) -> None:
            nonlocal done
            bar.update(step - done)
            has_news, done = step // config.log_every > done // config.log_every, step
            if has_news:
                show(next(news))

        try:
            if run.has_workers or config.is_sharded:
                # A learner to be sharded is sent from main memory, so that each worker moves only its shard.
                with sending.parked([*learner.parameters(), *learner.buffers()] if config.is_sharded else []):
                    run.launch(partial(fit, learner, checkpoints, log), report)
            else:
                within_memory(fit, learner, checkpoints, log, report)
        finally:
            learner.zero_grad()  # of a step that was cut short
            learner.to(device)


def check_sharding(learner: Learner) -> None:
    if learner.config.is_sharded and learner.model.bits:
        raise WorkbookError("An 8-bit or 4-bit model cannot be sharded. Choose one of the two.")
    if learner.config.uses_deepspeed and learner.model.dtype == torch.float16:
        raise WorkbookError("DeepSpeed is not supported in fp16. Set precision to bf16, or sharding to fsdp.")
