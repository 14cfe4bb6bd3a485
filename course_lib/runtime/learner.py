"""What a method gives the training loop: its batches and its loss."""

from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, Generic, Protocol, Self, TypeVar

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from course_lib.core.errors import WorkbookError
from course_lib.core.models import LanguageModel, blocks_of
from course_lib.runtime.config import TrainingConfig
from course_lib.runtime.digests import digest
from course_lib.runtime.metrics import Record

Terms = dict[str, Float[Tensor, "actions"]]


class Batch(Protocol):
    """What the loop needs of a batch. `Episodes` is one, and so are pairs of them."""

    @property
    def lengths(self) -> Int[Tensor, "batch"]: ...
    @property
    def n_actions(self) -> int: ...
    def __len__(self) -> int: ...
    def __getitem__(self, rows: Tensor) -> Self: ...
    def to(self, device: torch.device) -> Self: ...


B = TypeVar("B", bound=Batch)


class Learner(nn.Module, Generic[B]):
    """A model with its data and loss. By default it passes over fixed episodes, in a new order each epoch."""

    spread_of: tuple[str, ...] = ()  # terms whose minimum, maximum and deviation are logged beside the mean

    def __init__(self, model: LanguageModel, episodes: B, config: TrainingConfig, seed: int) -> None:
        super().__init__()
        if model.is_causal and (longest := int(episodes.lengths.max())) > model.context:
            raise WorkbookError(
                f"An episode has {longest} tokens, over the model's limit of {model.context}. Shorten it."
            )
        self.model, self.episodes, self.config, self.seed = model, episodes, config, seed
        self.supplied: dict[str, Any] = {}  # the functions that it was given, such as a reward: an edit to one counts
        self.step_metrics: dict[str, float] = {}  # of the latest step as a whole, to be logged with the terms

    def forward(self, batch: B) -> Terms:
        """The "loss" of each action, and anything else worth logging. The loop does the averaging."""
        raise NotImplementedError

    def calibrate(self) -> None:
        """Called once in a stage's life, before its first step, to set weights from the data."""

    def start(self) -> None:
        """Called on each training process before it takes any step, also when resuming."""

    def batches(self, step: int) -> Iterable[B]:
        """The batches of this step, one for each update. Every process must give the same ones."""
        config, rows = self.config, self.rows(step)
        chosen = similar_rows(self.episodes.lengths[rows], config.batch_size, config.sort_batches, step, self.seed)
        yield self.episodes[rows[chosen]]

    def rows(self, step: int) -> Int[Tensor, "rows"]:
        """The episodes that this step may draw on."""
        return torch.arange(len(self.episodes))

    def learning_rates(self) -> dict[nn.Module, float]:
        """The peak learning rate of each part. A weight that is in several has that of the first."""
        return {self: self.config.lr}

    def after_update(self, step: int) -> None:
        """Called when the optimiser has moved the weights."""

    def evaluate(self) -> dict[str, float]:
        return {}

    def symptoms(self, log: list[Record]) -> list[str]:
        """What looks wrong with the run so far, in plain words."""
        return []

    def samples(self) -> dict[str, list[Any]]:
        """A small table for a tracker, by column."""
        return {}

    def blocks(self) -> list[nn.Module]:
        """The transformer blocks of all its language models."""
        models = [part for part in self.modules() if isinstance(part, LanguageModel)]
        return list(dict.fromkeys(block for model in models for stack in model.stacks for block in blocks_of(stack)))

    def sharded_units(self) -> list[nn.Module]:
        """The parts whose weights are gathered only while they run. Blocks that share layers give those layers."""
        uses: Counter[Any] = Counter(weight for block in self.blocks() for weight in block.parameters())
        units: list[nn.Module] = []
        for block in self.blocks():
            shared = [layer for layer in block.modules() if uses[getattr(layer, "weight", None)] > 1]
            units += [layer for layer in shared if type(layer) in (nn.Linear, Conv1D)] if shared else [block]
        return list(dict.fromkeys(units))

    def identity(self) -> dict[str, Any]:
        """What it learns from. With its model, its settings and its code, that decides the result of training."""
        return {"data": digest(self.episodes)}

    def changing_weights(self) -> dict[str, Tensor]:
        """What a checkpoint must hold: all but the frozen parts of pretrained models."""
        modules = self.named_modules(remove_duplicate=False)
        pretrained = tuple(f"{name}." for name, part in modules if isinstance(part, LanguageModel))
        trained = {name: weight for name, weight in self.named_parameters() if weight.requires_grad}
        state = self.state_dict(keep_vars=True)
        return {name: weight for name, weight in state.items() if not name.startswith(pretrained)} | trained


def shuffled_rows(n_rows: int, batch_size: int, step: int, seed: int) -> Int[Tensor, "batch"]:
    """The rows of step 1, 2, ...: consecutive pieces of an endless series of shuffles."""
    places = range((step - 1) * batch_size, step * batch_size)
    return torch.tensor([_shuffle(n_rows, seed, place // n_rows)[place % n_rows] for place in places])


def similar_rows(
    lengths: Int[Tensor, "rows"], batch_size: int, n_batches: int, step: int, seed: int
) -> Int[Tensor, "batch"]:
    """Like `shuffled_rows`, with little padding: the rows of `n_batches` steps are sorted by length, and dealt anew."""
    n_batches = max(1, min(n_batches, len(lengths) // batch_size))  # more would fill a batch with copies of one row
    pool, place = divmod(step - 1, n_batches)
    rows = shuffled_rows(len(lengths), n_batches * batch_size, pool + 1, seed)
    batches = rows[lengths[rows].argsort(stable=True)].split(batch_size)
    return batches[np.random.default_rng([seed, pool, 1]).permutation(n_batches)[place]]


@lru_cache(maxsize=2)
def _shuffle(n_rows: int, seed: int, epoch: int) -> list[int]:
    return np.random.default_rng([seed, epoch]).permutation(n_rows).tolist()
