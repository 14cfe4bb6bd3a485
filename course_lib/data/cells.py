"""A table as plain Python columns: how its names match, and what its cells are worth."""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from course_lib.core.errors import WorkbookError, first_line, unknown
from course_lib.core.messages import MAX_DEPTH, is_too_deep, parsed, strings_in

# Far above real use, so that a wrong file is refused at once and does not exhaust the memory.
MAX_FILE_BYTES = 2**31  # after unpacking
MAX_CELL_CHARACTERS = 2_000_000
BYTES_PER_CELL = 32  # about what the smallest Python object takes

# The names of columns that are text, even where they have only digits.
TEXT_COLUMN = re.compile(
    "(.* )?text|prompt|response|input|output|action|chosen|rejected|caption|story|review|summary|sentence|completion"
)
NUMBER = re.compile(r"[-−+]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][-+]?[0-9]+)?")
# These leave out codes such as "007" and "1e5", and phone numbers such as "+4930123456".
INTEGER = re.compile(r"(?!\+[0-9]{7})[-−+]?(0|[1-9][0-9]{0,999})")
DECIMAL = re.compile(r"(?!\+[0-9]{7})[-−+]?((0|[1-9][0-9]{0,14})([.,][0-9]+)?|\.[0-9]+)([eE][-+][0-9]+)?")
MAYBE_THOUSANDS = re.compile(r"[-−+]?[1-9][0-9]{0,2},[0-9]{3}")
NO_NUMBER = ("", "NA", "N/A", "#N/A", "NULL")  # as R, spreadsheets and databases write a missing one


@dataclass(frozen=True)
class Table:
    """The rows of one file, or of one table in memory."""

    columns: dict[str, list[Any]]
    where: str  # its name in messages
    row_numbers: Sequence[int]  # as an editor shows them
    is_grid: bool = False  # from a CSV file or a sheet, so every cell is a string
    sheet: str | None = None  # the sheet or database table that was read

    def __len__(self) -> int:
        return len(self.row_numbers)

    def place(self, index: int) -> str:
        return f"Row {self.row_numbers[index]} of {self.where}"

    def cells(self, column: str) -> list[Any]:
        return self.columns[matching(self.columns, column, self.where)]

    def having(self, *wanted: str) -> list[str]:
        """Return those of the `wanted` columns that are here, in that order and in the table's own spelling."""
        return [matching(self.columns, name, self.where) for name in wanted if has_all(self.columns, [name])]

    def take(self, indices: Sequence[int]) -> "Table":
        columns = {name: [cells[index] for index in indices] for name, cells in self.columns.items()}
        return replace(self, columns=columns, row_numbers=[self.row_numbers[index] for index in indices])

    def records(self, verbatim: Sequence[str] = ()) -> list[dict[str, Any]]:
        """Return each row as a dict. A grid's cells become numbers and lists, but for the `verbatim` columns."""
        columns = dict(self.columns)
        for name, cells in self.columns.items():
            if self.is_grid and not has_all(verbatim, [name]):
                columns[name] = list(map(parsed if TEXT_COLUMN.fullmatch(plain(name)) else _cell_value, cells))
        return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]

    def check(self) -> None:
        """Refuse a table with no rows, or with a cell that is past the limits or is not valid Unicode."""
        if not len(self):
            raise WorkbookError(f"There are no rows in {self.where}.")
        for name, cells in self.columns.items():
            for index, cell in enumerate(cells):
                if isinstance(cell, str | list | tuple | dict) and (fault := _fault(cell)):
                    raise WorkbookError(f"{self.place(index)}: {name!r} {fault}.")


def _fault(cell: Any) -> str | None:
    if is_too_deep(cell):
        return f"is nested over the limit of {MAX_DEPTH} levels. Flatten it"
    text = "".join(strings_in(cell))
    if len(text) > MAX_CELL_CHARACTERS:
        return f"is over the limit of {MAX_CELL_CHARACTERS:,} characters. Split it"
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        return "has half of a surrogate pair, which is not valid Unicode. Remove it"
    return None


@contextmanager
def reading(source: object, advice: str = "") -> Iterator[None]:
    """Turn any error into a `WorkbookError` that names `source`."""
    try:
        yield
    except Exception as error:  # every reader raises kinds of its own
        cause = str(error) if type(error) is ValueError else first_line(error)
        cause = "a cell is nested too deeply." if isinstance(error, RecursionError) else cause
        raise WorkbookError(f"Cannot read {source}: {cause}{advice}") from error


def check_size(n_bytes: int) -> None:
    if n_bytes > MAX_FILE_BYTES:
        raise ValueError(f"it is over the limit of {MAX_FILE_BYTES:,} bytes, unpacked. Give a part of it.")


def named_columns(names: Sequence[Any], columns: Iterable[Iterable[Any]]) -> dict[str, list[Any]]:
    """Return the columns by their names, which must differ."""
    if repeated := [name for name, count in Counter(map(str, names)).items() if count > 1]:
        raise ValueError(f"it has two columns named {repeated[0]!r}. Rename one.")
    return {str(name): list(cells) for name, cells in zip(names, columns, strict=False)}


def plain(name: str) -> str:
    """Return the form in which " Review  Text" and "review_text" are one name."""
    return " ".join(name.casefold().replace("_", " ").split())


def has_all(names: Iterable[str], columns: Iterable[str]) -> bool:
    return set(map(plain, columns)) <= set(map(plain, names))


def matching(names: Collection[str], column: str, where: object) -> str:
    """Return the one of a table's `names` that `column` means."""
    alike = [column] if column in names else [name for name in names if plain(name) == plain(column)]
    if not alike:
        raise unknown("column", column, names, f" in {where}")
    if len(alike) > 1:
        raise WorkbookError(f"Both {alike[0]!r} and {alike[1]!r} could be {column!r} in {where}. Rename one.")
    return alike[0]


def is_missing(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def _cell_value(cell: str) -> Any:
    """Return a grid's cell as None, a number, a list or a dict if it plainly is one, and otherwise as written."""
    text = cell.strip().replace("−", "-")
    if INTEGER.fullmatch(text):
        return int(text)
    if DECIMAL.fullmatch(text) and "," not in text:
        return float(text)
    return parsed(cell) if text else None


def typed_column(table: Table, name: str) -> list[Any]:
    """Return a grid's column as numbers if all of it is numbers, and otherwise as written."""
    cells = table.cells(name)
    if not table.is_grid or TEXT_COLUMN.fullmatch(plain(name)):
        return cells
    filled = [cell.strip() for cell in cells if cell.strip().upper() not in NO_NUMBER]
    if not filled or not all(map(DECIMAL.fullmatch, filled)):
        return cells
    if all(map(INTEGER.fullmatch, filled)):
        return [None if number is None else int(number) for number in parse_numbers(cells, name, table.place)]
    is_key = plain(name) in ("answer", "solution", "target", "ground truth")  # a reward must not get 42 as "42.0"
    return cells if is_key else parse_numbers(cells, name, table.place)


def parse_numbers(cells: Sequence[Any], column: str, place: Callable[[int], str]) -> list[float | None]:
    """Return cells that must be numbers as floats, or None where empty. `place` names a row, given its index."""
    numbers = list(map(as_number, cells))
    for index, number in enumerate(numbers):
        if number is not None and not abs(number) < 1e30:
            raise WorkbookError(f"{place(index)}: {column!r} is {cells[index]!r:.40}, which is not a finite number.")
    texts = [str(cell).strip() for cell in cells]
    commas = [index for index, text in enumerate(texts) if "," in text]
    has_points = any("." in text for text in texts)
    if commas and (has_points or all(MAYBE_THOUSANDS.fullmatch(texts[index]) for index in commas)):
        raise WorkbookError(
            f"{place(commas[0])}: in {column!r}, the comma of {texts[commas[0]]!r} could mark decimals or thousands. "
            "Write all decimals with a point, and thousands with nothing."
        )
    return numbers


def as_number(cell: Any) -> float | None:
    """Return a cell's number; None if it is empty, and NaN if it is anything else."""
    text = str(cell).strip().upper()
    if is_missing(cell) or text in NO_NUMBER:
        return None
    if text in ("TRUE", "FALSE"):
        return float(text == "TRUE")
    return float(text.replace("−", "-").replace(",", ".")) if NUMBER.fullmatch(text) else math.nan
