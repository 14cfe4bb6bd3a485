"""Patches that give a model's layers the faster products."""

from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from course_lib.core import fast
from course_lib.core.fast.packing import allow_packing
from course_lib.core.fast.products import linear, rounded


def speed_up(network: Any) -> None:
    """Patch a model that has just been loaded."""
    if not fast.is_on():
        return
    if network.can_generate():
        allow_packing(network)
    for module in network.modules():
        if type(module) in (nn.Linear, Conv1D) and module.weight.itemsize == 4:  # `halves` serves 16 bits
            module.forward = partial(quick_forward, module)
        # GPT-2 and T5 write their activation as eight operations. This is the same in one.
        if isinstance(getattr(module, "act", None), NewGELUActivation):
            module.act = nn.GELU("tanh")


def quick_forward(layer: Any, inputs: Float[Tensor, "*n width"]) -> Float[Tensor, "*n out"]:
    """Return the output of an `nn.Linear`, or of a `Conv1D`, which stores its weight transposed."""
    weight = rounded(layer.weight)
    return linear(inputs, weight.T if isinstance(layer, Conv1D) else weight, layer.bias)


def speed_up_adapter(model: nn.Module, config: Any) -> None:
    """Patch a model that has just been given an adapter."""
    for layer in model.modules():
        if fast.is_on() and hasattr(layer, "lora_B") and not layer.lora_variant and not config.lora_bias:
            layer.forward = partial(fused_lora, layer)


def fused_lora(layer: Any, inputs: Float[Tensor, "*n width"]) -> Float[Tensor, "*n out"]:
    """Return the output of a `peft` LoRA layer, with the adapter's part added in place."""
    base = layer.base_layer
    if type(base) not in (nn.Linear, Conv1D) or base._forward_pre_hooks:  # quantised, or sharded
        return type(layer).forward(layer, inputs)
    rows = inputs.flatten(0, -2)
    if torch.is_autocast_enabled(rows.device.type):  # one cast serves both products
        rows = rows.to(torch.get_autocast_dtype(rows.device.type))
    output = base.forward(rows)
    low = layer.lora_A["default"](layer.lora_dropout["default"](rows).to(output.dtype))
    up = layer.lora_B["default"].weight.T.contiguous()  # this layout has a faster backward pass
    output.addmm_(low, up.to(output.dtype), alpha=layer.scaling["default"])
    return output.unflatten(0, inputs.shape[:-1])
