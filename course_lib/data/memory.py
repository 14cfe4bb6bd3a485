"""What a user holds in Python, as a data frame."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from datasets.arrow_dataset import Column
from pandas.api.extensions import ExtensionArray
from pandas.api.types import is_scalar

from course_lib.core.errors import WorkbookError, first_line
from course_lib.data.names import has_all

LONE_COLUMNS = (pd.Series, pd.Index, ExtensionArray, np.ndarray, Column, pa.Array, pa.ChunkedArray)
FIX = "Give a path, a data frame, a dict of columns, or a list of texts or of dicts."


def as_frame(source: Any, columns: Sequence[str]) -> pd.DataFrame:
    """Texts on their own are the column `text`. If they have a name, that may be asked for instead."""
    if isinstance(source, pa.Table | pa.RecordBatch):
        return source.to_pandas(integer_object_nulls=True, ignore_metadata=True)  # so that no column becomes the index
    if isinstance(source, LONE_COLUMNS):
        name = getattr(source, "column_name", None) or getattr(source, "name", None)
        return _texts(_cells(source), name if isinstance(name, str) and has_all(columns, [name]) else "text")
    if isinstance(source, list | tuple) and (not source or any(isinstance(row, str) for row in source)):
        return _texts(source, "text")
    if not isinstance(source, pd.DataFrame | Mapping | list | tuple):
        raise WorkbookError(f"Cannot read a {type(source).__name__} as a table. {FIX}")
    try:
        return pd.DataFrame(source, dtype=None if isinstance(source, pd.DataFrame) else object)
    except (AttributeError, TypeError, ValueError) as error:
        raise WorkbookError(f"Cannot read the table: {first_line(error)}. {FIX}") from error


def _cells(column: Any) -> list[Any]:
    if getattr(column, "ndim", 1) != 1:
        raise WorkbookError(f"The array has the shape {column.shape}, but an array of texts has one axis. {FIX}")
    return column.to_pylist() if isinstance(column, pa.Array | pa.ChunkedArray) else list(column[:])


def _texts(cells: Sequence[Any], name: str) -> pd.DataFrame:
    """A number among texts is a text that was taken for one, as by a spreadsheet."""
    texts = [None if is_scalar(cell) and pd.isna(cell) else cell for cell in cells]
    kinds = (str, int, float, np.number) if any(isinstance(cell, str) for cell in texts) else ()
    for number, cell in enumerate(texts, start=1):
        if cell is not None and not isinstance(cell, kinds):
            raise WorkbookError(f"Row {number} of the table is {cell!r:.60}, which is not text. {FIX}")
    return pd.DataFrame({name: [None if cell is None else str(cell) for cell in texts]}, dtype=object)
