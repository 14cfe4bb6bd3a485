"""Right answers as a learner might write them, apart from the library's code."""

import torch

ANSWERS = {
    "PER_TOKEN_TEMPERATURE": (lambda p, t: (p.log() / t).softmax(1)),
    "SUFFIX_SUMS": (
        lambda p, horizon: torch.stack([p[:, t : t + (horizon or 99)].sum(1) for t in range(p.shape[1])], dim=1)
    ),
    "IMPORTANCE_WEIGHTS": (
        lambda centred, t, clip: (centred.exp() ** ((1 - t) / t)).minimum(
            torch.tensor(99 if clip is None else clip).exp()
        )
    ),
}
