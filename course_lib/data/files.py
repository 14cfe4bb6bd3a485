"""Reading one file as a table."""

import gzip
import io
import json
import sqlite3
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from course_lib.core.errors import WorkbookError, first_line
from course_lib.data.cells import BYTES_PER_CELL, Table, check_size, has_all, named_columns
from course_lib.data.grids import choose_sheet, is_separated, read_separated, read_spreadsheet
from course_lib.data.memory import as_table

DATABASES = (".sqlite", ".sqlite3", ".db")
TEXT_FILES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson")
SUFFIXES = (*TEXT_FILES, ".xlsx", ".parquet", *DATABASES)

# Simulacra Aesthetic Captions. The joins are outer, so that a rating whose image is gone is counted and not lost.
SIMULACRA = {"ratings": ["iid", "rating"], "images": ["id", "gid"], "generations": ["id", "prompt"]}
RATED_CAPTIONS = """
    SELECT generations.prompt AS {name}, ratings.rating AS rating FROM ratings
    LEFT JOIN images ON images.id = ratings.iid LEFT JOIN generations ON generations.id = images.gid
"""


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def write_ahead_log(path: Path) -> Path:
    return path.with_name(f"{path.name}-wal")


@contextmanager
def reading(source: object) -> Iterator[None]:
    """Turn any error into one that names `source`."""
    try:
        yield
    except RecursionError as error:
        raise WorkbookError(f"Cannot read {source}: a cell is nested too deeply. Flatten it.") from error
    except Exception as error:  # every reader raises kinds of its own
        cause = str(error) if type(error) is ValueError else first_line(error)
        raise WorkbookError(f"Cannot read {source}: {cause}") from error


def read_file(path: Path, wanted: Sequence[str], sheet: str | None, encoding: str | None) -> Table:
    """Return the file's table, with all its columns. The `wanted` ones help to find the header, or the sheet."""
    suffix, where = suffix_of(path), str(path)
    if suffix not in SUFFIXES:
        raise WorkbookError(f"Cannot read {path}. Save it as one of: {', '.join(SUFFIXES)}.")
    with reading(path):
        check_size(path.stat().st_size)
        if suffix in DATABASES:
            return _read_database(path, sheet, wanted)
        content = _unzipped(path) if path.suffix.lower() == ".gz" else path.read_bytes()
        if suffix == ".parquet":
            return _read_parquet(content, where)
        if suffix == ".xlsx":
            check_size(sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(content)).infolist()))
            return read_spreadsheet(content, sheet, wanted, where)
        text = _decode(content, encoding)
        separators = ",;\t|" if suffix == ".csv" else "\t,;|"
        if suffix in (".csv", ".tsv") or (suffix == ".txt" and is_separated(text, separators, wanted)):
            return read_separated(text, separators, wanted, where)
        if suffix == ".txt":
            lines = _numbered_lines(text)
            return Table({"text": list(lines.values())}, where, list(lines))
        return _read_json(text, where, may_be_columns=suffix == ".json")


def _decode(content: bytes, encoding: str | None) -> str:
    try:
        text = content.decode(encoding or json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise ValueError(
            f"line {line} is not {encoding or error.encoding}. Save the file as UTF-8, or name its encoding, as in "
            'encoding="cp1252".'
        ) from error
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _unzipped(path: Path) -> bytes:
    with gzip.open(path) as file:
        while file.read(2**24):  # a first pass that keeps nothing, in case there is far too much
            check_size(file.tell())
        file.seek(0)
        return file.read()


def _read_parquet(content: bytes, where: str) -> Table:
    parquet = pyarrow.parquet.ParquetFile(io.BytesIO(content))
    groups = [parquet.metadata.row_group(index) for index in range(parquet.num_row_groups)]
    chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
    check_size(sum(chunk.total_uncompressed_size + chunk.num_values * BYTES_PER_CELL for chunk in chunks))
    # The stated sizes count a repeated text once, so a first pass that keeps nothing measures the true size.
    n_bytes = 0
    for batch in parquet.iter_batches(batch_size=32):
        n_bytes += sum((one.dictionary_decode() if pa.types.is_dictionary(one.type) else one).nbytes for one in batch)
        check_size(n_bytes)
    return as_table(parquet.read(), where)


def _numbered_lines(text: str) -> dict[int, str]:
    return {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}


def _read_json(text: str, where: str, may_be_columns: bool) -> Table:
    """Read one document, which is a list of rows or a dict of columns; or else one row a line."""
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        if text.strip() and error.msg != "Extra data":
            raise ValueError(f"line {error.lineno} is not valid JSON ({error.msg}).") from error
        lines = _numbered_lines(text)
        rows = [_read_json_line(number, line) for number, line in lines.items()]
        return replace(as_table(rows, where), row_numbers=list(lines))
    match document:
        case {"data": [dict(), *_]}:
            return as_table(document["data"], where)
        case dict() if may_be_columns and all(isinstance(column, list | dict) for column in document.values()):
            return as_table(document, where)
    return as_table(document if isinstance(document, list) else [document], where)


def _read_json_line(number: int, line: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {number} is not valid JSON ({error.msg}).") from error


def _read_database(path: Path, sheet: str | None, wanted: Sequence[str]) -> Table:
    """Read the named table, or the only one that fits. Simulacra's layout gives a row for each rating."""
    # Even to read, SQLite may make files beside the database, unless it is told that nobody else has it open.
    mode = "mode=ro" if write_ahead_log(path).exists() else "immutable=1"
    with closing(sqlite3.connect(f"{path.resolve().as_uri()}?{mode}", uri=True)) as database:
        names = database.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT GLOB 'sqlite_*'")
        headers = {
            name: [column for (column,) in database.execute("SELECT name FROM pragma_table_info(?)", [name])]
            for (name,) in names.fetchall()
        }
        if sheet is None and all(has_all(headers.get(name, []), needed) for name, needed in SIMULACRA.items()):
            query = RATED_CAPTIONS.format(name="prompt" if has_all(wanted, ["prompt"]) else "text")
        else:
            sheet = choose_sheet(headers, sheet, wanted)
            query = 'SELECT * FROM "{}"'.format(sheet.replace('"', '""'))
        cursor = database.execute(query)
        rows = cursor.fetchall()
    columns = named_columns([column[0] for column in cursor.description], zip(*rows, strict=True))
    return Table(columns, str(path), range(1, len(rows) + 1), sheet=sheet)
