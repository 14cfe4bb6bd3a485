"""Right answers as a learner might write them, apart from the library's code."""

ANSWERS = {
    "CHOICE_PROBABILITIES": (lambda lp, mask, t: (p := lp.exp().where(mask, 1).prod(1) ** (1 / t)) / p.sum()),
    "PERPLEXITY": (lambda lp, mask: lp[mask].exp().prod() ** (-1 / mask.sum())),
    "BOTS_LABELS": (
        lambda states, _, advice: [
            (s, a)
            for i, (s, a) in enumerate(zip(states, advice, strict=True))
            if a is not None and all(states[j] != s or advice[j] is None for j in range(i))
        ]
    ),
}
