"""Right answers as a learner might write them, apart from the library's code."""

ANSWERS = {
    "RETURNS_TO_GO": (lambda r: r.sum(1, keepdim=True) - r.cumsum(1) + r),
    "BEST_VALUE": (lambda q, legal: [max(row[mask]).item() for row, mask in zip(q, legal, strict=True)]),
    "CLONING_LOSS": (lambda logits, actions: logits.logsumexp(1) - logits[range(len(actions)), actions]),
}
