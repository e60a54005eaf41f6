"""Tables in memory: dicts of columns, NumPy records, and pandas, Polars and Arrow tables."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jitalloc.errors import TraceError
from jitalloc.traces.column_names import EVENT, REPLAYED, find_columns, problem_with

_KEPT_IF_WHOLE = ("time", "address")
"""Columns with these names may hold dates or labels; they are then left out."""


def is_table(data: Any) -> bool:
    if isinstance(data, np.ndarray):
        return bool(data.dtype.names)
    marks = ("__arrow_c_stream__", "iloc", "collect_schema")
    return isinstance(data, Mapping) or any(hasattr(type(data), mark) for mark in marks)


def choose_columns(header: list[Any], source: str) -> dict[str, int]:
    """The position of each column of a trace. Raises `TraceError` if one is missing or repeated."""
    found = find_columns(header, REPLAYED + _KEPT_IF_WHOLE)
    if problem := problem_with(found, EVENT):
        raise TraceError(f"{source}: {problem}")
    return {name: positions[0] for name, positions in found.items()}


def columns_of(table: Any, source: str) -> dict[str, Any]:
    """The columns of a trace, as `assemble` takes them. Other columns are left out."""
    if isinstance(table, np.ndarray):
        table = {name: table[name] for name in table.dtype.names or ()}
    if isinstance(table, Mapping):
        values = list(table.values())
        columns = {name: values[at] for name, at in choose_columns(list(table), source).items()}
    else:
        from jitalloc.traces.arrow import numpy_columns

        columns = numpy_columns(_arrow_columns(table, source))
    return {
        name: column
        for name, column in columns.items()
        if name not in _KEPT_IF_WHOLE or _is_whole(column)
    }


def _is_whole(column: Any) -> bool:
    try:
        return np.asarray(column).dtype.kind in "iu"
    except ValueError:
        return False


def _arrow_columns(table: Any, source: str) -> dict[str, Any]:
    import pyarrow as pa

    if hasattr(type(table), "__dask_graph__"):
        table = table.compute()
    if hasattr(type(table), "collect_schema"):  # Polars, whose other columns Arrow may not know
        header = table.collect_schema().names()
        chosen = [header[at] for at in choose_columns(header, source).values()]
        table = table.lazy().select(chosen).collect().to_arrow()
    if hasattr(type(table), "iloc") and table.ndim == 2:
        if any(name is not None and name not in table.columns for name in table.index.names):
            table = table.reset_index(allow_duplicates=True)
        positions = choose_columns(list(table.columns), source)
        return {name: _from_pandas(table.iloc[:, at]) for name, at in positions.items()}
    if not isinstance(table, pa.Table | pa.RecordBatch):
        try:
            table = pa.RecordBatchReader.from_stream(table).read_all()
        except (pa.ArrowException, TypeError):
            raise TraceError(f"{source}: a {type(table).__name__} is not a table") from None
    positions = choose_columns(table.schema.names, source)
    return {name: table.column(at) for name, at in positions.items()}


def _from_pandas(series: Any) -> Any:
    import pyarrow as pa

    try:
        return pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError, UnicodeError):  # mixed types
        return series.to_numpy(object, na_value=None)
