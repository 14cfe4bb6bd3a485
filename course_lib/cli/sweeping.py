"""`workbook sweep`: one lesson over a grid of parameters, settings and seeds."""

import itertools
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from course_lib.classroom.comparing import compare_runs
from course_lib.classroom.lessons import kit_of
from course_lib.classroom.parameters import parse_overrides
from course_lib.cli.running import parameter_names, read_notebook, run_lesson
from course_lib.core import torchrun
from course_lib.core.errors import WorkbookError
from course_lib.runtime.config import parse
from course_lib.runtime.digests import digest
from course_lib.runtime.run_folder import new_folder


def sweep(path: Path, grid: Sequence[Sequence[str]], fixed: Mapping[str, str], out: Path | None) -> int:
    """Each axis of `grid` is a name and its values. Return 1 if any run failed."""
    axes = {name: list(dict.fromkeys(values)) for name, *values in grid}
    if not axes or not all(axes.values()) or len(axes) < len(grid):
        raise WorkbookError("Give each name once, with its values: -g tau 0.7 0.9 --seeds 0 1 2.")
    if "output_dir" in axes.keys() | fixed.keys():
        raise WorkbookError("Each run of a sweep gets a folder of its own. Use --out in place of output_dir.")
    notebook = read_notebook(path)
    cells = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    runs = {_folder_name(cell): _parameters(path.stem, parameter_names(notebook), {**fixed, **cell}) for cell in cells}
    out = out.expanduser() if out else torchrun.on_rank_zero("sweep", lambda: _default_folder(path.stem, fixed))

    failed = []
    for index, (name, parameters) in enumerate(runs.items(), 1):
        print(f"[{index}/{len(runs)}] {name}", flush=True)
        try:
            if not run_lesson(path.stem, notebook, parameters | {"output_dir": str(out / name)}):
                failed.append(name)
        except WorkbookError as error:  # such as a kernel that ran out of memory
            print(error, file=sys.stderr)
            failed.append(name)
    if len(failed) < len(runs):
        print(compare_runs([out / name for name in runs if name not in failed]))
    if failed:
        print(f"Failed: {'; '.join(failed)}.", file=sys.stderr)
    return int(bool(failed))


def _default_folder(lesson: str, fixed: Mapping[str, str]) -> Path:
    """Return a new folder; or under `resume`, that of the latest sweep with these fixed parameters."""
    parameters = {name: value for name, value in fixed.items() if name not in ("num_processes", "resume")}
    parent, stem = Path("runs", "sweeps"), f"{lesson}-{digest(sorted(parameters.items()))}"
    earlier = list(parent.glob(f"{stem}-*"))
    if earlier and parse(fixed.get("resume"), bool | None, "resume"):
        return max(earlier, key=os.path.getmtime)
    return new_folder(parent, stem)


def _parameters(lesson: str, accepted: list[str], given: Mapping[str, str]) -> dict[str, Any]:
    """A name that is no parameter of the notebook is a setting. All are checked now, before any run starts."""
    parameters: dict[str, Any] = {name: value for name, value in given.items() if name in accepted}
    overrides = {**parse_overrides(given.get("overrides")), **{n: v for n, v in given.items() if n not in accepted}}
    kit_of(lesson).PROFILES.config(given.get("profile", "laptop"), {"seed": given.get("seed", 0)} | overrides)
    return parameters | {"overrides": overrides}


def _folder_name(cell: Mapping[str, str]) -> str:
    name = ",".join(f"{name}={value}" for name, value in cell.items())
    safe = re.sub(r"[^\w.,=+-]", "_", name)[:120]
    return safe if safe == name else f"{safe}-{digest(name)}"
