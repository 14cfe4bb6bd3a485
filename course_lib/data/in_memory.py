"""Tables that are already in memory: Python's, pandas's, Arrow's and those of `datasets`."""

from collections.abc import Mapping, Sequence
from typing import Any

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
from datasets.arrow_dataset import Column
from pandas.api.extensions import ExtensionArray

from course_lib.data.cells import BYTES_PER_CELL, Table, check_size, has_all, named_columns

LONE_COLUMNS = (list, tuple, pd.Series, pd.Index, ExtensionArray, np.ndarray, Column, pa.Array, pa.ChunkedArray)
FIX = "Give a path, a data frame, one split of a data set, a dict of columns, or a list of texts or of dicts."


def as_table(source: Any, where: str, wanted: Sequence[str] = ()) -> Table:
    """Return `source` as plain columns. Texts on their own are the column `text`, unless their name is `wanted`."""
    if isinstance(source, datasets.Dataset):
        columns = as_table(source.with_format("arrow")[:], where).columns
        columns |= {name: list(source[name]) for name in columns if "Json(" in repr(source.features[name])}
    elif isinstance(source, pa.Table):
        columns = named_columns(source.column_names, (_without_nulls(one.to_pylist()) for one in source.columns))
    elif isinstance(source, pd.DataFrame | Mapping) and not isinstance(source, datasets.DatasetDict):
        frame = source if isinstance(source, pd.DataFrame) else pd.DataFrame(source, dtype=object)
        columns = named_columns(list(frame.columns), (map(_python_value, column) for _, column in frame.items()))
    elif isinstance(source, list | tuple) and all(isinstance(row, Mapping) for row in source):
        names = list(dict.fromkeys(name for row in source for name in row))
        check_size(len(source) * len(names) * BYTES_PER_CELL)
        columns = named_columns(names, ([_python_value(row.get(name)) for row in source] for name in names))
    elif isinstance(source, LONE_COLUMNS):
        name = str(getattr(source, "column_name", None) or getattr(source, "name", "text"))
        columns = {name if has_all(wanted, [name]) else "text": _texts(source)}
    else:
        raise ValueError(f"it is a {type(source).__name__}. {FIX}")
    n_rows = max(map(len, columns.values()), default=0)
    return Table(columns, where, range(1, n_rows + 1))


def _without_nulls(value: Any) -> Any:
    """Remove the keys that Arrow gives a dict only because others in its column have them."""
    if isinstance(value, dict):
        return {key: _without_nulls(one) for key, one in value.items() if one is not None or key == "content"}
    return [_without_nulls(one) for one in value] if isinstance(value, list) else value


def _python_value(cell: Any) -> Any:
    """Return numpy's arrays as lists, and pandas's marks for a missing value as None."""
    cell = cell.tolist() if isinstance(cell, np.ndarray | np.generic) else cell
    if isinstance(cell, list):
        return list(map(_python_value, cell))
    if isinstance(cell, dict):
        return {key: _python_value(one) for key, one in cell.items()}
    return None if cell is pd.NA or cell is pd.NaT or (isinstance(cell, float) and np.isnan(cell)) else cell


def _texts(column: Any) -> list[str | None]:
    """Return a lone column's texts. A number among them is a text that a spreadsheet took for one."""
    cells = _python_value(column.to_pylist() if isinstance(column, pa.Array | pa.ChunkedArray) else list(column[:]))
    kinds = (str, int, float) if any(isinstance(cell, str) for cell in cells) else ()
    for number, cell in enumerate(cells, 1):
        if cell is not None and not isinstance(cell, kinds):
            raise ValueError(f"row {number} is {cell!r:.60}, which is not text. {FIX}")
    return [None if cell is None else str(cell) for cell in cells]
