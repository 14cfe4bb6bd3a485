"""Right answers as a learner might write them, apart from the library's code."""

import torch


def forward_view(rewards, next_values, td_lambda):
    steps = rewards + (1 - td_lambda) * next_values
    return torch.stack([sum(td_lambda**k * one for k, one in enumerate(steps[t:])) for t in range(len(steps))])


ANSWERS = {
    "TILTED_RATING": (lambda q, ratings, beta: ((beta * q).exp() * ratings).sum() / (beta * q).exp().sum()),
    "DIFFERENCES": (lambda scores, mask: scores.diff(dim=1) * mask),
    "TD_TARGETS": forward_view,
}
