"""Reading one table file into a data frame whose index is each row's number in the file."""

import gzip
import io
import json
import sqlite3
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow.parquet

from course_lib.core.errors import WorkbookError, first_line
from course_lib.data.cells import check_size, has_all
from course_lib.data.decoding import decode
from course_lib.data.folders import data_in
from course_lib.data.grids import choose_table, read_separated, read_spreadsheet, table_separator

GRIDS = (".csv", ".tsv", ".xlsx", ".txt")  # whose cells have no types of their own, or none to be trusted
DATABASES = (".sqlite", ".sqlite3", ".db")
TEXT_FILES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson")
SUFFIXES = (*TEXT_FILES, ".xlsx", ".parquet", *DATABASES)


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_table_file(path: Path) -> bool:
    return suffix_of(path) in SUFFIXES


def files_in(path: Path) -> list[Path]:
    """The file itself, or a folder's table files in order of name."""
    files = [path]
    if path.is_dir():
        files = sorted(file for file in data_in(path) if is_table_file(file) or file.suffix.lower() in (".xls", ".ods"))
        if not files:
            raise WorkbookError(f"The folder {path} has no table files ({', '.join(SUFFIXES)}).")
    for file in files:
        with naming(file):
            check_size(file.stat().st_size)
    return files


@contextmanager
def naming(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # every reader raises kinds of its own
        raise WorkbookError(f"Cannot read {path}: {first_line(error)}") from error


def read_file(
    path: Path, columns: Sequence[str] = (), inner: str | None = None, encoding: str | None = None
) -> pd.DataFrame:
    """`columns`, the names that the caller is after, help to find the header. `inner` names a sheet or a table."""
    suffix = suffix_of(path)
    if suffix not in SUFFIXES:
        raise WorkbookError(f"Cannot read {path}. Save it as one of: {', '.join(SUFFIXES)}.")
    with naming(path):
        if suffix in DATABASES:
            return read_database(path, inner, columns)
        content = _unpacked(path) if path.suffix.lower() == ".gz" else path.read_bytes()
        if suffix == ".parquet":
            parquet = pyarrow.parquet.ParquetFile(io.BytesIO(content))
            check_size(sum(parquet.metadata.row_group(i).total_byte_size for i in range(parquet.num_row_groups)))
            return numbered(parquet.read().to_pandas())
        if suffix == ".xlsx":
            check_size(sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(content)).infolist()))
            return read_spreadsheet(content, inner, columns)
        text = decode(content, path, encoding).replace("\r\n", "\n")
        if suffix == ".txt":
            separator = table_separator(text, columns)
            return read_separated(text, separator, columns) if separator else pd.DataFrame({"text": _lines(text)})
        if suffix in GRIDS:
            return read_separated(text, "\t,;|" if suffix == ".tsv" else ",;\t|", columns)
        return _read_json(text, one_row_a_line=suffix != ".json")


def numbered(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.set_axis(range(1, len(frame) + 1))


def _unpacked(path: Path) -> bytes:
    with gzip.open(path) as file:
        while file.read(2**24):  # a first pass that keeps nothing, in case there is far too much
            check_size(file.tell())
        file.seek(0)
        return file.read()


def _lines(text: str) -> dict[int, str]:
    """The lines that are not blank, by their numbers."""
    lines = enumerate(io.StringIO(text, newline=None), start=1)
    return {number: line.removesuffix("\n") for number, line in lines if line.strip()}


def _read_json(text: str, one_row_a_line: bool) -> pd.DataFrame:
    """One document (a list of rows, or a dict of columns), or one row a line."""
    try:
        rows, numbers = json.loads(text), None
    except json.JSONDecodeError as error:
        if text.strip() and error.msg != "Extra data":
            raise ValueError(f"line {error.lineno} is not valid JSON ({error.msg}).") from error
        lines = _lines(text)
        rows, numbers = [_read_json_line(number, line) for number, line in lines.items()], list(lines)
    if isinstance(rows, dict) and isinstance(rows.get("data"), list) and all(isinstance(r, dict) for r in rows["data"]):
        rows = rows["data"]
    is_columns = isinstance(rows, dict) and all(isinstance(column, list | dict) for column in rows.values())
    if is_columns and not one_row_a_line:
        return numbered(pd.DataFrame(rows, dtype=object))
    rows = [{"text": row} if isinstance(row, str) else row for row in (rows if isinstance(rows, list) else [rows])]
    for number, row in enumerate(rows, start=1):
        if not isinstance(row, dict):
            raise ValueError(f"row {number} is {row!r:.40}, but a row must be an object or a text.")
    return pd.DataFrame(rows, numbers or range(1, len(rows) + 1), dtype=object)


def _read_json_line(number: int, line: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {number} is not valid JSON ({error.msg}).") from error


# Simulacra Aesthetic Captions. The joins are outer, so that a rating whose image is gone is reported and not lost.
SIMULACRA = {"ratings": ["iid", "rating"], "images": ["id", "gid"], "generations": ["id", "prompt"]}
RATED_CAPTIONS = """
    SELECT generations.prompt AS {name}, ratings.rating AS rating FROM ratings
    LEFT JOIN images ON images.id = ratings.iid LEFT JOIN generations ON generations.id = images.gid
"""


def write_ahead_log(path: Path) -> Path:
    return path.with_name(f"{path.name}-wal")


def read_database(path: Path, table: str | None, columns: Sequence[str]) -> pd.DataFrame:
    """The named table, or the only one that fits. Simulacra's layout gives a row of `text` and `rating` a rating."""
    # Even to read, SQLite may make files beside the database, unless it is told that nobody else has it open.
    mode = "mode=ro" if write_ahead_log(path).exists() else "immutable=1"
    with closing(sqlite3.connect(f"{path.resolve().as_uri()}?{mode}", uri=True)) as database:
        names = database.execute(
            "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite!_%' ESCAPE '!'"
        )
        headers = {
            name: [column for (column,) in database.execute("SELECT name FROM pragma_table_info(?)", [name])]
            for (name,) in names.fetchall()
        }
        if not headers:
            return pd.DataFrame()
        if table is None and all(has_all(headers.get(name, []), needed) for name, needed in SIMULACRA.items()):
            query = RATED_CAPTIONS.format(name="prompt" if has_all(columns, ["prompt"]) else "text")
        else:
            query = 'SELECT * FROM "{}"'.format(choose_table(headers, table, columns, "table").replace('"', '""'))
        cursor = database.execute(query)
        rows = cursor.fetchall()
        return pd.DataFrame(rows, range(1, len(rows) + 1), [column[0] for column in cursor.description], object)
