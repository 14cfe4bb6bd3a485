"""Right answers as a learner might write them, apart from the library's code."""

import torch

ANSWERS = {
    "LEAVE_ONE_OUT": (lambda s: [[x - (sum(row) - x) / (len(row) - 1) for x in row] for row in s.tolist()]),
    "PASS_AT_K": (
        lambda n, right, k: 1 - ((n - right[:, None] - torch.arange(k)).relu() / (n - torch.arange(k))).prod(1)
    ),
    "NAMES_ONLY": (
        lambda replies, answer: [
            {int(word) for word in "".join(c if c.isdigit() else " " for c in reply).split()} == {int(answer)}
            for reply in replies
        ]
    ),
}
