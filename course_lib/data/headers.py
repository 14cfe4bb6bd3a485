"""Finding a table's header among its first rows. What lies above it is lost, so it must be plain that it is a title."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from course_lib.data.cells import HEADER_NAMES, NUMBER, has_all, has_no_value, n_usual

Row = tuple[int, list[str]]  # its number, and its cells
TOP = 50  # rows in which the header is looked for
MAX_TITLE_ROWS = 8  # more rows than these, each as wide as the table, look like a table themselves
NAME = re.compile(r"[a-z][a-z0-9_]*")  # as a column is named, and a title seldom is
YEAR = re.compile(r"(19|20)[0-9]{2}")  # the one kind of number that often names a column
DATE = re.compile(r"[0-9]{1,4}[-./][0-9]{1,2}[-./][0-9]{1,4}([ T][0-9].*)?")


class Header(NamedTuple):
    row: int  # its index among the rows
    doubt: str = ""  # if the file can be read in two ways: what to tell the user


def find_header(top: list[Row], columns: Sequence[str]) -> Header:
    """The first row with the wanted names, or with two usual ones; else the first below the titles."""
    rows = [cells for _, cells in top]
    is_named = [has_all(cells, columns) if columns else n_usual(cells) > 1 for cells in rows]
    by_shape = _below_titles(top)
    if not any(is_named):
        return by_shape
    named = is_named.index(True)
    rival = next((i for i in range(by_shape.row, named) if _could_head(rows[i], rows[named])), None)
    if rival is None or _is_title(top, rival, named, bool(columns)):
        return Header(named)
    if rival == by_shape.row and _is_data(top, rival, named):
        return by_shape
    first, second = top[rival][0], top[named][0]
    return Header(
        named,
        f"line {first} or line {second} could be the header. If it is line {second}, delete the lines above it. "
        f"If it is line {first}, {rows[rival]!r:.100}, ask for its columns by name.",
    )


def is_spaced(cells: list[str]) -> bool:
    """As "a, b, c" is. A sentence with commas is too."""
    return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])


def has_values(cells: list[str]) -> bool:
    """Numbers and dates, which a header does not have."""
    return any((NUMBER.fullmatch(cell) or DATE.fullmatch(cell)) and not YEAR.fullmatch(cell) for cell in _filled(cells))


def _is_title(top: list[Row], rival: int, named: int, is_asked: bool) -> bool:
    """Is `rival`, which could be a header, plainly part of a title above the row that has the names?"""
    rows = [cells for _, cells in top]
    between, below = rows[rival + 1 : named], rows[named + 1 :]
    if _has_other_cells(rows[named], rows[rival]):
        return False
    if _heads_numbers(rows[named], below) and not _numeric_columns(below) & _numeric_columns(between):
        return True
    if _has_blank_above(top, named):
        return is_asked or (len(between) < MAX_TITLE_ROWS and not (between and _has_names(rows[rival])))
    follows_title = rival > 0 and has_values(rows[rival - 1]) and not _has_blank_above(top, rival)
    is_phrase = is_spaced(rows[rival]) and not is_spaced(rows[named])  # "Ratings, March"
    return not between and not n_usual(rows[rival], HEADER_NAMES) and (is_asked or follows_title or is_phrase)


def _is_data(top: list[Row], rival: int, named: int) -> bool:
    """Is the row that has the names plainly a row of the table that `rival` heads?"""
    header, cells = top[rival][1], top[named][1]
    if _has_other_cells(cells, header):
        return True
    if any(_has_blank_above(top, index) for index in range(rival + 1, named + 1)):
        return False
    n_names = n_usual(header, HEADER_NAMES)
    return n_names == len(header) or (n_names > 0 and named > rival + 1)


def _below_titles(top: list[Row]) -> Header:
    """Titles are lone cells over a wider table, and lines of a key and a value."""
    rows = [cells for _, cells in top]
    is_wide = [_width(cells) > 1 for cells in rows]
    first = is_wide.index(True) if sum(is_wide) >= len(rows) / 2 else 0
    if start := _below_notes(top, first):
        return Header(start)
    if first == 0 or not _could_be_data(top, first):
        return Header(first)
    if len(rows[0]) == 1 and n_usual(rows[0], HEADER_NAMES):
        return Header(0)
    return Header(
        first,
        f"line {top[0][0]} could be a title, or the header {_filled(rows[0])!r:.60}. If it is a title, delete it, and "
        f"see that line {top[first][0]} names the columns. If it is the header, give it a name for each column, or "
        "put quotes around each text that has the separator in it.",
    )


def _below_notes(top: list[Row], first: int) -> int | None:
    """The header, if row `first` begins notes such as "Exported,2024-01-01". They end in a blank line, or are one."""
    rows = [cells for _, cells in top]
    ends = range(first + 1, min(first + MAX_TITLE_ROWS + 1, len(rows) - 1))
    start = next((index for index in ends if _has_blank_above(top, index)), first + 1)
    if start not in ends or not _could_head(rows[start], rows[start + 1]):
        return None
    note, cells, is_one_line = rows[first], rows[start], start == first + 1
    n_names, is_apart = n_usual(cells, HEADER_NAMES), _has_blank_above(top, start)
    if _width(note) < 2 or _could_head(note, cells):  # it could be the header itself, so only names speak against it
        is_note = is_apart and is_one_line and n_names == len(cells) and not n_usual(note, HEADER_NAMES)
    elif is_apart:
        is_note = n_names > 0 or _heads_numbers(cells, rows[start + 1 :]) or (is_one_line and has_values(note))
    else:
        is_note = has_values(note) and len(_filled(note)) == 2 and (n_names == len(cells) or _width(cells) > 2)
    return start if is_note else None


def _could_be_data(top: list[Row], first: int) -> bool:
    """Is the first wide row perhaps no header, but a text with commas, below the name of a lone column?"""
    title, cells, below = top[0][1], top[first][1], [cells for _, cells in top[first + 1 :]]
    if _heads_numbers(cells, below):
        return False
    if has_values([_cell(cells, column) for column in _numeric_columns(below)]):
        return True
    if len(title) > 1 or _has_blank_above(top, first):
        return False
    looks_like_name = bool(NAME.fullmatch(title[0].strip()))
    n_names = n_usual(cells, HEADER_NAMES)
    if any(cell.startswith(" ") for cell in cells[1:]):
        return n_names == 0 or (n_names == 1 and looks_like_name)
    return n_names == 0 and looks_like_name


def _could_head(cells: list[str], row: list[str]) -> bool:
    """It is as wide as this row, and has names: words, or pandas's 0, 1, 2."""
    is_counted = _filled(cells) == [str(index) for index in range(len(_filled(cells)))]
    is_like_row = len(cells) == len(row) and _width(cells) >= _width(row)
    return is_like_row and (is_counted or not has_values(cells))


def _has_other_cells(cells: list[str], header: list[str]) -> bool:
    """Below that header, a row with names in it also has a number, a missing value, or an empty last cell."""
    has_gap = any(map(has_no_value, _filled(cells))) or _width(cells) < _width(header)
    return has_gap or not _could_head(cells, cells)


def _has_names(cells: list[str]) -> bool:
    """A usual name, and nothing that is not written as a name is."""
    others = [cell for cell in _filled(cells) if not n_usual([cell], HEADER_NAMES)]
    return len(others) < len(_filled(cells)) and all(map(NAME.fullmatch, others))


def _heads_numbers(cells: list[str], below: list[list[str]]) -> bool:
    names = [_cell(cells, column) for column in _numeric_columns(below)]
    return not has_values(names) and not all(map(has_no_value, names))


def _numeric_columns(rows: list[list[str]]) -> set[int]:
    numeric = set()
    for column in range(max(map(len, rows), default=0)):
        values = [_cell(cells, column) for cells in rows if not has_no_value(_cell(cells, column))]
        if values and all(map(NUMBER.fullmatch, values)):
            numeric.add(column)
    return numeric


def _has_blank_above(top: list[Row], index: int) -> bool:
    """In a file with a blank line after every row, one says nothing."""

    def is_apart(index: int) -> bool:
        number, cells = top[index - 1]
        return top[index][0] > number + 1 + sum(cell.count("\n") for cell in cells)

    return is_apart(index) and not all(map(is_apart, range(1, len(top))))


def _width(cells: list[str]) -> int:
    return max((column for column, cell in enumerate(cells, start=1) if cell.strip()), default=0)


def _cell(cells: list[str], column: int) -> str:
    return cells[column].strip() if column < len(cells) else ""


def _filled(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]
