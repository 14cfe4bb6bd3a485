"""CSV files and spreadsheets, as people lay them out: a header near the top, and cells that are all text.

Faults are `ValueError`s, to which the caller adds the file's name.
"""

import csv
import io
import itertools
import re
import statistics
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from course_lib.data import cells
from course_lib.data.cells import NUMBER, TEXT_NAMES, Table, check_size, has_all, named_columns, plain

TOP = 50  # rows in which the header is looked for
KNOWN_NAMES = {*TEXT_NAMES, "question", "answer", "instruction", "reward", "rating", "score", "label", "split"}
# What a cell has and a column's name has not: a number other than a year, a date, or a missing number.
VALUE = re.compile(rf"(?!(19|20)\d\d$)({NUMBER.pattern})|\d{{1,4}}[-./]\d\d?[-./]\d{{1,4}}([ T]\d.*)?|NA|#?N/A")
SENTENCE = re.compile(r"\S+ \S+ .*\w\w\w[.!]")
TOTAL = re.compile(r"((grand |sub-?)?totals?|sum|average|mean|summe|gesamt|totale|итого|合计|合計):?", re.IGNORECASE)


class Line(NamedTuple):
    """A row of a grid that is not blank."""

    number: int
    cells: list[str]
    follows_blank: bool = False

    @property
    def filled(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    @property
    def width(self) -> int:
        return max(column for column, cell in enumerate(self.cells, 1) if cell.strip())

    @property
    def n_known(self) -> int:
        return sum(plain(cell) in KNOWN_NAMES for cell in self.filled)

    @property
    def has_values(self) -> bool:
        return any(map(VALUE.fullmatch, self.filled))


def find_header(top: Sequence[Line], wanted: Sequence[str]) -> tuple[int, str]:
    """Return the header's index among the `top` lines, and why it is in doubt, if it is.

    It is the first line with the wanted names, or else with known ones, or else the first that could be a header.
    """

    def is_asked(line: Line) -> bool:
        return bool(wanted) and has_all(line.cells, wanted)

    def is_all_known(line: Line) -> bool:
        return line.n_known == len(line.filled) and (line.n_known > 1 or line.follows_blank)

    def count_signs(line: Line) -> int:
        """Count what sets a header apart from the lines above: a blank line before it, and numbers below it."""
        below = top[top.index(line) + 1 :]
        if not below:
            return 0
        has_numbers = statistics.median_high(one.has_values for one in below)
        return sum([line.follows_blank and not below[0].follows_blank, has_numbers])

    def is_possible(line: Line) -> bool:
        if line is top[0] and (is_counted or (is_asked(line) and len(line.filled) > 1)):
            return True
        is_padded = line is not top[0] and len(line.cells) >= usual_width
        is_title = line.width < usual_width and (len(line.filled) == 1 or is_padded)
        return not is_title and not line.has_values

    usual_width = statistics.median_high(line.width for line in top)
    is_counted = top[0].filled == [str(n) for n in range(len(top[0].filled))]  # as pandas names columns
    possible = list(filter(is_possible, top))
    if not possible:
        index = next(index for index, line in enumerate(top) if line.width >= usual_width)
        return index, "it has no header, since its first rows all have numbers or dates"

    first = possible[0]
    tests = (is_asked, is_all_known, lambda line: line.n_known > 0)
    named = next((line for test in tests for line in possible if test(line)), None)
    if named is not None:
        rivals = [line for line in possible[: possible.index(named)] if len(line.filled) >= len(named.filled)]
        n_signs = count_signs(named) + is_asked(named) + is_all_known(named)
        if not rivals or n_signs > 1:
            return top.index(named), ""
        if n_signs == 1 and (is_asked(named) or not first.n_known):
            return top.index(named), f"line {rivals[0].number} or line {named.number} could be the header"

    index = top.index(first)
    if later := next((line for line in possible[1:] if count_signs(line) == 2), None):
        return index, f"line {first.number} or line {later.number} could be the header"
    may_follow_data = index > 0 and not count_signs(first) and (len(top[0].cells) == 1 or top[0].has_values)
    recurs = any(a == b != "" for line in top[index + 1 :] for a, b in zip(first.cells, line.cells, strict=False))
    looks_like_data = recurs or any(map(SENTENCE.fullmatch, first.filled))
    if (may_follow_data or looks_like_data) and not is_counted and not first.n_known:
        return index, f"line {first.number} could be the header, or a row of a table that has none"
    return index, ""


def read_separated(text: str, separators: str, wanted: Sequence[str], where: str) -> Table:
    """Read a CSV file, with that one of the `separators` under which its top is most like the wanted table."""
    separator, header, _ = _best_split(text, separators, wanted)
    if separator == "\t" and (lines := _unquoted(text)):
        return _table(lines, wanted, where)
    is_spaced = len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])  # "a, b, c"
    return _table(list(_split(text, separator, strict=True, skipinitialspace=is_spaced)), wanted, where)


def is_separated(text: str, separators: str, wanted: Sequence[str]) -> bool:
    """Return whether a `.txt` file is a table. Plain text may have tabs and commas of its own."""
    if not has_all(["text"], wanted):  # plain text has no other column to give
        return True
    _, header, is_even = _best_split(text, separators, wanted)
    are_names = all(re.fullmatch(r"([\w-]+( [\w-]+)?)?", cell) for cell in header.cells) and not header.has_values
    is_near_top = header.number <= text.count("\n") / 2 + 1
    return are_names and is_near_top and len(header.filled) > 1 and header.n_known > (0 if is_even else 1)


def read_spreadsheet(content: bytes, sheet: str | None, wanted: Sequence[str], where: str) -> Table:
    """Read the named sheet, or the only one that fits. A formula gives its stored result, and is never run."""
    import openpyxl

    def lines_of(name: str, limit: int | None = None) -> list[Line]:
        book[name].reset_dimensions()  # some programs state them wrongly
        values = itertools.islice(book[name].iter_rows(values_only=True), limit)
        # Only the columns in use are kept, since a stray cell may be 16,000 columns away.
        rows = [{column: value for column, value in enumerate(row) if value is not None} for row in values]
        used = sorted(set().union(*rows))
        check_size(len(rows) * len(used) * cells.BYTES_PER_CELL)
        texts = ([str(row.get(column, "")).replace("_x000D_\n", "\n") for column in used] for row in rows)
        return list(_lines(enumerate(texts, 1)))

    with warnings.catch_warnings(action="ignore"):  # about styles and extensions that openpyxl does not know
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
        tops = {one.title: lines_of(one.title, TOP) for one in book.worksheets}
        headers = {name: top[find_header(top, wanted)[0]].cells for name, top in tops.items() if top}
        sheet = choose_sheet(headers, sheet, wanted)
        return _table(lines_of(sheet), wanted, where, sheet)


def choose_sheet(headers: Mapping[str, list[str]], named: str | None, wanted: Sequence[str]) -> str:
    """Return the name of the sheet or database table that is `named`, or else of the only one that could be meant."""
    if not headers:
        raise ValueError("it has no rows.")
    if named in headers:
        return named
    fitting = [name for name, header in headers.items() if has_all(header, wanted)] or list(headers)
    fitting = [name for name in fitting if wanted or Line(0, headers[name]).n_known] or fitting
    if len(fitting) != 1:
        raise ValueError(f"it has the tables {list(headers)}. Name one after the file and a colon, as in FILE:NAME.")
    return fitting[0]


def _best_split(text: str, separators: str, wanted: Sequence[str]) -> tuple[str, Line, bool]:
    """Return the separator, the header, and whether the rows below it all have its length."""
    csv.field_size_limit(max(csv.field_size_limit(), cells.MAX_CELL_CHARACTERS + 1))
    beginning, splits = text[:200_000], {}
    for separator in separators:
        top = list(itertools.islice(_split(beginning, separator, strict=False), TOP)) or [Line(1, ["no rows"])]
        header, *rows = top[find_header(top, wanted)[0] :]
        whole_rows = rows if beginning == text else rows[:-1]
        width = len(header.cells)
        is_even = all(len(row.cells) == width for row in whole_rows)
        fit = (has_all(header.cells, wanted), header.n_known, is_even and width > 1, width, is_even)
        splits.setdefault(fit, (separator, header, is_even))
    return splits[max(splits)]


def _lines(rows: Iterable[tuple[int, list[str]]]) -> Iterator[Line]:
    follows_blank = False
    for number, row in rows:
        is_blank = not any(map(str.strip, row))
        if not is_blank:
            yield Line(number, row, follows_blank)
        follows_blank = is_blank


def _split(text: str, separator: str, **dialect: bool) -> Iterator[Line]:
    def rows() -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(io.StringIO(text), delimiter=separator, **dialect)  # type: ignore[arg-type]
        start = 1  # a row may take several lines
        try:
            for row in reader:
                yield start, row
                start = reader.line_num + 1
        except csv.Error as error:
            fault = f": {error}. A quote inside a quoted text must be doubled."
            if "field limit" in str(error):
                fault = f" has a cell over the limit of {cells.MAX_CELL_CHARACTERS:,} characters."
            raise ValueError(f"line {start}{fault}") from error

    return _lines(rows())


def _unquoted(text: str) -> list[Line] | None:
    """Return the lines of a TSV file that knows no quoting: they are even as they stand, and quoting breaks them."""
    lines = list(_lines(enumerate((line.split("\t") for line in text.split("\n")), 1)))
    widths = [len(line.cells) for line in lines]
    if len(set(widths)) != 1 or widths[0] < 2:
        return None
    with suppress(ValueError):
        if [len(line.cells) for line in _split(text, "\t", strict=True)] == widths:
            return None
    return lines


def _table(lines: list[Line], wanted: Sequence[str], where: str, sheet: str | None = None) -> Table:
    if not lines:
        return Table({}, where, [])
    index, doubt = find_header(lines[:TOP], wanted)
    if doubt:
        quoted = "; ".join(f"line {line.number} is {line.filled!r:.70}" for line in lines[: max(3, min(index + 1, 6))])
        raise ValueError(
            f"{doubt}. Make the columns' names the first line, or ask for them by name. At the top, {quoted}."
        )
    header, *body = lines[index:]
    _check_body(header, body)
    names, columns = [], []
    for number, name in enumerate(header.cells):
        column = [line.cells[number] for line in body]
        if name.strip() or any(column):  # not an empty margin
            names.append(name.strip() or f"column {number + 1}")
            columns.append(column)
    return Table(named_columns(names, columns), where, [line.number for line in body], is_grid=True, sheet=sheet)


def _check_body(header: Line, body: list[Line]) -> None:
    """Refuse a row that does not fit the header, repeats it, or sums up the others."""
    width, names = len(header.cells), [plain(cell) for cell in header.cells]
    is_even = len({len(line.cells) for line in body}) == 1  # an empty cell too many is harmless if all rows have it
    for line in body:
        if len(line.cells) != width and not (is_even and line.width <= width < len(line.cells)):
            raise ValueError(
                f"line {line.number} has {len(line.cells)} cells, but the header {header.cells!r:.200} has {width}. "
                "A text with the separator in it must be quoted, and so must a number with a decimal comma."
            )
        if width > 1 and all(
            plain(cell.lstrip("\ufeff")) == name for cell, name in zip(line.cells, names, strict=False)
        ):
            raise ValueError(f"line {line.number} repeats the header. Delete it.")
    if width > 1 and len(body) > 1:
        label, *others = body[-1].filled
        if TOTAL.fullmatch(label) and all(map(NUMBER.fullmatch, others)):
            raise ValueError(
                f"line {body[-1].number}, {body[-1].filled!r:.70}, looks like a row of totals. Delete it; or, if it is "
                "data, move it up."
            )
