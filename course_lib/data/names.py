"""Finding a column by its name, however it was typed."""

from collections.abc import Sequence

from course_lib.core.errors import WorkbookError, unknown

TEXT_NAMES = (
    *("text", "prompt", "response", "input", "output", "action", "chosen", "rejected", "messages"),
    *("caption", "story", "review", "summary", "sentence", "completion"),
)
REWARD_NAMES = ("reward", "rating", "score", "label")
HEADER_NAMES = (*TEXT_NAMES, *REWARD_NAMES, "question", "answer", "instruction")
# Words of a name that say that its digits are a measure, as in "response_length".
MEASURES = (
    *REWARD_NAMES,
    *("rewards", "ratings", "scores", "labels", "stars", "grade", "rank", "votes", "weight", "margin", "quality"),
    *("length", "len", "count", "n", "num", "tokens", "words", "chars", "time", "seconds", "ms"),
    *("prob", "probability", "logp", "logps", "logprob", "logprobs", "loss"),
)


def plain(name: str) -> str:
    """So that " Review  Text" and "review_text" are one name."""
    return " ".join(name.casefold().replace("_", " ").split())


def has_all(names: Sequence[str], columns: Sequence[str]) -> bool:
    return set(map(plain, columns)) <= set(map(plain, names))


def n_usual(names: Sequence[str], usual: Sequence[str] = TEXT_NAMES + REWARD_NAMES) -> int:
    return sum(plain(name) in usual for name in names if len(name) < 100)


def names_a_measure(name: str) -> bool:
    words = plain(name).split()
    return bool(set(words) & set(MEASURES)) and words[-1] != "text"


def names_text(name: str) -> bool:
    """Such a column is text even if it has only digits: "review" is, but "review_score" is not."""
    return bool(set(plain(name).split()) & set(TEXT_NAMES)) and not names_a_measure(name)


def first_of(names: Sequence[str], usual: Sequence[str]) -> str:
    """The first of the `usual` names that a table has; or the very first, for the message that it is missing."""
    return next((column for column in usual if has_all(names, [column])), usual[0])


def matching(names: Sequence[str], column: str, where: object) -> str:
    """Which of a table's `names` the wanted `column` is."""
    alike = [name for name in names if plain(name) == plain(column)]
    if not alike:
        raise unknown("column", column, names, f" in {where}")
    if len(alike) > 1 and column not in alike:
        raise WorkbookError(f"Both {alike[0]!r} and {alike[1]!r} could be {column!r} in {where}. Rename one.")
    return column if column in alike else alike[0]
