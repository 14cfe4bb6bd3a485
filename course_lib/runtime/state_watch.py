"""Keep a learner's state fit for a checkpoint: all that one step hands to the next must be a weight or a buffer."""

import random
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from course_lib.core.errors import WorkbookError
from course_lib.runtime.digests import digest
from course_lib.runtime.trainee import Trainee, changing_weights, unsaved_state_error

MODULE_ATTRIBUTES = {*vars(nn.Module()), "_unsaved"}
GENERATORS = Iterator | random.Random | torch.Generator | np.random.Generator | np.random.RandomState


class StateWatch:
    """An attribute that a step has changed is hidden from the next, which may set it afresh but not read it."""

    def __init__(self, learner: Trainee) -> None:
        self.learner = learner
        self.is_users = not _is_ours(learner)
        self.changed: list[str] = []
        self.frozen = self._hash_frozen_weights()
        self.shapes = {name: buffer.shape for name, buffer in learner.named_buffers()}
        saved = changing_weights(learner)
        places = [name.rpartition(".") for name in self.shapes if name in saved]
        self.buffers = [(learner.get_submodule(owner), name) for owner, _, name in places]

    @contextmanager
    def step(self) -> Iterator[None]:
        """Watch one step. If it fails, put the buffers back, so that the step before it can still be saved."""
        attributes = vars(self.learner)
        hidden = attributes["_unsaved"] = {name: attributes.pop(name) for name in self.changed}
        before = self._snapshot_attributes()
        buffers = [getattr(owner, name).clone() for owner, name in self.buffers]
        try:
            yield
        except BaseException:
            for (owner, name), buffer in zip(self.buffers, buffers, strict=True):
                setattr(owner, name, buffer)
            raise
        finally:
            attributes.update(hidden | attributes)
            del attributes["_unsaved"]
        after = self._snapshot_attributes()
        self.changed = [name for name in after if name not in before or before[name] != after[name]]
        for name in self.changed:
            if hasattr(type(self.learner), name):  # hiding it would only uncover the class's own value
                raise unsaved_state_error(name)

    def check_checkpoint(self) -> None:
        """Refuse what a checkpoint would lose: a change to a frozen model, or to a buffer's shape."""
        for name, weights in self._hash_frozen_weights().items():
            if weights != self.frozen.get(name):
                raise unsaved_state_error(name)
        for name, buffer in self.learner.named_buffers(recurse=False):
            if buffer.shape != self.shapes.get(name):
                raise WorkbookError(f"The buffer {name} has changed its shape, so resuming would fail. Fix its size.")

    def _hash_frozen_weights(self) -> dict[str, str]:
        if not self.is_users or self.learner.config.is_sharded:
            return {}
        saved = set(changing_weights(self.learner).values())
        frozen = {name: weight for name, weight in self.learner.named_parameters() if weight not in saved}
        return {name: digest(weight.flatten()[:: weight.numel() // 100 + 1]) for name, weight in frozen.items()}

    def _snapshot_attributes(self) -> dict[str, Any]:
        attributes = vars(self.learner) if self.is_users else {}
        return {name: _snapshot(value) for name, value in attributes.items() if name not in MODULE_ATTRIBUTES}


def _is_ours(value: object) -> bool:
    return type(value).__module__.startswith("course_lib.")


def _snapshot(value: Any, depth: int = 3) -> Any:
    """Return something that changes when `value` does, cheaply enough for every step."""
    if isinstance(value, Tensor):
        return id(value), 0 if value.is_inference() else value._version
    if isinstance(value, np.ndarray):
        return id(value), hash(value.flat[:: value.size // 4096 + 1].tobytes())
    if isinstance(value, GENERATORS):
        return object()  # these move on whenever they are used
    if isinstance(value, str | Number | None):
        return repr(value)
    if depth == 0 or callable(value):
        return None  # a function may keep a cache
    if isinstance(value, Mapping | list | tuple | deque | set):
        items = list(value.values() if isinstance(value, Mapping) else value)
        ends = items[:64] + items[64:][-64:]
        return len(items), [_snapshot(item, depth - 1) for item in ends]
    # The package's own objects change only what they have cached.
    return id(value), None if _is_ours(value) else _snapshot(getattr(value, "__dict__", None), depth)
