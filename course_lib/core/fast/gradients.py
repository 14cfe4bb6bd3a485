"""Losses and hand-written gradients that make or keep fewer tensors as wide as the vocabulary."""

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from course_lib.core import fast
from course_lib.core.fast.products import linear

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
            grad = matrix[actions].float() - linear(probs, matrix.T).float()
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
