"""What is kept so as not to be computed again: keys and values, and a frozen model's hidden states."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from course_lib.core import fast, ranks
from course_lib.core.episodes import Episodes, join_episodes
from course_lib.core.errors import WorkbookError

SPARE_POSITIONS = 32


def key_value_cache(config: Any) -> DynamicCache:
    cache = DynamicCache(config=config)
    cache.layers = [RoomyLayer() if fast.is_on() and type(layer) is DynamicLayer else layer for layer in cache.layers]
    return cache


class RoomyLayer(DynamicLayer):
    """One layer's cache of keys and values, with room to spare, so that a new token does not copy all the old ones."""

    def __init__(self) -> None:
        super().__init__()
        self._room: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        old = self.get_seq_length()
        if old == 0:  # a prompt's rows are often chosen anew right after it, so room would be wasted
            self.device, self.is_initialized, self._room = keys.device, True, []
            self.keys, self.values = keys, values
            return keys, values
        length = old + keys.shape[2]
        if not self._room or length > self._room[0].shape[2]:
            self._room = [F.pad(held, (0, 0, 0, length - old + SPARE_POSITIONS)) for held in (self.keys, self.values)]
        for room, new in zip(self._room, (keys, values), strict=True):
            room[:, :, old:length] = new
        self.keys, self.values = (room[:, :, :length] for room in self._room)
        return self.keys, self.values

    def reorder_cache(self, rows: Tensor) -> None:
        if not self._room:
            super().reorder_cache(rows)
            return
        length = self.get_seq_length()
        if rows.is_cpu and len(rows) <= len(self.keys):  # a GPU copies them all sooner than it says which ones move
            moved = (rows != torch.arange(len(rows))).nonzero()[:, 0]
            self._room = [room.index_copy_(0, moved, room[rows[moved]])[: len(rows)] for room in self._room]
        else:
            self._room = [room.index_select(0, rows) for room in self._room]
        self.keys, self.values = (room[:, :, :length] for room in self._room)


MAX_BYTES_IN_MEMORY = 2**30


class FrozenStates:
    """A frozen model's states of fixed episodes never change, so they are computed once. Batch `self.episodes`."""

    @torch.no_grad()
    def __init__(self, model: Any, episodes: Episodes, folder: Path) -> None:
        self.model, self.episodes = model, episodes
        if not fast.is_on():
            return
        check_disk_space(model, episodes, int(os.environ.get("LOCAL_WORLD_SIZE", 1)), folder)
        self.episodes = episodes.with_notes(cache_row=episodes.at_positions(torch.arange(episodes.n_actions)))
        self._cache = _empty(episodes.n_actions, model.embeddings.shape[1], folder)

        def states_of(rows: ranks.Indices) -> Float[Tensor, "some width"]:
            return model.states(episodes[rows]).half().cpu()

        order = model.reading_order(episodes)
        with model.rounded_weights():
            for rows, states in ranks.each_shared(states_of, order, 64, "Caching hidden states"):
                self._cache[self.episodes.notes["cache_row"][rows][episodes.action_mask[rows]]] = states

    def __call__(self, batch: Episodes) -> Float[Tensor, "actions width"]:
        if "cache_row" not in batch.notes:
            return self.model.states(batch).half().float()  # rounded as the cache would
        return self._cache[batch.note("cache_row").cpu()].to(self.model.device).float()


class ScoredStates:
    """A frozen model's states of one batch, kept from scoring it for the update that follows."""

    def __init__(self, model: Any, microbatch_size: int | None) -> None:
        self.model, self.size = model, microbatch_size

    @torch.no_grad()
    def scored(self, episodes: Episodes) -> Episodes:
        """With each action's `log_prob` in the notes. Each process scores the very rows that it will train on."""
        model, pieces, done = self.model, [], 0
        if not fast.is_on():
            return episodes.with_notes(log_prob=model.all_log_probs(episodes, self.size))
        dealt = ranks.deal(torch.arange(len(episodes)), self.size)
        n_states = sum(episodes[rows].n_actions for rows, _ in dealt)
        self._states = torch.zeros(n_states, model.embeddings.shape[1], device=model.device)
        for rows, counts in dealt:
            piece = episodes[rows].to(model.device)
            places = torch.arange(done, done := done + piece.n_actions, device=model.device)
            self._states[places] = states = model.states(piece)
            notes = {"log_prob": model.log_probs(piece, states), "state_row": places}
            if counts:
                noted = piece.with_notes(**{name: piece.at_positions(note) for name, note in notes.items()})
                pieces.append((rows, noted.to("cpu")))
        every_row, every_piece = zip(*(pair for theirs in ranks.gather(pieces) for pair in theirs), strict=True)
        return join_episodes(every_piece)[torch.cat(every_row).argsort()]

    @torch.no_grad()
    def __call__(self, batch: Episodes) -> Float[Tensor, "actions width"]:
        return self._states[batch.note("state_row")] if "state_row" in batch.notes else self.model.states(batch)


def check_disk_space(model: Any, episodes: Episodes, n_processes: int, folder: Path) -> None:
    """Each process of a machine has a cache of its own. Writing to a mapped file on a full disk kills the process."""
    size = 2 * episodes.n_actions * model.embeddings.shape[1]
    if size <= MAX_BYTES_IN_MEMORY or not fast.is_on():
        return
    folder.mkdir(parents=True, exist_ok=True)
    if n_processes * size > (free := shutil.disk_usage(folder).free):
        raise WorkbookError(
            f"ILQL's cache of hidden states needs {n_processes * size / 1e9:.3g} GB, and {folder} has "
            f"{free / 1e9:.3g} GB free. Make room, set WORKBOOK_CACHE to a folder on a larger disk, or give less data."
        )


def _empty(n_rows: int, width: int, folder: Path) -> Float[Tensor, "rows width"]:
    """Half precision is ample for what has just left a norm. A large cache is a file that goes when the tensor does."""
    if 2 * n_rows * width <= MAX_BYTES_IN_MEMORY:
        return torch.empty(n_rows, width, dtype=torch.float16)
    with tempfile.TemporaryFile(dir=folder) as file:  # not the system's scratch folder, which often is memory
        return torch.from_numpy(np.memmap(file, np.float16, "w+", shape=(n_rows, width)))
