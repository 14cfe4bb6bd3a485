"""CSV files and spreadsheets: a header near the top, and cells that are all text.

Faults are `ValueError`s, to which the caller adds the file's name.
"""

import csv
import io
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from statistics import median_low

from course_lib.data.cells import BYTES_PER_CELL, NUMBER, Table, check_size, has_all, named_columns, plain
from course_lib.data.columns import DOCUMENTED_NAMES

Lines = dict[int, list[str]]  # the cells of each row that is not blank, by its line number

TOP = 50  # rows in which the header is looked for
NOT_A_NAME = re.compile(rf"{NUMBER.pattern}|\d+[-./]\d+[-./]\d+.*|.*\w{{4}}[.!]")  # a number, a date or a sentence
TOTAL = re.compile(r"((grand |sub-?)?totals?|sum|average|mean|summe|gesamt|totale|итого|合计|合計):?", re.IGNORECASE)


def header_rank(cells: list[str], wanted: Sequence[str]) -> int:
    """Return 3 for a row with the `wanted` names, 2 if it has a documented name, 1 if it has only that, or else 0."""
    names = [plain(cell) for cell in cells if cell.strip()]
    if wanted and has_all(names, wanted):
        return 3
    if DOCUMENTED_NAMES.isdisjoint(names) or any(map(NOT_A_NAME.fullmatch, names)):
        return 0
    return min(len(names), 2)


def _best_header(lines: Lines, wanted: Sequence[str]) -> tuple[int, list[str]]:
    """Return the first row of the highest rank, with its number. If no row has names, that is the first of all."""
    return max(list(lines.items())[:TOP], key=lambda line: header_rank(line[1], wanted), default=(0, []))


def choose_sheet(headers: Mapping[str, list[str]], named: str | None, wanted: Sequence[str]) -> str:
    """Return the name of the sheet or database table that is `named`, or else of the only one with the columns."""
    if named is not None and named in headers:
        return named
    ranks = {name: header_rank(header, wanted) for name, header in headers.items() if header}
    fitting = [name for name, rank in ranks.items() if rank == max(ranks.values())]
    if len(fitting) > 1:
        raise ValueError(f"it has the tables {list(ranks)}. Name one after the file and a colon, as in FILE:NAME.")
    if not fitting:
        raise ValueError("it has no rows.")
    return fitting[0]


def read_spreadsheet(content: bytes, sheet: str | None, wanted: Sequence[str], where: str) -> Table:
    """Read the named sheet, or the only one with the columns. A formula gives its stored result."""
    import openpyxl

    def lines_of(name: str, max_row: int | None = None) -> Lines:
        book[name].reset_dimensions()  # some programs state them wrongly
        values = book[name].iter_rows(max_row=max_row, values_only=True)
        # Only the columns in use are kept, since a stray cell may be 16,000 columns away.
        rows = [{column: value for column, value in enumerate(row) if value is not None} for row in values]
        used = sorted(set().union(*rows))
        check_size(len(rows) * len(used) * BYTES_PER_CELL)
        texts = ([str(row.get(column, "")).replace("_x000D_\n", "\n") for column in used] for row in rows)
        return _without_blanks(enumerate(texts, 1))

    with warnings.catch_warnings(action="ignore"):  # about styles that openpyxl does not know
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
        headers = {one.title: _best_header(lines_of(one.title, TOP), wanted)[1] for one in book.worksheets}
        sheet = choose_sheet(headers, sheet, wanted)
        return _table(lines_of(sheet), wanted, where, sheet)


def find_separator(text: str, suffix: str, wanted: Sequence[str]) -> tuple[str, list[str]]:
    """Return the separator under which the top of a file has the best header, and that header."""
    csv.field_size_limit(2**31 - 1)  # `Table.check` limits a cell's size
    fits: dict[tuple[int, ...], tuple[str, list[str]]] = {}
    for separator in ",;\t|" if suffix == ".csv" else "\t,;|":
        top = _split(text[:200_000], separator, strict=False)
        number, header = _best_header(top, wanted)
        usual_width = median_low([len(cells) for cells in top.values()] or [0])
        fits.setdefault((header_rank(header, wanted), -number, len(header), usual_width), (separator, header))
    return fits[max(fits)]


def read_separated(text: str, suffix: str, wanted: Sequence[str], where: str) -> Table:
    """Read a CSV or TSV file."""
    separator, header = find_separator(text, suffix, wanted)
    if len(header) == 1 and header_rank(header, wanted):
        separator = "\x1f"  # in a file of one column, a comma is part of the text
    if separator == "\t":  # many TSV files know no quoting, and then each line is a whole row
        lines = _split(text, separator, quoting=csv.QUOTE_NONE)
        is_even = all(len(cells) == len(header) for cells in lines.values())
        is_quoted = re.compile(r'"([^"]|"")*"|[^"].*|').fullmatch
        if is_even and not all(is_quoted(cell) for cells in lines.values() for cell in cells):
            return _table(lines, wanted, where)
    is_spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])  # "a, b, c"
    return _table(_split(text, separator, strict=True, skipinitialspace=is_spaced), wanted, where)


def _split(text: str, separator: str, **dialect: int) -> Lines:
    reader = csv.reader(io.StringIO(text), delimiter=separator, **dialect)  # type: ignore[arg-type]
    rows, start = [], 1
    try:
        for cells in reader:
            rows.append((start, cells))
            start = reader.line_num + 1  # a row may take several lines
    except csv.Error as error:
        raise ValueError(f"line {start}: {error}. A quote inside a quoted text must be doubled.") from error
    return _without_blanks(rows)


def _without_blanks(rows: Iterable[tuple[int, list[str]]]) -> Lines:
    return {number: cells for number, cells in rows if any(map(str.strip, cells))}


def _table(lines: Lines, wanted: Sequence[str], where: str, sheet: str | None = None) -> Table:
    """Return the rows below the header, by its names. A header that is in doubt is refused."""
    if len(lines) < 2:
        raise ValueError("it has no rows below a header.")
    start, header = _best_header(lines, wanted)
    body = {number: cells for number, cells in lines.items() if number > start}
    is_first_plain = _is_plain_header(list(lines.values())[:TOP])
    rank = header_rank(header, wanted)
    # A documented name below a plain header may be a mere cell, such as "question" in a column of kinds.
    is_sure = rank == 3 or start == min(lines) or has_all(DOCUMENTED_NAMES, filter(None, header))
    if (rank == 0 and not is_first_plain) or (is_first_plain and not is_sure):
        doubt = f"line {min(lines)} or line {start} could be the header" if rank else "no header was found"
        top = "; ".join(f"line {number} is {lines[number]!r:.70}" for number in list(lines)[:3])
        raise ValueError(f"{doubt}. Make the columns' names the first line, or ask for them by name. Its {top}.")
    _check_body(header, body)
    columns = enumerate(zip(header, *body.values(), strict=False), 1)
    used = [(name.strip() or f"column {n}", cells) for n, (name, *cells) in columns if name.strip() or any(cells)]
    return Table(named_columns(*zip(*used, strict=True)), where, list(body), is_grid=True, sheet=sheet)


def _is_plain_header(top: list[list[str]]) -> bool:
    """Return whether the first row names the columns of an even table. A name does not recur in its column."""
    first, *rows = top
    spans_table = all(map(str.strip, first[1:])) and not any(any(row[len(first) :]) for row in rows)
    recurs = any(name == cell != "" for row in rows for name, cell in zip(first, row, strict=False))
    return spans_table and not recurs and not any(NOT_A_NAME.fullmatch(name.strip()) for name in first)


def _check_body(header: list[str], body: Lines) -> None:
    """Refuse a row that does not fit the header, repeats it, or sums up the others."""
    width, names = len(header), list(map(plain, header))
    is_even = len(set(map(len, body.values()))) == 1  # an empty cell too many is harmless if all rows have it
    for number, cells in body.items():
        if len(cells) != width and not (is_even and len(cells) > width and not any(cells[width:])):
            raise ValueError(
                f"line {number} has {len(cells)} cells, but the header {header!r:.200} has {width}. "
                "A text with the separator in it must be quoted, and so must a number with a decimal comma."
            )
        if width > 1 and all(plain(cell.lstrip("\ufeff")) == name for cell, name in zip(cells, names, strict=False)):
            raise ValueError(f"line {number} repeats the header. Delete it.")
    if width > 1 and len(body) > 1:
        label, *others = filter(None, map(str.strip, body[max(body)]))
        if TOTAL.fullmatch(label) and all(map(NUMBER.fullmatch, others)):
            raise ValueError(f"line {max(body)}, {label!r}, looks like a row of totals. Delete it, or move it up.")
