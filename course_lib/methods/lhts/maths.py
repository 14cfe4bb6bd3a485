"""The weights and the loss. Here column t is a response's token t, and padding holds zeros."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from course_lib.core.episodes import returns_to_go
from course_lib.core.shortcuts import CloningAndKL
from course_lib.methods.cloning import cloning_loss
from course_lib.methods.lhts.config import Baseline

Mean = Callable[[Float[Tensor, "batch time"], Bool[Tensor, "batch time"]], Float[Tensor, "time"]]


def suffix_sums(log_probs: Float[Tensor, "batch time"], horizon: int | None) -> Float[Tensor, "batch time"]:
    """S_t: the sum over `horizon` tokens from t on, its own included; or over all the rest, given None."""
    to_the_end = returns_to_go(log_probs)
    if horizon is None or horizon >= log_probs.shape[1]:
        return to_the_end
    return to_the_end - F.pad(to_the_end[:, horizon:], (0, horizon))


def centred_suffixes(
    log_probs: Float[Tensor, "batch time"],
    mask: Bool[Tensor, "batch time"],
    horizon: int | None,
    baseline: Baseline,
    mean: Mean,
    suffix_sums: Callable[..., Tensor] = suffix_sums,
) -> Float[Tensor, "batch time"]:
    """S_t − b_t. `mean` gives the usual value at each position."""
    if baseline == "per_token":
        return suffix_sums((log_probs - mean(log_probs, mask)) * mask, horizon)
    suffixes = suffix_sums(log_probs, horizon)
    return suffixes - mean(suffixes, mask) if baseline == "position" else suffixes


def importance_weights(
    centred: Float[Tensor, "actions"], temperature: float, clip: float | None
) -> Float[Tensor, "actions"]:
    """exp(min(clip, (1/T − 1)·(S − b)))."""
    log_weights = (1 / temperature - 1) * centred
    return (log_weights if clip is None else log_weights.clamp(max=clip)).exp()


def effective_share(weights: Float[Tensor, "n"]) -> float:
    """The share of equally weighted samples that would be worth as much as these."""
    return float(weights.mean() ** 2 / weights.square().mean())


def lhts_terms(
    logits: Float[Tensor, "actions vocab"],
    scorer_logits: Float[Tensor, "actions vocab"] | None,
    actions: Int[Tensor, "actions"],
    weights: Float[Tensor, "actions"],
    kl_weight: float,
) -> dict[str, Float[Tensor, "actions"]]:
    """Weighted cloning, and a pull back toward the scorer if its logits are given."""
    if scorer_logits is None:
        return {"loss": weights * cloning_loss(logits, actions)}
    cloning, kl = CloningAndKL.apply(logits, scorer_logits, actions)  # −log q(action) and KL(q ‖ p), in one go
    return {"loss": weights * cloning + kl_weight * kl, "kl": kl}


class RunningMean(nn.Module):
    """At each position, over the texts that are that long. It lives in buffers, so that checkpoints hold it."""

    total: Float[Tensor, "longest"]
    count: Float[Tensor, "longest"]

    def __init__(self, longest: int, decay: float) -> None:
        super().__init__()
        self.decay = decay
        self.register_buffer("total", torch.zeros(longest))
        self.register_buffer("count", torch.zeros(longest))

    def forward(self, values: Float[Tensor, "batch time"], mask: Bool[Tensor, "batch time"]) -> Float[Tensor, "time"]:
        """Take this batch in, and return the mean so far."""
        total, count = self.total[: mask.shape[1]], self.count[: mask.shape[1]]
        total.mul_(self.decay).add_((values * mask).sum(0))
        count.mul_(self.decay).add_(mask.sum(0))
        return total / count.clamp(min=1)
