"""Training one stage of a run: here or on several processes, from the start or from a checkpoint, or not at all."""

import tempfile
import warnings
from collections.abc import Callable
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import torch

from course_lib.core.errors import WorkbookError
from course_lib.core.memory import within_memory
from course_lib.core.progress import progress_bar
from course_lib.runtime import sending, stopping
from course_lib.runtime.checkpoints import LOG, RECORD, Checkpoints
from course_lib.runtime.code import Survey, own_attributes
from course_lib.runtime.digests import digest, is_library, some_weights
from course_lib.runtime.engines.zero_settings import users_settings
from course_lib.runtime.identity import Identity, computed, is_comparable
from course_lib.runtime.learner import Learner
from course_lib.runtime.loop import fit
from course_lib.runtime.metrics import MetricLog, Record
from course_lib.runtime.run import Run
from course_lib.runtime.seeding import seeded
from course_lib.runtime.storage import read_record


def train(learner: Learner, run: Run | None, stage: str, at_step: int | None = None) -> list[Record]:
    """Train `learner` in place, and return its log. A finished stage is only loaded. With no run, nothing is kept.

    It is left with the weights of the checkpoint `at_step`, by default the last.
    """
    if run is None:
        with tempfile.TemporaryDirectory() as scratch, closing(Run(stage, {}, scratch, is_local=True)) as own:
            return train(learner, own, stage, at_step)

    config = learner.config
    check_sharding(learner)
    run.enter_stage(stage, identity := identity_of(learner))
    checkpoints, log = Checkpoints(run.directory / "checkpoints" / stage), run.log(stage)

    said: set[str] = set()

    def show(records: list[Record]) -> None:
        run.monitor(records)
        so_far = [record for record in records if at_step is None or record["step"] <= at_step]
        for symptom in sorted(set(learner.symptoms(so_far)) - said):
            run.warn(symptom)
            said.add(symptom)

    if done := checkpoints.latest_sound_step():
        _recover_log(log, checkpoints)
        _tell_of_stored(learner, run, stage, identity, checkpoints, at_step)
    with run.watching(partial(survey, learner), identity.code):
        if done < config.steps:
            log.rewind(done or -1)
            if done:
                checkpoints.load(learner.changing_weights())
            else:
                with torch.no_grad(), seeded(learner.seed):
                    within_memory(learner.calibrate)
            with run.training(stage), stopping.deferred():
                _fit(learner, run, checkpoints, log, done, show)
            if (done := checkpoints.latest_step()) < config.steps:
                raise WorkbookError(f"Training was told to stop, and saved step {done} of {stage}.")
        run.world_size = max(run.world_size, checkpoints.load(learner.changing_weights(), at_step))

    show(records := log.read())
    return records


def survey(learner: Learner) -> Survey:
    kind = type(learner)
    if is_library(kind.__module__) and not own_attributes(learner):
        return Survey(learner.supplied, using=kind)
    return Survey(learner.supplied | {"learner": SimpleNamespace(**own_attributes(learner), **{"class": kind})})


def identity_of(learner: Learner) -> Identity:
    config, weights, data = learner.config, digest(learner.model), learner.identity()
    sample = torch.cat([some.float().cpu() for some in some_weights(learner.model)])
    values = {**config.flat(), "seed": learner.seed, "model": computed(weights, sample.tolist()), **data}
    values |= {"deepspeed_settings": digest(users_settings(config))} if config.deepspeed_config else {}

    def as_released() -> dict[str, str]:
        functions = {name: digest(function) for name, function in learner.supplied.items()}
        return functions | {"model": weights} | ({"data": digest(learner.episodes)} if "rewards" in data else {})

    return Identity(values, survey(learner), as_released)


def _recover_log(log: MetricLog, checkpoints: Checkpoints) -> None:
    records, kept = log.read(), MetricLog(checkpoints.path(checkpoints.latest_step()) / LOG, log.stage)
    if len(records) < len(kept.read()):
        log.rewind(-1)
        kept.copy_to(log.path)
    elif not records and not kept.path.exists():
        warnings.warn(f"The log of {log.stage} is gone from {log.path}. resume=False makes it again.", stacklevel=3)


def _tell_of_stored(
    learner: Learner, run: Run, stage: str, identity: Identity, checkpoints: Checkpoints, at_step: int | None
) -> None:
    done, config, stored = checkpoints.latest_step(), learner.config, run.found.get(stage, {})
    if done < config.steps:
        run.say(f"{stage} goes on from step {done} of {config.steps}.")
    elif at_step is None or stage not in run.trained:
        run.say(f"{stage} is finished, so it was only loaded from {run.directory}. resume=False trains it again.")
    if stored and stored.get("made_with", {}).get("release") != identity.code.release:
        run.say(f"{stage} was stored by another version of the package. Any further steps use this one's code.")
    if "code" in stored and not is_comparable(stored) and learner.supplied:
        run.say(f"{stage} was stored by another version of Python, so an edit to your functions may go unnoticed.")
    if "code" in stored and "rewards" in stored and stored["rewards"]["digest"] != identity.values["rewards"]["digest"]:
        run.say(f"The rewards differ a little from those of {stored['rewards']['machine']}, as by rounding.")
    was_shared = read_record(checkpoints.path(done) / RECORD)["world_size"] > 1 and not config.is_sharded
    if stored and "code" not in stored and was_shared and learner.model.dtype != torch.float32:
        run.warn(
            f"{stage} was trained on several processes by a version in which, in 16 bits, they stopped sharing their "
            "gradients once the model had sampled: always in PPO and GRPO. resume=False trains it again."
        )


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
