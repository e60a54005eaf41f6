import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jitalloc as ja
from jitalloc.formats.tables import parquet
from tests.formats.common import refusal


def test_a_tiny_parquet_file_of_very_many_rows_is_refused_but_can_be_streamed(tmp_path):
    rows, path = 8_000_000, tmp_path / "dense.parquet"
    table = pa.table(dict.fromkeys(("op", "id", "size"), np.zeros(rows, np.int8)))
    options = {"row_group_size": rows, "write_statistics": False, "store_schema": False}
    try:
        pq.write_table(table, path, max_rows_per_page=rows, **options)
    except TypeError:  # older versions of PyArrow do not limit a page's rows
        pq.write_table(table, path, **options)
    with pytest.raises(ja.TraceError, match="8,000,000 events pass the limit of 4,000,000 plus"):
        ja.read_trace(path)
    assert len(ja.stream_trace(path)) == rows


def test_a_parquet_value_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "ANY_RATIO_UP_TO", 0)
    table = pa.table({"op": ["alloc"], "id": ["x" * 4_000_000], "size": [1]})
    pq.write_table(table, tmp_path / "long.parquet", compression="zstd", write_statistics=False)
    with pytest.raises(ja.TraceError, match="unpacks to more than the limit of 500 times"):
        ja.read_trace(tmp_path / "long.parquet")


@pytest.mark.parametrize("trace", ["op,id,size\nalloc,1,8\n", "= Start\n+ 0x10 0x8\n"])
def test_a_trace_that_begins_too_late_names_the_limit(trace):
    assert "limits: the first 64 KiB" in refusal("some other output\n" * 4000 + trace)
