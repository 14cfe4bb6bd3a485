"""Attention over short rows as two matrix products, which in bf16 beat a CPU's fused kernel."""

from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

SHORT = 256  # tokens. With more, the scores kept for the backward pass take too much memory


def attend(
    layer: nn.Module,
    queries: Float[Tensor, "batch heads new size"],
    keys: Float[Tensor, "batch key_heads time size"],
    values: Float[Tensor, "batch key_heads time size"],
    mask: Bool[Tensor, "batch 1 new time"] | None,
    **options: Any,
) -> tuple[Float[Tensor, "batch new heads size"], None]:
    """Return what `sdpa_attention_forward` does. With no mask, a causal layer gets a causal one."""
    batch, heads, new, size = queries.shape
    key_heads, time = keys.shape[1:3]
    is_bf16 = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16
    is_short = new * time <= SHORT**2
    has_usual_mask = new in (1, time) if mask is None else mask.dtype == torch.bool
    if not (queries.is_cpu and is_bf16 and is_short and has_usual_mask) or options.get("dropout"):
        return sdpa_attention_forward(layer, queries, keys, values, mask, **options)

    if mask is None:
        diagonal = time - new if getattr(layer, "is_causal", True) else time
        mask = torch.ones(new, time, dtype=torch.bool).tril(diagonal)
    bias = torch.where(mask, options.get("position_bias", 0.0), -1e30)  # T5 has a position bias
    queries = queries * (options.get("scaling") or size**-0.5)
    # Query heads that share a key head are stacked, so that the keys are not copied for each.
    queries = queries.reshape(batch, key_heads, -1, size)
    scores = (queries @ keys.mT).view(batch, heads, new, time)
    weights = (scores + bias.to(scores)).softmax(3)
    output = weights.view(batch, key_heads, -1, time) @ values
    return output.view(batch, heads, new, -1).transpose(1, 2).contiguous(), None
