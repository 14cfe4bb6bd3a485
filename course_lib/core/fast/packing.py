"""A batch as one row, which holds no padding and holds a shared beginning, such as a group's prompt, only once.

    rows      the cat sat         packed      the cat sat ran a dog
              the cat ran         positions   0   1   2   2   0 1
              a   dog .

Attention is the only layer that mixes tokens, so it alone needs the rows. It lays them out again, and packs its result.
A shared token is a part of several rows there, and so gets the gradient of each.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import sdpa_mask

from course_lib.core import fast
from course_lib.core.fast.attention import attend

ATTENTION = "sdpa_with_packing"
# These have no recurrent layer, and take positions from `position_ids` alone. The tests cover each.
FAMILIES = (
    *("cohere", "gpt2", "gpt_neox", "granite", "llama", "mistral", "mixtral"),
    *("olmo2", "phi", "phi3", "qwen2", "qwen3"),
)


class Rows(NamedTuple):
    """What one call of attention lays out, as places among the packed tokens."""

    queries: Int[Tensor, "rows new"]
    keys: Int[Tensor, "rows time"]
    mask: Bool[Tensor, "rows 1 new time"] | None  # None is causal


class Packing(NamedTuple):
    tokens: Int[Tensor, "packed"]
    positions: Int[Tensor, "packed"]
    places: Int[Tensor, "batch time"]  # where each token of the batch is among the packed ones. Padding is anywhere
    sources: Int[Tensor, "packed"]  # where each packed token is in the flattened batch
    outputs: Int[Tensor, "packed"]  # and where it is among the flattened queries of all the `calls`
    calls: list[Rows]

    @property
    def is_shorter(self) -> bool:
        """By enough to pay for laying the rows out in every layer."""
        return len(self.tokens) < 0.95 * self.places.numel()

    @property
    def inputs(self) -> dict[str, Any]:
        """For the model's trunk. A mask of four axes is left as it is, so none is built, and `attention` reads none."""
        mask = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=self.tokens.device)
        return {
            "input_ids": self.tokens[None],
            "position_ids": self.positions[None],
            "attention_mask": mask,
            "packing": self,
        }


def pack(tokens: Int[Tensor, "batch time"], lengths: Int[Tensor, "batch"]) -> Packing:
    """Of rows that are padded on the right. In sorted order, a row shares most with the one before it."""
    is_real = torch.arange(tokens.shape[1], device=tokens.device) < lengths[:, None]
    rows, which = tokens.masked_fill(~is_real, -1).cpu().unique(dim=0, return_inverse=True)
    differs = F.pad(rows[1:] != rows[:-1], (0, 0, 1, 0), value=True)
    is_new = (differs.cumsum(1) > 0) & (rows >= 0)
    places = torch.where(is_new, is_new.flatten().cumsum(0).view_as(rows) - 1, 0).cummax(0).values
    row, positions = is_new.nonzero().T
    first_copy = which.new_full((len(rows),), len(which)).scatter_reduce(0, which, torch.arange(len(which)), "amin")
    calls, outputs = _attention_calls(places, is_new)
    sources = first_copy[row] * tokens.shape[1] + positions
    packing = Packing(rows[is_new], positions, places[which], sources, outputs, calls)
    return tree_map_only(Tensor, lambda part: part.to(tokens.device, non_blocking=tokens.is_cuda), packing)


def _attention_calls(
    places: Int[Tensor, "rows time"], is_new: Bool[Tensor, "rows time"]
) -> tuple[list[Rows], Int[Tensor, "packed"]]:
    """Rows that add few tokens, such as all but the first of a group, get a call in which only those are queries."""
    (n_rows, width), n_new, starts = places.shape, is_new.sum(1), is_new.int().argmax(1)
    limits, n_within = n_new.sort().values, torch.arange(1, n_rows + 1)
    n_queries = n_within * limits + (n_rows - n_within) * width
    few = int(limits[n_queries.argmin()]) if n_queries.min() < 0.7 * n_rows * width else 0

    calls, outputs, done = [], torch.zeros_like(places), 0
    for is_whole, rows in ((True, n_new > few), (False, (n_new <= few) & (n_new > 0))):
        if rows.any():
            keys = places[rows, : int((starts + n_new)[rows].max())]
            first, time = starts[rows, None] * (not is_whole), torch.arange(keys.shape[1])
            columns = (first + (time if is_whole else time[:few])).clamp(max=len(time) - 1)
            calls.append(Rows(keys.gather(1, columns), keys, None if is_whole else time <= columns[:, None, :, None]))
            outputs[rows] = done + torch.arange(len(keys))[:, None] * columns.shape[1] + torch.arange(width) - first
            done += columns.numel()
    return calls, outputs[is_new]


def attention(
    layer: nn.Module,
    queries: Float[Tensor, "batch heads time size"],
    keys: Float[Tensor, "batch key_heads time size"],
    values: Float[Tensor, "batch key_heads time size"],
    attention_mask: Tensor | None,
    packing: Packing | None = None,
    **options: Any,
) -> tuple[Float[Tensor, "batch time heads size"], None]:
    """The usual attention of `transformers`, but for a pass that is given a `packing`."""
    if packing is None:
        return attend(layer, queries, keys, values, attention_mask, **options)
    outputs = []
    for call in packing.calls:
        rows = as_rows(queries, call.queries), as_rows(keys, call.keys), as_rows(values, call.keys)
        outputs.append(attend(layer, *rows, call.mask, **options)[0].flatten(0, 1))
    return torch.cat(outputs).index_select(0, packing.outputs)[None], None


AttentionInterface.register(ATTENTION, attention)
AttentionMaskInterface.register(ATTENTION, sdpa_mask)


def as_rows(
    packed: Float[Tensor, "1 heads packed size"], places: Int[Tensor, "batch time"]
) -> Float[Tensor, "batch heads time size"]:
    return packed[0].transpose(0, 1).index_select(0, places.flatten()).unflatten(0, places.shape).transpose(1, 2)


def allow_packing(network: Any) -> None:
    """T5 is never packed, but has the same use for `attend`."""
    if network.config.model_type in (*FAMILIES, "t5") and network.config._attn_implementation == "sdpa":
        for part in network.modules():
            if isinstance(part, PreTrainedModel):
                part.config._attn_implementation = ATTENTION


def can_pack(model: Any, n_tokens: int = 1) -> bool:
    """Rows of this length, that is. A sliding window that is shorter would need a mask."""
    config = model.network.config
    is_in_view = n_tokens <= (getattr(config, "sliding_window", None) or n_tokens)
    return fast.pays_for(model) and model.is_causal and config._attn_implementation == ATTENTION and is_in_view


def read_prompts(
    model: Any, tokens: Int[Tensor, "rows time"], mask: Bool[Tensor, "rows time"], cache: Any
) -> Float[Tensor, "rows width"]:
    """The last states of prompts that are padded on the left. `cache` gets their keys and values, row by row."""
    if not can_pack(model) or any(cache.is_sliding):
        return model.hidden(tokens, mask, cache)[:, -1]
    width, lengths = tokens.shape[1], mask.sum(1)
    columns = torch.arange(width, device=tokens.device)
    packing = pack(tokens.gather(1, (columns - lengths[:, None]) % width), lengths)
    places = packing.places.gather(1, (columns + lengths[:, None]) % width)
    states = model.trunk_states(packing.inputs, places[:, -1], cache)
    for layer in cache.layers:
        layer.keys, layer.values = as_rows(layer.keys, places), as_rows(layer.values, places)
    return states
