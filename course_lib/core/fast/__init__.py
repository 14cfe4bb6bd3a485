"""Shortcuts: faster ways to compute the same numbers, by a patch, a cache or a hand-written gradient.

No method needs them to be read. Set the environment variable WORKBOOK_FAST=0 before loading a model
to turn them off. `benchmarks/speed/shortcuts.py` measures what each one saves.
"""

import os
from typing import Any

WIDE = 64  # in a narrower model, skipping tokens costs more than it saves
MANY = 1024  # with fewer tokens in a batch, the model must be twice as wide


def is_on() -> bool:
    return os.environ.get("WORKBOOK_FAST") != "0"


def pays_for(model: Any, n_tokens: int = MANY) -> bool:
    """Return whether the model and batch are large enough to gain from skipping tokens."""
    min_width = WIDE if n_tokens >= MANY else 2 * WIDE
    return is_on() and model.embeddings.shape[1] >= min_width
