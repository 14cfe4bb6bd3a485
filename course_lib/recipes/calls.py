"""One call of a `train_*` function: its settings, the run that it belongs to, and the storing of its result.

A stored run keeps its own settings wherever the call names none, so that a new default never hides it.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

from course_lib.core.errors import WorkbookError
from course_lib.core.models import LanguageModel
from course_lib.core.pretrained import load_language_model, restore_precision
from course_lib.data.tables import fingerprint, with_encoding
from course_lib.policies.text_policy import TextPolicy
from course_lib.recipes.reports import Recipe, steps_for
from course_lib.runtime.config import Count, parse
from course_lib.runtime.identity import Settings, changes, name_for, naming
from course_lib.runtime.launch import check_processes
from course_lib.runtime.run import Run, stored_run, stored_runs
from course_lib.runtime.storage import read_record, unused_path

R = TypeVar("R", bound=Recipe)
P = TypeVar("P", bound=TextPolicy)

# Release 9ff62da did not store which settings a call had named. They are those that differ from its defaults.
RELEASED_DEFAULTS = Path(__file__).with_name("released_defaults.json")
RELEASED_STEPS = {  # epochs, fewest, most
    "train_bc": {"cloning": (2, 30, 5000)},
    "train_dpo": {"dpo": (1, 30, 5000)},
    "train_ilql": {"ilql": (12, 100, 5000), "cloning": (1, 10, 100)},
    "train_reward_model": {"reward": (1, 30, 5000)},
}


class Call(Generic[R]):
    """Read `data` as `recipe` says. Then, inside `opened`, `recipe` is final and `run` is there."""

    run: Run

    def __init__(
        self,
        name: str,
        defaults: R,
        settings: Settings,
        model: str | Path,
        data: Any,
        encoding: str | None,
        output_dir: str | Path | None,
        num_processes: int,
        resume: bool,
    ) -> None:
        self.name, self.defaults, self.given, self.model = name, defaults, defaults.resolved(settings), str(model)
        self.num_processes, self.resume = parse(num_processes, Count, "num_processes"), parse(resume, bool, "resume")
        check_processes(self.num_processes)
        self.output_dir = output_dir
        self.stored = None if output_dir is None else stored_run(Path(output_dir).expanduser())
        self.stored = self.stored if self.stored and self.stored["lesson"] == name else None
        self.recipe = defaults.updated(self._kept()).updated(self.given)
        self.encoding = encoding or (self.stored["config"].get("encoding") if self.stored else None)
        self.data = with_encoding(data, self.encoding)

    @contextmanager
    def opened(self, n_rows: int = 0) -> Iterator[Run]:
        """The reward is no part of the run's name: each stage records what it was really given."""
        fresh = self.defaults.updated(self.given)
        fresh = fresh.updated(fresh.sized_for(n_rows)).updated(self.given)
        source = {"model": self.model, "data_digest": None if self.data is None else fingerprint(self.data)}
        home = None if self.output_dir is not None else self._default_folder(source | fresh.flat(), n_rows)
        self.recipe = fresh.updated(self._kept()).updated(self.given)
        if len(self.given) < len(fresh.flat()):  # a whole recipe, passed on, is bound to hold idle settings
            self.recipe.warn_of_idle(self.given, self.defaults)

        named = set(self.given)
        if self.stored:
            named |= named_in(self.stored, n_rows)
            if self.resume and os.path.isdir(self.model) and not os.path.exists(self.stored["config"]["model"]):
                source["model"] = self.stored["config"]["model"]  # it has moved. Its weights will show if it is another
        config = source | self.recipe.flat() | {"encoding": self.encoding}
        options = {"resume": self.resume, "num_processes": self.num_processes, "notes": {"named": sorted(named)}}
        with closing(Run(self.name, config, self.output_dir, home=home, **options)) as self.run:
            if kept := changes(self.recipe.flat(), fresh.flat()):
                listed = ", ".join(f"{name}={own!r} (by default {usual!r})" for name, (own, usual) in kept.items())
                self.run.say(f"The run in {self.run.directory} keeps what this call does not name: {listed}.")
            self.run.lend_workers()
            yield self.run

    def load_model(self, seq2seq: bool = False) -> LanguageModel:
        """If the model is no folder here, a run that holds a copy of it needs no other."""
        folder, source = self.run.directory, Path(self.model)
        is_elsewhere = self.stored and self.resume and not source.exists()
        if is_elsewhere and (folder / "sft").is_dir():
            return load_language_model(folder / "sft", self.recipe.precision)
        with suppress(WorkbookError):
            if is_elsewhere and read_record(folder / "policy" / "policy.json")["kind"] == "adapter":
                return load_language_model(folder / "policy" / "model", self.recipe.precision)
        try:
            return load_language_model(self.model, self.recipe.precision, seq2seq=seq2seq)
        except WorkbookError as error:
            if not (is_elsewhere and self.run.is_finished):
                raise
            raise WorkbookError(f"{error}\nload_policy({str(folder)!r}) opens the result without it.") from error

    def _kept(self) -> dict[str, Any]:
        stored, known = self.stored["config"] if self.stored else {}, self.defaults.flat()
        return {name: value for name, value in stored.items() if name in known and not name.endswith("tracker")}

    def _default_folder(self, config: Settings, n_rows: int) -> Path:
        """That of a run which differs from `config` only in settings that neither call has named."""
        chosen = naming({name: config[name] for name in changes(self.defaults.flat(), config) if name in self.given})
        for folder, record in stored_runs(Path("runs", self.name).glob("*")):
            named = {"model", "data_digest", *self.given, *named_in(record, n_rows)}
            if not named & changes(record["config"], config).keys() and chosen.keys() <= record["config"].keys():
                self.stored = record
                return folder
        home = Path("runs", self.name, name_for(config))
        return unused_path(home.parent, home.name) if stored_run(home) else home  # that one has taken more steps since


def named_in(record: Settings, n_rows: int) -> set[str]:
    """The settings that the calls which made a run have named."""
    if "named" in record:
        return set(record["named"])
    config, defaults = record["config"], json.loads(RELEASED_DEFAULTS.read_bytes()).get(record["lesson"], {})
    for section, rule in RELEASED_STEPS.get(record["lesson"], {}).items():
        defaults[f"{section}.steps"] = steps_for(n_rows, config[f"{section}.batch_size"], *rule)
    defaults |= {name: config["seed"] for name in defaults if name.endswith(".seed")}
    return set(changes(defaults, config))


def finish(run: Run, policy: P, stage: str, report: Mapping[str, Any] | None = None) -> P:
    """A run that was only opened stays as it is, and its policy computes as the stored one does."""
    folder = run.directory / "policy"
    if run.is_finished and policy.is_saved_in(folder, by_weights=False):
        restore_precision(policy.model, read_record(folder / "policy.json"))
    else:
        policy.save(folder)
        write_results(run, stage, report)
    return policy


def write_results(run: Run, stage: str, report: Mapping[str, Any] | None = None) -> None:
    """The metrics are the last line of the stage's log."""
    last = [{}, *run.log(stage).read()][-1]
    run.write_results(
        {name: value for name, value in last.items() if isinstance(value, float)}, data=dict(report or {})
    )
    print(f"Saved in {run.directory}")
