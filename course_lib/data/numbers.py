"""Cells as numbers, whether they were written with a decimal point or a decimal comma."""

import math
import re
from collections.abc import Callable, Sequence
from numbers import Number
from typing import Any

from course_lib.core.errors import WorkbookError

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
