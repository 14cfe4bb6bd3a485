"""Products of rows with a weight matrix, each by the fastest route on this device."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from course_lib.core import fast
from course_lib.core.devices import cpu_name
from course_lib.core.halves import upcast_linear

FEW = 256  # rows of input. For so few, MKL reads a weight slowly
FEW_TRANSPOSED = 8 if "AMD" in cpu_name() else 0  # the same, for a weight that is stored as in `Conv1D`
LARGE = 2**16  # weights of a matrix
VECTOR_UNIT = torch.backends.cpu.get_cpu_capability()
HAS_ONEDNN = torch.backends.mkldnn.is_available() and VECTOR_UNIT in ("AVX2", "AVX512")
# torch multiplies in fp32 with Intel's MKL, which leaves AMD's AVX-512 unused. oneDNN uses it.
PREFERS_ONEDNN = HAS_ONEDNN and VECTOR_UNIT == "AVX512" and "AMD" in cpu_name()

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


def linear(
    inputs: Float[Tensor, "*n width"], weight: Float[Tensor, "out width"], bias: Float[Tensor, "out"] | None = None
) -> Float[Tensor, "*n out"]:
    """Return `F.linear`, by the quickest route."""
    if weight.itemsize == 2 and weight.dtype != inputs.dtype:
        return upcast_linear(inputs, weight, bias)
    if suits_onednn(inputs, weight):
        return OneDnnLinear.apply(inputs, weight, bias)
    return F.linear(inputs, weight, bias)


def suits_onednn(inputs: Float[Tensor, "*n width"], weight: Float[Tensor, "out width"]) -> bool:
    is_fp32 = inputs.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    is_large = weight.numel() >= LARGE and inputs.numel() > 0
    has_few_rows = inputs.shape[:-1].numel() <= (FEW if weight.is_contiguous() else FEW_TRANSPOSED)
    # MKL's backward pass is the quicker, even for few rows.
    is_quicker = PREFERS_ONEDNN or (HAS_ONEDNN and has_few_rows and not torch.is_grad_enabled())
    return is_quicker and inputs.is_cpu and is_fp32 and is_large and fast.is_on()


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
