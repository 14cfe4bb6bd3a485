"""Reading one file as a table."""

import gzip
import io
import json
import sqlite3
import zipfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet

from course_lib.data.cells import BYTES_PER_CELL, Table, check_size, has_all, named_columns, plain, reading
from course_lib.data.columns import DOCUMENTED_NAMES
from course_lib.data.grids import choose_sheet, find_separator, header_rank, read_separated, read_spreadsheet
from course_lib.data.in_memory import as_table

DATABASES = (".sqlite", ".sqlite3", ".db")
TEXT_FILES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson")
SUFFIXES = (*TEXT_FILES, ".xlsx", ".parquet", *DATABASES)

# Simulacra Aesthetic Captions. The joins are outer, so that a rating whose image is gone is counted and not lost.
SIMULACRA = """SELECT generations.prompt AS text, ratings.rating AS rating FROM ratings
    LEFT JOIN images ON images.id = ratings.iid LEFT JOIN generations ON generations.id = images.gid"""


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, wanted: Sequence[str], sheet: str | None, encoding: str | None) -> Table:
    """Return the file's table, with all its columns. The `wanted` ones help to find the header, or the sheet."""
    suffix, where = suffix_of(path), str(path)
    with reading(path):
        if suffix not in SUFFIXES:
            raise ValueError(f"Save it as one of {', '.join(SUFFIXES)}, or as a pair of .npy files.")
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
        if suffix in (".csv", ".tsv") or (suffix == ".txt" and _is_table(text, wanted)):
            return read_separated(text, suffix, wanted, where)
        lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
        if suffix == ".txt":
            return Table({"text": list(lines.values())}, where, list(lines))
        return _read_json(text, lines, where, may_be_columns=suffix == ".json")


def _unzipped(path: Path) -> bytes:
    with gzip.open(path) as file:
        while file.read(2**24):  # a first pass that keeps nothing, in case there is far too much
            check_size(file.tell())
        file.seek(0)
        return file.read()


def _decode(content: bytes, encoding: str | None) -> str:
    try:
        text = content.decode(encoding or json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        fix = 'Save the file as UTF-8, or name its encoding, as in encoding="cp1252".'
        raise ValueError(f"line {line} is not {encoding or error.encoding}. {fix}") from error
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _is_table(text: str, wanted: Sequence[str]) -> bool:
    """Return whether a `.txt` file is a table. Plain text has only the column `text`, and may have commas."""
    separator, header = find_separator(text, ".txt", ())
    n_documented = sum(plain(name) in DOCUMENTED_NAMES for name in header)
    has_header = header_rank(header, ()) == 2 and (separator == "\t" or n_documented > 1)
    return has_header or not has_all(["text"], wanted)


def _read_parquet(content: bytes, where: str) -> Table:
    parquet = pyarrow.parquet.ParquetFile(io.BytesIO(content))
    groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
    chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
    check_size(sum(chunk.total_uncompressed_size + chunk.num_values * BYTES_PER_CELL for chunk in chunks))
    n_bytes = 0  # the stated sizes count a repeated text once, so a first pass measures the true size
    for batch in parquet.iter_batches(batch_size=32):
        n_bytes += sum((one.dictionary_decode() if pa.types.is_dictionary(one.type) else one).nbytes for one in batch)
        check_size(n_bytes)
    return as_table(parquet.read(), where)


def _read_json(text: str, lines: dict[int, str], where: str, may_be_columns: bool) -> Table:
    """Read one document, which is a list of rows or a dict of columns; or else one row a line."""
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        if lines and error.msg != "Extra data":
            raise
        rows = []
        for number, line in lines.items():
            try:
                rows.append(json.loads(line))
            except json.JSONDecodeError as fault:
                raise ValueError(f"line {number} is not valid JSON ({fault.msg}).") from fault
        return replace(as_table(rows, where), row_numbers=list(lines))
    match document:
        case {"data": [dict(), *_]}:
            return as_table(document["data"], where)
        case dict() if may_be_columns and all(isinstance(column, list | dict) for column in document.values()):
            return as_table(document, where)
    return as_table(document if isinstance(document, list) else [document], where)


def _read_database(path: Path, sheet: str | None, wanted: Sequence[str]) -> Table:
    """Read the named table, or the only one with the columns. Simulacra's layout gives a row for each rating."""
    # Even to read, SQLite may make files beside the database, unless it is told that nobody else has it open.
    mode = "mode=ro" if Path(f"{path}-wal").exists() else "immutable=1"
    with closing(sqlite3.connect(f"{path.resolve().as_uri()}?{mode}", uri=True)) as database:
        names = database.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT GLOB 'sqlite_*'")
        columns_of = "SELECT name FROM pragma_table_info(?)"
        headers = {name: [row[0] for row in database.execute(columns_of, [name])] for (name,) in names.fetchall()}
        if sheet is None and {"ratings", "images", "generations"} <= headers.keys():
            cursor = database.execute(SIMULACRA)
        else:
            sheet = choose_sheet(headers, sheet, wanted)
            cursor = database.execute('SELECT * FROM "{}"'.format(sheet.replace('"', '""')))
        rows = cursor.fetchall()
    columns = named_columns([column[0] for column in cursor.description], zip(*rows, strict=True))
    return Table(columns, str(path), range(1, len(rows) + 1), sheet=sheet)
