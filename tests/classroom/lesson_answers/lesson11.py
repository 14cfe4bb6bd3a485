"""Right answers as a learner might write them, apart from the library's code."""


def plain_optimal_q(possible, v_after):
    def q(is_possible, guess, values):
        secrets = [secret for secret, flag in enumerate(is_possible) if flag]
        return sum(values[secret] - 1 for secret in secrets if secret != guess) / len(secrets)

    sets = zip(possible.tolist(), v_after.tolist(), strict=True)
    return [[q(flags, guess, values) for guess, values in enumerate(rows)] for flags, rows in sets]


class PlainEnvironment:
    def reset(self, secret):
        self.secret, self.turn = secret, 0
        return "Guess"

    def step(self, action):
        self.turn += 1
        try:
            gap = self.secret - int(action)
        except ValueError:
            return "not a number", 0, self.turn >= 3
        return ("right", "higher", "lower")[(gap > 0) - (gap < 0)], gap == 0, gap == 0 or self.turn >= 3


ANSWERS = {
    "OPTIMAL_Q": plain_optimal_q,
    "ACTION_MASK": (lambda lengths, flags: [f for n, f in zip(lengths, flags, strict=True) for _ in range(n)][1:]),
    "ENVIRONMENT": (PlainEnvironment),
}
