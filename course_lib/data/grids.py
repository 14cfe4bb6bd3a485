"""Tables as people lay them out, in CSV files and spreadsheets: a header somewhere near the top, and cells of text.

Each frame's index is the row's number in the file. Faults are `ValueError`s, to which the caller adds the file's name.
"""

import contextlib
import csv
import io
import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import pandas as pd

from course_lib.data.cells import HEADER_NAMES, MAX_CELL_CHARACTERS, has_all, n_usual
from course_lib.data.headers import TOP, Row, find_header, has_values, is_spaced


class Layout(NamedTuple):
    """How the top of a text reads with one separator."""

    separator: str
    n_titles: int
    header: list[str]
    n_rows: int
    is_even: bool
    doubt: str


def read_separated(text: str, separators: str, columns: Sequence[str]) -> pd.DataFrame:
    layout = _best_layout(text, separators, columns)
    if layout.doubt and layout.is_even:  # the spaces after its commas, which are evidence, are about to be dropped
        raise ValueError(layout.doubt)
    if layout.separator == "\t" and (rows := _unquoted(text)):
        return _frame(rows, columns)
    return _frame(_split(text, layout.separator, strict=True, skipinitialspace=is_spaced(layout.header)), columns)


def table_separator(text: str, columns: Sequence[str]) -> str | None:
    """What parts the columns of a `.txt` file. None if it is plain text, which may have tabs and commas of its own."""
    layout = _best_layout(text, "\t,;|" if columns else "\t", columns)
    header, n_names = layout.header, n_usual(layout.header, HEADER_NAMES)
    if not has_all(["text"], columns):  # plain text has no other column to give
        is_table = has_all(header, columns) or (len(header) > 1 and n_names > 0)
    elif len(header) < 2 or layout.n_titles > layout.n_rows or not layout.n_rows:
        is_table = False
    else:
        is_prose = is_spaced(header) or has_values(header) or any(name.endswith((".", "?", "!")) for name in header)
        has_names = has_all(header, columns) and n_names > 0 and not is_prose
        is_table = (has_names and layout.is_even) or (n_names == len(header) and (layout.is_even or not is_prose))
    return layout.separator if is_table else None


def read_spreadsheet(content: bytes, sheet: str | None, columns: Sequence[str]) -> pd.DataFrame:
    """The named sheet, or the only one that fits. A formula gives its stored result, and is never run."""
    import openpyxl

    with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it does not know
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)

        def rows(name: str) -> Iterator[Row]:
            book[name].reset_dimensions()  # some programs state them wrongly
            for number, values in enumerate(book[name].iter_rows(values_only=True), start=1):
                cells = ["" if value is None else str(value).replace("_x000D_\n", "\n") for value in values]
                if any(cell.strip() for cell in cells):
                    yield number, cells

        tops = {one.title: list(itertools.islice(rows(one.title), TOP)) for one in book.worksheets}
        headers = {name: top[find_header(top, columns).row][1] for name, top in tops.items() if top}
        if not headers:
            return pd.DataFrame()
        found = list(rows(choose_table(headers, sheet, columns, "sheet")))
    width = max(len(cells) for _, cells in found)
    return _frame(((number, cells + [""] * (width - len(cells))) for number, cells in found), columns)


def choose_table(headers: dict[str, list[str]], named: str | None, columns: Sequence[str], kind: str) -> str:
    """Of a file's sheets or tables, the one that is named, or else the only one that could be meant."""
    if named is not None:
        fitting = [name for name in headers if name == named]
    else:
        fitting = [name for name, header in headers.items() if has_all(header, columns)] or list(headers)
        fitting = [name for name in fitting if columns or n_usual(headers[name])] or fitting
    if len(fitting) != 1:
        raise ValueError(f"its {kind}s are {list(headers)}. Name one after the file and a colon, as in FILE:NAME.")
    return fitting[0]


def _best_layout(text: str, separators: str, columns: Sequence[str]) -> Layout:
    """That of the separator under which the top of the file looks most like the table that is wanted."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS + 1))
    beginning = text[:200_000]

    def layout(separator: str) -> Layout:
        top = list(itertools.islice(_split(beginning, separator, strict=False), TOP)) or [(1, [])]
        n_titles, doubt = find_header(top, columns)
        header, *rest = (cells for _, cells in top[n_titles:])
        is_even = all(len(cells) == len(header) for cells in rest[: -1 if len(text) > len(beginning) else None])
        return Layout(separator, n_titles, header, len(rest), is_even, doubt)

    def fit(one: Layout) -> tuple[bool, int, bool, int, bool]:
        width = len(one.header)
        return has_all(one.header, columns), n_usual(one.header), one.is_even and width > 1, width, one.is_even

    return max(map(layout, separators), key=fit)


def _split(text: str, separator: str, **dialect: bool) -> Iterator[Row]:
    """The rows that are not blank, each with the line on which it starts."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, **dialect)  # type: ignore[arg-type]
    start = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise ValueError(
                f"line {start} has a cell over the limit of {MAX_CELL_CHARACTERS:,} characters."
            ) from error
        raise ValueError(f"line {start}: {error}. A quote inside a quoted text must be doubled.") from error


def _unquoted(text: str) -> list[Row] | None:
    """Many TSV files know no quoting. If the lines are even as they stand, and quoting breaks them, this is one."""
    rows = [(number, line.split("\t")) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]
    if len({len(cells) for _, cells in rows}) != 1 or len(rows[0][1]) < 2:
        return None
    with contextlib.suppress(ValueError):
        if [len(cells) for _, cells in _split(text, "\t", strict=True)] == [len(cells) for _, cells in rows]:
            return None
    return rows


def _frame(rows: Iterable[Row], columns: Sequence[str]) -> pd.DataFrame:
    found = list(rows)
    if not found:
        return pd.DataFrame()
    index, doubt = find_header(found[:TOP], columns)
    if doubt:
        raise ValueError(doubt)
    (_, header), *body = found[index:]
    widths = {len(cells) for _, cells in body}
    for number, cells in body:  # an empty cell too many is harmless only if every row has it
        if (
            (len(cells) != len(header) and len(widths) > 1)
            or len(cells) < len(header)
            or any(cell.strip() for cell in cells[len(header) :])
        ):
            raise ValueError(
                f"line {number} has {len(cells)} cells, but the header {header!r:.200} has {len(header)}. A text with "
                "the separator in it must be quoted, and so must a number with a decimal comma."
            )
    frame = pd.DataFrame(
        [cells[: len(header)] for _, cells in body],
        [number for number, _ in body],
        [name.strip() for name in header],
        object,
    )
    # Columns with no name are an index that pandas wrote, or a spreadsheet's empty margin.
    frame.columns = [name or f"column {index}" for index, name in enumerate(frame.columns, start=1)]
    return frame.loc[:, [bool(name.strip()) for name in header] | frame.astype(bool).any().to_numpy()]
