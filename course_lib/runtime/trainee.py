"""What the training loop asks of a method, and what it finds out for itself. Methods subclass `Learner`."""

import random
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Number
from typing import Any, Literal, Protocol, Self

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from course_lib.core.episodes import Episodes, Pairs
from course_lib.core.errors import WorkbookError
from course_lib.core.fast.halves import matrix_layers
from course_lib.core.fast.layers import blocks_of
from course_lib.core.judges import Judge
from course_lib.core.models import LanguageModel
from course_lib.core.rewards import EpisodeReward
from course_lib.runtime.digests import digest, is_library
from course_lib.runtime.metrics import Record
from course_lib.runtime.survey import own_names

Terms = dict[str, Float[Tensor, "actions"]]


class Batch(Protocol):
    """What an update needs of a batch. `Episodes` is one, and so are `Pairs` of them."""

    @property
    def lengths(self) -> Int[Tensor, "batch"]: ...
    @property
    def n_actions(self) -> int: ...
    def __len__(self) -> int: ...
    def __getitem__(self, rows: Tensor) -> Self: ...
    def to(self, device: torch.device) -> Self: ...


Update = Callable[[Any], Mapping[str, float]]  # of a batch; it returns each term's mean over all processes


class Trainee(nn.Module):
    model: LanguageModel
    config: Any
    seed: int
    built: set[str]  # the names of the networks that it made for itself

    # The loss is a mean over the batch's tokens; or over its episodes, of each one's own mean; or, given a number, of
    # each one's sum divided by that number.
    average: Literal["token", "episode"] | float = "token"
    spread_of: tuple[str, ...] = ()  # terms whose minimum, maximum and deviation are logged beside the mean
    has_stepped = False

    def step(self, number: int, update: Update) -> Mapping[str, float] | None:
        """Step 1, 2, ...: make batches, call `update` on each, and return any numbers to log.

        It runs without gradients, and with random numbers that depend only on the seed and on `number`.
        """
        raise WorkbookError(f"{type(self).__name__} needs a method step(self, number, update).")

    def forward(self, batch: Any) -> Terms:
        """The "loss" of each action or of each episode, and any other terms to log. `update` does the averaging."""
        raise WorkbookError(f"{type(self).__name__} needs a method forward(self, batch), which returns the loss.")

    def calibrate(self) -> None:
        """Called once in a run's life, before its first step, to set weights from the data."""

    def start(self) -> None:
        """Called on each process before it takes any step, also when resuming."""

    def learning_rates(self) -> dict[nn.Module, float]:
        """The peak learning rate of each part. A weight in several has that of the first, and one in none has `lr`."""
        return {self: self.config.lr}

    def evaluate(self) -> dict[str, float]:
        """Numbers to log every `eval_every` steps."""
        return {}

    def symptoms(self, log: list[Record]) -> list[str]:
        """What looks wrong with the run so far, in plain words."""
        return []

    def samples(self) -> dict[str, list[Any]]:
        """A small table for a tracker, by column."""
        return {}

    def data(self) -> tuple[Any, ...]:
        """What a built-in method learns from: with other data, it is another run. A subclass's attributes count too."""
        return ()

    def supplied(self) -> dict[str, Any]:
        """Likewise the functions that it was given, such as a reward."""
        return {}

    def __setattr__(self, name: str, value: Any) -> None:
        """A separate model that only scores is no part of this one, and so is neither saved nor sharded with it."""
        if isinstance(value, Judge) or (name == "reward" and not isinstance(value, EpisodeReward)):
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("_unsaved", ()):
            raise _unsaved_state(name)
        return super().__getattr__(name)


def changing_weights(trainee: Trainee) -> dict[str, Tensor]:
    """What a checkpoint must hold: all but the frozen parts of pretrained models."""
    modules = trainee.named_modules(remove_duplicate=False)
    pretrained = tuple(f"{name}." for name, part in modules if isinstance(part, LanguageModel))
    trained = {name: weight for name, weight in trainee.named_parameters() if weight.requires_grad}
    state = trainee.state_dict(keep_vars=True)
    return {name: weight for name, weight in state.items() if not name.startswith(pretrained)} | trained


def transformer_blocks(trainee: Trainee) -> list[nn.Module]:
    models = [part for part in trainee.modules() if isinstance(part, LanguageModel)]
    return list(dict.fromkeys(block for model in models for stack in model.stacks for block in blocks_of(stack)))


def sharded_units(trainee: Trainee) -> list[nn.Module]:
    """The parts whose weights are gathered only while they run. Blocks that share layers give those layers."""
    blocks = transformer_blocks(trainee)
    uses: Counter[Any] = Counter(weight for block in blocks for weight in block.parameters())
    units: list[nn.Module] = []
    for block in blocks:
        shared = [layer for layer in block.modules() if any(uses[w] > 1 for w in layer.parameters(recurse=False))]
        units += [layer for layer in matrix_layers(block).values() if layer in shared] if shared else [block]
    heads = [head for part in trainee.modules() for head in getattr(part, "large_heads", ())]
    return list(dict.fromkeys([*units, *heads]))


class StateWatch:
    """Stops a user's method that carries something from one step to the next which no checkpoint would hold.

    An attribute that a step has changed is hidden from the next. That may set it afresh, but not read it.
    """

    def __init__(self, trainee: Trainee) -> None:
        self.trainee, self.names = trainee, own_names(trainee)
        self.is_users = not is_library(type(trainee).__module__) and not trainee.config.is_sharded
        self.changed: list[str] = []
        self.frozen, self.shapes = self._frozen(), {name: one.shape for name, one in trainee.named_buffers()}

    @contextmanager
    def step(self) -> Iterator[None]:
        attributes = vars(self.trainee)
        attributes["_unsaved"] = hidden = {name: attributes.pop(name) for name in self.changed}
        before = self._fingerprints()
        try:
            yield
        finally:
            attributes.update(hidden | attributes)
            del attributes["_unsaved"]
        self.changed = [name for name, new in self._fingerprints().items() if name not in before or before[name] != new]
        for name in self.changed:
            if hasattr(type(self.trainee), name):  # hiding it would only uncover the class's own value
                raise _unsaved_state(name)

    def check_checkpoint(self) -> None:
        """It holds no frozen model, and is loaded into buffers of their first shapes."""
        for name, weights in self._frozen().items():
            if weights != self.frozen.get(name):
                raise _unsaved_state(name)
        for name, buffer in self.trainee.named_buffers(recurse=False):
            if buffer.shape != self.shapes.get(name):
                raise WorkbookError(f"The buffer {name} has changed its shape, so resuming would fail. Fix its size.")

    def _frozen(self) -> dict[str, str]:
        weights = self.trainee.named_parameters() if self.is_users else ()
        saved = set(changing_weights(self.trainee).values()) if self.is_users else set()
        return {name: digest(w.flatten()[:: w.numel() // 100 + 1]) for name, w in weights if w not in saved}

    def _fingerprints(self) -> dict[str, Any]:
        return {name: _fingerprint(value) for name, value in vars(self.trainee).items() if name in self.names}


def _fingerprint(value: Any, depth: int = 3) -> Any:
    """Cheap enough to take at every step."""
    if isinstance(value, Tensor):
        return id(value), 0 if value.is_inference() else value._version
    if isinstance(value, np.ndarray):
        return id(value), hash(value.flat[:: value.size // 4096 + 1].tobytes())
    if isinstance(value, Iterator | random.Random | torch.Generator | np.random.Generator | np.random.RandomState):
        return object()  # these move on whenever they are used
    if isinstance(value, str | Number | None):
        return repr(value)
    if depth == 0 or callable(value):
        return None  # a function may keep a cache
    if isinstance(value, Mapping | list | tuple | deque | set):
        items = list(value.values() if isinstance(value, Mapping) else value)
        return len(items), [_fingerprint(item, depth - 1) for item in items[:64] + items[64:][-64:]]
    is_batch = isinstance(value, Episodes | Pairs)  # which never changes, but for what it has cached
    return id(value), None if is_batch else _fingerprint(getattr(value, "__dict__", None), depth)


def _unsaved_state(name: str) -> WorkbookError:
    return WorkbookError(
        f"self.{name} changes in one step and is used in the next, but a checkpoint would not hold it, so a resumed "
        "run would go wrong. Keep such a number or tensor in a buffer (self.register_buffer), or work it out from the "
        "step's number. For random numbers use torch's or Python's own, and to log a number, return it from step."
    )
