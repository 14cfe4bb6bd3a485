"""Right answers as a learner might write them, apart from the library's code."""

import pandas as pd
import torch

ANSWERS = {
    "RANK_CORRELATION": (lambda a, b: pd.Series(a).rank().corr(pd.Series(b).rank())),
    "RIDGE": (
        lambda x, y, penalty: torch.cat([x, penalty**0.5 * torch.eye(3)]).pinverse() @ torch.cat([y, torch.zeros(3)])
    ),
    "DIFFERENCES": (lambda scores, mask: scores.diff(dim=1) * mask),
}
