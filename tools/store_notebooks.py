"""Run lessons from scratch at `laptop`, and store each executed notebook as the .ipynb of its pair.

python tools/store_notebooks.py [--listings | --text] [LESSON ...]

It prints each lesson's time and metrics, and its slow cells.

`--listings` is for a change that moves no number. It runs at `smoke`, and renews only the cells' text and the outputs
that show the package's own source. The code cells must be the same ones, in the same order.
`--text` renews the cells' text alone, and runs nothing.
"""

import argparse
import base64
import contextlib
import tempfile

import jupytext
from nbformat import NotebookNode

from course_lib.cli.notebooks import SHIPPED, choose
from course_lib.cli.running import execute, output_folder
from course_lib.runtime.storage import read_record


def is_listing(output: NotebookNode) -> bool:
    """Of `show_source`, or an exercise's solution."""
    shown = output.get("data", {})
    return shown.get("text/markdown", "").startswith("```python") or "<summary>Solution" in shown.get("text/html", "")


def code_cells(notebook: NotebookNode) -> list[NotebookNode]:
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    return [cell for cell in cells if "injected-parameters" not in cell.metadata.get("tags", [])]


def run(name: str, profile: str) -> NotebookNode:
    executed, failure = execute(jupytext.read(SHIPPED / f"{name}.py"), {"profile": profile})
    if failure is not None:
        (SHIPPED.parent / "build").mkdir(exist_ok=True)
        jupytext.write(executed, SHIPPED.parent / "build" / f"{name}.failed.ipynb")
        raise failure
    results = read_record(output_folder(executed) / "results.json")
    print(name, f"{results['seconds']:.0f} s", results["metrics"] if profile == "laptop" else "", flush=True)
    for cell in code_cells(executed):
        if (seconds := cell.metadata.papermill.duration) >= 5:
            print(f"{seconds:5.0f} s", cell.source.splitlines()[-1][:100], flush=True)
    return executed


def store(name: str, only_listings: bool, only_text: bool) -> None:
    notebook, stored = (jupytext.read(SHIPPED / f"{name}.{suffix}") for suffix in ("py", "ipynb"))
    executed = stored if only_text else run(name, "smoke" if only_listings else "laptop")

    # Only the outputs are taken over, without papermill's timestamps, so that a diff shows what really changed.
    full = stored if only_listings else executed
    for cell, kept, ran in zip(*map(code_cells, (notebook, full, executed)), strict=True):
        cell.outputs, cell.execution_count = kept.outputs, kept.execution_count
        for old, new in zip(*(filter(is_listing, one.outputs) for one in (kept, ran)), strict=True):
            old.data = new.data
        if "readme-figure" in cell.metadata.get("tags", []):
            (SHIPPED.parent / "docs" / "figure.png").write_bytes(base64.b64decode(cell.outputs[-1].data["image/png"]))
    for index, cell in enumerate(notebook.cells):
        cell.id = f"cell-{index}"
    jupytext.write(notebook, SHIPPED / f"{name}.ipynb")
    (SHIPPED / f"{name}.py").touch()  # jupytext refuses to open a pair whose .ipynb is the newer


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lessons", nargs="*")
    parser.add_argument("--listings", action="store_true")
    parser.add_argument("--text", action="store_true")
    arguments = parser.parse_args()
    lessons = choose(arguments.lessons)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for path in lessons:
            store(path.stem, arguments.listings, arguments.text)
