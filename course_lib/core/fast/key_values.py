"""A key-value cache that grows in place, and that is kept between an episode's turns.

Between turns, a row's keys and values wait in its `Context`. Rows then add different numbers of
tokens. Those that add few read some old ones again, in place of padding, so the cache has no holes:

    cached      read now
    · a b     | c D E        capitals are new, and · is padding
    f g h     | I J K
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from course_lib.core import fast

SPARE_POSITIONS = 64
KeysAndValues = Float[Tensor, "time 2*layers heads size"]  # of one row


def key_value_cache(config: Any) -> DynamicCache:
    """Return an empty cache for a model with this config."""
    cache = DynamicCache(config=config)
    if fast.is_on():
        cache.layers = [RoomyLayer() if type(layer) is DynamicLayer else layer for layer in cache.layers]
    return cache


class RoomyLayer(DynamicLayer):
    """One layer's cache, with spare positions, so that a new token does not copy all the old ones."""

    def __init__(self) -> None:
        super().__init__()
        self._buffers: list[Tensor] = []  # `keys` and `values` are views of these

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if torch.is_autocast_enabled(keys.device.type):  # rotary keys come in fp32, and attention would round them
            keys, values = (one.to(torch.get_autocast_dtype(keys.device.type)) for one in (keys, values))
        n_old = self.get_seq_length()
        if n_old == 0:  # no buffers yet, since a prompt's rows are often reordered at once
            self.device = keys.device
            self.is_initialized = True
            self.keys, self.values = keys, values
            return keys, values
        length = n_old + keys.shape[2]
        if not self._buffers or length > self._buffers[0].shape[2]:
            padding = (0, 0, 0, length - n_old + SPARE_POSITIONS)
            self._buffers = [F.pad(self.keys, padding), F.pad(self.values, padding)]
        for buffer, new in zip(self._buffers, (keys, values), strict=True):
            buffer[:, :, n_old:length] = new
        self.keys, self.values = (buffer[:, :, :length] for buffer in self._buffers)
        return self.keys, self.values

    def reorder_cache(self, rows: Tensor) -> None:
        if not self._buffers:
            super().reorder_cache(rows)
            return
        length = self.get_seq_length()
        self._buffers = [buffer.index_select(0, rows) for buffer in self._buffers]
        self.keys, self.values = (buffer[:, :, :length] for buffer in self._buffers)


def can_keep(cache: Any) -> bool:
    """Return whether the cache can be cut at any token. A sliding window or recurrent state cannot."""
    if not all(type(layer) is RoomyLayer and layer.is_initialized for layer in cache.layers):
        return False
    return len({one.shape for layer in cache.layers for one in (layer.keys, layer.values)}) == 1


def rows_of(cache: Any, mask: Bool[Tensor, "rows time"], rows: Int[Tensor, "some"]) -> list[KeysAndValues]:
    """Return the keys and values of each of these rows, without its padding."""
    stacked = torch.stack([one[rows] for layer in cache.layers for one in (layer.keys, layer.values)], dim=1)
    lengths = mask[rows].sum(1).tolist()
    return [row.movedim(2, 0)[-length:] for row, length in zip(stacked, lengths, strict=True)]


def read_new_tokens(
    model: Any,
    tokens: Int[Tensor, "rows time"],
    mask: Bool[Tensor, "rows time"],
    cache: Any,
    kept: Sequence[KeysAndValues],
) -> Float[Tensor, "rows width"]:
    """Return what `read_prompts` does, given the keys and values of each row's first tokens."""
    lengths = mask.sum(1).tolist()
    n_new = max(length - len(row) for length, row in zip(lengths, kept, strict=True))
    reused = [row[: max(0, length - n_new)] for length, row in zip(lengths, kept, strict=True)]
    padded = pad_sequence(reused, batch_first=True, padding_side="left").permute(2, 0, 3, 1, 4)
    for layer, keys, values in zip(cache.layers, padded[::2], padded[1::2], strict=True):
        layer.update(keys, values)
    return model.hidden(tokens[:, -n_new:], mask, cache)[:, -1]
