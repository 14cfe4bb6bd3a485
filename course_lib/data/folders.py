"""Which of a folder's files are data."""

import re
from collections.abc import Iterator
from pathlib import Path

RUN_CONTENTS = (
    *("run.json", "results.json", "metrics.jsonl", "checkpoints", "stages", "rollouts"),
    *("policy", "sft", "reward", "tensorboard", "wandb"),
)
NOT_DATA = (".", "~$", "readme", "license", "licence")  # hidden files, Excel's locks, and notes about the data
MODEL_FILES = ("adapter_config.json", "tokenizer_config.json", "*.safetensors", "pytorch_model*.bin")
OF_RUN_OR_MODEL = ("run.json", "policy.json", *MODEL_FILES)


def data_in(folder: Path) -> Iterator[Path]:
    """Yield the same files before and after a run has written here. With no run, `sft/` and the like are data."""
    has_run = (folder / "run.json").exists()
    for path in folder.iterdir():
        is_of_run = path.name in RUN_CONTENTS or re.fullmatch(r"attempt-[0-9]+", path.name)
        if path.name.lower().startswith(NOT_DATA) or (has_run and is_of_run):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not path.is_symlink() and not any(any(path.glob(one)) for one in OF_RUN_OR_MODEL):
            yield from data_in(path)
