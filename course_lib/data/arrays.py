"""The files that BabyAI-Text's authors published: `{name}_prompts_{id}.npy` beside `{name}_actions_{id}.npy`."""

import re
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from course_lib.core.errors import WorkbookError, first_line

ARRAY_NAME = re.compile(r"(?P<name>.+)_(prompts|actions)_(?P<id>.+)\.npy")


def array_pairs(source: Any) -> list[tuple[Path, Path]]:
    """Return the files of prompts and of actions that `source` names, if it names any."""
    path = Path(source).expanduser() if isinstance(source, str | PathLike) else None
    if path is None or not (path.is_dir() or path.suffix == ".npy"):
        return []
    files = [file for file in path.glob("[!.]*.npy") if ARRAY_NAME.fullmatch(file.name)] if path.is_dir() else [path]
    pairs = set()
    for file in files:
        if (match := ARRAY_NAME.fullmatch(file.name)) is None:
            raise WorkbookError(f"{file} is not one of a pair. Name them NAME_prompts_ID.npy and NAME_actions_ID.npy.")
        pairs.add(_pair(file.parent, match["name"], match["id"]))
    return sorted(pairs)


def read_arrays(prompts_file: Path, actions_file: Path) -> list[tuple[str, str]]:
    prompts, actions = _read_array(prompts_file), _read_array(actions_file)
    if len(prompts) != len(actions):
        raise WorkbookError(
            f"{prompts_file} has {len(prompts)} rows, but {actions_file.name} has {len(actions)}: row "
            f"{min(len(prompts), len(actions)) + 1} has no partner. Give one action for each prompt."
        )
    return list(zip(prompts, actions, strict=True))


def write_arrays(
    prompts: Sequence[str], actions: Sequence[str], folder: str | Path, name: str, id: int | str = 0
) -> tuple[Path, Path]:
    """Save the texts as plain strings, with no pickles. Return the two files."""
    pair = _pair(Path(folder).expanduser(), name, str(id))
    if taken := [file for file in pair if file.exists()]:
        raise WorkbookError(f"{taken[0]} exists. Nothing was overwritten. Choose another name or id.")
    pair[0].parent.mkdir(parents=True, exist_ok=True)
    for file, texts in zip(pair, (prompts, actions), strict=True):
        np.save(file, np.array(texts, dtype=str), allow_pickle=False)
    return pair


def _pair(folder: Path, name: str, id: str) -> tuple[Path, Path]:
    return folder / f"{name}_prompts_{id}.npy", folder / f"{name}_actions_{id}.npy"


def _read_array(file: Path) -> list[str]:
    try:
        array = np.lib.format.open_memmap(file, mode="r")  # which cannot unpickle, nor be talked into a huge allocation
        if array.ndim != 1 or array.dtype.kind not in "US" or len(array) == 0:
            raise ValueError(f"it must be a list of strings, but has the shape {array.shape} and type {array.dtype}")
        return [row.decode() if isinstance(row, bytes) else str(row) for row in array]
    except FileNotFoundError as error:
        raise WorkbookError(f"There is no file {file}. Prompts and actions must lie side by side.") from error
    except Exception as error:  # numpy raises many kinds for a damaged header
        cause = first_line(error)
        if "Python objects" in cause or "magic string" in cause:
            cause = (
                "from row 1 on it is pickled, or no array at all. Opening a pickle can run any code, so it was not "
                "opened. Save the texts with np.save(path, np.array(texts, dtype=str))"
            )
        raise WorkbookError(f"Cannot read {file}: {cause.rstrip('.')}.") from error
