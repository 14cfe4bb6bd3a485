"""The hooks that the training loop calls on a method. Methods subclass `Learner`."""

import inspect
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, Protocol, Self

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from course_lib.core.errors import WorkbookError
from course_lib.core.judges import Judge
from course_lib.core.layers import blocks_of, matrix_layers
from course_lib.core.models import LanguageModel
from course_lib.core.rewards import EpisodeReward
from course_lib.runtime.metrics import Record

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
    starting_weights: list[float]  # a summary of the base model's, which resuming compares
    built: set[str]  # the names of the networks that it made for itself

    # The loss is a mean over the batch's tokens; or over its episodes, of each one's own mean; or, given a number, of
    # each one's sum divided by that number.
    average: Literal["token", "episode"] | float = "token"
    spread_of: tuple[str, ...] = ()  # terms whose minimum, maximum and deviation are logged beside the mean
    # The checkpoint is kept at which this number from `evaluate` was highest, given the sign 1, or lowest, given -1.
    criterion: tuple[str, int] | None = None
    has_stepped = False

    def step(self, number: int, update: Update) -> Mapping[str, float] | None:
        """Take step 1, 2, ...: make batches, call `update` on each, and return any numbers to log.

        It runs without gradients, and with random numbers that depend only on the seed and on `number`.
        """
        raise WorkbookError(f"{type(self).__name__} needs a method step(self, number, update).")

    def forward(self, batch: Any) -> Terms:
        """Return the "loss" of each action or of each episode, and any other terms to log. `update` averages them."""
        raise WorkbookError(f"{type(self).__name__} needs a method forward(self, batch), which returns the loss.")

    def calibrate(self) -> None:
        """Set weights from the data. It is called once in a run's life, before its first step."""

    def start(self) -> None:
        """Prepare for the steps. It is called on each process, also when resuming."""

    def branch(self, changed: Collection[str]) -> None:
        """Put `changed` settings into effect where the parent's checkpoint, which has just been loaded, holds them."""

    def learning_rates(self) -> dict[nn.Module, float]:
        """Return each part's peak learning rate. A weight in several parts gets the first, and one in none, `lr`."""
        return {self: self.config.lr}

    def evaluate(self) -> dict[str, float]:
        """Return numbers to log every `eval_every` steps."""
        return {}

    def symptoms(self, log: list[Record]) -> list[str]:
        """Return what looks wrong with the run so far, in plain words."""
        return []

    def check_result(self, log: list[Record]) -> None:
        """Raise if the finished stage's log shows that nothing can have been learned."""

    def samples(self) -> dict[str, list[Any]]:
        """Return a small table of samples for a tracker, by column."""
        return {}

    def policy_record(self) -> dict[str, Any]:
        """Return what `load_policy` needs beside a checkpoint's weights."""
        return {}

    def training_data(self) -> tuple[Any, ...]:
        """Return what a built-in method learns from, which resuming compares."""
        return ()

    def __setattr__(self, name: str, value: Any) -> None:
        hidden = inspect.getattr_static(type(self), name, None)
        is_read_only = isinstance(hidden, property) and hidden.fset is None
        if is_read_only or (inspect.isfunction(hidden) and not callable(value)):
            raise WorkbookError(f"self.{name} would hide the learner's own {name}. Choose another name.")
        # A separate model that only scores is no part of this one, and so is neither saved nor sharded with it.
        if isinstance(value, Judge) or (name == "reward" and not isinstance(value, EpisodeReward)):
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("_unsaved", ()):
            raise unsaved_state_error(name)
        return super().__getattr__(name)


def changing_weights(trainee: Trainee) -> dict[str, Tensor]:
    """Return what a checkpoint must hold: all but the frozen parts of pretrained models."""
    modules = trainee.named_modules(remove_duplicate=False)
    pretrained = tuple(f"{name}." for name, part in modules if isinstance(part, LanguageModel))
    trained = {name: weight for name, weight in trainee.named_parameters() if weight.requires_grad}
    state = trainee.state_dict(keep_vars=True)
    return {name: weight for name, weight in state.items() if not name.startswith(pretrained)} | trained


def transformer_blocks(trainee: Trainee) -> list[nn.Module]:
    models = [part for part in trainee.modules() if isinstance(part, LanguageModel)]
    return list(dict.fromkeys(block for model in models for stack in model.stacks for block in blocks_of(stack)))


def sharded_units(trainee: Trainee) -> list[nn.Module]:
    """Return the parts whose weights are gathered only while they run: blocks, or the layers that blocks share."""
    blocks = transformer_blocks(trainee)
    uses: Counter[Any] = Counter(weight for block in blocks for weight in block.parameters())
    units: list[nn.Module] = []
    for block in blocks:
        shared = [layer for layer in block.modules() if any(uses[w] > 1 for w in layer.parameters(recurse=False))]
        units += [layer for layer in matrix_layers(block).values() if layer in shared] if shared else [block]
    heads = [head for part in trainee.modules() for head in getattr(part, "large_heads", ())]
    return list(dict.fromkeys([*units, *heads]))


def unsaved_state_error(name: str) -> WorkbookError:
    return WorkbookError(
        f"self.{name} changes in one step and is used in the next, but a checkpoint would not hold it, so a resumed "
        "run would go wrong. Keep such a number or tensor in a buffer (self.register_buffer), or work it out from the "
        "step's number. For random numbers use torch's or Python's own, and to log a number, return it from step."
    )
