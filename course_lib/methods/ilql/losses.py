"""ILQL's loss, one term at a time. Each function returns a value for each action; the loop averages them."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor


def q_targets(
    rewards: Float[Tensor, "actions"], v: Float[Tensor, "actions"], is_last: Bool[Tensor, "actions"], gamma: float
) -> Float[Tensor, "actions"]:
    """r + γ·V(s′). `v[i]` is the value *before* action i, so V(s′) is `v[i + 1]`, or 0 at an episode's end."""
    v_next = torch.where(is_last, 0.0, v.roll(-1))
    return rewards + gamma * v_next.detach()


def expectile_loss(q: Float[Tensor, "actions"], v: Float[Tensor, "actions"], tau: float) -> Float[Tensor, "actions"]:
    """Squared error that weighs a Q above V by τ, and one below by 1 − τ. Both are of the state *before* the action."""
    gap = q.detach() - v
    return torch.where(gap > 0, tau, 1 - tau) * gap**2
