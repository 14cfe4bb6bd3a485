"""Right answers as a learner might write them, apart from the library's code."""

import torch
import torch.nn.functional as F

ANSWERS = {
    "BRADLEY_TERRY_LOSS": (lambda c, r: F.softplus(r - c)),
    "LAST_POSITIONS": (lambda mask: mask.shape[1] - 1 - mask.flip(1).int().argmax(1)),
    "ADAPTED_KL_COEF": (lambda c, kl, goal, rate: c * (rate * torch.tensor((kl - goal) / goal).clip(-0.2, 0.2)).exp()),
}
