"""Run lessons from scratch at `laptop`, and store each executed notebook as the .ipynb of its pair.

python tools/store_notebooks.py [LESSON ...]
"""

import base64
import contextlib
import sys
import tempfile

import jupytext

from course_lib.cli.notebooks import SHIPPED, choose
from course_lib.cli.running import execute, output_folder
from course_lib.runtime.storage import read_record


def store(name: str) -> None:
    notebook = jupytext.read(SHIPPED / f"{name}.py")
    executed, failure = execute(notebook, {})
    if failure is not None:
        raise failure
    results = read_record(output_folder(executed) / "results.json")
    print(name, f"{results['seconds']:.0f} s", results["metrics"])

    # Only the outputs are taken over, without papermill's timestamps, so that a diff shows what really changed.
    for index, (cell, ran) in enumerate(zip(notebook.cells, executed.cells, strict=True)):
        cell.id = f"cell-{index}"
        if cell.cell_type == "code":
            cell.outputs, cell.execution_count = ran.outputs, ran.execution_count
        if "readme-figure" in cell.metadata.get("tags", []):
            (SHIPPED.parent / "docs" / "figure.png").write_bytes(base64.b64decode(ran.outputs[-1].data["image/png"]))
    jupytext.write(notebook, SHIPPED / f"{name}.ipynb")
    (SHIPPED / f"{name}.py").touch()  # jupytext refuses to open a pair whose .ipynb is the newer


if __name__ == "__main__":
    lessons = choose(sys.argv[1:])
    # One folder for all, since lesson 9 reuses the runs of lessons 3 and 4.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for path in lessons:
            store(path.stem)
