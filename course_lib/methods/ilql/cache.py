"""A frozen trunk's hidden states never change, so they are computed once."""

import os
import shutil
import tempfile

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from course_lib.core import ranks
from course_lib.core.episodes import Episodes
from course_lib.core.errors import WorkbookError
from course_lib.core.models import LanguageModel
from course_lib.runtime.storage import cache_folder

MAX_BYTES_IN_MEMORY = 2**30


@torch.no_grad()
def cache_states(
    model: LanguageModel, episodes: Episodes, label: str | None = None
) -> tuple[Episodes, Float[Tensor, "actions width"]]:
    """The episodes with each action's `cache_row` in their notes, and the cache: the state before each action."""
    episodes = episodes.with_notes(cache_row=episodes.at_positions(torch.arange(episodes.n_actions)))
    check_room(model, episodes, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    cache = _empty(episodes.n_actions, model.embeddings.shape[1])

    def states_of(rows: ranks.Rows) -> Float[Tensor, "some width"]:
        return model.states(episodes[rows].to(model.device)).half().cpu()

    for rows, states in ranks.each_shared(states_of, episodes.lengths.argsort(stable=True), 64, label):
        cache[episodes.notes["cache_row"][rows][episodes.action_mask[rows]]] = states
    return episodes, cache


def check_room(model: LanguageModel, episodes: Episodes, n_processes: int) -> None:
    """Each process of a machine has a cache of its own. Writing to a mapped file on a full disk kills the process."""
    size = 2 * episodes.n_actions * model.embeddings.shape[1]
    if size <= MAX_BYTES_IN_MEMORY:
        return
    cache_folder().mkdir(parents=True, exist_ok=True)
    if n_processes * size > (free := shutil.disk_usage(cache_folder()).free):
        raise WorkbookError(
            f"ILQL's cache of hidden states needs {n_processes * size / 1e9:.3g} GB, and {cache_folder()} has "
            f"{free / 1e9:.3g} GB free. Make room, set WORKBOOK_CACHE to a folder on a larger disk, or give less data."
        )


def _empty(n_rows: int, width: int) -> Float[Tensor, "rows width"]:
    """Half precision is ample for what has just left a norm. A large cache is a file that goes when the tensor does."""
    if 2 * n_rows * width <= MAX_BYTES_IN_MEMORY:
        return torch.empty(n_rows, width, dtype=torch.float16)
    with tempfile.TemporaryFile(dir=cache_folder()) as file:  # not the system's scratch folder, which often is memory
        return torch.from_numpy(np.memmap(file, np.float16, "w+", shape=(n_rows, width)))
