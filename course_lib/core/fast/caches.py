"""Caches of a frozen model's hidden states, for ILQL and LHTS."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from course_lib.core import fast, ranks
from course_lib.core.episodes import Episodes, join_episodes, rows_per_pass
from course_lib.core.errors import WorkbookError

MAX_BYTES_IN_MEMORY = 2**30


class FrozenStates:
    """A frozen model's hidden states for a data set, computed once. Take batches from `.episodes`."""

    @torch.no_grad()
    def __init__(self, model: Any, episodes: Episodes, folder: Path) -> None:
        self.model = model
        self.episodes = episodes
        if not fast.is_on():
            return
        check_disk_space(model, episodes, int(os.environ.get("LOCAL_WORLD_SIZE", 1)), folder)
        self.episodes = episodes.with_notes(cache_row=episodes.at_positions(torch.arange(episodes.n_actions)))
        self._cache = _empty(episodes.n_actions, model.embeddings.shape[1], folder)

        def states_of(rows: ranks.Indices) -> Float[Tensor, "some width"]:
            return model.states(episodes[rows]).half().cpu()

        order = model.reading_order(episodes)
        size = rows_per_pass(episodes, 64)
        with model.rounded_weights():
            for rows, states in ranks.each_shared(states_of, order, size, "Caching hidden states"):
                cache_rows = self.episodes.notes["cache_row"][rows][episodes.action_mask[rows]]
                self._cache[cache_rows] = states

    def __call__(self, batch: Episodes) -> Float[Tensor, "actions width"]:
        if "cache_row" not in batch.notes:
            return self.model.states(batch).half().float()  # rounded as the cache would
        return self._cache[batch.note("cache_row").cpu()].to(self.model.device).float()


class ScoredStates:
    """A frozen model's hidden states for one batch, kept from scoring it until the update."""

    def __init__(self, model: Any, microbatch_size: int | None) -> None:
        self.model = model
        self.size = microbatch_size

    @torch.no_grad()
    def scored(self, episodes: Episodes) -> Episodes:
        """Return the episodes with a `log_prob` note. Each rank scores the rows it will train on."""
        model = self.model
        if not fast.is_on():
            return episodes.with_notes(log_prob=model.all_log_probs(episodes, self.size))
        own, states, n_done = [], [], 0
        for rows, is_counted in ranks.deal(torch.arange(len(episodes)), self.size):
            batch = episodes[rows].to(model.device)
            states.append(model.states(batch))
            log_probs = model.log_probs(batch, states[-1])
            state_rows = n_done + torch.arange(batch.n_actions, device=model.device)
            n_done += batch.n_actions
            if is_counted:
                notes = {"log_prob": batch.at_positions(log_probs), "state_row": batch.at_positions(state_rows)}
                own.append((rows, batch.with_notes(**notes).to("cpu")))
        self._states = torch.cat(states)
        all_rows, batches = zip(*(pair for theirs in ranks.gather(own) for pair in theirs), strict=True)
        return join_episodes(batches)[torch.cat(all_rows).argsort()]

    @torch.no_grad()
    def __call__(self, batch: Episodes) -> Float[Tensor, "actions width"]:
        return self._states[batch.note("state_row")] if "state_row" in batch.notes else self.model.states(batch)


def check_disk_space(model: Any, episodes: Episodes, n_processes: int, folder: Path) -> None:
    """Refuse if the disk cannot hold a cache for each process: a full disk would kill the process."""
    size = 2 * episodes.n_actions * model.embeddings.shape[1]
    if size <= MAX_BYTES_IN_MEMORY or not fast.is_on():
        return
    folder.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(folder).free
    if n_processes * size > free:
        raise WorkbookError(
            f"ILQL's cache of hidden states needs {n_processes * size / 1e9:.3g} GB, and {folder} has "
            f"{free / 1e9:.3g} GB free. Make room, set WORKBOOK_CACHE to a folder on a larger disk, or give less data."
        )


def _empty(n_rows: int, width: int, folder: Path) -> Float[Tensor, "rows width"]:
    """Return an fp16 tensor, which is ample after a norm. A large one is backed by a temporary file."""
    if 2 * n_rows * width <= MAX_BYTES_IN_MEMORY:
        return torch.empty(n_rows, width, dtype=torch.float16)
    with tempfile.TemporaryFile(dir=folder) as file:  # the system's own folder is often in memory
        return torch.from_numpy(np.memmap(file, np.float16, "w+", shape=(n_rows, width)))
