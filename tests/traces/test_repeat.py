import numpy as np
import pytest

import jitalloc as ja
from jitalloc.traces.reshape import repeat
from tests.events import trace_of
from tests.traces.samples import OLD, births, in_chunks, levels, rows_of, sample, uses_of


def test_a_trace_that_frees_everything_is_repeated_as_it_is():
    trace = trace_of("a=1 b=2@3 -a release c=4 -c -b")
    stream = trace.repeat(3)
    assert len(stream) == 21
    assert rows_of(stream.load()) == 3 * rows_of(trace)


def test_a_survivor_takes_the_place_of_an_equal_starting_block():
    step = trace_of("weights=100 state=8 x=1 -x new=8 -state")
    stream = step.repeat(2)
    assert levels(stream.load()) == [100, 108, 109, 108, 116, 108, 109, 108, 116, 108]
    assert births(stream.load())[-1] == 4


def test_other_survivors_are_freed_unless_they_are_kept():
    step = trace_of("x=1 -x leak=8")
    assert levels(step.repeat(3).load()) == [1, 0, 8, 0, 1, 0, 8, 0, 1, 0, 8]
    assert levels(step.repeat(3, keep=True).load()) == [1, 0, 8, 9, 8, 16, 17, 16, 24]
    assert "leaves 8 B of new blocks" in step.repeat(3).origin.notes[0]


@pytest.mark.parametrize("seed", range(4))
def test_each_repetition_has_the_traces_live_data_and_columns(seed, monkeypatch):
    monkeypatch.setattr(repeat, "_CHUNK", 400)
    trace = sample(seed)[50:]
    old = len(trace.origin.recording.start_blocks)
    stream = in_chunks(trace, 40).repeat(6)
    made, names = stream.load(), ("op", "size", "stream", "category", "call", "alignment")
    period = len(trace.repeat(2)) - len(trace)
    assert len(made) == len(stream) == len(trace) + 5 * period
    for number in range(6):
        rows = slice(old + number * period, len(trace) + number * period)
        assert levels(made)[rows] == levels(trace)[old:]
        assert rows_of(made, names)[rows] == rows_of(trace, names)[old:]
        assert (made["step"][rows] == trace["step"][old:] + 3 * number).all()
    assert (np.diff(made["time"]) >= 0).all()
    assert len(uses_of(made)) == 6 * len(trace.origin.uses)
    blocks = made.allocations().to_pylist()
    delayed = [block for block in blocks if block["free_requested"] != -1]
    assert len(delayed) >= 6 * (trace["free_requested"][old:] != -1).sum() > 0
    assert all(b["event"] < b["free_requested"] <= (b["freed"] or len(made)) for b in delayed)


def test_a_long_repetition_is_lazy_and_says_that_it_has_no_uses():
    stream = sample(1).repeat(10**9)
    assert len(stream[:1000].load()) == 1000
    assert len(stream.origin.recording.start_blocks) == OLD
    assert "uses of its blocks are left out" in stream.origin.notes[-1]


@pytest.mark.parametrize("trace", [ja.Trace([], [], []), trace_of("a=1 b=2")])
def test_a_trace_of_only_starting_blocks_has_nothing_to_repeat(trace):
    assert len(trace.repeat(5).load()) == len(trace.repeat(5)) == len(trace)


@pytest.mark.parametrize("count", [0, -1, 1.5, None])
def test_the_count_is_a_whole_number_from_one(count):
    with pytest.raises(ja.ArgumentError, match="count"):
        trace_of("a=1").repeat(count)
