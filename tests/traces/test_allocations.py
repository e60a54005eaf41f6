import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jitalloc as ja
from jitalloc.traces.columns import CATEGORIES
from tests.events import trace_of
from tests.traces.samples import births, in_chunks, sample


def test_each_block_has_a_row_with_its_lifetime_and_source():
    stacks = [[], [("/job/train.py", 7, "main")]]
    trace = trace_of("a=10 b=20 -a release a=30", stack=[1, 0, 0, 0, 1], stacks=stacks)
    assert trace.allocations().select(range(1, 6)).to_pydict() == {
        "size": [10, 20, 30],
        "event": [0, 1, 4],
        "freed": [2, None, None],
        "lifetime": [2, None, None],
        "source": ["/job/train.py:7 in main", "", "/job/train.py:7 in main"],
    }


def test_the_rows_have_the_traces_other_columns():
    trace = sample(1)
    rows, made = trace.allocations(), trace.op == 0
    assert rows["category"].to_pylist() == [CATEGORIES[code] for code in trace["category"][made]]
    assert set(rows["call"].to_pylist()) == {"malloc", "calloc"}
    for name in ("id", "stream", "time", "step", "address", "alignment", "free_requested"):
        assert rows[name].to_pylist() == trace[name][made].tolist()
    assert in_chunks(trace, 7).allocations() == rows


@pytest.mark.parametrize("event", [0, 1, 77, 200])
def test_live_at_gives_the_blocks_live_after_that_many_events(event):
    trace = sample(2)
    seen = births(trace)[:event]
    live = [born for born in range(event) if seen.count(born) == 1]
    assert trace.allocations(live_at=event)["event"].to_pylist() == live


def test_a_trace_that_is_given_no_stacks_has_empty_sources():
    assert trace_of("a=8", stacks=[]).allocations()["source"].to_pylist() == [""]


def test_an_empty_trace_has_no_rows():
    assert len(ja.Trace([], [], []).allocations()) == 0


@pytest.mark.parametrize("convert", [pa.table, pl.DataFrame, pd.DataFrame])
def test_a_trace_goes_to_a_table_and_back(convert):
    trace = sample(3)
    for given in (trace, in_chunks(trace, 64)):
        table = convert(given)
        assert table.shape == (len(trace), len(trace.columns))
        back = ja.read_trace(table)
        for name in ("op", "id", "size", "stream", "time", "free_requested"):
            assert back[name].tolist() == trace[name].tolist()


@pytest.mark.parametrize("convert", [pa.table, pl.DataFrame, pd.DataFrame])
def test_an_empty_trace_gives_an_empty_table(convert):
    assert len(convert(ja.Trace([], [], []))) == 0
