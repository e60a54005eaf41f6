import json
import tracemalloc

import numpy as np
import pytest

import jitalloc as ja
from tests.events import MiB, trace_of


def test_a_result_has_the_figures_that_the_rules_give():
    policy = ja.policy("paddle-buddy", max_chunk_size=8192)
    result = ja.simulate(trace_of("a=100 b=9000 -b c=5000 d=5000 -d -c release"), policy, 20480)
    assert (result.peak_requested, result.peak_allocated) == (9100, 16384)
    assert (result.peak_reserved, result.failures, result.failure_count) == (20480, [4], 1)
    assert (result.system_allocations, result.system_frees, result.system_calls) == (3, 2, 5)
    assert result.internal_fragmentation == pytest.approx(1 - 9100 / 16384)
    assert result.external_fragmentation == pytest.approx(0.2)
    assert (result.start, result.match, result.placements) == ("fresh", None, None)
    assert json.loads(json.dumps(result.to_dict()))["peak_reserved"] == 20480
    assert "peak reserved   20 KiB" in str(result)
    assert "<table>" in result._repr_html_()


def test_an_empty_trace_and_a_request_of_no_bytes_are_valid():
    for trace in (ja.Trace([], [], []), trace_of("a=0 -a a=0")):
        result = ja.simulate(trace, record=True)
        assert (result.peak_reserved, result.failures) == (0, [])
        assert len(result.placements["offset"]) == len(result.timeline["event"]) == len(trace)
        assert result.explain().reserved == 0


def test_only_the_first_failures_are_listed_but_all_are_counted():
    result = ja.simulate(ja.workloads.steady(400_000), capacity=0)
    assert (len(result.failures), result.failure_count) == (100_000, 200_500)


@pytest.mark.parametrize("events", [1, 4095, 4096, 4097, 300_001])
def test_the_timeline_is_bounded_and_each_point_is_the_peak_of_its_events(events):
    trace = ja.workloads.training(events).load()
    result = ja.simulate(trace, "paddle-auto-growth free_idle_chunk:True", record=True)
    held, requested = {}, [0]
    for id, size in zip(trace.id.tolist(), trace.size.tolist(), strict=True):
        requested.append(requested[-1] + size - held.get(id, 0))
        held[id] = size
    starts = result.timeline["event"]
    assert len(starts) <= 4096
    for name, after in (("requested", requested[1:]), ("reserved", result.placements["reserved"])):
        levels = np.maximum([0, *after[:-1]], after)  # from before each event to after it
        assert np.array_equal(result.timeline[name], np.maximum.reduceat(levels, starts))
    assert result.peak_requested == max(requested)


def test_chunks_of_any_kind_give_the_result_of_the_whole_trace():
    whole = ja.workloads.steady(9000, live=50).load()
    columns = {"op": whole.op, "id": whole.id, "size": whole.size, "stream": np.arange(9000) // 999}
    chunks = [{k: v[at : at + 700] for k, v in columns.items()} for at in range(0, 9000, 700)]
    expected = ja.simulate(ja.Trace(**columns), "torch-caching", "100MiB").to_dict()
    assert expected["failure_count"]
    for stream in (chunks, iter(chunks), ja.Stream(lambda: iter(chunks))):
        assert ja.simulate(stream, "torch-caching", "100MiB").to_dict() == expected


@pytest.mark.parametrize("answer", [ja.explain, ja.min_capacity, ja.tune, ja.sweep, ja.compare])
def test_answers_that_replay_again_refuse_a_stream_that_cannot(answer):
    with pytest.raises(ja.ArgumentError, match="a stream that can be read again"):
        answer(iter(ja.workloads.steady(100)))


def test_memory_does_not_grow_with_events():
    def peak(events):
        tracemalloc.start()
        ja.simulate(ja.workloads.training(events))
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    peak(10)
    # Up to half a million events wait for the replay, as the threads' timing has it.
    assert peak(20_000_000)[0] < peak(1_000_000)[0] + 8 * MiB


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"start": "fesh"}, "did you mean 'fresh'"),
        ({"start": "recorded"}, "does not record what an allocator did"),
        ({"capacity": -1}, "capacity must be"),
        ({"trace": 7}, "a trace is"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ja.ArgumentError, match=message):
        ja.simulate(**{"trace": trace_of("a=1")} | arguments)


def test_a_function_that_returns_one_spent_iterator_is_found_out():
    chunks = iter(ja.workloads.steady(100))
    with pytest.raises(ja.ArgumentError, match="empty when read again"):
        ja.min_capacity(ja.Stream(lambda: chunks))
