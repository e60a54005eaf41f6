import pickle
from fractions import Fraction

import numpy as np
import pytest
from numba import cloudpickle, njit

import jitalloc as ja
from jitalloc.replay.measures import Measures
from tests.events import trace_of

CHURN = ja.workloads.steady(3000, live=60, sizes=(1, 9000)).load()
FIT = "sequential-fit"


@njit
def keep_events(heap, state, event):
    row = state.rows[event.number]
    row[0], row[1], row[2] = event.is_alloc, event.is_free, event.size
    row[3], row[4] = heap.size[event.block], heap.requested
    state.half += event.size / 2


KEEPER = ja.Observer(keep_events, {"rows": np.zeros((7, 5), int), "half": 0.0})


def one_shot(trace):
    return ja.Stream(iter([trace]))


def test_the_means_are_of_the_level_after_each_event():
    result = ja.simulate(
        trace_of("a=1000 b=5000 -a release -b"), "paddle-buddy max_chunk_size:1MiB"
    )
    assert result.means == {
        "requested": (1000 + 6000 + 5000 + 5000 + 0) / 5,
        "allocated": (4096 + 12288 + 8192 + 8192 + 0) / 5,
        "reserved": 2**20,
    }


def test_the_means_stay_exact_where_the_timeline_is_thinned_and_a_sum_passes_a_word():
    trace = ja.workloads.steady(50_000, live=8, sizes=(2**40, 2**48)).load()
    result = ja.simulate(trace, FIT, record=True)
    total = sum(result.placements["reserved"].tolist())
    assert total > 2**63
    assert result.means["reserved"] == float(Fraction(total, len(trace)))
    assert result.means["requested"] < result.timeline["requested"].mean()


def test_a_trace_with_no_events_has_means_of_zero_and_empty_series():
    result = ja.simulate(ja.Trace([], [], []))
    assert set(result.means.values()) == {0}
    assert [len(column) for column in result.free_blocks.values()] == [0] * 4


def test_a_stream_that_can_be_read_once_is_measured_only_on_request():
    measured = ja.simulate(one_shot(CHURN), FIT, measure="means")
    assert measured.means == ja.simulate(CHURN, FIT).means
    with pytest.raises(ja.ArgumentError, match="measure='free_blocks'"):
        _ = measured.free_blocks


def test_the_series_of_free_blocks_follow_the_block_table():
    series, allocator, live = ja.simulate(CHURN, FIT).free_blocks, ja.Allocator(FIT), {}
    expected = []
    for event, (op, id, size) in enumerate(zip(CHURN.op, CHURN.id, CHURN.size, strict=True)):
        live[id] = allocator.free(live[id]) if op else allocator.allocate(int(size))
        table = allocator.blocks()
        free = table["size"][table["state"] == "free"]
        expected.append((event, len(free), free.max(initial=0), len(table["size"]) - len(free)))
    columns = [series[name] for name in ("event", "count", "largest", "used")]
    assert list(zip(*columns, strict=True)) == expected


@pytest.mark.parametrize("given", [lambda trace: trace, one_shot], ids=["trace", "stream"])
def test_a_long_series_is_thinned_to_an_odd_stride(given):
    trace = ja.workloads.steady(40_000, live=50).load()
    series = ja.simulate(given(trace), FIT, measure="free_blocks").free_blocks
    (stride,) = set(np.diff(series["event"]))
    assert stride % 2 == 1
    assert 4096 // 3 <= len(series["event"]) == -(-len(trace) // stride) <= 4096
    assert (series["used"] == np.cumsum(np.where(trace.op, -1, 1))[series["event"]]).all()


@pytest.mark.parametrize(("policy", "block"), [("paddle-buddy", 4096), (FIT, 101)])
def test_an_observer_sees_each_event_of_any_policy_and_starts_afresh(policy, block):
    trace = trace_of("a=101 b=1e12 -b z=0 -a release")
    result = ja.simulate(trace, policy, "1GiB", measure=["means", KEEPER])
    assert result.observed["half"] == (101 + 10**12 + 101) / 2
    assert result.observed["rows"].tolist() == [
        [1, 0, 101, block, 101],
        [1, 0, 10**12, 0, 101],
        [0, 1, 0, 0, 101],
        [1, 0, 0, 0, 101],
        [0, 1, 101, 0, 0],
        *[[0] * 5] * 2,
    ]


def test_measuring_changes_no_figure():
    plain, measured = (ja.simulate(CHURN, measure=m) for m in (None, ["means", "free_blocks"]))
    assert plain.to_dict() | {"means": plain.means} == measured.to_dict()
    assert all((plain.timeline[name] == measured.timeline[name]).all() for name in plain.timeline)


def test_an_observer_that_leaves_its_array_is_stopped_and_named():
    with pytest.raises(IndexError, match="policy paddle-buddy, an observer of event 7 "):
        ja.simulate(CHURN, measure=KEEPER)


def test_measures_travel_to_a_worker_and_become_columns():
    measures = Measures([KEEPER, "free_blocks", "means"])
    sent = pickle.loads(cloudpickle.dumps(measures))
    assert sent.digest == measures.digest != Measures([KEEPER, "means"]).digest
    result = ja.simulate(trace_of("a=4 b=2 -a"), FIT, measure=[KEEPER, "free_blocks", "means"])
    columns = sent.columns(result.measured)
    assert columns.pop("observed_rows")[2] == [0, 1, 4, 0, 2]
    assert columns == {
        "mean_requested": 4,
        "mean_allocated": 4,
        "mean_reserved": 16 / 3,
        "mean_free_blocks": 1 / 3,
        "mean_used_blocks": 4 / 3,
        "mean_largest_free": 4 / 3,
        "observed_half": 5,
    }


@pytest.mark.parametrize(
    ("measure", "message"),
    [
        (lambda: "mean", "did you mean 'means'"),
        (lambda: keep_events, "a name or a jitalloc.Observer"),
        (lambda: [KEEPER, KEEPER], "two observers have a field called 'rows'"),
        (lambda: ja.Observer(keep_events.py_func, {}), "@njit function"),
        (lambda: ja.Observer(keep_events, {"rows": "many"}), "unlike 'rows'"),
        (lambda: ja.Observer(keep_events, {"rows": [[1], [1, 2]]}), "unlike 'rows'"),
        (lambda: ja.Observer(keep_events, {"half": 2**63}), "64 bits.*unlike 'half'"),
        (lambda: ja.Observer(keep_events, {"a half": 0}), "identifier, unlike 'a half'"),
        (lambda: ja.Observer(keep_events, {"half": 0}), "keep_events does not compile.*rows"),
    ],
)
def test_a_bad_measure_says_what_is_wrong(measure, message):
    with pytest.raises(ja.ArgumentError, match=message):
        ja.simulate(CHURN, measure=measure())
