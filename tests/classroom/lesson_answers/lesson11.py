"""Right answers as a learner might write them, apart from the library's code."""


def plain_colours(guess, secret):
    row = ["G" if g == s else "." for g, s in zip(guess, secret, strict=True)]
    spare = [s for s, mark in zip(secret, row, strict=True) if mark != "G"]
    for place, letter in enumerate(guess):
        if row[place] == "." and letter in spare:
            row[place] = "Y"
            spare.remove(letter)
    return "".join(row)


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
    "COLOURS": (plain_colours),
    "ACTION_MASK": (lambda lengths, flags: [f for n, f in zip(lengths, flags, strict=True) for _ in range(n)][1:]),
    "ENVIRONMENT": (PlainEnvironment),
}
