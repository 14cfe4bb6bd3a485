"""Pairs of files as BabyAI-Text's authors published them: `NAME_prompts_ID.npy` beside `NAME_actions_ID.npy`."""

import re
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from course_lib.data.cells import Table, reading

ARRAY_NAME = re.compile(r"([^.].*)_(?:prompts|actions)_(.+)\.npy")


def array_pairs(source: Any) -> list[tuple[Path, Path]]:
    """Return the files of prompts and of actions that `source` names, as either file or as their folder."""
    if not isinstance(source, str | PathLike):
        return []
    path = Path(source).expanduser()
    files = path.iterdir() if path.is_dir() else [path]
    names = {match.groups() for file in files if (match := ARRAY_NAME.fullmatch(file.name))}
    folder = path if path.is_dir() else path.parent
    return sorted((folder / f"{name}_prompts_{id}.npy", folder / f"{name}_actions_{id}.npy") for name, id in names)


def read_pair(prompts_file: Path, actions_file: Path) -> Table:
    """Return the prompts and the actions as the columns `input` and `output`."""
    prompts, actions = _read_strings(prompts_file), _read_strings(actions_file)
    where = f"{prompts_file} and {actions_file.name}"
    with reading(where):
        if len(prompts) != len(actions):
            raise ValueError(f"they have {len(prompts)} and {len(actions)} rows. Give one action for each prompt.")
    return Table({"input": prompts, "output": actions}, where, range(1, len(prompts) + 1))


def _read_strings(file: Path) -> list[str]:
    with reading(file, " Save a list of strings, never pickled, with np.save(path, np.array(texts, dtype=str))."):
        array = np.lib.format.open_memmap(file, mode="r")  # cannot unpickle, nor allocate what a bad header claims
        if array.ndim != 1 or array.dtype.kind not in "US":
            raise ValueError(f"it has the shape {array.shape} and the type {array.dtype}.")
        return [row.decode() if isinstance(row, bytes) else str(row) for row in array]
