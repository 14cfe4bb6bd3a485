"""Right answers as a learner might write them, apart from the library's code."""

import torch


def plain_q_targets(rewards, v, is_last, gamma):
    return torch.stack([r if is_last[i] else r + gamma * v[i + 1].detach() for i, r in enumerate(rewards)])


ANSWERS = {
    "EXPECTILE_LOSS": (lambda q, v, tau: (tau - (q < v).float()).abs() * (q.detach() - v).square()),
    "Q_TARGETS": (plain_q_targets),
    "STEERED_PROBABILITIES": (lambda z, a, beta, t: ((z.log_softmax(1) + beta * a) / t).log_softmax(1).exp()),
}
