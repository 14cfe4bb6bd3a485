"""Find the parts of a `transformers` network: its blocks, its matrices, and what adapters add to them."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


def blocks_of(stack: nn.Module) -> nn.ModuleList:
    """Return the transformer blocks of an encoder or decoder, or an empty list."""
    return next((part for part in stack.children() if isinstance(part, nn.ModuleList)), nn.ModuleList())


def matrix_layers(module: nn.Module) -> dict[str, nn.Module]:
    """Return its linear layers, embedding tables and stacks of experts, by name."""
    found = {}
    for name, layer in module.named_modules():
        is_stacked = any(weight.ndim == 3 for weight in layer.parameters(recurse=False))
        is_experts = is_stacked and "Experts" in type(layer).__name__
        is_called = not name.endswith("dt_proj")  # Mamba reads this layer's weight directly
        if is_experts or (isinstance(layer, nn.Linear | Conv1D | nn.Embedding) and is_called):
            found[name] = layer
    return found


@torch.no_grad()
def factors(layer: Any) -> tuple[Float[Tensor, "out rank"], Float[Tensor, "rank width"]]:
    """Return B and A, whose product is all that the layer's adapters add to its matrix."""
    up = layer.lora_B["default"].weight * layer.scaling["default"]
    down = layer.lora_A["default"].weight
    if not hasattr(layer.base_layer, "lora_A"):
        return up, down
    earlier_up, earlier_down = factors(layer.base_layer)
    return torch.cat([earlier_up, up], 1), torch.cat([earlier_down, down])
