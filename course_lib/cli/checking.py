"""`workbook check`: run learners' copies of the lessons, and say which exercises they solve."""

import csv
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jupyter_core.utils import run_sync
from nbclient import NotebookClient
from nbclient.exceptions import DeadKernelError
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_notebook

from course_lib.cli.copies import answers
from course_lib.cli.notebooks import LESSON_CALL, OLD_COPIES, SHIPPED, START, exercises_of, notebook_names
from course_lib.cli.running import kernel_config, read_notebook
from course_lib.core.errors import WorkbookError, first_line

CELLS_SHARE = 1 / 3  # of the time limit, so that one endless loop leaves time for the other answers
NOT_CHECKED = ("not checked", "Its cell is missing, or it failed.")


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
        reason = "" if status in ("solved", "not attempted") else f". {message.splitlines()[0]}"
        print(f"{title}: {status}{reason}")
    print(*marks.notes, f"{marks.n_solved} of {len(marks.verdicts)} solved.", sep="\n")
    return int(not marks.is_complete)


def hand_ins(folder: Path) -> list[Path]:
    """Return the notebooks to mark: of a pair the .ipynb, and no hidden, old or executed copy."""
    paths = [
        path
        for path in sorted([*folder.rglob("*.ipynb"), *folder.rglob("*.py")])
        if (path.suffix == ".ipynb" or not path.with_suffix(".ipynb").exists())
        and not any(part.startswith((".", "__")) or part == OLD_COPIES for part in path.relative_to(folder).parts)
        and not (path.stem == START or path.with_name("run.json").exists())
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
    """Run a copy at `smoke` with today's parameters, going on past any cell that fails. Return its marks."""
    notebook = read_notebook(path)
    sources = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    call = LESSON_CALL.search("\n".join(sources))
    if call is None or call[1] not in notebook_names():
        raise WorkbookError(f"The file {path} is not a copy of a lesson: it has no cell that makes its Lesson.")
    name = call[1]
    notes = []
    other = path.with_suffix(".py" if path.suffix == ".ipynb" else ".ipynb")
    with suppress(WorkbookError):  # there may be none
        if answers(read_notebook(other)) - answers(notebook):
            notes.append(f"The file {other.name} beside it has other answers. Check that too.")

    original = read_notebook(SHIPPED / f"{name}.py")
    defaults = next(cell.source for cell in original.cells if "parameters" in cell.metadata.get("tags", []))
    lesson_cell = next(index for index, source in enumerate(sources) if call[0] in source)
    sources.insert(lesson_cell, f'{defaults}\nprofile = "smoke"')
    sources.insert(0, f"from {__name__} import prepare_kernel\nprepare_kernel({name!r})")
    outputs, ending = _run(sources, seconds)

    reports = [out.metadata.verdicts for out in outputs if "verdicts" in out.get("metadata", {})]
    latest = reports[-1] if reports else {}
    errors = [out for out in outputs if out.output_type == "error"]
    if errors:
        notes.append(f"The first cell to fail raised {errors[0].ename}: {errors[0].evalue}")
    verdicts = {title: tuple(latest.get(exercise, NOT_CHECKED)) for exercise, title in exercises_of(name).items()}
    return Marks(name, verdicts, notes + ending)


def _run(sources: list[str], seconds: float) -> tuple[list[NotebookNode], list[str]]:
    """Run cells in a temporary folder. Return their outputs, and a note if the kernel ended early."""
    notebook = new_notebook(cells=[new_code_cell(source) for source in sources])
    ending = []
    with tempfile.TemporaryDirectory() as scratch:
        options: dict[str, Any] = {"config": kernel_config(scratch), "resources": {"metadata": {"path": scratch}}}
        client = NotebookClient(notebook, kernel_name="python3", allow_errors=True, timeout=None, **options)
        client.shutdown_kernel = "immediate"
        with client.setup_kernel():
            deadline = time.monotonic() + seconds
            for index, cell in enumerate(notebook.cells):
                limits = {signal.SIGINT: seconds * CELLS_SHARE if index else seconds}  # the first is our own
                limits[getattr(signal, "SIGKILL", signal.SIGTERM)] = deadline - time.monotonic()
                timers = [threading.Timer(limit, _send, (client.km, number)) for number, limit in limits.items()]
                for timer in timers:
                    timer.start()
                try:
                    client.execute_cell(cell, index)
                except DeadKernelError:
                    is_late = time.monotonic() > deadline
                    ending = [f"It was stopped after {seconds:g} s." if is_late else "Its kernel exited or crashed."]
                    break
                finally:
                    for timer in timers:
                        timer.cancel()
    return [output for cell in notebook.cells for output in cell.outputs], ending


def _send(kernel: Any, number: int) -> None:
    run_sync(kernel.provisioner.send_signal)(number)


def prepare_kernel(lesson: str) -> None:
    """Make the learner's kernel report its verdicts after each cell, since any cell may be its last."""
    from IPython import get_ipython
    from IPython.display import display

    from course_lib.classroom import checker, lessons, widgets

    def give_up(*_: object) -> None:
        raise TimeoutError("it took too long. Does a loop never end?")

    def report(*_: object) -> None:
        named = {name: checker.latest.get(id(value)) for name, value in vars(kit).items()}
        verdicts = {name: [verdict.status, verdict.message] for name, verdict in named.items() if verdict}
        display({"text/plain": ""}, raw=True, metadata={"verdicts": verdicts})

    shell = get_ipython()
    kit = lessons.kit_of(lesson)
    widgets.Explorer.stores = "none"
    shell.user_ns.update(exit=sys.exit, quit=sys.exit)  # IPython's own would end the kernel
    shell.events.register("pre_run_cell", lambda *_: signal.signal(signal.SIGINT, give_up))
    shell.events.register("post_run_cell", report)
