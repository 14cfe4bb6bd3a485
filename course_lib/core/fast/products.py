"""Products of rows with a matrix of weights, each by the route that is quickest on this device."""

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
from course_lib.core.fast.halves import narrow_linear, widening_product

FEW = 16  # rows of input
LONG = 4096  # rows of a matrix
LARGE = 2**16  # weights of a matrix
# torch multiplies fp32 with Intel's MKL, which leaves AMD's AVX-512 unused. It has oneDNN too, which does not.
PREFERS_ONEDNN = (
    "AMD" in cpu_name() and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
)

_rounded: ContextVar[dict[Tensor, Tensor] | None] = ContextVar("rounded", default=None)
_rounded_frozen: ContextVar[dict[Tensor, Tensor] | None] = ContextVar("rounded_frozen", default=None)


@contextmanager
def rounding_once(only_frozen: bool = False) -> Iterator[None]:
    """In this block and this thread, passes share one 16-bit copy of each matrix: those without gradients, or all.

    The weights themselves must not be swapped for it: a new dtype would cut them off from the exchange of gradients.
    """
    copies = _rounded_frozen if only_frozen else _rounded
    outer = copies.set({} if (shared := copies.get()) is None else shared)
    try:
        yield
    finally:
        copies.reset(outer)


def rounded(weight: Tensor) -> Tensor:
    """What autocast would make of `weight` anew for every product."""
    copies, kind = None if weight.requires_grad else _rounded_frozen.get(), weight.device.type
    if copies is None and not torch.is_grad_enabled():
        copies = _rounded.get()
    if copies is None or not torch.is_autocast_enabled(kind):
        return weight
    if weight not in copies:
        copies[weight] = weight.to(torch.get_autocast_dtype(kind))
    return copies[weight]


def linear(layer: Any, inputs: Float[Tensor, "*n width"]) -> Float[Tensor, "*n out"]:
    """What `layer` computes. For a few rows, as in sampling, a CPU's usual product reads the weights at half speed."""
    is_by_input = isinstance(layer, Conv1D)
    if layer.weight.itemsize == 2:
        return narrow_linear(inputs, layer.weight.T if is_by_input else layer.weight, layer.bias)
    weight = rounded(layer.weight)
    if suits_onednn(inputs, weight):
        return OneDnnLinear.apply(inputs, weight.T if is_by_input else weight, layer.bias)
    is_plain_cpu = inputs.is_cpu and not torch.is_autocast_enabled("cpu") and not torch.is_grad_enabled()
    if not is_plain_cpu or inputs.shape[:-1].numel() > FEW or weight.numel() < LONG * 64 or len(weight) % 4:
        return F.linear(inputs, weight.T if is_by_input else weight, layer.bias)
    rows = inputs.reshape(-1, inputs.shape[-1])
    if is_by_input:  # a quarter of the weights for each of four products, which the threads share
        output = torch.bmm(rows.unflatten(1, (4, -1)).transpose(0, 1), weight.unflatten(0, (4, -1))).sum(0)
    else:
        output = (weight @ rows.T).T.contiguous()
    return (output if layer.bias is None else output.add_(layer.bias)).view(*inputs.shape[:-1], output.shape[1])


def vocabulary_product(
    rows: Float[Tensor, "n width"], matrix: Float[Tensor, "vocab width"], bias: Float[Tensor, "vocab"] | None = None
) -> Float[Tensor, "n vocab"]:
    """`F.linear`, perhaps stored by column. A CPU multiplies up to three times faster with the long side first."""
    if matrix.dtype != rows.dtype:
        return narrow_linear(rows, matrix, bias)
    if suits_onednn(rows, matrix):
        return OneDnnLinear.apply(rows, matrix, bias)
    if rows.device.type != "cpu" or torch.is_autocast_enabled("cpu") or len(matrix) < LONG or not fast.is_on():
        return F.linear(rows, matrix, bias)
    return (matrix @ rows.T if bias is None else torch.addmm(bias[:, None], matrix, rows.T)).T


def product(rows: Float[Tensor, "n k"], matrix: Float[Tensor, "k out"]) -> Float[Tensor, "n out"]:
    """rows @ matrix, in the dtype of the rows, and with no gradient."""
    return _by_onednn(rows, matrix.T) if suits_onednn(rows, matrix) else widening_product(rows, matrix)


def suits_onednn(rows: Tensor, matrix: Tensor) -> bool:
    is_fp32 = rows.dtype == matrix.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return PREFERS_ONEDNN and rows.is_cpu and is_fp32 and matrix.numel() >= LARGE and rows.numel() > 0 and fast.is_on()


class OneDnnLinear(torch.autograd.Function):
    """`F.linear`."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return _by_onednn(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        rows, of_weight = slopes[0].reshape(-1, len(weight)), None
        if needs[1]:  # laid out as the weight is, which saves a copy
            sides = rows.T, inputs.reshape(len(rows), -1).T
            of_weight = _by_onednn(*sides) if weight.is_contiguous() else _by_onednn(*sides[::-1]).T
        return _by_onednn(slopes[0], weight.T) if needs[0] else None, of_weight, rows.sum(0) if needs[2] else None


def _by_onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    weight = weight if weight.T.is_contiguous() else weight.contiguous()  # any other layout gets a very slow kernel
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
