"""Telling the data in a folder from what merely lies beside it, such as a run."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

RUN_CONTENTS = (
    *("run.json", "results.json", "metrics.jsonl", "checkpoints"),
    *("policy", "sft", "reward", "tensorboard", "wandb"),
)


def belongs_to_run(name: str) -> bool:
    """An earlier attempt, which was set aside in `attempt-N/`, counts too."""
    return name in RUN_CONTENTS or bool(re.fullmatch(r"attempt-[0-9]+", name))


NOT_DATA = (".", "~$", "readme", "license", "licence")  # hidden files, Excel's locks, and notes about the data
MARKERS = ("run.json", "adapter_config.json", "tokenizer_config.json")
WEIGHTS = ("*.safetensors", "pytorch_model*.bin")


def data_in(folder: Path) -> Iterator[Path]:
    """The same files before and after a run has written here. With no run, `results.json` or `sft/` is the user's."""
    has_run = _is_record(folder / "run.json")
    for path in folder.iterdir():
        if path.name.lower().startswith(NOT_DATA) or (has_run and belongs_to_run(path.name)):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not path.is_symlink() and not _is_run_or_model(path):
            yield from data_in(path)


def _is_run_or_model(folder: Path) -> bool:
    return (
        any((folder / name).exists() for name in MARKERS)
        or _is_record(folder / "policy.json")
        or ((folder / "config.json").exists() and any(any(folder.glob(pattern)) for pattern in WEIGHTS))
    )


def _is_record(path: Path) -> bool:
    """Unlike a user's table that happens to have the same name, which is a list of rows or a dict of columns."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(record, dict) and not (record and all(isinstance(one, list | dict) for one in record.values()))
