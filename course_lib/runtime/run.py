"""A run's folder: who it belongs to, and its results. A folder never holds two different runs."""

import itertools
import platform
import shutil
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import course_lib
from course_lib.core import ranks
from course_lib.core.errors import WorkbookError, first_line
from course_lib.runtime import nodes
from course_lib.runtime.checkpoints import Checkpoints
from course_lib.runtime.identity import Settings, changes, described, is_adjustment, name_for
from course_lib.runtime.launch import launch
from course_lib.runtime.locks import FolderLock
from course_lib.runtime.metrics import MetricLog, Record
from course_lib.runtime.storage import read_record, unused_path, write_record

T = TypeVar("T")
CONTENTS = (
    *("run.json", "results.json", "metrics.jsonl", "checkpoints"),
    *("policy", "sft", "reward", "tensorboard", "wandb"),
)


class Run:
    """A lesson's training stages and results, in one folder.

    `config` is everything that decides the results. With no `output_dir` the folder is named after it, so a changed
    setting starts a new run. A named folder that holds another run is refused, and so is one that is in use.
    """

    def __init__(
        self,
        lesson: str,
        config: Settings,
        output_dir: str | Path | None = None,
        *,
        resume: bool = True,
        num_processes: int = 1,
        is_local: bool = False,
    ) -> None:
        self.lesson, self.config, self.resume, self.num_processes = lesson, dict(config), resume, num_processes
        self.monitor: Callable[[list[Record]], None] = lambda log: None  # is shown a stage's log as it grows
        self.warn: Callable[[str], None] = warnings.warn  # is told of each sign of a broken run
        self.world_size = 1  # the most processes that any stage saw
        self._is_named = output_dir is not None
        self.has_workers = not is_local and num_processes * nodes.count() > 1
        self._lent: Callable[..., Any] | None = None
        self._started = time.monotonic()
        self._home = Path("runs", lesson, name_for(config)) if output_dir is None else Path(output_dir).expanduser()
        self._open(self._home)

    def launch(self, job: Callable[[ranks.Report], T], report: ranks.Report) -> T:
        return launch(self.num_processes, self.directory, job, report)

    def lend_workers(self) -> None:
        """Until the results are written, long sampling and scoring outside training go to the workers too."""
        ranks.workers = self._lent = partial(launch, self.num_processes, self.directory) if self.has_workers else None

    def identity_of(self, stage: str) -> Settings:
        """As it is stored: empty for a stage that has not begun."""
        return self._record["stages"].get(stage, {})

    def enter_stage(self, stage: str, identity: Settings) -> None:
        """Record what a training stage is made from. If a cell was edited since it last ran, this is another run."""
        self._lock.hold()
        if not self._is_named and self._changes(stage, identity):
            self._branch(self._home.with_name(f"{self._home.name}-{name_for(identity, stage)}"), stage)
        if (changed := self._changes(stage, identity)) and not self._goes_on_with(stage, changed):
            return
        self._record["stages"][stage] = dict(identity)
        self._record["outdated"] = [name for name in self._record.get("outdated", []) if name != stage]
        write_record(self.directory / "run.json", self._record)

    @contextmanager
    def training(self) -> Iterator[None]:
        with self._lock.exclusively():
            for leftover in self.directory.glob(".job-*"):  # of a kernel that was killed
                shutil.rmtree(leftover, ignore_errors=True)
            yield

    def log(self, stage: str) -> MetricLog:
        return MetricLog(self.directory / "metrics.jsonl", stage)

    def write_results(self, metrics: Mapping[str, float], **more: Any) -> None:
        """This ends the run, and leaves its folder free."""
        versions = {name: version(name) for name in ("torch", "transformers", "accelerate", "datasets")}
        results = {
            "lesson": self.lesson,
            "config": self.config,
            "versions": {"course_lib": course_lib.__version__, "python": platform.python_version(), **versions},
            "world_size": self.world_size,
            "seconds": round(time.monotonic() - self._started, 1),
            "metrics": {name: float(value) for name, value in metrics.items()},
        }
        write_record(self.directory / "run.json", self._record | {"config": self.config})
        write_record(self.directory / "results.json", results | more)
        self.close()

    def close(self) -> None:
        self._lock.release()
        if ranks.workers is self._lent:
            ranks.workers = None

    def _changes(self, stage: str, identity: Settings) -> dict[str, tuple[Any, Any]]:
        return changes(self.identity_of(stage), identity)

    def _goes_on_with(self, stage: str, changed: dict[str, tuple[Any, Any]]) -> bool:
        """Take a new learning rate or more steps, and refuse any other change."""
        record, checkpoints = self._record, Checkpoints(self.directory / "checkpoints" / stage)
        others = {name: values for name, values in changed.items() if not is_adjustment(name, *values)}
        if others and stage in record.get("outdated", []):  # it rested on a stage that has since been trained further
            aside = self._set_aside([checkpoints.folder] if checkpoints.folder.exists() else [])
            self.log(stage).copy_to(aside / "metrics.jsonl")
            self.log(stage).rewind(-1)
        else:
            self._refuse(described(others, f"{stage}: "))
            done = checkpoints.latest_step()
            if "steps" not in changed and done >= record["stages"][stage]["steps"]:
                warnings.warn(f"{stage} is finished, and stays as it is ({described(changed)[0]}).", stacklevel=2)
                return False
            record.setdefault("adjustments", []).append({"stage": stage, "after_step": done, "changes": changed})
        later = list(record["stages"])[list(record["stages"]).index(stage) + 1 :]
        record["outdated"] = list(dict.fromkeys([*record.get("outdated", []), *later]))
        return True

    def _branch(self, directory: Path, stage: str) -> None:
        """Go on in another folder, taking along what the stages before this one made."""
        old, stages = self.directory, self._record["stages"]
        self._open(directory)
        for earlier in itertools.takewhile(lambda name: name != stage, stages):
            if earlier not in self._record["stages"]:
                for part in (Path("checkpoints", earlier), Path(earlier)):
                    if (old / part).is_dir():
                        shutil.copytree(old / part, directory / part, dirs_exist_ok=True)
                MetricLog(old / "metrics.jsonl", earlier).copy_to(directory / "metrics.jsonl")
                self._record["stages"][earlier] = stages[earlier]

    def _open(self, directory: Path) -> None:
        self.directory = directory
        self._record: dict[str, Any] = {"lesson": self.lesson, "config": self.config, "stages": {}}
        present = [directory / name for name in CONTENTS if (directory / name).exists()]
        stored = read_record(directory / "run.json") if (directory / "run.json").exists() else None
        if stored and len(present) == 1:
            stored = None  # a run that failed before it made anything, say on a misspelt model, has no claim
        elif stored:
            changed = changes({"lesson": stored["lesson"]}, {"lesson": self.lesson})
            changed = changed or changes(stored["config"], self.config)
            self._refuse(described({name: pair for name, pair in changed.items() if not is_adjustment(name, *pair)}))
            if self.resume and (directory / "results.json").exists() and not any(n.endswith("steps") for n in changed):
                self._refuse(described(changed, "it is finished, so give more steps too: "))
        elif present:
            self._refuse([f"it has {present[0].name}, but no run.json to say whose"])
        try:
            self._lock = FolderLock.of(directory)
            if stored and self.resume:
                self._record = stored  # its settings stand until the run has ended with the new ones
            elif stored:
                self._set_aside(present)
            write_record(directory / "run.json", self._record)
        except OSError as error:
            raise WorkbookError(
                f"Cannot write to {directory}: {first_line(error)}. Choose another output_dir."
            ) from error

    def _refuse(self, differences: list[str]) -> None:
        if differences:
            raise WorkbookError(
                f"{self.directory} holds a different run ({'; '.join(differences[:4])}). "
                "Nothing was overwritten. Choose another output_dir, or go back to that run's settings."
            )

    def _set_aside(self, paths: list[Path]) -> Path:
        """Starting over loses nothing: the earlier attempt moves to `attempt-N/`."""
        attempt = unused_path(self.directory, "attempt")
        attempt.mkdir()
        for path in paths:
            (attempt / path.relative_to(self.directory)).parent.mkdir(exist_ok=True)
            path.rename(attempt / path.relative_to(self.directory))
        return attempt
