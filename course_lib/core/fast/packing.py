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
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from course_lib.core import fast

ATTENTION = "sdpa_with_packing"
# These have no recurrent layer, and take positions from `position_ids` alone. The tests cover each.
FAMILIES = (
    *("cohere", "gpt2", "gpt_neox", "granite", "llama", "mistral", "mixtral"),
    *("olmo2", "phi", "phi3", "qwen2", "qwen3"),
)


class Packing(NamedTuple):
    tokens: Int[Tensor, "packed"]
    positions: Int[Tensor, "packed"]
    places: Int[Tensor, "batch time"]  # where each token of the batch is among the packed ones. Padding is anywhere
    sources: Int[Tensor, "packed"]  # where each packed token is in the flattened batch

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
    parts = (rows[is_new], positions, places[which], first_copy[row] * tokens.shape[1] + positions)
    return Packing(*(part.to(tokens.device, non_blocking=tokens.is_cuda) for part in parts))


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
        return sdpa_attention_forward(layer, queries, keys, values, attention_mask, **options)
    queries, keys, values = (as_rows(one, packing.places) for one in (queries, keys, values))
    output, _ = sdpa_attention_forward(layer, queries, keys, values, None, **options)
    return output.flatten(0, 1).index_select(0, packing.sources)[None], None


AttentionInterface.register(ATTENTION, attention)
AttentionMaskInterface.register(ATTENTION, sdpa_mask)


def as_rows(
    packed: Float[Tensor, "1 heads packed size"], places: Int[Tensor, "batch time"]
) -> Float[Tensor, "batch heads time size"]:
    return packed[0].transpose(0, 1).index_select(0, places.flatten()).unflatten(0, places.shape).transpose(1, 2)


def allow_packing(network: Any) -> None:
    if network.config.model_type in FAMILIES and network.config._attn_implementation == "sdpa":
        network.config._attn_implementation = ATTENTION


def can_pack(model: Any, n_tokens: int = 1) -> bool:
    """Rows of this length, that is. A sliding window that is shorter would need a mask."""
    config = model.network.config
    is_in_view = n_tokens <= (getattr(config, "sliding_window", None) or n_tokens)
    return fast.pays_for(model) and config._attn_implementation == ATTENTION and is_in_view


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
