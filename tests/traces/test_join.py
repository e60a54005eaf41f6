from dataclasses import replace

import numpy as np
import pytest

import jitalloc as ja
from jitalloc.traces.origin import FAILURE, Origin, Recording
from tests.events import trace_of
from tests.formats.common import changes
from tests.traces.samples import OLD, births, in_chunks, levels, rows_of, sample, uses_of


def test_concat_frees_what_a_trace_leaves_unless_it_is_kept():
    first, second = trace_of("a=1 b=2 -a"), trace_of("b=4 a=8 -b")
    assert levels(first.concat(second)) == [1, 3, 2, 0, 4, 12, 8]
    assert levels(first.concat(second, keep=True)) == [1, 3, 2, 6, 14, 10]


@pytest.mark.parametrize("keep", [False, True])
def test_concat_carries_times_steps_and_references_on(keep):
    first, second = sample(1), sample(2)
    lazy = in_chunks(first, 9).concat(in_chunks(second, 50), keep=keep)
    for made in (first.concat(second, keep=keep), lazy.load()):
        start, names = len(made) - len(second), ("op", "size", "stream", "category", "call")
        assert rows_of(made, names)[start:] == rows_of(second, names)
        assert made["time"][start:].tolist() == list(range(1200, 1400))
        assert made["step"][start:].tolist() == (second["step"] + 4).tolist()
        asked = second["free_requested"]
        assert (made["free_requested"][start:] == np.where(asked < 0, -1, asked + start)).all()
        moved = [(event + start, born + start, w) for event, born, w in second.origin.uses.tolist()]
        assert made.origin.uses.tolist() == first.origin.uses.tolist() + moved
        assert made.origin.framework == "pytorch"
        assert made.origin.recording.settings == {"max_split_size_mb": 64}


def test_tenants_take_turns_until_each_ends():
    one, other = trace_of("a=1 b=2 -a -b c=3"), trace_of("a=10 -a")
    assert levels(one.interleave(other)) == [1, 11, 13, 3, 2, 0, 3]
    assert levels(one.interleave(other, burst=2)) == [1, 3, 13, 3, 2, 0, 3]


def test_tenants_by_time_each_count_from_their_own_start():
    one = trace_of("a=1 -a", time=[500, 530])
    made = one.interleave(trace_of("a=10 b=20 -a", time=[7, 17, 47]), by="time")
    assert (levels(made), made["time"].tolist()) == ([1, 11, 31, 30, 20], [0, 0, 10, 30, 40])


@pytest.mark.parametrize("burst", [1, 16])
def test_each_tenant_keeps_its_events_stacks_delays_and_uses(burst):
    tenants = [sample(1), sample(2, 90), sample(3)]
    tenants[1].origin = replace(tenants[1].origin, stacks=((), *tenants[1].origin.stacks[:0:-1]))
    made = tenants[0].interleave(*tenants[1:], burst=burst)
    streams = [in_chunks(trace, 7 * number + 3) for number, trace in enumerate(tenants)]
    lazy = streams[0].interleave(*streams[1:], burst=burst).load()
    assert rows_of(lazy) == rows_of(made)
    assert lazy["free_requested"].tolist() == made["free_requested"].tolist()
    assert made.origin.recording.start_blocks.tolist() == made.size[: 3 * OLD].tolist()
    assert sorted(uses_of(made)) == sorted(use for trace in tenants for use in uses_of(trace))
    for seed, trace in enumerate(tenants, 1):
        own = np.flatnonzero(made["time"] // 1000 == seed).tolist()
        assert [rows_of(made)[event] for event in own] == rows_of(trace)
        assert [births(made)[event] for event in own] == [
            None if born is None else own[born] for born in births(trace)
        ]
        asked = [-1 if event < 0 else own[event] for event in trace["free_requested"]]
        assert made["free_requested"][own].tolist() == asked


def test_tenants_do_not_share_private_pools():
    trace = trace_of("a=1 b=1", pool=[0, 1])
    pools = trace.interleave(trace)["pool"].tolist()
    assert pools[:3] == [0, 0, 1]
    assert pools[3] > 1


@pytest.mark.parametrize("pool", [2, 2**63 - 1])
def test_traces_that_are_joined_twice_do_not_share_private_pools(pool):
    trace = trace_of("a=1 b=1", pool=[1, pool])
    for made in (trace.interleave(trace).interleave(trace), trace.concat(trace.concat(trace))):
        assert len(set(made["pool"][made.op == 0].tolist()) - {0}) == 6


@pytest.mark.parametrize("by", ["events", "time"])
def test_no_other_tenant_comes_between_the_two_events_of_a_realloc(by):
    def tenant(size):
        columns = {"op": [0, 1, 0, 1], "id": [1] * 4, "size": [size, 0, 2 * size, 0]}
        return ja.read_trace(columns | {"call": [0, 2, 2, 0], "time": [0, 1, 2, 3]})

    one, other = tenant(1), tenant(10)
    streams = [in_chunks(one, n).interleave(in_chunks(other, n), by=by) for n in (1, 2, 3)]
    for made in (one.interleave(other, by=by), *(stream.load() for stream in streams)):
        assert changes(made) == [1, 10, -1, 2, -10, 20, -2, -20]


def test_a_join_counts_the_survived_failures_of_every_trace():
    trace = trace_of("survived=100 fatal=50")
    failures = np.array([(0, -1), (1, -1)], FAILURE)
    trace.origin = Origin(recording=Recording("torch-caching", failures=failures))
    notes = trace.concat(trace, trace).origin.notes
    assert [note[-11:] for note in notes if "survived" in note] == ["0 bytes: 3."]


def test_a_first_stack_that_has_frames_is_kept_by_a_join_and_by_a_stream():
    trace = trace_of("a=8", stack=[0], stacks=[[("a.py", 1, "f")]])
    assert trace.concat(trace).allocations()["source"].to_pylist() == ["a.py:1 in f"] * 2
    assert ja.Stream([trace]).allocations()["source"].to_pylist() == ["a.py:1 in f"]


def test_what_cannot_be_joined_is_refused():
    trace = trace_of("a=1")
    with pytest.raises(ja.ArgumentError, match="not list"):
        trace.concat([trace])
    with pytest.raises(ja.ArgumentError, match="no times"):
        trace.interleave(trace, by="time")
    with pytest.raises(ja.ArgumentError, match="did you mean 'time'"):
        trace.interleave(trace, by="times")
