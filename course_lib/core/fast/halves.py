"""Frozen matrices that are stored in bf16, whatever precision the model computes in. `bits=16` is their switch.

Each is widened only for the moment of its product. Plain autograd would keep every wide copy for the backward pass.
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

WEIGHTS_AT_ONCE = 2**20  # so many stay in a CPU's cache once they are widened


def keep_matrices_narrow(network: nn.Module) -> None:
    """Of a network that was loaded in 16 bits. Its few other weights, and the states between layers, become fp32."""
    matrices = set()
    for layer in matrix_layers(network).values():
        matrices |= {weight for weight in layer.parameters() if weight.ndim > 1}
        if isinstance(layer, nn.Embedding):
            layer.register_forward_hook(_in_fp32)
        else:
            layer.forward = partial(_linear if type(layer) in (nn.Linear, Conv1D) else _widened, layer)
    for tensor in (*network.parameters(), *network.buffers()):
        if tensor.is_floating_point() and tensor not in matrices:
            tensor.data = tensor.data.float()


def matrix_layers(module: nn.Module) -> dict[str, nn.Module]:
    """Its linear layers, tables of embeddings and stacks of experts, but for one that Mamba reads and never calls."""
    found = {}
    for name, layer in module.named_modules():
        is_experts = "Experts" in type(layer).__name__ and any(w.ndim == 3 for w in layer.parameters(recurse=False))
        if is_experts or (isinstance(layer, nn.Linear | Conv1D | nn.Embedding) and not name.endswith("dt_proj")):
            found[name] = layer
    return found


def narrow_linear(
    inputs: Float[Tensor, "*n width"], weight: Float[Tensor, "out width"], bias: Float[Tensor, "out"] | None = None
) -> Float[Tensor, "*n out"]:
    """`F.linear`, for a weight that may have fewer bits than the product."""
    dtype = _computing_dtype(inputs)
    if weight.dtype == dtype or weight.requires_grad:
        return F.linear(inputs.to(dtype), weight.to(dtype), bias)
    output = WideningProduct.apply(inputs.reshape(-1, inputs.shape[-1]).to(dtype), weight)
    output = output.view(*inputs.shape[:-1], len(weight))
    return output if bias is None else output + bias.to(dtype)


class WideningProduct(torch.autograd.Function):
    """inputs @ weight.T, a piece of the frozen weight at a time."""

    @staticmethod
    def forward(ctx: Any, inputs: Float[Tensor, "n width"], weight: Float[Tensor, "out width"]) -> Tensor:
        ctx.save_for_backward(weight)
        return widening_product(inputs, weight.T)

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor, None]:
        return widening_product(slopes[0], ctx.saved_tensors[0]), None


def widening_product(rows: Float[Tensor, "n k"], matrix: Float[Tensor, "k out"]) -> Float[Tensor, "n out"]:
    """rows @ matrix, in the dtype of the rows. The matrix is cut into pieces that each lie together in memory."""
    if matrix.dtype == rows.dtype:
        return rows @ matrix
    size = WEIGHTS_AT_ONCE * (1 if matrix.is_cpu else 64)
    if not matrix.is_contiguous():
        return torch.cat([rows @ piece.to(rows.dtype) for piece in matrix.split(size // len(matrix) + 1, 1)], 1)
    output, step = rows.new_zeros(len(rows), matrix.shape[1]), size // matrix.shape[1] + 1
    for some, piece in zip(rows.split(step, 1), matrix.split(step), strict=True):
        output.addmm_(some, piece.to(rows.dtype))
    return output


def _linear(layer: Any, inputs: Float[Tensor, "*n width"]) -> Float[Tensor, "*n out"]:
    return narrow_linear(inputs, layer.weight.T if isinstance(layer, Conv1D) else layer.weight, layer.bias)


def _widened(layer: nn.Module, inputs: Tensor, *others: Any, **options: Any) -> Any:
    """Any other layer's own pass, on wide weights that the backward pass makes anew."""
    dtype = _computing_dtype(inputs)

    def run(inputs: Tensor) -> Any:
        wide = copy.copy(layer)
        vars(wide).update({name: weight.to(dtype) for name, weight in layer.named_parameters(recurse=False)})
        return type(layer).forward(wide, inputs.to(dtype), *others, **options)

    return run(inputs) if dtype == torch.bfloat16 else checkpoint(run, inputs, use_reentrant=False)


def _in_fp32(_: nn.Module, __: object, output: Tensor) -> Tensor:
    return output.float()


def _computing_dtype(inputs: Tensor) -> torch.dtype:
    kind = inputs.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
