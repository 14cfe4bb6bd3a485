"""Products of rows with a weight matrix, each by the fastest route on this device."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from course_lib.core import fast
from course_lib.core.devices import cpu_name
from course_lib.core.halves import upcast_linear, upcast_product

FEW = 16  # rows of input
LONG = 4096  # rows of a matrix
LARGE = 2**16  # weights of a matrix
# torch multiplies in fp32 with Intel's MKL, which leaves AMD's AVX-512 unused. oneDNN uses it.
PREFERS_ONEDNN = (
    "AMD" in cpu_name() and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
)

_rounded: ContextVar[dict[Tensor, Tensor] | None] = ContextVar("rounded", default=None)


@contextmanager
def rounding_once() -> Iterator[None]:
    """Let this block's passes without gradients share one 16-bit copy of each matrix.

    Autocast would cast a frozen matrix again for every product. The weights themselves keep their
    dtype: changing it would cut them off from the exchange of gradients between ranks.
    """
    shared = _rounded.get()
    outer = _rounded.set({} if shared is None else shared)
    try:
        yield
    finally:
        _rounded.reset(outer)


def rounded(weight: Tensor) -> Tensor:
    """Return the weight's 16-bit copy inside `rounding_once`, and otherwise the weight."""
    copies = _rounded.get()
    kind = weight.device.type
    if copies is None or torch.is_grad_enabled() or not torch.is_autocast_enabled(kind):
        return weight
    if weight not in copies:
        copies[weight] = weight.to(torch.get_autocast_dtype(kind))
    return copies[weight]


def linear(layer: Any, inputs: Float[Tensor, "*n width"]) -> Float[Tensor, "*n out"]:
    """Return the output of an `nn.Linear`, or of a `Conv1D`, which stores its weight transposed."""
    is_transposed = isinstance(layer, Conv1D)
    if layer.weight.itemsize == 2:
        return upcast_linear(inputs, layer.weight.T if is_transposed else layer.weight, layer.bias)
    weight = rounded(layer.weight)
    matrix = weight.T if is_transposed else weight
    if suits_onednn(inputs, matrix):
        return OneDnnLinear.apply(inputs, matrix, layer.bias)
    is_fp32_on_cpu = inputs.is_cpu and not torch.is_autocast_enabled("cpu")
    is_sampling = inputs.shape[:-1].numel() <= FEW and not torch.is_grad_enabled()
    if not (is_fp32_on_cpu and is_sampling) or weight.numel() < LONG * 64 or len(weight) % 4:
        return F.linear(inputs, matrix, layer.bias)

    # For a few rows, MKL's usual product reads the weights slowly.
    rows = inputs.reshape(-1, inputs.shape[-1])
    if is_transposed:  # four products, each with a quarter of the weights, which the threads share
        quarters = rows.unflatten(1, (4, -1)).transpose(0, 1)
        output = torch.bmm(quarters, weight.unflatten(0, (4, -1))).sum(0)
    else:
        output = (weight @ rows.T).T.contiguous()
    if layer.bias is not None:
        output += layer.bias
    return output.view(*inputs.shape[:-1], output.shape[1])


def vocabulary_product(
    rows: Float[Tensor, "n width"], matrix: Float[Tensor, "vocab width"], bias: Float[Tensor, "vocab"] | None = None
) -> Float[Tensor, "n vocab"]:
    """Return `F.linear`, perhaps not contiguous: MKL is faster with the long side first."""
    if matrix.dtype != rows.dtype:
        return upcast_linear(rows, matrix, bias)
    if suits_onednn(rows, matrix):
        return OneDnnLinear.apply(rows, matrix, bias)
    if not rows.is_cpu or torch.is_autocast_enabled("cpu") or len(matrix) < LONG or not fast.is_on():
        return F.linear(rows, matrix, bias)
    return (matrix @ rows.T if bias is None else torch.addmm(bias[:, None], matrix, rows.T)).T


def product(rows: Float[Tensor, "n k"], matrix: Float[Tensor, "k out"]) -> Float[Tensor, "n out"]:
    """Return rows @ matrix in the dtype of the rows, with no gradient."""
    return _by_onednn(rows, matrix.T) if suits_onednn(rows, matrix) else upcast_product(rows, matrix)


def suits_onednn(rows: Tensor, matrix: Tensor) -> bool:
    is_fp32 = rows.dtype == matrix.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    is_large = matrix.numel() >= LARGE and rows.numel() > 0
    return PREFERS_ONEDNN and rows.is_cpu and is_fp32 and is_large and fast.is_on()


class OneDnnLinear(torch.autograd.Function):
    """`F.linear`, with oneDNN in both passes."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return _by_onednn(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        needs_inputs, needs_weight, needs_bias = ctx.needs_input_grad
        grad_rows = grads[0].reshape(-1, len(weight))
        grad_inputs = _by_onednn(grads[0], weight.T) if needs_inputs else None
        grad_bias = grad_rows.sum(0) if needs_bias else None
        if not needs_weight:
            return grad_inputs, None, grad_bias
        rows = inputs.reshape(len(grad_rows), -1)
        if weight.is_contiguous():  # a gradient with the weight's layout needs no copy
            return grad_inputs, _by_onednn(grad_rows.T, rows.T), grad_bias
        return grad_inputs, _by_onednn(rows.T, grad_rows.T).T, grad_bias


def _by_onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not weight.T.is_contiguous():
        weight = weight.contiguous()  # any other layout gets a very slow kernel
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
