"""Attention over short rows as two plain products. In bf16, a CPU's fused kernel takes up to five times as long."""

from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

SHORT = 256  # tokens. With more, the scores that the backward pass needs would outweigh a layer's other activations


def attend(
    layer: nn.Module,
    queries: Float[Tensor, "batch heads new size"],
    keys: Float[Tensor, "batch key_heads time size"],
    values: Float[Tensor, "batch key_heads time size"],
    mask: Bool[Tensor, "batch 1 new time"] | None,
    **options: Any,
) -> tuple[Float[Tensor, "batch new heads size"], None]:
    """What `transformers` computes. With no mask, a causal layer's tokens see themselves and those before them."""
    (batch, heads, new, size), (_, key_heads, time, _) = queries.shape, keys.shape
    is_bf16 = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16
    is_usual = not options.get("dropout") and (new in (1, time) if mask is None else mask.dtype == torch.bool)
    if not (queries.is_cpu and is_bf16 and is_usual and new * time <= SHORT**2):
        return sdpa_attention_forward(layer, queries, keys, values, mask, **options)
    if mask is None:
        mask = torch.ones(new, time, dtype=torch.bool).tril(time - new if getattr(layer, "is_causal", True) else time)
    bias = torch.where(mask, options.get("position_bias", 0.0), -1e30)  # T5 has one
    # The heads that share a head of keys are stacked, so that it is not copied for each.
    queries = queries * (options.get("scaling") or size**-0.5)
    queries = queries.reshape(batch, key_heads, -1, size)
    scores = (queries @ keys.mT).view(batch, heads, new, time)
    weights = (scores + bias.to(scores)).softmax(3)
    output = weights.view(batch, key_heads, -1, time) @ values
    return output.view(batch, heads, new, -1).transpose(1, 2).contiguous(), None
