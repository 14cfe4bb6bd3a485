"""Right answers as a learner might write them, apart from the library's code."""

import torch
import torch.nn.functional as F

ANSWERS = {
    "SCORE_REWARDS": (
        lambda s, mask: torch.eye(mask.shape[1])[[row.nonzero().max().item() for row in mask]] * s[:, None]
    ),
    "KL_DIVERGENCE": (
        lambda q, p: F.kl_div(p.log_softmax(1), q.log_softmax(1), reduction="none", log_target=True).sum(1)
    ),
    "DISTINCT2": (
        lambda texts: len(set(p := [tuple(t.split()[i : i + 2]) for t in texts for i in range(t.count(" "))])) / len(p)
    ),
}
