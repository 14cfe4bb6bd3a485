"""Losses and hand-written gradients that make or keep fewer tensors as wide as the vocabulary."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from course_lib.core import fast
from course_lib.core.fast.products import product

ROWS_AT_ONCE = 192  # on a CPU, fewer rows of logits multiply slowly, and more overflow its cache


def rows_at_once(states: Tensor) -> int:
    """Return how many rows of logits to make at a time on the device of `states`."""
    return ROWS_AT_ONCE if states.is_cpu else 8 * ROWS_AT_ONCE


def frozen_log_probs(
    model: Any, states: Float[Tensor, "n width"], previous: Int[Tensor, "n"], actions: Int[Tensor, "n"]
) -> Float[Tensor, "n"]:
    """Return the actions' log-probabilities under a frozen output matrix W, and keep no logits.

    The gradient for a state is W[action] − E[W], so it can be taken in the forward pass.
    """

    def of_chunk(states: Tensor, previous: Tensor, actions: Tensor) -> Tensor:
        with torch.no_grad():  # in place: a softmax would make two more tensors of this size
            matrix = model.output_matrix()
            logits = model.mask_illegal(model.raw_logits(states, matrix), previous)
            logits.sub_(logits.amax(1, keepdim=True))
            taken = logits.gather(1, actions[:, None])[:, 0]
            odds = logits.exp_()
            total = odds.sum(1)
            log_probs = taken - total.log()
            if not states.requires_grad:
                return log_probs
            probs = odds.div_(total[:, None]).to(model.output_dtype)
            grad = matrix[actions].float() - product(probs, matrix).float()
        return log_probs + ((states - states.detach()) * grad).sum(1)  # adds 0, with this gradient

    columns = (column.split(rows_at_once(states)) for column in (states, previous, actions))
    return torch.cat([of_chunk(*chunk) for chunk in zip(*columns, strict=True)])


def recomputed_log_probs(
    model: Any, states: Float[Tensor, "n width"], previous: Int[Tensor, "n"], actions: Int[Tensor, "n"]
) -> Float[Tensor, "n"]:
    """Return the actions' log-probabilities, a chunk at a time. The backward pass remakes logits."""

    def of_chunk(states: Tensor, previous: Tensor, actions: Tensor) -> Tensor:
        return -F.cross_entropy(model.logits(states, previous), actions, reduction="none")

    columns = (column.split(rows_at_once(states)) for column in (states, previous, actions))
    chunks = zip(*columns, strict=True)
    return torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks])


def chunked_losses(
    model: Any, states: Float[Tensor, "n width"], previous: Int[Tensor, "n"], terms_of: Callable[..., dict[str, Tensor]]
) -> dict[str, Float[Tensor, "n"]]:
    """Return `LanguageModel.losses`. Each chunk's gradient is taken at once, and its logits freed."""
    head = model.network.get_output_embeddings()
    matrix = model.output_matrix().detach()
    matrix = matrix if model.bits == 16 else matrix.to(model.output_dtype)
    size = rows_at_once(states)
    names = ["loss"]  # the first chunk adds the other terms' names

    def compute(weights: Sequence[Tensor | None]) -> tuple[list[Tensor], list[Tensor | None]]:
        grad_states = torch.zeros_like(states)
        grad_matrix, grad_bias = (
            torch.zeros_like(one) if one is not None and one.requires_grad else None for one in (head.weight, head.bias)
        )
        chunks = []
        for rows in (slice(first, first + size) for first in range(0, len(states), size)):
            logits = model.raw_logits(states[rows], matrix).contiguous().requires_grad_()
            with torch.enable_grad():
                terms = terms_of(model.mask_illegal(logits, previous[rows]), rows)
                names[1:] = [name for name in terms if name != "loss"]
                pairs = zip(names, weights, strict=False)
                weighted = [terms[name] * one[rows] for name, one in pairs if one is not None]
                totals = [term.sum() for term in weighted or [terms["loss"]]]
                (grad_logits,) = torch.autograd.grad(totals, logits)
            chunks.append([terms[name].detach() for name in names])
            grad_states[rows] = product(grad_logits.to(model.output_dtype), matrix)
            if grad_matrix is not None:
                grad_matrix.addmm_(grad_logits.T, states[rows])
            if grad_bias is not None:
                grad_bias += grad_logits.sum(0)
        columns = [torch.cat(column) for column in zip(*chunks, strict=True)]
        return columns, [grad_states, grad_matrix, grad_bias]

    terms = EarlyGradient.apply(compute, states, head.weight, head.bias)
    return dict(zip(names, terms, strict=True))


class EarlyGradient(torch.autograd.Function):
    """Per-row terms whose gradient is taken in the forward pass, as if the loss were the first's sum.

    `compute(weights)` returns the terms, and the gradient of their weighted sum for each input. With
    no weights, that is the sum of the first term. The first input has a row for each row of the
    terms, and the others are parameters. If the loss is something else, `compute` runs again.
    """

    @staticmethod
    def forward(ctx: Any, compute: Callable[..., tuple[list[Tensor], list[Any]]], *inputs: Tensor | None) -> Any:
        terms, ctx.grads = compute(())
        ctx.compute = compute
        ctx.set_materialize_grads(False)
        return tuple(terms)

    @staticmethod
    def backward(ctx: Any, *weights: Any) -> tuple[Tensor | None, ...]:
        grad_rows, *grad_parameters = ctx.grads
        first, *others = weights
        uses_only_first = first is not None and all(other is None for other in others)
        # A parameter's gradient is summed over the rows, so it can be rescaled only if all weigh alike.
        is_frozen = all(grad is None for grad in grad_parameters)
        if not (uses_only_first and (is_frozen or (first == first[0]).all())):
            return None, *ctx.compute(weights)[1]
        rescaled = (None if grad is None else grad * first[0] for grad in grad_parameters)
        return None, grad_rows * first[:, None], *rescaled


def taken_and_total(
    scores: Float[Tensor, "n vocab"], taken: Int[Tensor, "n"], scale: Float[Tensor, "1"]
) -> tuple[Float[Tensor, "n"], Float[Tensor, "n"]]:
    """Return each row's entry of `scale * scores` at `taken`, and the row's log-sum-exp."""
    if fast.is_on():
        return TakenAndTotal.apply(scores, taken, scale)
    scaled = scale * scores
    return scaled.gather(1, taken[:, None])[:, 0], scaled.logsumexp(1)


class TakenAndTotal(torch.autograd.Function):
    """`taken_and_total`, with only one new tensor of the size of the scores."""

    @staticmethod
    def forward(
        ctx: Any, scores: Float[Tensor, "n vocab"], taken: Int[Tensor, "n"], scale: Float[Tensor, "1"]
    ) -> tuple[Float[Tensor, "n"], Float[Tensor, "n"]]:
        top = scores.amax(1, keepdim=True)
        odds = torch.addcmul(-scale * top, scores, scale, out=torch.empty_like(scores)).exp_()
        total = odds.sum(1)
        ctx.save_for_backward(taken, scale, total)
        ctx.odds = odds  # not saved with the others, since the backward pass writes over it
        return scale * scores.gather(1, taken[:, None])[:, 0], scale * top[:, 0] + total.log()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        taken, scale, total = ctx.saved_tensors
        grad_taken, grad_total = grads
        grad = ctx.odds.mul_((scale * grad_total / total)[:, None])
        del ctx.odds
        rows = torch.arange(len(taken), device=taken.device)
        return grad.index_put_((rows, taken), scale * grad_taken, accumulate=True), None, None


def cloning_and_kl(
    logits: Float[Tensor, "n vocab"], others: Float[Tensor, "n vocab"], actions: Int[Tensor, "n"]
) -> tuple[Float[Tensor, "n"], Float[Tensor, "n"]]:
    """Return −log q(action) and KL(q ‖ p), from the logits of q and of p. p gets no gradient."""
    if fast.is_on():
        return CloningAndKL.apply(logits, others, actions)
    log_q, log_p = logits.log_softmax(1), others.detach().log_softmax(1)
    log_ratio = (log_q - log_p).masked_fill(log_q.isinf(), 0.0)  # an illegal token adds nothing
    return F.nll_loss(log_q, actions, reduction="none"), (log_q.exp() * log_ratio).sum(1)


class CloningAndKL(torch.autograd.Function):
    """`cloning_and_kl`, computed in place."""

    @staticmethod
    def forward(
        ctx: Any, logits: Float[Tensor, "n vocab"], others: Float[Tensor, "n vocab"], actions: Int[Tensor, "n"]
    ) -> tuple[Float[Tensor, "n"], Float[Tensor, "n"]]:
        log_q, log_p = logits.log_softmax(1), others.log_softmax(1)
        nll = -log_q.gather(1, actions[:, None])[:, 0]
        log_ratio = torch.sub(log_q, log_p, out=log_p)
        ctx.q = log_q.exp_()
        ctx.terms = log_ratio.mul_(ctx.q).nan_to_num_(nan=0.0, posinf=torch.inf)  # illegal: 0 · ∞
        kl = ctx.terms.sum(1)
        ctx.save_for_backward(actions, kl)
        return nll, kl

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        """The NLL has the gradient q − one_hot(action), and the KL has q·(log q − log p − KL)."""
        actions, kl = ctx.saved_tensors
        grad_nll, grad_kl = grads
        grad = ctx.terms.mul_(grad_kl[:, None]).addcmul_(ctx.q, (grad_nll - grad_kl * kl)[:, None])
        del ctx.q, ctx.terms
        rows = torch.arange(len(actions), device=actions.device)
        return grad.index_put_((rows, actions), -grad_nll, accumulate=True), None, None
