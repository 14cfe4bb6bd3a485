"""Quicker ways to the same numbers: every patch, hook, cache and hand-written gradient. No method needs them read.

With the environment variable WORKBOOK_FAST=0, set before a model is loaded, each steps aside for the plain way.
"""

import os
from typing import Any

WIDE = 64  # in a narrower model, skipping tokens costs more than it saves
MANY = 1024  # tokens. With fewer in a batch, the model must be twice as wide


def is_on() -> bool:
    return os.environ.get("WORKBOOK_FAST") != "0"


def pays_for(model: Any, n_tokens: int = MANY) -> bool:
    return is_on() and model.embeddings.shape[1] >= (WIDE if n_tokens >= MANY else 2 * WIDE)
