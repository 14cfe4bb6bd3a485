"""Reinforcement learning for language models. The names in `__all__` are the stable interface."""

import os
import sys
from importlib import import_module
from typing import Any

__version__ = "0.1.0"
__all__ = [
    "WorkbookError",
    "compare_runs",
    "load_policy",
    "load_table",
    "train_bc",
    "train_dpo",
    "train_grpo",
    "train_ilql",
    "train_lhts",
    "train_ppo",
    "train_reward_model",
]

if sys.platform == "linux":
    # Large tensors on huge pages, which are ten times quicker to get. torch reads this when it makes its first tensor.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

_MODULES = {
    "WorkbookError": "core.errors",
    "compare_runs": "classroom.comparing",
    "load_policy": "methods.loading",
    "load_table": "data.tables",
    "train_bc": "recipes.cloning",
    "train_dpo": "recipes.dpo",
    "train_grpo": "recipes.online",
    "train_ilql": "recipes.ilql",
    "train_lhts": "recipes.lhts",
    "train_ppo": "recipes.online",
    "train_reward_model": "recipes.reward_model",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line starts without waiting for torch.
    if name not in _MODULES:
        raise AttributeError(f"module 'course_lib' has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
