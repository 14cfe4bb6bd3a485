"""Quicker ways to the same numbers: every patch, hook, cache and hand-written gradient. No method needs them read.

With the environment variable WORKBOOK_FAST=0, set before a model is loaded, each steps aside for the plain way.
"""

import os


def is_on() -> bool:
    return os.environ.get("WORKBOOK_FAST") != "0"
