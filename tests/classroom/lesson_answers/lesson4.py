"""Right answers as a learner might write them, apart from the library's code."""

import torch
import torch.nn.functional as F


def plain_gae(rewards, values, mask, gamma, lam):
    surprises = (rewards + gamma * F.pad((values * mask)[:, 1:], (0, 1)) - values) * mask
    steps = torch.arange(rewards.shape[1])
    return surprises @ ((gamma * lam) ** (steps[:, None] - steps)).tril() * mask


def plain_policy_loss(new, old, a, clip):
    ratio = new.exp() / old.exp()
    return -a * torch.where(a > 0, ratio.clamp(max=1 + clip), ratio.clamp(min=1 - clip))


ANSWERS = {
    "GAE": (plain_gae),
    "POLICY_LOSS": (plain_policy_loss),
    "KL_REWARDS": (
        lambda s, p, q, mask, c: c * (q - p) * mask + torch.eye(5)[(mask * torch.arange(5)).argmax(1)] * s[:, None]
    ),
}
