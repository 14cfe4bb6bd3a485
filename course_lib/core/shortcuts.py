"""Quicker ways to the same numbers. No method needs them to be understood, and each is tested against the plain way."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers.cache_utils import DynamicLayer
from transformers.pytorch_utils import Conv1D

SPARE_POSITIONS = 32
FEW = 16  # rows of input
LONG = 4096  # rows of a matrix

_rounded: ContextVar[dict[Tensor, Tensor] | None] = ContextVar("rounded", default=None)


@contextmanager
def rounding_once() -> Iterator[None]:
    """In this block and this thread, passes without gradients share one 16-bit copy of each matrix.

    The weights themselves must not be swapped for it: a new dtype would cut them off from the exchange of gradients.
    """
    outer = _rounded.set({})
    try:
        yield
    finally:
        _rounded.reset(outer)


def rounded(weight: Tensor) -> Tensor:
    """What autocast would make of `weight` anew for every product."""
    copies, kind = _rounded.get(), weight.device.type
    if copies is None or torch.is_grad_enabled() or not torch.is_autocast_enabled(kind):
        return weight
    if weight not in copies:
        copies[weight] = weight.to(torch.get_autocast_dtype(kind))
    return copies[weight]


def vocabulary_product(
    rows: Float[Tensor, "n width"], matrix: Float[Tensor, "vocab width"], bias: Float[Tensor, "vocab"] | None = None
) -> Float[Tensor, "n vocab"]:
    """`F.linear`, perhaps stored by column. A CPU multiplies up to three times faster with the long side first."""
    if rows.device.type != "cpu" or torch.is_autocast_enabled("cpu") or len(matrix) < LONG:
        return F.linear(rows, matrix, bias)
    return (matrix @ rows.T if bias is None else torch.addmm(bias[:, None], matrix, rows.T)).T


class TakenAndTotal(torch.autograd.Function):
    """Of `scale` times the scores: each row's taken one, and its log-sum-exp. It makes one tensor of their size."""

    @staticmethod
    def forward(
        ctx: Any, scores: Float[Tensor, "n vocab"], taken: Int[Tensor, "n"], scale: Float[Tensor, "1"]
    ) -> tuple[Float[Tensor, "n"], Float[Tensor, "n"]]:
        top = scores.amax(1, keepdim=True)
        odds = torch.addcmul(-scale * top, scores, scale, out=torch.empty_like(scores)).exp_()
        total = odds.sum(1)
        ctx.save_for_backward(taken, scale, total)
        ctx.odds = odds  # the backward pass writes over it
        return scale * scores.gather(1, taken[:, None])[:, 0], scale * top[:, 0] + total.log()

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor, None, None]:
        (taken, scale, total), odds = ctx.saved_tensors, ctx.odds
        del ctx.odds
        odds.mul_((scale * slopes[1] / total)[:, None])
        rows = torch.arange(len(taken), device=taken.device)
        return odds.index_put_((rows, taken), scale * slopes[0], accumulate=True), None, None


class EarlyGradient(torch.autograd.Function):
    """Terms for each row, whose gradient was taken as they were made, as if the loss would be their plain sum.

    `make(weights)` returns the terms, and the gradient of their weighted sum for each source; None stands for the sum
    of the first term. The first source has a row for each row. If the guess proves wrong, the terms are made again.
    """

    @staticmethod
    def forward(ctx: Any, make: Callable[..., tuple[list[Tensor], list[Any]]], *sources: Tensor | None) -> Any:
        terms, ctx.gradients = make(None)
        ctx.make = make
        ctx.set_materialize_grads(False)
        return tuple(terms)

    @staticmethod
    def backward(ctx: Any, *weights: Any) -> tuple[Tensor | None, ...]:
        (of_rows, *shared), (first, *others) = ctx.gradients, weights
        is_guessed = first is not None and all(other is None for other in others)
        if not is_guessed or (any(one is not None for one in shared) and not (first == first[0]).all()):
            return None, *ctx.make(weights)[1]
        return None, of_rows * first[:, None], *(None if one is None else one * first[0] for one in shared)


class CloningAndKL(torch.autograd.Function):
    """−log q(action) and KL(q ‖ p), from the logits of q and of p. It works in place, and gives p no gradient."""

    @staticmethod
    def forward(
        ctx: Any, logits: Float[Tensor, "n vocab"], others: Float[Tensor, "n vocab"], actions: Int[Tensor, "n"]
    ) -> tuple[Float[Tensor, "n"], Float[Tensor, "n"]]:
        log_q, log_p = logits.log_softmax(1), others.log_softmax(1)
        surprise, log_ratio = -log_q.gather(1, actions[:, None])[:, 0], torch.sub(log_q, log_p, out=log_p)
        ctx.q = log_q.exp_()
        ctx.terms = log_ratio.mul_(ctx.q).nan_to_num_(nan=0.0, posinf=torch.inf)  # an illegal token adds nothing
        ctx.save_for_backward(actions, kl := ctx.terms.sum(1))
        return surprise, kl

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor, None, None]:
        """The first has the gradient q − [action], and the second q·(log q − log p − KL)."""
        (actions, kl), (of_surprise, of_kl) = ctx.saved_tensors, slopes
        slope = ctx.terms.mul_(of_kl[:, None]).addcmul_(ctx.q, (of_surprise - of_kl * kl)[:, None])
        del ctx.q, ctx.terms
        rows = torch.arange(len(actions), device=actions.device)
        return slope.index_put_((rows, actions), -of_surprise, accumulate=True), None, None


def linear(layer: Any, inputs: Float[Tensor, "*n width"]) -> Float[Tensor, "*n out"]:
    """What `layer` computes. For a few rows, as in sampling, a CPU's usual product reads the weights at half speed."""
    weight, is_by_input = rounded(layer.weight), isinstance(layer, Conv1D)
    is_plain_cpu = inputs.is_cpu and not torch.is_autocast_enabled("cpu") and not torch.is_grad_enabled()
    if not is_plain_cpu or inputs.shape[:-1].numel() > FEW or weight.numel() < LONG * 64 or len(weight) % 4:
        return F.linear(inputs, weight.T if is_by_input else weight, layer.bias)
    rows = inputs.flatten(0, -2)
    if is_by_input:  # a quarter of the weights for each of four products, which the threads share
        output = torch.bmm(rows.unflatten(1, (4, -1)).transpose(0, 1), weight.unflatten(0, (4, -1))).sum(0)
    else:
        output = (weight @ rows.T).T.contiguous()
    return (output if layer.bias is None else output.add_(layer.bias)).unflatten(0, inputs.shape[:-1])


@contextmanager
def only_at(layer: nn.Module, positions: Int[Tensor, "some"]) -> Iterator[None]:
    """A layer that treats each position alone skips all but these of its flattened input, and gives 0 for the rest."""
    shape: list[int] = []
    thread = threading.get_ident()  # another may be using the same layer

    def gather(_: nn.Module, inputs: tuple[Tensor]) -> Tensor | None:
        if threading.get_ident() != thread:
            return None
        shape[:] = inputs[0].shape
        return inputs[0].flatten(0, 1).index_select(0, positions)

    def scatter(_: nn.Module, __: object, output: Tensor) -> Tensor | None:
        if threading.get_ident() != thread:
            return None
        return output.new_zeros(shape[0] * shape[1], shape[2]).index_copy_(0, positions, output).view(shape)

    with layer.register_forward_pre_hook(gather), layer.register_forward_hook(scatter):
        yield


def fused_lora(layer: Any, inputs: Float[Tensor, "*n width"]) -> Float[Tensor, "*n out"]:
    """What a `peft` layer computes, with the adapter's part added in place: that saves three passes over the output."""
    base = layer.base_layer
    if type(base) not in (nn.Linear, Conv1D) or base._forward_pre_hooks:  # quantised, or sharded
        return type(layer).forward(layer, inputs)
    rows = inputs.flatten(0, -2)
    output = linear(base, rows)
    low = layer.lora_A["default"](layer.lora_dropout["default"](rows))
    up = layer.lora_B["default"].weight.T.contiguous()  # laid out so, its gradient is several times quicker
    output.addmm_(low, up.to(output.dtype), alpha=layer.scaling["default"])
    return output.unflatten(0, inputs.shape[:-1])


def cross_attention(layer: Any, states: Float[Tensor, "batch new width"], **inputs: Any) -> tuple[Any, ...]:
    """What T5's attention to the prompt computes. For a short response, it never makes the prompt's keys and values.

    q·(K m) is (Kᵀq)·m, and a mean of V m is V times the mean of m: the matrices go to the few queries instead.
    """
    is_plain = all(type(part) is nn.Linear and not part._forward_pre_hooks for part in (layer.k, layer.v))
    if not (is_plain and states.is_cpu and states.shape[1] <= FEW):
        return type(layer).forward(layer, states, **inputs)
    memory, mask, heads = inputs["key_value_states"][:, None], inputs["mask"], (layer.n_heads, -1)
    queries = layer.q(states).unflatten(2, heads)  # first, as in T5: ZeRO-2 needs one order of gradients everywhere
    to_keys, to_values = (rounded(part.weight).unflatten(0, heads) for part in (layer.k, layer.v))
    queries = torch.einsum("bnhk,hkw->bnhw", queries, to_keys)
    mask = None if mask is None else mask[:, :, :1]  # of the prompt's padding, which is the same for every query
    means = F.scaled_dot_product_attention(queries.flatten(1, 2)[:, None], memory, memory, mask, scale=1.0)
    return layer.o(torch.einsum("bnhw,hkw->bnhk", means.reshape(queries.shape), to_values).flatten(2)), None, None


class RoomyLayer(DynamicLayer):
    """One layer's cache of keys and values, with room to spare, so that a new token does not copy all the old ones."""

    _room: list[Tensor]

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        old = self.get_seq_length()
        if old == 0:  # a prompt's rows are often chosen anew right after it, so room would be wasted
            self.device, self.is_initialized, self._room = keys.device, True, []
            self.keys, self.values = keys, values
            return keys, values
        length = old + keys.shape[2]
        if not self._room or length > self._room[0].shape[2]:
            self._room = [F.pad(held, (0, 0, 0, length - old + SPARE_POSITIONS)) for held in (self.keys, self.values)]
        for room, new in zip(self._room, (keys, values), strict=True):
            room[:, :, old:length] = new
        self.keys, self.values = (room[:, :, :length] for room in self._room)
        return self.keys, self.values

    def batch_select_indices(self, rows: Tensor) -> None:
        if not self._room:
            super().batch_select_indices(rows)
            return
        length, self._room = self.get_seq_length(), [room.index_select(0, rows) for room in self._room]
        self.keys, self.values = (room[:, :, :length] for room in self._room)
