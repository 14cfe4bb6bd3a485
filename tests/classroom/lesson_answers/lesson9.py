"""Right answers as a learner might write them, apart from the library's code."""

import torch

ANSWERS = {
    "CHANCES_OF_BEST": (lambda p, n: p.cumsum(1) ** n - (p.cumsum(1) - p) ** n),
    "DPO_LOSS": (lambda c, r, coef: torch.logaddexp(torch.zeros(()), coef * (r - c))),
    "GROUP_ADVANTAGES": (
        lambda s, scaled: torch.stack([(g - g.mean()) / (g.std() + 1e-4 if scaled else 1) for g in s])
    ),
}
