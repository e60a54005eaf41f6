from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jitalloc as ja
from tests.formats.common import changes, events

BIG = 2**60 + 1
COLUMNS = {
    "Op": ["alloc", "FREE", "release"],
    "id": [BIG, BIG, None],
    "size": [4096, None, None],
    "stream": [3, None, 3],
    "time": [0.5, 1.5, 2.5],
    "remark": ["a", "b", "c"],
}
TABLES = {
    "dict": dict,
    "pandas": lambda columns: pa.table(columns).to_pandas(integer_object_nulls=True),
    "pandas over Arrow": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "Polars": pl.DataFrame,
    "lazy Polars": pl.LazyFrame,
    "Polars categories": lambda c: pl.DataFrame(c).cast({"Op": pl.Categorical, "size": pl.UInt16}),
    "Arrow table": pa.table,
    "Arrow batch": pa.record_batch,
    "Arrow in pieces": lambda columns: pa.Table.from_batches(pa.table(columns).to_batches(1)),
    "Arrow reader": lambda columns: pa.table(columns).to_reader(),
}


@pytest.mark.parametrize("kind", TABLES)
def test_each_kind_of_table_gives_the_same_trace(kind):
    trace = ja.read_trace(TABLES[kind](COLUMNS))
    assert events(trace) == [("alloc", BIG, 4096), ("free", BIG, 0), ("release", 0, 0)]
    assert trace.stream.tolist() == [3, 0, 3]
    assert "time" not in trace.columns


@pytest.mark.parametrize("kind", TABLES)
def test_a_missing_size_is_refused_with_its_row(kind):
    with pytest.raises(ja.TraceError, match="table, row 0: the size of this allocation is missing"):
        ja.read_trace(TABLES[kind](COLUMNS | {"size": [None, 1, 1]}))


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame({"op": ["alloc", "free"], "id": ["w", "w"], "size": [1024, np.nan]}),
        pd.DataFrame({"op": ["alloc", "free"], "id": [1, 1], "size": ["1 KiB", 0]}).set_index("id"),
        pa.table({"op": [0, 1], "id": [1, 1], "size": [Decimal(1024), None]}),
        np.array(
            [(b"alloc", 1, 1024), (b"free", 1, 0)], [("op", "S5"), ("id", "u1"), ("size", "f4")]
        ),
    ],
)
def test_columns_may_have_any_fitting_type(table):
    assert changes(ja.read_trace(table)) == [1024, -1024]


def test_the_table_is_neither_changed_nor_shared():
    table = {"op": np.array([0, 1], np.uint8), "id": np.array([1, 1]), "size": np.array([8, 8])}
    trace = ja.read_trace(table)
    table["id"][:] = 5
    assert table["size"].tolist() == [8, 8]
    assert events(trace) == [("alloc", 1, 8), ("free", 1, 0)]


@pytest.mark.parametrize(
    ("table", "problem"),
    [
        (pd.DataFrame({"op": ["alloc"], "id": [1]}), "there is no size column"),
        (pd.Series([1, 2]), "not a table"),
        (pa.table({"op": [[1]], "id": [1], "size": [1]}), "row 0: unknown op"),
        (
            {"op": ["alloc"], "id": [1], "size": [[1], [2, 3]], "time": [[1], [2, 3]]},
            "flat sequence",
        ),
    ],
)
def test_a_table_that_is_no_trace_is_refused(table, problem):
    with pytest.raises(ja.TraceError, match=problem):
        ja.read_trace(table)


def test_a_dask_table_is_read_in_the_order_of_its_partitions():
    table = pd.DataFrame({"op": ["alloc", "free"], "id": [7, 7], "size": [4096, 0]})
    trace = ja.read_trace(dd.from_pandas(table, npartitions=2))
    assert events(trace) == [("alloc", 7, 4096), ("free", 7, 0)]
