"""Frozen matrices stored in bf16 (`bits=16`), whatever precision the model computes in.

Each is upcast only for its own product. Plain autograd would keep every fp32 copy for the backward pass.
"""

import copy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from course_lib.core.layers import matrix_layers

WEIGHTS_AT_ONCE = 2**20  # so many fit in a CPU's cache once they are upcast


def keep_matrices_in_bf16(network: nn.Module) -> None:
    """Patch a network loaded in bf16, so that all but its matrices, and its activations, are fp32."""
    matrices = set()
    for layer in matrix_layers(network).values():
        matrices |= {weight for weight in layer.parameters() if weight.ndim > 1}
        if isinstance(layer, nn.Embedding):
            layer.register_forward_hook(_in_fp32)
        else:
            forward = _linear if type(layer) in (nn.Linear, Conv1D) else _upcast_forward
            layer.forward = partial(forward, layer)
    for tensor in (*network.parameters(), *network.buffers()):
        if tensor.is_floating_point() and tensor not in matrices:
            tensor.data = tensor.data.float()


def upcast_linear(
    inputs: Float[Tensor, "*n width"], weight: Float[Tensor, "out width"], bias: Float[Tensor, "out"] | None = None
) -> Float[Tensor, "*n out"]:
    """Return `F.linear`, for a weight that may have fewer bits than the product."""
    dtype = _computing_dtype(inputs)
    if weight.dtype == dtype or weight.requires_grad:
        return F.linear(inputs.to(dtype), weight.to(dtype), bias)
    output = UpcastProduct.apply(inputs.reshape(-1, inputs.shape[-1]).to(dtype), weight)
    output = output.view(*inputs.shape[:-1], len(weight))
    return output if bias is None else output + bias.to(dtype)


class UpcastProduct(torch.autograd.Function):
    """inputs @ weight.T, which saves the frozen bf16 weight for the backward pass, and no copy."""

    @staticmethod
    def forward(ctx: Any, inputs: Float[Tensor, "n width"], weight: Float[Tensor, "out width"]) -> Tensor:
        ctx.save_for_backward(weight)
        return _upcast_product(inputs, weight.T)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _upcast_product(grads[0], ctx.saved_tensors[0]), None


def _upcast_product(rows: Float[Tensor, "n k"], matrix: Float[Tensor, "k out"]) -> Float[Tensor, "n out"]:
    """Return rows @ matrix in the dtype of the rows, upcasting one contiguous chunk at a time."""
    if matrix.dtype == rows.dtype:
        return rows @ matrix
    size = WEIGHTS_AT_ONCE if matrix.is_cpu else 64 * WEIGHTS_AT_ONCE
    if not matrix.is_contiguous():
        chunks = matrix.split(size // len(matrix) + 1, dim=1)
        return torch.cat([rows @ chunk.to(rows.dtype) for chunk in chunks], dim=1)
    step = size // matrix.shape[1] + 1
    output = rows.new_zeros(len(rows), matrix.shape[1])
    for columns, chunk in zip(rows.split(step, dim=1), matrix.split(step), strict=True):
        output.addmm_(columns, chunk.to(rows.dtype))
    return output


def _linear(layer: Any, inputs: Float[Tensor, "*n width"]) -> Float[Tensor, "*n out"]:
    return upcast_linear(inputs, layer.weight.T if isinstance(layer, Conv1D) else layer.weight, layer.bias)


def _upcast_forward(layer: nn.Module, inputs: Tensor, *others: Any, **options: Any) -> Any:
    """Run the layer's own forward pass on upcast weights, which the backward pass makes again."""
    dtype = _computing_dtype(inputs)

    def run(inputs: Tensor) -> Any:
        upcast = copy.copy(layer)
        for name, weight in layer.named_parameters(recurse=False):
            vars(upcast)[name] = weight.to(dtype)
        return type(layer).forward(upcast, inputs.to(dtype), *others, **options)

    return run(inputs) if dtype == torch.bfloat16 else checkpoint(run, inputs, use_reentrant=False)


def _in_fp32(_: nn.Module, __: object, output: Tensor) -> Tensor:
    return output.float()


def _computing_dtype(inputs: Tensor) -> torch.dtype:
    kind = inputs.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
