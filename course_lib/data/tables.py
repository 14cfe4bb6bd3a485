"""Finding the table that a user means: a file, a folder, a Hub data set, or one in memory; and its split."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa

from course_lib.core.environments import Start, as_starts
from course_lib.core.errors import WorkbookError, first_line, unknown
from course_lib.data.arrays import array_pairs
from course_lib.data.cells import Table, is_missing, matching, plain, typed_column
from course_lib.data.files import SUFFIXES, TEXT_FILES, read_file, reading, suffix_of, write_ahead_log
from course_lib.data.folders import SPLITS, data_in, split_named
from course_lib.data.memory import as_table

HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(:([\w.-]+/)?\w+(\[[\d:%-]+\])?)?")  # owner/name:subset/split


@dataclass(frozen=True)
class EncodedPath:
    """A path that carries the encoding of its text files to wherever they are read."""

    path: str
    encoding: str

    def __fspath__(self) -> str:
        return self.path

    def __str__(self) -> str:
        return self.path


def load_table(source: Any, columns: Sequence[str] | None = None, *, encoding: str | None = None) -> datasets.Dataset:
    """Return the table at `source`, with just these `columns` in this order, or with all of them.

    `source` is a file (CSV, TSV, xlsx, JSON, JSON Lines, Parquet, SQLite or plain text), a folder of such files, a Hub
    id, a data frame, a dict of columns, a list of dicts, or texts in a list, a Series or an array. A path or an id may
    end in a split, as in "stanfordnlp/imdb:test". In a CSV, TSV or xlsx file, a column that has nothing but numbers
    becomes numbers, unless its name says that it is text. Text files are UTF-8 or UTF-16, or else in `encoding`.
    """

    def cells_of(table: Table, name: str) -> list[Any]:
        try:
            return typed_column(table, name)
        except WorkbookError:
            if columns is not None:
                raise
            return table.cells(name)  # nobody asked for this column, so it may stay as it was written

    return _as_dataset(with_encoding(source, encoding), columns, cells_of)


def read_table(source: Any, columns: Sequence[str] | None = None) -> datasets.Dataset:
    """Return what `load_table` does, but with no text taken for a number."""
    return _as_dataset(source, columns, Table.cells)


def column_names(source: Any, wanted: Sequence[str] = ()) -> list[str]:
    """Return the names of the columns in `source`, or in its first file. The `wanted` ones help to find the header."""
    return read_tables(source, wanted)[0][0].names


def read_starts(source: Any) -> list[Start]:
    """Return the rows that start an environment's episodes. A file's cells are read as a reward gets them."""
    if isinstance(source, list | tuple) and source and all(isinstance(row, Mapping) for row in source):
        starts = as_starts(source)  # they stay just as they are, whatever objects they hold
        (table,), _ = read_tables({"split": [start.get("split") for start in starts]})
        return [starts[number - 1] for number in table.row_numbers]
    tables, _ = read_tables(source)
    return [Start(row, table.place(index)) for table in tables for index, row in enumerate(table.records())]


def read_tables(source: Any, wanted: Sequence[str] = (), by_column: bool = True) -> tuple[list[Table], list[str]]:
    """Return a table for each file, with the rows of one split; and the places of the rows of other splits.

    The split is the one that `source` names, or else the training rows. A file's name may give its split, and so may
    a `split` column, which without `by_column` counts only if `source` names a split. `wanted` helps to find headers.
    """
    path, part = _locate(source)
    if path is not None:
        files = _files_in(path)
        encoding = source.encoding if isinstance(source, EncodedPath) else None
        tables = [read_file(file, wanted, part, encoding) for file in files]
        # A file's own name counts before its folder's.
        splits = [[split_named(name) for name in reversed(file.relative_to(path).parts)] for file in files]
        file_splits = [next(filter(None, own), "") for own in splits]
    elif isinstance(source, str | PathLike) and not is_hub_id(source):
        raise _not_found(source)
    else:
        content = load_from_hub(source) if isinstance(source, str) else source
        with reading(name_of(source)):
            tables = [as_table(content, name_of(source), wanted)]
        file_splits = [""]
    for table in tables:
        table.check()

    split = None if any(table.sheet == part for table in tables) else part
    marks = []
    for table, file_split in zip(tables, file_splits, strict=True):
        has_marks = (by_column or split) and table.having(["split"])
        cells = table.cells("split") if has_marks else [None] * len(table)
        marks.append([file_split if is_missing(cell) else plain(str(cell)) for cell in cells])
    chosen = _chosen_marks({mark for own in marks for mark in own}, split, source)
    kept, others = [], []
    for table, own in zip(tables, marks, strict=True):
        kept.append(table.take([index for index, mark in enumerate(own) if mark in chosen]))
        others += [table.place(index) for index, mark in enumerate(own) if mark not in chosen]
    return [table for table in kept if len(table)], others


def _chosen_marks(marks: set[str], split: str | None, source: Any) -> set[str]:
    """Return those of the rows' `marks` that mean `split`, or the training rows. A row with no mark has ""."""
    if split is not None:
        is_usual = any(plain(split) in spellings for spellings in SPLITS.values())
        chosen = marks & {plain(split)} or {one for one in marks if is_usual and split_named(one) == split_named(split)}
        if not chosen:
            raise unknown("split or sheet", split, sorted(marks - {""}) or ["(it has no splits)"], f" in {source}")
        return chosen
    if training := {mark for mark in marks if split_named(mark) == "train"}:
        return training | {""}
    if not_held_out := {mark for mark in marks if split_named(mark) is None}:
        return not_held_out
    if len(marks) > 1 and _locate(source)[0]:
        raise WorkbookError(
            f"{source} has no training rows. Choose one of {sorted(marks)}, as in '{source}:{min(marks)}'."
        )
    return marks  # the user has picked out held-out rows, as for eval_data


def with_encoding(source: Any, encoding: str | None) -> Any:
    """Return `source` in a form whose text files will be read in `encoding`."""
    if encoding is None:
        return source
    try:
        "".encode(encoding)  # which also refuses codecs that are not for text, such as "hex"
    except (LookupError, TypeError, ValueError) as error:
        raise WorkbookError(f"encoding={encoding!r} is not a text encoding, such as 'cp1252' or 'gbk'.") from error
    if has_text_files(source):
        return EncodedPath(os.fspath(source), encoding)
    if isinstance(source, str | PathLike) and not (_locate(source)[0] or is_hub_id(source)):
        raise _not_found(source)
    raise WorkbookError(
        f"encoding={encoding!r} would have no effect: {name_of(source)} has no text file. Leave it out."
    )


def has_text_files(source: Any) -> bool:
    """Return whether `source` is a file that has an encoding, or a folder that is read from one."""
    path, _ = _locate(source)
    if path is None or array_pairs(path):
        return False
    return any(suffix_of(file) in TEXT_FILES for file in (data_in(path) if path.is_dir() else [path]))


def is_hub_id(source: Any) -> bool:
    if not isinstance(source, str) or not HUB_ID.fullmatch(source) or _locate(source)[0]:
        return False
    return suffix_of(Path(source.partition(":")[0])) not in SUFFIXES


def name_of(source: Any) -> str:
    """Return what a message calls `source`."""
    return str(source) if isinstance(source, str | PathLike) else "the table"


def fingerprint(source: Any) -> str:
    """Return a hash that changes when the table does. A Hub id, or a path that is not there, stands for itself."""
    hasher = hashlib.sha256()
    path, part = _locate(source)
    if path is not None:
        hasher.update((part or "").encode())
        files = [file for pair in array_pairs(path) for file in pair] or _files_in(path)
        for file in filter(Path.exists, [*files, *map(write_ahead_log, files)]):
            with reading(file), file.open("rb") as content:
                hasher.update(hashlib.file_digest(content, "sha256").digest())
    elif isinstance(source, str | PathLike):
        hasher.update(str(source).encode())
    else:
        (table,), _ = read_tables(source, by_column=False)
        hasher.update(json.dumps(table.columns, default=str, skipkeys=True).encode())
    return hasher.hexdigest()[:12]


def load_from_hub(hub_id: str, **options: Any) -> Any:
    name, _, part = hub_id.partition(":")
    *subset, split = (part or "train").split("/")
    try:
        return datasets.load_dataset(name, *subset, split=split, **options)
    except Exception as error:  # the Hub client and each of its readers raise their own kinds
        raise WorkbookError(
            f"Cannot load {name!r}: it is no file here, and the Hub did not give its {split!r} split "
            f"({first_line(error)}). Check the name and the connection, or give a file."
        ) from error


def _locate(source: Any) -> tuple[Path | None, str | None]:
    """Return the file or folder that `source` names, if there is one; and the split or sheet after its colon."""
    if isinstance(source, str | PathLike):
        name = os.path.expanduser(source)
        before, _, part = name.rpartition(":")
        if os.path.exists(name):
            return Path(name), None
        if part and os.path.exists(before):
            return Path(before), part
    return None, None


def _not_found(source: str | PathLike) -> WorkbookError:
    return WorkbookError(
        f"There is no file or folder {str(source)!r} (looking from {Path.cwd()}). "
        "Give a path that exists, or a Hub id with its owner, such as 'stanfordnlp/imdb'."
    )


def _files_in(path: Path) -> list[Path]:
    """Return the file itself, or a folder's tables in order of name. Old spreadsheets are listed, to be refused."""
    if not path.is_dir():
        return [path]
    files = sorted(file for file in data_in(path) if suffix_of(file) in (*SUFFIXES, ".xls", ".ods"))
    if not files:
        raise WorkbookError(f"The folder {path} has no table files ({', '.join(SUFFIXES)}).")
    return files


def _as_dataset(source: Any, columns: Sequence[str] | None, cells_of: Callable[..., list[Any]]) -> datasets.Dataset:
    if isinstance(columns, str):
        raise WorkbookError(f"columns must be a list, such as [{columns!r}].")
    if isinstance(source, datasets.Dataset) or is_hub_id(source):  # it keeps its features, and stays on disk
        dataset = load_from_hub(source) if isinstance(source, str) else source
        names = {matching(dataset.column_names, name, name_of(source)): name for name in columns or ()}
        return dataset.select_columns(list(names)).rename_columns(names) if names else dataset
    tables, _ = read_tables(source, columns or (), by_column=False)
    spellings: dict[str, str] = {}  # a later file's " Text" joins the first one's "text"
    for table in tables:
        for name in table.names:
            spellings.setdefault(plain(name), name)
    arrays = {}
    for name in columns or (tables[0].names if len(tables) == 1 else spellings.values()):
        cells = []
        for table in tables:
            is_here = name in table.columns or table.having([name])
            cells += cells_of(table, name) if columns or is_here else [None] * len(table)
        arrays[name] = _arrow_array(cells)
    # The fingerprint is for a cache that is not used here. Given none, `datasets` would hash the whole table.
    return datasets.Dataset(pa.table(arrays), fingerprint=uuid.uuid4().hex)


def _arrow_array(cells: list[Any]) -> pa.Array:
    try:
        array = pa.array(cells, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # mixed types, such as a text that was saved as a number
        array = pa.array([None if cell is None else str(cell) for cell in cells])
    return array.cast(pa.large_string()) if array.type == pa.string() else array
