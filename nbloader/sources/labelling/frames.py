"""Makes a `Table` from a pandas DataFrame or a Parquet file."""

import copy
from typing import Any

import numpy as np

from nbloader.errors import SourceError
from nbloader.sources.columns import Cells, object_array
from nbloader.sources.labelling.tables import Table, cell_of

_TRUTHS = ("False", "True")


def frame_table(frame: Any) -> Table:
    """Copies a DataFrame, with the levels of its index as the first columns."""
    if not len(frame):
        raise SourceError("The DataFrame in labels= has no rows. Check the filter that made it.")
    names = [
        "_".join(filter(None, map(str, name))) if isinstance(name, tuple) else str(name)
        for name in frame.columns
    ]
    series = [frame.iloc[:, at] for at in range(len(names))]
    # set_index(drop=False) leaves a column that the index repeats.
    levels = [frame.index.get_level_values(at) for at in range(frame.index.nlevels)]
    levels = [level for level in levels if level.name is None or str(level.name) not in names]
    names = [*("" if level.name is None else str(level.name) for level in levels), *names]
    series = [*levels, *series]
    columns: list[Cells] = [_array(each) for each in series]
    return Table(
        "The DataFrame",
        names,
        columns,
        lambda row: f"The DataFrame's row {row}",
        row_numbers=_row_numbers(names, columns),
        categories={at: order for at, each in enumerate(series) if (order := _categories(each.dtype))},
    )


def parquet_table(name: str, data: bytes) -> Table:
    """Reads a Parquet file with pyarrow alone."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise SourceError(
            f'{name} is a Parquet file, which needs pyarrow. Run: pip install "nbloader-torch[parquet]"'
        ) from None
    try:
        table = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data)).read(use_threads=False)
    except (pyarrow.ArrowException, OSError) as error:
        raise SourceError(f"{name} is not a valid Parquet file ({error!s:.200}). Export it again.") from None
    # pandas stores an unnamed index under such a name, and last.
    order = sorted(
        range(table.num_columns), key=lambda at: not table.column_names[at].startswith("__index_level_")
    )
    names = ["" if (each := table.column_names[at]).startswith("__index_level_") else each for at in order]
    columns: list[Cells] = []
    for column in map(table.column, order):
        is_numeric = pyarrow.types.is_floating(column.type) or pyarrow.types.is_signed_integer(column.type)
        columns.append(
            _widened(column.to_numpy())
            if is_numeric and not column.null_count
            else object_array(column.to_pylist())
        )
    truths = {
        at: _TRUTHS for at, each in enumerate(order) if pyarrow.types.is_boolean(table.column(each).type)
    }
    return Table(
        name,
        names,
        columns,
        lambda row: f"{name} row {row + 1}",
        row_numbers=_row_numbers(names, columns),
        categories=truths,
    )


def _array(series: Any) -> np.ndarray:
    """Copies a column of any dtype, with None for whatever is missing."""
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "biuf" and series.dtype != np.uint64:
        return _widened(series.to_numpy())
    # Text that repeats, as labels and groups do, becomes one Python string for each different value.
    if (
        str(series.dtype).startswith(("str", "large_str", "category"))
        and not series.take(np.arange(min(len(series), 5000))).is_unique
    ):
        codes, distinct = series.factorize()
        return object_array([*distinct.tolist(), None])[codes]
    # Through a list, as Arrow and nullable integers would otherwise become floats and lose digits.
    values = object_array(series.astype(object).tolist())
    values[np.asarray(series.isna())] = None
    if not set(map(type, values)).isdisjoint((list, dict, set, np.ndarray)):
        return copy.deepcopy(values)
    return values


def _widened(values: np.ndarray) -> np.ndarray:
    return values.astype({"b": bool, "f": np.float64}.get(values.dtype.kind, np.int64))


def _categories(dtype: Any) -> tuple[str, ...]:
    """Returns the classes that a column's type declares in an order of their own."""
    if getattr(dtype, "ordered", False):
        return tuple(str(cell_of(name)) for name in dtype.categories)
    return _TRUTHS if dtype.kind == "b" else ()


def _row_numbers(names: list[str], columns: list[Cells]) -> int | None:
    is_numbered = names[:1] == [""] and isinstance(columns[0], np.ndarray) and columns[0].dtype.kind == "i"
    return 0 if is_numbered else None
