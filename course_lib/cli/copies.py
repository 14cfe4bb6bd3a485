"""`workbook init`: make and update the notebooks that a learner works in.

They are paired only on request: JupyterLab takes a pair's cells from its .py, so replacing that erases the answers.
"""

import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jupytext
import nbformat
from nbformat import NotebookNode

from course_lib.classroom.stored_views import MIME
from course_lib.cli.merging import carry_over, hash_cells
from course_lib.cli.notebooks import LESSON_CALL, OLD_COPIES, SHIPPED, START, copies_of, files_of, notebook_names
from course_lib.cli.running import read_notebook
from course_lib.core.errors import WorkbookError, first_line
from course_lib.runtime.storage import unused_path, write_text

PAIRING = "jupytext.toml"  # a folder that has this file stays paired
HIDE = "\n\nfrom course_lib.classroom.checker import hide_solutions\n\nhide_solutions(kit)"


@dataclass(frozen=True)
class Copier:
    folder: Path
    paired: bool = False
    solutions: bool = True

    def copy(self, names: Sequence[str], update: bool = False) -> None:
        """Copy the notebooks that the folder lacks. With `update`, also bring the others up to date."""
        if update and (not self.folder.is_dir() or self.folder.resolve() == SHIPPED):
            raise WorkbookError(f"{self.folder} is not a folder of your own copies, so it cannot be updated.")
        try:
            if self.paired and not (self.folder / PAIRING).exists():
                if any(files_of(self.folder, name) for name in notebook_names()):
                    raise WorkbookError(f"Pairing could erase the answers in {self.folder}. Choose an empty folder.")
                write_text(self.folder / PAIRING, 'formats = "py:percent,ipynb"\n')
            backup = unused_path(self.folder / OLD_COPIES, "update") if update else None
            for name in [START, *names]:
                print(self._copy_one(name, backup))
        except OSError as error:
            reason = first_line(error)
            raise WorkbookError(f"Cannot write to {self.folder}: {reason}. Choose another folder.") from error

    def _copy_one(self, name: str, backup: Path | None) -> str:
        """Copy one notebook, or update it if there is a `backup` folder. Return what to tell the learner."""
        paths = copies_of(self.folder, name)
        try:
            copies = [read_notebook(path) for path in paths]
        except WorkbookError as error:
            return f"Kept your {name}. {error} To get today's, mend that file or move it away."
        was_handout = any(copy.metadata.get("handout") for copy in copies)
        if copies and not self.solutions and not was_handout and name != START:
            raise WorkbookError(f"{self.folder} has a copy of {name} with its solutions. Choose an empty folder.")
        notebook = todays_notebook(name, is_handout=was_handout or not self.solutions)
        stored, script = self.folder / f"{name}.ipynb", self.folder / f"{name}.py"
        targets = {stored, script} if (self.folder / PAIRING).exists() else {stored}

        if paths:
            today = hash_cells(notebook)
            if set(paths) == targets and any(copy.metadata.get("cell_hashes") == today for copy in copies):
                return f"Kept your {name}"
            if backup is None:
                return f"Kept your {name}. `workbook init {self.folder} --update` brings your work into today's."
            carry_over(copies, notebook, name)
            backup.mkdir(parents=True, exist_ok=True)
            for path in paths:
                shutil.copy2(path, backup)

        # After an interrupt at any point below, the folder still has all the work, and the next update merges it.
        if script in targets:
            write_text(script, jupytext.writes(notebook, "py:percent"))
        else:
            notebook.metadata.pop("jupytext", None)
        write_text(stored, nbformat.writes(notebook))
        if script in targets:
            os.utime(script)  # jupytext refuses a pair whose .ipynb is the newer
        for path in set(paths) - targets:
            path.unlink()
        return f"Updated {name}, with your work. The old copy is in {backup}." if paths else f"Copied {name}"


def todays_notebook(name: str, is_handout: bool) -> NotebookNode:
    """Return the shipped notebook as a learner gets it."""
    notebook = read_notebook(SHIPPED / f"{name}.ipynb")
    if not answers(notebook):  # someone may have worked in a checkout's own file, and that work is not the lesson's
        notebook.metadata.cell_hashes = hash_cells(notebook)
    elif is_handout:
        raise WorkbookError(f"{SHIPPED / name}.ipynb holds answers, so it makes no handout. Restore it first.")
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            output.get("data", {}).pop(MIME, None)  # a kernel has no use for stored views, and they slow every save
        if is_handout:
            notebook.metadata.handout = True
            cell.source = cell.source.split("\n\nOpen it in [Colab]")[0]  # those copies have the solutions
        if is_handout and cell.cell_type == "code":
            cell.update(outputs=[], execution_count=None)
            if LESSON_CALL.search(cell.source):
                cell.source += HIDE
    return notebook


def answers(notebook: NotebookNode) -> set[str]:
    """Return the cells in which an exercise's function is more than its stub."""
    sources = [cell.source.strip() for cell in notebook.cells if cell.cell_type == "code"]
    checked = "|".join(re.findall(r"\.check\((\w+)", "\n".join(sources)))
    answer = re.compile(rf"^(def|class) ({checked})[(:].*\n(\n| .*\n)*? +(?!raise NotImplementedError|def |#)\S", re.M)
    return {source for source in sources if answer.search(source)}
