"""The names of what a run writes in its folder, which may be the folder of its data too."""

import re

RUN_CONTENTS = (
    *("run.json", "results.json", "metrics.jsonl", "checkpoints"),
    *("policy", "sft", "reward", "tensorboard", "wandb"),
)


def belongs_to_run(name: str) -> bool:
    """An earlier attempt, which was set aside in `attempt-N/`, counts too."""
    return name in RUN_CONTENTS or bool(re.fullmatch(r"attempt-[0-9]+", name))
