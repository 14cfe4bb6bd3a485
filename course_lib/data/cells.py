"""A table's cells and column names, however they were typed, and limits on their size."""

import math
import re
from collections.abc import Callable, Sequence
from numbers import Number
from typing import Any

from course_lib.core.errors import WorkbookError, unknown

# Far above real use, so that a wrong file is refused at once and does not exhaust the memory.
MAX_FILE_BYTES = 2**31  # after unpacking
MAX_CELL_CHARACTERS = 2_000_000


def check_size(n_bytes: int) -> None:
    if n_bytes > MAX_FILE_BYTES:
        raise ValueError(f"it is over the limit of {MAX_FILE_BYTES:,} bytes, unpacked. Give a part of it.")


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


NUMBER = re.compile(r"[-+]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][-+]?[0-9]+)?")
# Unlike "007", "1e5", or a phone number such as "+4930123456".
PLAINLY_A_NUMBER = re.compile(r"(?!\+[0-9]{7})[-−+]?((0|[1-9][0-9]{0,14})([.,][0-9]+)?|\.[0-9]+)([eE][-+][0-9]+)?")
NO_VALUE = ("NA", "N/A", "#N/A", "NULL")  # as R, spreadsheets and databases write a missing number
MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")


def is_missing(cell: Any) -> bool:
    return (
        cell is None or (isinstance(cell, float) and math.isnan(cell)) or (isinstance(cell, str) and not cell.strip())
    )


def has_no_value(cell: str) -> bool:
    return cell.strip().upper() in ("", *NO_VALUE)


def looks_numeric(cells: Sequence[str], is_measure: bool = False) -> bool:
    """With no number at all, only the column's name can tell a missing rating from "NA" for North America."""
    values = [cell.strip() for cell in cells if not has_no_value(cell)]
    if not values:
        return is_measure and not all(map(is_missing, cells))
    return all(map(PLAINLY_A_NUMBER.fullmatch, values))


def parse_numbers(cells: Sequence[Any], column: str, place: Callable[[int], str]) -> list[float | None]:
    """One column of one file; None for an empty cell. `place` names a row, given its index."""
    cells = [None if isinstance(cell, str) and has_no_value(cell) else cell for cell in cells]
    texts = {i: cell.strip().replace("−", "-") for i, cell in enumerate(cells) if isinstance(cell, str)}
    numbers: list[float | None] = []
    for index, cell in enumerate(cells):
        number = math.nan
        if index in texts and NUMBER.fullmatch(texts[index]):
            number = float(texts[index].replace(",", "."))
        elif texts.get(index, "").lower() in ("true", "false"):
            number = float(texts[index].lower() == "true")
        elif isinstance(cell, Number):
            number = float(cell)  # type: ignore[arg-type]
        if not is_missing(cell) and not abs(number) < 1e30:
            raise WorkbookError(
                f"{place(index)}: {column!r} is {cell!r:.40}, which is not a finite number. Correct it."
            )
        numbers.append(None if is_missing(cell) else number)

    commas = [index for index, text in texts.items() if "," in text]
    if commas and all(MAYBE_THOUSANDS.fullmatch(texts[index]) for index in commas):
        raise WorkbookError(
            f"{place(commas[0])}: in {column!r}, the comma of {texts[commas[0]]!r} could mark decimals or thousands. "
            "Write decimals with a point, and thousands with nothing."
        )
    if commas and (point := next((index for index, text in texts.items() if "." in text), None)) is not None:
        raise WorkbookError(
            f"{place(commas[0])}: {column!r} has {texts[commas[0]]!r} here and {texts[point]!r} elsewhere, so one of "
            "the two marks may be for thousands. Use one kind of decimal mark."
        )
    return numbers
