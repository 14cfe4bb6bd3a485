"""Pack a batch into one row, with no padding, and with a shared prefix such as a prompt only once.

    rows      the cat sat         packed      the cat sat ran a dog
              the cat ran         positions   0   1   2   2   0 1
              a   dog .

Only attention mixes tokens, so it alone unpacks the rows, and packs its result again. A shared token
is then part of several rows, and gets the gradient of each.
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


class AttentionCall(NamedTuple):
    """The rows that one call of attention unpacks, as indices into the packed tokens."""

    queries: Int[Tensor, "rows new"]
    keys: Int[Tensor, "rows time"]
    mask: Bool[Tensor, "rows 1 new time"] | None  # None is causal


class Packing(NamedTuple):
    tokens: Int[Tensor, "packed"]
    positions: Int[Tensor, "packed"]
    rows: Int[Tensor, "packed"]  # a row of the batch that has each packed token
    places: Int[Tensor, "batch time"]  # each token's index among the packed ones; any, for padding
    outputs: Int[Tensor, "packed"]  # each packed token's index among the queries of all the `calls`
    calls: list[AttentionCall]

    @property
    def is_shorter(self) -> bool:
        """Whether it saves enough tokens to pay for unpacking in every layer."""
        return len(self.tokens) < 0.95 * self.places.numel()

    @property
    def inputs(self) -> dict[str, Any]:
        """The keyword arguments for the model's trunk."""
        # Given a mask with four axes, transformers builds none of its own. `attention` ignores it.
        mask = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=self.tokens.device)
        return {
            "input_ids": self.tokens[None],
            "position_ids": self.positions[None],
            "attention_mask": mask,
            "packing": self,
        }


def pack(tokens: Int[Tensor, "batch time"], lengths: Int[Tensor, "batch"]) -> Packing:
    """Return the packing of a batch that is padded on the right."""
    is_real = torch.arange(tokens.shape[1], device=tokens.device) < lengths[:, None]
    # `unique` sorts the rows, so each shares its longest prefix with the one above it.
    distinct, which = tokens.masked_fill(~is_real, -1).cpu().unique(dim=0, return_inverse=True)
    differs = F.pad(distinct[1:] != distinct[:-1], (0, 0, 1, 0), value=True)
    is_new = (differs.cumsum(1) > 0) & (distinct >= 0)
    counts = is_new.flatten().cumsum(0).view_as(distinct)
    places = torch.where(is_new, counts - 1, 0).cummax(0).values  # a shared token's is from above
    rows, positions = is_new.nonzero().T
    batch_row = which.new_zeros(len(distinct)).scatter_reduce(0, which, torch.arange(len(which)), "amax")
    calls, outputs = _attention_calls(places, is_new)
    packing = Packing(distinct[is_new], positions, batch_row[rows], places[which], outputs, calls)
    return tree_map_only(Tensor, lambda part: part.to(tokens.device, non_blocking=tokens.is_cuda), packing)


def _attention_calls(
    places: Int[Tensor, "rows time"], is_new: Bool[Tensor, "rows time"]
) -> tuple[list[AttentionCall], Int[Tensor, "packed"]]:
    """Return `Packing.calls` and `Packing.outputs`.

    Rows that add few new tokens, such as all but the first of a group, get a second call. Only their
    new tokens are queries there, so a long prompt attends to itself once.
    """
    n_rows, width = places.shape
    n_new = is_new.sum(1)
    starts = is_new.int().argmax(1)
    # Choose the limit on "few" that leaves the fewest queries, if that saves enough for a second call.
    limits = n_new.sort().values
    n_within = torch.arange(1, n_rows + 1)
    n_queries = n_within * limits + (n_rows - n_within) * width
    few = int(limits[n_queries.argmin()]) if n_queries.min() < 0.7 * n_rows * width else 0

    calls, n_done = [], 0
    outputs = torch.zeros_like(places)
    for is_whole, rows in ((True, n_new > few), (False, (n_new <= few) & (n_new > 0))):
        if not rows.any():
            continue
        keys = places[rows, : int((starts + n_new)[rows].max())]
        time = torch.arange(keys.shape[1])
        first = torch.zeros_like(keys[:, :1]) if is_whole else starts[rows, None]
        columns = (first + (time if is_whole else time[:few])).clamp(max=len(time) - 1)
        mask = None if is_whole else time <= columns[:, None, :, None]
        calls.append(AttentionCall(keys.gather(1, columns), keys, mask))
        row_offsets = n_done + torch.arange(len(keys))[:, None] * columns.shape[1]
        outputs[rows] = row_offsets + torch.arange(width) - first
        n_done += columns.numel()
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
    """Return attention's output, for a usual batch or for one that comes with its `packing`."""
    if packing is None:
        return attend(layer, queries, keys, values, attention_mask, **options)
    outputs = []
    for call in packing.calls:
        rows = unpack(queries, call.queries), unpack(keys, call.keys), unpack(values, call.keys)
        outputs.append(attend(layer, *rows, call.mask, **options)[0].flatten(0, 1))
    return torch.cat(outputs).index_select(0, packing.outputs)[None], None


AttentionInterface.register(ATTENTION, attention)
AttentionMaskInterface.register(ATTENTION, sdpa_mask)


def unpack(
    packed: Float[Tensor, "1 heads packed size"], places: Int[Tensor, "batch time"]
) -> Float[Tensor, "batch heads time size"]:
    tokens = packed.squeeze(0).transpose(0, 1).index_select(0, places.flatten())
    return tokens.unflatten(0, places.shape).transpose(1, 2)


def allow_packing(network: Any) -> None:
    """Give the network our attention, if its family is known. T5 is never packed, but uses `attend`."""
    if network.config.model_type in (*FAMILIES, "t5") and network.config._attn_implementation == "sdpa":
        for part in network.modules():
            if isinstance(part, PreTrainedModel):
                part.config._attn_implementation = ATTENTION


def can_pack(model: Any, n_tokens: int = 1) -> bool:
    """Return whether rows of this length can be packed. They must fit in any sliding window."""
    config = model.network.config
    is_in_view = n_tokens <= (getattr(config, "sliding_window", None) or n_tokens)
    has_our_attention = config._attn_implementation == ATTENTION
    return fast.pays_for(model) and model.is_causal and has_our_attention and is_in_view


def read_prompts(
    model: Any, tokens: Int[Tensor, "rows time"], mask: Bool[Tensor, "rows time"], cache: Any
) -> Float[Tensor, "rows width"]:
    """Return the last hidden states of left-padded prompts, and fill `cache` with a row for each."""
    if not can_pack(model) or any(cache.is_sliding):
        return model.hidden(tokens, mask, cache)[:, -1]
    width = tokens.shape[1]
    lengths = mask.sum(1)
    columns = torch.arange(width, device=tokens.device)
    padded_right = tokens.gather(1, (columns - lengths[:, None]) % width)
    packing = pack(padded_right, lengths)
    places = packing.places.gather(1, (columns + lengths[:, None]) % width)  # padded left again
    states = model.run_trunk(model.trunk, packing.inputs, cache)[0, places[:, -1]].float()
    for layer in cache.layers:
        layer.keys, layer.values = unpack(layer.keys, places), unpack(layer.values, places)
    return states
