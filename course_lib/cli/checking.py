"""`workbook check`: run learners' copies of the lessons, and say which exercises they solve.

A hand-in's own process only saves its answers. Each is then judged in a fresh process, by this installation's check.
"""

import csv
import io
import json
import multiprocessing
import os
import pickle
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import chdir, suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import shorten
from typing import Any

import cloudpickle

from course_lib.classroom.lessons import kit_of
from course_lib.classroom.watching import TOO_LONG, time_limit
from course_lib.cli.copies import answers
from course_lib.cli.merging import NEXT_STATEMENT
from course_lib.cli.notebooks import CHECK, LESSON_CALL, OLD_COPIES, SHIPPED, START, exercises_of, notebook_names
from course_lib.cli.running import read_notebook
from course_lib.core.errors import WorkbookError, first_line

SHARE = 1 / 3  # of the time limit, for one cell or one check, so that an endless loop leaves time for the others


@dataclass(frozen=True)
class Marks:
    lesson: str = ""
    verdicts: dict[str, tuple[str, str]] = field(default_factory=dict)  # a status and a message, by exercise's title
    notes: list[str] = field(default_factory=list)

    @property
    def n_solved(self) -> int:
        return sum(status == "solved" for status, _ in self.verdicts.values())

    @property
    def is_complete(self) -> bool:
        return 0 < self.n_solved == len(self.verdicts)


def check(path: Path, seconds: float, table: Path | None = None) -> int:
    """Check a notebook or a folder of them, changing none. Return 0 if every exercise is solved, else 1."""
    if not 0 < seconds < threading.TIMEOUT_MAX:
        raise WorkbookError(f"--timeout is a number of seconds above 0, not {seconds:g}.")
    if path.is_dir():
        return write_marks(hand_ins(path), path, seconds, table or path / "marks.csv")
    if table:
        return write_marks([path], path.parent, seconds, table)
    marks = mark(path, seconds)
    for title, (status, message) in marks.verdicts.items():
        reason = "" if status in ("solved", "not attempted") else f". {shorten(message, 400)}"
        print(f"{title}: {status}{reason}")
    print(*marks.notes, f"{marks.n_solved} of {len(marks.verdicts)} solved.", sep="\n")
    return int(not marks.is_complete)


def hand_ins(folder: Path) -> list[Path]:
    """Return the notebooks to mark: of a pair the .ipynb, and no hidden or old copy."""
    paths = [
        path
        for path in sorted([*folder.rglob("*.ipynb"), *folder.rglob("*.py")])
        if (path.suffix == ".ipynb" or not path.with_suffix(".ipynb").exists())
        and not any(part.startswith(".") or part == OLD_COPIES for part in path.relative_to(folder).parts)
        and path.stem != START
    ]
    if not paths:
        raise WorkbookError(f"There is no notebook in {folder}.")
    return paths


def write_marks(paths: list[Path], folder: Path, seconds: float, table: Path) -> int:
    """Write each notebook's row as soon as it is known. Return 0 if every exercise is solved, else 1."""
    n_columns = max(len(exercises_of(name)) for name in notebook_names())
    try:  # the byte-order mark tells Excel that names are in UTF-8
        file = table.open("x", encoding="utf-8-sig", errors="replace", newline="", buffering=1)
    except OSError as error:
        raise WorkbookError(f"Cannot make {table}: {first_line(error)}. Name a new file with --marks.") from error
    with file:
        writer = csv.writer(file)
        is_complete = True
        writer.writerow(["file", "lesson", "solved", "of", *(f"exercise {n + 1}" for n in range(n_columns)), "notes"])
        for path in paths:
            try:
                marks = mark(path, seconds)
            except WorkbookError as error:
                marks = Marks(notes=[str(error)])
            name = path.relative_to(folder).as_posix()
            as_text = name if name[0].isalnum() else f"./{name}"  # a spreadsheet takes "=me.ipynb" for a formula
            statuses = [status for status, _ in marks.verdicts.values()]
            counts = [marks.n_solved, len(statuses)] if statuses else ["", ""]
            padding = [""] * (n_columns - len(statuses))
            writer.writerow([as_text, marks.lesson, *counts, *statuses, *padding, " ".join(marks.notes)])
            said = f"{name}: {marks.n_solved} of {len(statuses)}" if statuses else marks.notes[0]
            print(said.encode(errors="replace").decode(), flush=True)  # a zip file can leave names that are no Unicode
            is_complete &= marks.is_complete
    print(f"The marks are in {table}.")
    return int(not is_complete)


def mark(path: Path, seconds: float) -> Marks:
    """Run a copy at `smoke` with today's parameters, as far as its last exercise. Return its marks."""
    notebook = read_notebook(path)
    sources = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    call = LESSON_CALL.search("\n".join(sources))
    if call is None or call[1] not in notebook_names():
        raise WorkbookError(f"The file {path} is not a copy of a lesson: it has no cell that makes its Lesson.")
    name = call[1]
    notes = ["It is in a run's folder, so it may be an executed copy."] * path.with_name("run.json").exists()
    other = path.with_suffix(".py" if path.suffix == ".ipynb" else ".ipynb")
    with suppress(WorkbookError):  # there may be none
        if answers(read_notebook(other)) - answers(notebook):
            notes.append(f"The file {other.name} beside it has other answers. Check that too.")

    original = read_notebook(SHIPPED / f"{name}.py")
    defaults = next(cell.source for cell in original.cells if "parameters" in cell.metadata.get("tags", []))
    lesson_cell = next(index for index, source in enumerate(sources) if call[0] in source)
    sources.insert(lesson_cell, f'{defaults}\nprofile = "smoke"')
    last = max((index for index, source in enumerate(sources) if CHECK.search(source)), default=0)
    verdicts, solved = {}, list[str]()
    with TemporaryDirectory() as folder:
        lines, ending = _apart(_save_answers, seconds, name, Path(folder), sources[: last + 1], seconds * SHARE)
        notes += [*lines, *filter(None, [ending])]
        for exercise, title in exercises_of(name).items():
            lines, ending = _apart(_judge, seconds * SHARE, name, Path(folder), exercise, solved)
            status, message = verdicts[title] = lines[0] if lines else ("not yet", ending)
            solved += [exercise] * (status == "solved")
            notes += [f"{title}: {message}"] * (not lines or message.startswith(TOO_LONG))
    return Marks(name, verdicts, notes)


def _apart(job: Callable[..., Iterator[Any]], seconds: float, *arguments: Any) -> tuple[list[Any], str]:
    """Run a generator in a fresh process and an empty folder. Return what it yielded, and why it ended early, if so."""
    context: Any = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    context.set_forkserver_preload(["course_lib.classroom.lesson", __name__])  # to import torch only once
    with TemporaryDirectory() as empty, chdir(empty):
        log = Path(empty, "log.jsonl")  # JSON, since a pickle could run the learner's code in this process
        log.touch()
        process = context.Process(target=_record, args=(log, job, *arguments))
        process.start()
        process.join(seconds)
        is_late = process.is_alive()
        process.kill()
        process.join()
        lines = [json.loads(line) for line in log.read_bytes().splitlines()]
    if lines[-1:] == [None]:
        return lines[:-1], ""
    return lines, f"It timed out, and was stopped after {seconds:g} s." if is_late else "It exited or crashed."


def _record(log: Path, job: Callable[..., Iterator[Any]], *arguments: Any) -> None:
    """Write what `job` yields to `log`, and then None. Whatever the learner prints is dropped."""
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    with log.open("w", buffering=1) as file:
        for value in chain(job(*arguments), [None]):
            print(json.dumps(value), file=file)


def _save_answers(lesson: str, folder: Path, sources: list[str], seconds: float) -> Iterator[str]:
    """Run the cells, going on past any that fails. Each check saves its answer, and judges nothing. Yield notes."""
    import torch
    from IPython import InteractiveShell, display

    from course_lib.classroom import checker, widgets

    kit = kit_of(lesson)
    names = {id(value): name for name, value in vars(kit).items() if isinstance(value, checker.Checked)}

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, value: Any) -> str | None:
            return names.get(id(value.exercise)) if isinstance(value, checker.Verdict) else None

    def save(exercise: Any, attempt: Any) -> Any:
        if id(exercise) in names and not isinstance(attempt, checker.Verdict):
            Pickler(file := io.BytesIO()).dump(attempt)
            (folder / names[id(exercise)]).write_bytes(file.getvalue())
        return exercise.unsolved()

    checker.Checked.check, widgets.Explorer.stores = save, "none"  # type: ignore[method-assign,assignment]
    shell = InteractiveShell.instance(ipython_dir=os.getcwd())
    shell.enable_gui = lambda *_: None  # which `%matplotlib` calls
    shell.push({"kit": kit, "torch": torch, "exit": sys.exit, "display": display.display})
    for name, exercise in re.findall(r"(\w+) = kit\.(\w+)\.check\(", (SHIPPED / f"{lesson}.py").read_text("utf-8")):
        shell.push({name: getattr(kit, exercise).unsolved()})  # in case its own cell fails
    has_failed = False
    while sources:
        source = sources.pop(0)
        with time_limit(seconds):
            result = shell.run_cell(source, store_history=True)
        if isinstance(error := result.error_before_exec or result.error_in_exec, TimeoutError):
            yield f"A cell timed out after {seconds:g} s."
        elif error and not has_failed:
            has_failed = True
            yield f"The first cell to fail raised {type(error).__name__}: {error}"
        if result.error_before_exec and len(parts := NEXT_STATEMENT.split(source)) > 1:
            sources[:0] = [part for part in parts if not CHECK.search(part)]  # later cells may need its imports


def _judge(lesson: str, folder: Path, exercise: str, solved: list[str]) -> Iterator[tuple[str, str]]:
    """Yield a saved answer's status and message. If it calls an earlier check's result, that is remade here."""
    kit = kit_of(lesson)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: str) -> Any:
            unsolved = getattr(kit, name).unsolved()
            return replace(unsolved, attempt=load(name), status="solved") if name in solved else unsolved

    def load(name: str) -> Any:
        return Unpickler(io.BytesIO((folder / name).read_bytes())).load()

    verdict = getattr(kit, exercise).check(load(exercise)) if (folder / exercise).exists() else None
    yield (verdict.status, verdict.message) if verdict else ("not checked", "Its cell is missing, or it failed.")
