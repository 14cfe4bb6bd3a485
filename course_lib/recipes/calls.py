"""One call of a `train_*` function: its settings, rows and model, the run that it belongs to, and its stored result.

A stored run keeps its own settings wherever the call names none, so that a new default never hides it.
"""

import json
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

from course_lib.core.errors import WorkbookError
from course_lib.core.models import LanguageModel
from course_lib.core.pretrained import Precision, load_language_model, restore_precision
from course_lib.data.columns import Columns
from course_lib.data.tables import fingerprint, has_text_files, with_encoding
from course_lib.data.texts import Texts, read_texts
from course_lib.policies.loading import name_of_model, starting_model
from course_lib.policies.text_policy import TextPolicy
from course_lib.recipes.held_out import HeldOut, announce_held_out, metrics_of
from course_lib.recipes.reports import BITS, Recipe, set_format, steps_for, warn_of_held_out
from course_lib.runtime.config import Count, parse
from course_lib.runtime.identity import Settings, changes, completed, name_for, naming
from course_lib.runtime.launch import check_processes
from course_lib.runtime.run import Run, stored_run, stored_runs
from course_lib.runtime.storage import read_record, unused_path

R = TypeVar("R", bound=Recipe)
P = TypeVar("P", bound=TextPolicy)

READING = 2  # of rows. A run that stored no such number keeps the first, "format_1"
# Release 9ff62da did not store which settings a call had named. They are those that differ from its defaults.
RELEASED_DEFAULTS = Path(__file__).with_name("released_defaults.json")
RELEASED_STEPS = {  # epochs, fewest, most
    "train_bc": {"cloning": (2, 30, 5000)},
    "train_dpo": {"dpo": (1, 30, 5000)},
    "train_ilql": {"ilql": (12, 100, 5000), "cloning": (1, 10, 100)},
    "train_reward_model": {"reward": (1, 30, 5000)},
}


class Call(Generic[R]):
    """First `read` the rows. Inside `opened`, `recipe` is final and `run` is there. `load_model` settles the rows."""

    run: Run
    named: set[str]  # the settings that this call, or an earlier one of its run, has named

    def __init__(
        self,
        name: str,
        defaults: R,
        settings: Settings,
        model: Any,
        tables: tuple[Any, Any],
        encoding: str | None,
        output_dir: str | Path | None,
        num_processes: int,
        resume: bool,
    ) -> None:
        self.name, self.defaults, self.given, self.model = name, defaults, defaults.resolved(settings), model
        self.num_processes, self.resume = parse(num_processes, Count, "num_processes"), parse(resume, bool, "resume")
        check_processes(self.num_processes)
        self.output_dir = output_dir
        self.stored = None if output_dir is None else stored_run(Path(output_dir).expanduser())
        self.stored = self.stored if self.stored and self.stored["lesson"] == name else None
        self.recipe = defaults.updated(self._kept()).updated(self.given)
        self.encoding = encoding or (self.stored["config"].get("encoding") if self.stored else None)
        data, eval_data = tables
        self.data = with_encoding(data, self.encoding)
        self.eval_data = with_encoding(eval_data, self.encoding if has_text_files(eval_data) else None)
        self.texts = self.eval_texts = Texts([])
        self.fingerprint = fingerprint  # a call that reads its table in another way may know it by another
        self._is_refused_today = False

    @property
    def is_format_1(self) -> bool:
        """Whether it goes on with a run that keeps the first reading of rows."""
        is_old = self.stored is not None and self.stored.get("reading", 1) == 1
        return is_old and self.resume and self.recipe.chat_format != "template" and not self.recipe.as_chat

    def read(self, columns: Columns, rating: str | None = None, **options: Any) -> Texts:
        """Both tables, as `read_texts` does. So a fault in either shows before any work."""
        self._how = {"columns": columns, "rating": rating, **options}
        try:
            self.texts = self._read(self.data, is_format_1=self.is_format_1)
        except WorkbookError:
            if self.output_dir is not None or not self._has_format_1_run():
                raise
            self.texts, self._is_refused_today = self._read(self.data, is_format_1=True), True
        for name, remark in self.texts.remarks.items():
            warnings.warn(f"{name.capitalize()}: {remark}", stacklevel=3)
        if self.eval_data is not None:
            self.eval_texts = self._read(self.eval_data)
            warn_of_held_out(self.texts, self.eval_texts)
        return self.texts

    @contextmanager
    def opened(self, n_rows: int = 0) -> Iterator[Run]:
        """The reward is no part of the run's name: each stage records what it was really given."""
        fresh = self.defaults.updated(self.given)
        fresh = fresh.updated(fresh.sized_for(n_rows)).updated(self.given)
        digest = None if self.data is None else self.fingerprint(self.data)
        source = {"model": name_of_model(self.model), "data_digest": digest}
        home = None if self.output_dir is not None else self._default_folder(source | fresh.flat(), n_rows)
        self.recipe = fresh.updated(self._kept()).updated(self.given)
        if len(self.given) < len(fresh.flat()) - len(Recipe().flat()):  # a whole recipe is bound to hold idle settings
            self.recipe.warn_of_unused(self.given, self.defaults)

        self.named, stored = set(self.given), self.stored or {}
        if stored:
            self.named |= named_in(stored, n_rows)
            is_here = not isinstance(self.model, str | os.PathLike) or os.path.isdir(self.model)
            if self.resume and is_here and not (os.path.exists(stored["config"]["model"]) and self._has_a_name):
                source["model"] = stored["config"]["model"]  # it has moved. Its weights will show if it is another
        self.today = stored.get("today", date.today().isoformat())
        notes = {"named": sorted(self.named), "reading": 1 if self.is_format_1 else READING, "today": self.today}
        config = source | self.recipe.flat() | {"encoding": self.encoding}
        options = {"resume": self.resume, "num_processes": self.num_processes, "notes": notes}
        with closing(Run(self.name, config, self.output_dir, home=home, **options)) as self.run:
            if kept := changes(self.recipe.flat(), fresh.flat()):
                listed = ", ".join(f"{name}={own!r} (by default {usual!r})" for name, (own, usual) in kept.items())
                self.run.say(f"The run in {self.run.directory} keeps what this call does not name: {listed}.")
            self.run.lend_workers()
            yield self.run

    def load_model(self, seq2seq: bool = False) -> LanguageModel:
        """The model that training starts from, set to read these rows."""
        model = self._weights(seq2seq)
        if self.is_format_1:
            self._keep_format_1(model)
        else:
            self.texts = self._read(self.data) if self._is_refused_today else self.texts
            set_format(model, self.texts, self.recipe)
        if model.template and "strftime_now" in str(model.tokenizer.chat_template):  # or tomorrow it is another run
            self.texts, self.eval_texts = (
                texts.with_options(today=self.today) for texts in (self.texts, self.eval_texts)
            )
        return model

    def finish(self, policy: P, stage: str, report: Mapping[str, Any], held_out: Callable[[], HeldOut]) -> P:
        return finish(self.run, policy, stage, report, partial(self.measured, held_out))

    def measured(self, held_out: Callable[[], HeldOut], is_new: bool) -> dict[str, Any] | None:
        """The record of `held_out` to be stored. None if there is no `eval_data`, or that record is there already."""
        if self.eval_data is None:
            return None
        digest = self.fingerprint(self.eval_data)
        stored = {} if is_new else read_record(self.run.directory / "results.json").get("held_out", {})
        record = stored if stored.get("data_digest") == digest else held_out().record() | {"data_digest": digest}
        announce_held_out(record)
        return None if record is stored else record

    @property
    def _has_a_name(self) -> bool:
        return isinstance(self.model, str | os.PathLike)

    def _read(self, source: Any, is_format_1: bool = False) -> Texts:
        return read_texts(source, **self._how, is_format_1=is_format_1)

    def _weights(self, seq2seq: bool) -> LanguageModel:
        """If the model is no folder here, a run that holds a copy of it needs no other."""
        folder, recipe = self.run.directory, self.recipe
        load = partial(starting_model, precision=recipe.precision, bits=BITS[recipe.frozen_weights], seq2seq=seq2seq)
        is_elsewhere = self.stored and self.resume and self._has_a_name and not Path(self.model).expanduser().exists()
        with suppress(WorkbookError):
            if is_elsewhere:
                return _stored_base(folder, recipe.precision)
        try:
            return load(self.model)
        except WorkbookError as error:
            if not (is_elsewhere and self.run.is_finished):
                raise
            raise WorkbookError(f"{error}\nload_policy({str(folder)!r}) opens the result without it.") from error

    def _has_format_1_run(self) -> bool:
        """On this very table. Today's reading may refuse a row that the first passed over."""
        runs = (record for _, record in stored_runs(Path("runs", self.name).glob("*")) if record.get("reading", 1) == 1)
        return any(record["config"].get("data_digest") == fingerprint(self.data) for record in runs)

    def _keep_format_1(self, model: LanguageModel) -> None:
        if self.texts:
            self.texts, today = self._read(self.data, is_format_1=True), None
            with suppress(WorkbookError):
                today = self._read(self.data)
            has_turns = today and any(row.is_chat for row in today.rows)
            if not today or today.whole != self.texts.whole or (model.template and has_turns):
                warnings.warn(
                    f"The run in {self.run.directory} keeps the reading of rows that it was stored with, which is not "
                    "today's: see the example in the report. resume=False trains it anew.",
                    stacklevel=4,
                )
        model.chat_format = "format_1"

    def _kept(self) -> dict[str, Any]:
        known = self.defaults.flat()
        stored = completed(self.stored["config"] if self.stored else {}, known).items()
        return {name: value for name, value in stored if name in known and not name.endswith("tracker")}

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


def _stored_base(folder: Path, precision: Precision) -> LanguageModel:
    """The copy that a reward model or an adapter keeps. One in fewer bits may have had an adapter of its own on it."""
    is_reward = (folder / "sft").is_dir()
    record = read_record(folder / "reward" / "reward.json" if is_reward else folder / "policy" / "policy.json")
    if record.get("base", record).get("bits") or not (is_reward or record["kind"].startswith("adapter")):
        raise WorkbookError(f"{folder} holds no copy of its base.")
    model = load_language_model(folder / "sft" if is_reward else folder / "policy" / "model", precision)
    model.chat_format, model.string_prompt = record.get("chat_format", "plain"), record.get("string_prompt", "text")
    return model


def named_in(record: Settings, n_rows: int) -> set[str]:
    """The settings that the calls which made a run have named."""
    if "named" in record:
        return set(record["named"])
    config, defaults = record["config"], json.loads(RELEASED_DEFAULTS.read_bytes()).get(record["lesson"], {})
    for section, rule in RELEASED_STEPS.get(record["lesson"], {}).items():
        defaults[f"{section}.steps"] = steps_for(n_rows, config[f"{section}.batch_size"], *rule)
    defaults |= {name: config["seed"] for name in defaults if name.endswith(".seed")}
    return set(changes(defaults, config))


Measured = Callable[[bool], dict[str, Any] | None]  # is told whether the result is new


def finish(
    run: Run, policy: P, stage: str, report: Mapping[str, Any] | None = None, measured: Measured = lambda is_new: None
) -> P:
    """A run that was only opened stays as it is, and its policy computes as the stored one does."""
    folder = run.directory / "policy"
    is_new = not (run.is_finished and policy.is_saved_in(folder, by_weights=False))
    if is_new:
        policy.save(folder)
    else:
        restore_precision(policy.model, read_record(folder / "policy.json"))
    if (held_out := measured(is_new)) or is_new:
        write_results(run, stage, report, held_out)
    return policy


def write_results(
    run: Run, stage: str, report: Mapping[str, Any] | None = None, held_out: dict[str, Any] | None = None
) -> None:
    """The metrics are the last line of the stage's log, and the figures on `eval_data`."""
    last = [{}, *run.log(stage).read()][-1]
    metrics = {name: value for name, value in last.items() if isinstance(value, float)}
    more = {"held_out": held_out} if held_out else {}
    run.write_results(metrics | (metrics_of(held_out) if held_out else {}), data=dict(report or {}), **more)
    print(f"Saved in {run.directory}")
