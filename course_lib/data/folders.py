"""Which of a folder's files are data, and which split a file or a row belongs to."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

RUN_CONTENTS = (
    *("run.json", "results.json", "metrics.jsonl", "checkpoints", "stages", "rollouts"),
    *("policy", "sft", "reward", "tensorboard", "wandb"),
)
NOT_DATA = (".", "~$", "readme", "license", "licence")  # hidden files, Excel's locks, and notes about the data
MODEL_FILES = ("adapter_config.json", "tokenizer_config.json", "*.safetensors", "pytorch_model*.bin")
SPLITS = {
    "test": ("test", "testing", "eval", "evaluation", "holdout", "heldout", "held"),
    "validation": ("validation", "valid", "val", "dev"),
    "train": ("train", "training"),
}


def data_in(folder: Path) -> Iterator[Path]:
    """Yield the same files before and after a run has written here. With no run, `sft/` and the like are data."""
    has_run = _is_record(folder / "run.json")
    for path in folder.iterdir():
        is_of_run = path.name in RUN_CONTENTS or re.fullmatch(r"attempt-[0-9]+", path.name)
        if path.name.lower().startswith(NOT_DATA) or (has_run and is_of_run):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not path.is_symlink() and not _is_run_or_model(path):
            yield from data_in(path)


def split_named(name: str) -> str | None:
    """Return the split that a file's name or a row's mark stands for: "validation" for "reviews_dev.csv"."""
    words = set(re.findall("[a-z]+", name.lower()))
    return next((split for split, spellings in SPLITS.items() if words & set(spellings)), None)


def _is_run_or_model(folder: Path) -> bool:
    is_run = (folder / "run.json").exists() or _is_record(folder / "policy.json")
    return is_run or any(any(folder.glob(pattern)) for pattern in MODEL_FILES)


def _is_record(path: Path) -> bool:
    """Tell our JSON file from a user's table of the same name, which is a list of rows or a dict of columns."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(record, dict) and not (record and all(isinstance(one, list | dict) for one in record.values()))
