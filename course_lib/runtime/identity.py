"""When two sets of settings are the same run, and which changes a run may be resumed with."""

import json
from collections.abc import Mapping
from typing import Any

from course_lib.runtime.digests import OPTIONAL, digest
from course_lib.runtime.storage import to_json

Settings = Mapping[str, Any]

INCIDENTAL = ("tracker",)  # settings that change no result, and so do not make a run another


def naming(settings: Settings) -> dict[str, Any]:
    """Those that tell one run from another."""
    return {name: value for name, value in _decisive(settings).items() if value or _last(name) not in OPTIONAL}


def name_for(settings: Settings, *before: str) -> str:
    return digest(*before, naming(settings))


def changes(stored: Settings, new: Settings) -> dict[str, tuple[Any, Any]]:
    """Only stored names are compared, so that a run stays itself when a later release adds a setting."""
    stored, now = json.loads(to_json([_decisive(stored), new]))  # so that a tuple equals the list that it is stored as
    return {name: (old, now.get(name)) for name, old in stored.items() if old != now.get(name)}


def is_adjustment(name: str, old: Any, new: Any) -> bool:
    """A run may go on with a new learning rate, or for more steps."""
    if _last(name) == "steps":
        return isinstance(new, int) and new > old
    return _last(name) == "lr" or name.endswith("_lr")


def described(changed: Mapping[str, tuple[Any, Any]], prefix: str = "") -> list[str]:
    return [f"{prefix}{name} was {old!r}, now {new!r}" for name, (old, new) in changed.items()]


def _decisive(settings: Settings) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if _last(name) not in INCIDENTAL}


def _last(name: str) -> str:
    return name.rpartition(".")[2]
