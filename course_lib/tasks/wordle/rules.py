"""The rules, and the game as an environment."""

import random
from collections import Counter
from collections.abc import Sequence

from course_lib.core.errors import WorkbookError

MAX_GUESSES = 6
START = "start"
# They rhyme a lot, so a guess that cannot be right is often the most telling one.
RHYMES = {
    "ake": "bcflmrtw",
    "ale": "bgmpst",
    "ame": "cfglnst",
    "ate": "dfghlmr",
    "ail": "bfhmnrst",
    "all": "bcfhmtw",
    "ell": "bcfstw",
    "ill": "bfhmptw",
    "ine": "dflmnpw",
}


def word_list(seed: int, count: int = 24) -> list[str]:
    """Return `count` words of four letters, from six rhymes that the seed chooses."""
    generator = random.Random(seed)
    words = [letter + ending for ending in generator.sample(list(RHYMES), 6) for letter in RHYMES[ending]]
    return sorted(generator.sample(words, count))


def colours(guess: str, secret: str) -> str:
    """Return G for a letter in its place, Y for one that belongs elsewhere, and a dot for the rest.

    Each letter of the secret colours only one of the guess's: first a green one, and then the leftmost.
    """
    pairs = list(zip(guess, secret, strict=True))
    unmatched, row = Counter(true for letter, true in pairs if letter != true), ""
    for letter, true in pairs:
        row += "G" if letter == true else "Y" if unmatched[letter] > 0 else "."
        unmatched[letter] -= letter != true
    return row


def coloured_row(guess: str, secret: str) -> str:
    """Return the guess with its colours, as in "tale:YGYG"."""
    return f"{guess}:{colours(guess, secret)}"


class Wordle:
    """Each wrong guess costs 1. The game ends at the right one, or after six."""

    def __init__(self, words: Sequence[str]) -> None:
        self.words = words

    def reset(self, secret: str) -> str:
        if secret not in self.words:
            raise WorkbookError(f"The secret {secret!r} is not in the list of words.")
        self.secret, self.n_guesses = secret, 0
        return START

    def step(self, action: str) -> tuple[str, float, bool]:
        guess, self.n_guesses = action.strip(), self.n_guesses + 1
        reply = coloured_row(guess, self.secret) if guess in self.words else "not in the list"
        is_right = guess == self.secret
        return reply, is_right - 1.0, is_right or self.n_guesses == MAX_GUESSES
