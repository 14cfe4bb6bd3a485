"""A run's folder: who it belongs to, and its results. A folder never holds two different runs."""

import itertools
import platform
import shutil
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar, TypeVar
from weakref import WeakValueDictionary

from filelock import FileLock, Timeout

import course_lib
from course_lib.core import ranks
from course_lib.core.errors import WorkbookError, first_line
from course_lib.data.folders import RUN_CONTENTS
from course_lib.runtime import nodes
from course_lib.runtime.checkpoints import Checkpoints
from course_lib.runtime.format_1 import rests_on_own_cloning
from course_lib.runtime.identity import Changes, Identity, Settings, changes, described, is_adjustment, name_for
from course_lib.runtime.launch import launch
from course_lib.runtime.metrics import MetricLog, Record
from course_lib.runtime.storage import read_record, saving, unused_path, write_record
from course_lib.runtime.survey import Survey

T = TypeVar("T")


def stored_run(directory: Path) -> dict[str, Any] | None:
    """Its `run.json`. A run that failed before it made anything, say on a broken reward, has no claim."""
    if not (directory / "run.json").exists():
        return None
    record = read_record(directory / "run.json")
    if not ("lesson" in record and all(isinstance(record.get(name), dict) for name in ("config", "stages"))):
        raise WorkbookError(f"{directory / 'run.json'} is damaged. Restore it, or choose another output_dir.")
    has_made = any((directory / name).exists() for name in ("sft", "reward"))
    return record if has_made or _has_results(directory, record["stages"]) else None


def stored_runs(folders: Iterable[Path]) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Those that can be read."""
    for folder in sorted(folders):
        with suppress(WorkbookError):
            if record := stored_run(folder):
                yield folder, record


def _has_results(directory: Path, stages: Iterable[str]) -> bool:
    is_finished = any((directory / name).exists() for name in ("results.json", "policy"))
    return is_finished or any(any((directory / "checkpoints" / stage).glob("*step-*")) for stage in stages)


class Run:
    """A lesson's training stages and results, in one folder.

    `config` is everything that decides the results. With no `output_dir` the folder is named after it, so a changed
    setting starts a new run. A named folder that holds another run is refused, and so is one that is in use.
    `home` is a default folder that the caller has found, and `notes` go into `run.json`.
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
        home: Path | None = None,
        notes: Settings | None = None,
    ) -> None:
        self.lesson, self.config, self.resume, self.num_processes = lesson, dict(config), resume, num_processes
        self.monitor: Callable[[list[Record]], None] = lambda log: None  # is shown a stage's log as it grows
        self.warn: Callable[[str], None] = warnings.warn  # is told of each sign of a broken run
        self.say: Callable[[str], None] = print  # is told what was loaded, and why a run is not the one expected
        self.trained: set[str] = set()  # the stages that took steps since it was opened
        self.found: dict[str, Settings] = {}  # each stage that was entered, as it had been stored
        self.world_size = 1  # the most processes that any stage saw
        self._is_named = output_dir is not None
        self.has_workers = not is_local and num_processes * nodes.count() > 1
        self._lent: Callable[..., Any] | None = None
        self._started = time.monotonic()
        self._notes, self._working_state = dict(notes or {}), set[str]()
        self._home = home or Path("runs", lesson, name_for(config))
        self._open(self._home if output_dir is None else Path(output_dir).expanduser())

    @property
    def is_finished(self) -> bool:
        """Whether what the folder holds is the end of this very run, so that there is nothing to write."""
        with suppress(WorkbookError, KeyError):
            ended_with = read_record(self.directory / "results.json")["config"]
            return not self._record.get("has_trained_on") and not changes(ended_with, self.config)
        return False

    def launch(self, job: Callable[[ranks.Report], T], report: ranks.Report) -> T:
        return launch(self.num_processes, self.directory, job, report)

    def lend_workers(self) -> None:
        """Until the results are written, long sampling and scoring outside training go to the workers too."""
        ranks.workers = self._lent = partial(launch, self.num_processes, self.directory) if self.has_workers else None

    def identity_of(self, stage: str) -> Settings:
        """As it is stored: empty for a stage that has not begun."""
        return self._record["stages"].get(stage, {})

    def enter_stage(self, stage: str, identity: Identity | Settings) -> None:
        """Record what a training stage is made from. If a cell was edited since it last ran, this is another run."""
        identity = identity if isinstance(identity, Identity) else Identity(identity)
        self._lock.hold()
        stages = list(self._record["stages"])
        if stage in stages and not _has_results(self.directory, stages[stages.index(stage) :]):
            del self._record["stages"][stage]  # it failed before its first checkpoint, and may have been mended
        if not self._is_named and (changed := self._changes(self._record, stage, identity)):
            self._branch(stage, identity, changed)
        self.found[stage], changed = self.identity_of(stage), self._changes(self._record, stage, identity)
        if changed and not self._goes_on_with(stage, changed):
            return
        if changed or not self.found[stage] or stage in self._record.get("outdated", []):
            self._record["stages"][stage] = identity.record
            self._record["outdated"] = [name for name in self._record.get("outdated", []) if name != stage]
            self._write()

    @contextmanager
    def watching(self, survey: Callable[[], Survey], before: Survey | None = None) -> Iterator[Callable[[], None]]:
        """What a user's code changes as it runs, such as a cache, is no edit. It is noted at the end, and on a call."""
        old = (before or survey()).supplied

        def note() -> None:
            with suppress(WorkbookError, OSError):  # neither may hide what the block raised
                now = survey().supplied if old else {}
                changed = {label for label, new in now.items() if old.get(label, new) != new}
                is_news = not changed <= set(self._record.get("working_state", []))
                self._working_state |= changed
                if is_news and not self.is_finished:
                    self._write()

        try:
            yield note
        finally:
            note()

    @property
    def working_state(self) -> list[str]:
        return sorted(self._working_state.union(self._record.get("working_state", [])))

    @contextmanager
    def training(self, stage: str) -> Iterator[None]:
        with self._lock.exclusively():
            for leftover in self.directory.glob(".job-*"):  # of a kernel that was killed
                shutil.rmtree(leftover, ignore_errors=True)
            self.trained.add(stage)
            self._record["has_trained_on"] = True  # since any results were written
            self._write()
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
        with saving(self.directory / "results.json"):
            write_record(self.directory / "results.json", results | more)
            self._record |= {"config": self.config, "has_trained_on": False}
            self._write()
        self.close()

    def close(self) -> None:
        self._lock.release()
        if ranks.workers is self._lent:
            ranks.workers = None

    def _write(self) -> None:
        self._record["working_state"] = self.working_state
        write_record(self.directory / "run.json", self._record | self._notes)

    def _changes(self, record: Settings, stage: str, identity: Identity) -> Changes:
        working_state = self._working_state.union(record.get("working_state", []))
        changed = identity.changes(record["stages"].get(stage, {}), working_state)
        if rests_on_own_cloning(record, stage):
            changed.pop("model", None)
        return changed

    def _goes_on_with(self, stage: str, changed: Changes) -> bool:
        """Take an adjustment, such as more steps, and refuse any other change."""
        record, checkpoints = self._record, Checkpoints(self.directory / "checkpoints" / stage)
        others = {name: values for name, values in changed.items() if not is_adjustment(name, *values)}
        if others and stage in record.get("outdated", []):  # it rested on a stage that has since been trained further
            aside = self._set_aside([checkpoints.folder] if checkpoints.folder.exists() else [])
            self.log(stage).copy_to(aside / "metrics.jsonl")
            self.log(stage).rewind(-1)
        else:
            self._refuse(described(others, is_stage=True), ", or set resume=False, which moves that run to attempt-N/")
            done = checkpoints.latest_step()
            if "steps" not in changed and done >= record["stages"][stage]["steps"]:
                warnings.warn(f"{stage} is finished, and stays as it is ({described(changed)[0]}).", stacklevel=2)
                return False
            record.setdefault("adjustments", []).append({"stage": stage, "after_step": done, "changes": changed})
        later = list(record["stages"])[list(record["stages"]).index(stage) + 1 :]
        record["outdated"] = list(dict.fromkeys([*record.get("outdated", []), *later]))
        return True

    def _branch(self, stage: str, identity: Identity, changed: Changes) -> None:
        """Go on in a folder beside this one, taking along what the stages before this one made."""
        old, stages, stem = self.directory, self._record["stages"], self._home.name.partition("-")[0]
        before = {name: stages[name] for name in itertools.takewhile(lambda name: name != stage, stages)}

        def fits(record: Settings) -> bool:
            is_alike = all(record["stages"].get(name, own) == own for name, own in before.items())
            has_it = stage in record["stages"] and not self._changes(record, stage, identity)
            return is_alike and has_it and not changes(record["config"], self.config)

        # A folder is found by what it holds, since the name that it would get changes with releases and machines.
        siblings = stored_runs(self._home.parent.glob(f"{stem}*"))
        if (directory := next((folder for folder, record in siblings if fits(record)), None)) is None:
            directory = self._home.with_name(f"{stem}-{name_for(identity.record, stage, *before)}")
            directory = unused_path(directory.parent, directory.name) if stored_run(directory) else directory
            self.say(f"Since {'; '.join(described(changed, is_stage=True)[:4])}, this is a new run, in {directory}.")
        self._open(directory)
        for earlier in before:
            if earlier not in self._record["stages"]:
                for part in (Path("checkpoints", earlier), Path(earlier)):
                    if (old / part).is_dir():
                        shutil.copytree(old / part, directory / part, dirs_exist_ok=True)
                MetricLog(old / "metrics.jsonl", earlier).copy_to(directory / "metrics.jsonl")
                self._record["stages"][earlier] = stages[earlier]

    def _open(self, directory: Path) -> None:
        self.directory = directory
        self._record: dict[str, Any] = {"lesson": self.lesson, "config": self.config, "stages": {}}
        present = [directory / name for name in RUN_CONTENTS if (directory / name).exists()]
        if stored := stored_run(directory):
            changed = changes({"lesson": stored["lesson"]}, {"lesson": self.lesson})
            changed = changed or changes(stored["config"], self.config)
            self._refuse(described({name: pair for name, pair in changed.items() if not is_adjustment(name, *pair)}))
            if self.resume and (directory / "results.json").exists() and not any(n.endswith("steps") for n in changed):
                self._refuse([f"it is finished, so give more steps too: {words}" for words in described(changed)])
        elif present and not (directory / "run.json").exists():
            self._refuse([f"it has {present[0].name}, but no run.json to say whose"])
        try:
            self._lock = FolderLock.of(directory)
            if stored and self.resume:
                self._record = stored  # its settings stand until the run has ended with the new ones
                return
            if stored:
                self._set_aside(present)
            (directory / "metrics.jsonl").unlink(missing_ok=True)
            self._write()
        except OSError as error:
            raise WorkbookError(
                f"Cannot write to {directory}: {first_line(error)}. Choose another output_dir."
            ) from error

    def _refuse(self, differences: list[str], other_way: str = "") -> None:
        if differences:
            raise WorkbookError(
                f"{self.directory} holds a different run ({'; '.join(differences[:4])}). Nothing was overwritten. "
                f"To go on with that run, undo the change. To train anew, choose another output_dir{other_way}."
            )

    def _set_aside(self, paths: list[Path]) -> Path:
        """Starting over loses nothing: the earlier attempt moves to `attempt-N/`."""
        attempt = unused_path(self.directory, "attempt")
        attempt.mkdir()
        for path in paths:
            (attempt / path.relative_to(self.directory)).parent.mkdir(exist_ok=True)
            path.rename(attempt / path.relative_to(self.directory))
        return attempt


class FolderLock:
    """One run at a time in a folder. The system frees the lock when its process ends, however it ends.

    Runs in one process share it, since running a notebook's first cell again opens the folder a second time.
    """

    _known: ClassVar[WeakValueDictionary[Path, "FolderLock"]] = WeakValueDictionary()

    def __init__(self, folder: Path) -> None:
        self.folder, self._file, self._is_training = folder, FileLock(folder / ".lock", thread_local=False), False

    @classmethod
    def of(cls, folder: Path) -> "FolderLock":
        folder.mkdir(parents=True, exist_ok=True)
        lock = cls._known.setdefault(folder.resolve(), cls(folder.resolve()))
        lock.hold()
        return lock

    def hold(self) -> None:
        if self._is_training:
            raise self._in_use()
        if not (self.folder / ".lock").exists():  # the folder was deleted, and a lock on its old file guards nothing
            self.release()
        try:
            if not self._file.is_locked:
                self._file.acquire(timeout=0)
        except Timeout as error:
            raise self._in_use() from error

    def release(self) -> None:
        self._file.release(force=True)

    @contextmanager
    def exclusively(self) -> Iterator[None]:
        """While a stage is being trained, another thread is refused as well."""
        self.hold()
        self._is_training = True
        try:
            yield
        finally:
            self._is_training = False

    def _in_use(self) -> WorkbookError:
        return WorkbookError(
            f"Another run is using {self.folder}. Wait for it, shut its kernel down, or choose another output_dir."
        )
