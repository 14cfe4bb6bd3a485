"""PPO's formulas. A tensor with a time axis is aligned as in `Episodes`, and is 0 where there is no action."""

import math

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from course_lib.core.episodes import score_rewards


def kl_rewards(
    scores: Float[Tensor, "batch"],
    log_probs: Float[Tensor, "batch time"],
    reference_log_probs: Float[Tensor, "batch time"],
    action_mask: Bool[Tensor, "batch time"],
    kl_coef: float,
) -> Float[Tensor, "batch time"]:
    """Every action pays for straying from the reference, and the last one earns the score."""
    return score_rewards(scores, action_mask) - kl_coef * (log_probs - reference_log_probs) * action_mask


def gae(
    rewards: Float[Tensor, "batch time"],
    values: Float[Tensor, "batch time"],
    action_mask: Bool[Tensor, "batch time"],
    gamma: float,
    lam: float,
) -> Float[Tensor, "batch time"]:
    """Generalised advantage estimates. `values[:, t]` is V *before* action t, and V is 0 after the last action."""
    advantages = torch.zeros_like(rewards)
    next_value = next_advantage = rewards.new_zeros(len(rewards))
    for t in reversed(range(rewards.shape[1])):
        surprise = rewards[:, t] + gamma * next_value - values[:, t]
        advantages[:, t] = (surprise + gamma * lam * next_advantage) * action_mask[:, t]
        next_value = torch.where(action_mask[:, t], values[:, t], next_value)
        next_advantage = torch.where(action_mask[:, t], advantages[:, t], next_advantage)
    return advantages


def whiten(values: Float[Tensor, "actions"]) -> Float[Tensor, "actions"]:
    """Mean 0 and deviation 1. Values that are all the same become 0."""
    is_tied = (values == values[0]).all()  # the mean of equal numbers may round to another
    return torch.where(is_tied, 0.0, values - values.mean()) / (values.std(correction=0) + 1e-6)


def policy_loss(
    log_probs: Float[Tensor, "actions"],
    old_log_probs: Float[Tensor, "actions"],
    advantages: Float[Tensor, "actions"],
    clip: float,
) -> Float[Tensor, "actions"]:
    """Minus the clipped objective. Once the ratio has moved by `clip` the right way, going on earns nothing."""
    ratio = (log_probs - old_log_probs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def value_loss(
    values: Float[Tensor, "actions"],
    old_values: Float[Tensor, "actions"],
    returns: Float[Tensor, "actions"],
    clip: float,
) -> Float[Tensor, "actions"]:
    """Half the squared error, which likewise stops improving `clip` away from the old value."""
    clipped = values.clamp(old_values - clip, old_values + clip)
    return torch.maximum((values - returns) ** 2, (clipped - returns) ** 2) / 2


def kl_estimate(log_ratio: Float[Tensor, "actions"]) -> Float[Tensor, "actions"]:
    """Of KL(p ‖ q), from log(p / q) at samples of p. It has the mean of `log_ratio` itself, but is never negative."""
    return (-log_ratio).expm1() + log_ratio


def adapted_kl_coef(kl_coef: float, kl: float, goal: float, rate: float) -> float:
    """Up when the KL of an episode is over its goal, and down when under, by 20% of `rate` at most."""
    error = min(max(kl / goal - 1, -0.2), 0.2)
    return kl_coef * math.exp(rate * error)
