"""`workbook sweep`: one lesson over a grid of parameters, settings and seeds."""

import itertools
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbformat import NotebookNode

from course_lib.classroom.comparing import compare_runs
from course_lib.classroom.lesson import TABLES, parse_overrides
from course_lib.classroom.lessons import kit_of
from course_lib.cli.running import parameter_names, read_notebook, run_lesson
from course_lib.core.errors import WorkbookError, unknown
from course_lib.data.tables import fingerprint
from course_lib.runtime.digests import digest
from course_lib.runtime.shipped import current
from course_lib.runtime.storage import read_record, write_record

HOW = ("num_processes", "resume")  # parameters that do not make a run another


def sweep(path: Path, grid: Sequence[Sequence[str]], fixed: Mapping[str, str], out: Path | None) -> int:
    """Each axis of `grid` is a name and its values. Returns 1 if any run failed."""
    axes = {name: list(dict.fromkeys(values)) for name, *values in grid}
    if not axes or not all(axes.values()) or len(axes) < len(grid):
        raise WorkbookError("Give each name once, with its values: -g tau 0.7 0.9 --seeds 0 1 2.")
    if "output_dir" in axes.keys() | fixed.keys():
        raise WorkbookError("Each run of a sweep gets a folder of its own. Use --out in place of output_dir.")
    fixed_name = digest(sorted(item for item in fixed.items() if item[0] not in HOW))
    notebook, out = read_notebook(path), (out or Path("runs", "sweeps", f"{path.stem}-{fixed_name}")).expanduser()
    cells = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    runs = {
        out / _folder_name(cell): _parameters(path.stem, parameter_names(notebook), {**fixed, **cell}) for cell in cells
    }

    failed = []
    for index, (folder, parameters) in enumerate(runs.items(), 1):
        made_from = _made_from(notebook, parameters)
        is_done = _is_finished(folder, parameters, made_from)
        print(f"[{index}/{len(runs)}] {folder.name}{' is finished' * is_done}", flush=True)
        try:
            is_done = is_done or run_lesson(path.stem, notebook, parameters | {"output_dir": str(folder)})
        except WorkbookError as error:  # such as a kernel that ran out of memory
            print(error, file=sys.stderr)
        if is_done:
            write_record(folder / "sweep.json", {"parameters": _what(parameters), "made_from": made_from})
        else:
            failed.append(folder)
    if len(failed) < len(runs):
        print(compare_runs([folder for folder in runs if folder not in failed]))
    if failed:
        print(f"Failed: {'; '.join(folder.name for folder in failed)}.", file=sys.stderr)
    return int(bool(failed))


def _parameters(lesson: str, accepted: list[str], given: Mapping[str, str]) -> dict[str, Any]:
    """A name that is no parameter of the notebook is a setting. All are checked now, before any run starts."""
    parameters: dict[str, Any] = {name: value for name, value in given.items() if name in accepted}
    overrides = {**parse_overrides(given.get("overrides")), **{n: v for n, v in given.items() if n not in accepted}}
    profiles, profile = kit_of(lesson).PROFILES, given.get("profile", "laptop")
    if profile not in profiles:
        raise unknown("profile", profile, profiles)
    profiles[profile].updated({"seed": given.get("seed", 0)} | overrides)
    return parameters | {"overrides": overrides}


def _folder_name(cell: Mapping[str, str]) -> str:
    name = ",".join(f"{name}={value}" for name, value in cell.items())
    safe = re.sub(r"[^\w.,=+-]", "_", name)[:120]
    return safe if safe == name else f"{safe}-{digest(name)}"


def _what(parameters: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in parameters.items() if name not in HOW}


def _made_from(notebook: NotebookNode, parameters: Mapping[str, Any]) -> str:
    """If this has changed, the lesson is run again, and itself finds out whether its run is still the same."""
    cells = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    given = {**parameters, **parameters["overrides"]}
    files = [given[name] for name in TABLES if isinstance(given.get(name), str)]
    return digest(cells, list(map(fingerprint, files)), current())


def _is_finished(folder: Path, parameters: Mapping[str, Any], made_from: str) -> bool:
    with suppress(WorkbookError, KeyError):
        record = read_record(folder / "sweep.json")
        is_same = record["parameters"] == _what(parameters) and record["made_from"] == made_from
        return is_same and (folder / "results.json").exists()
    return False
