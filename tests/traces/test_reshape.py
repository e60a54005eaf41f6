import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import jitalloc as ja
from jitalloc.traces.origin import FAILURE, Origin, Recording
from tests.events import trace_of
from tests.traces.samples import OLD, births, in_chunks, levels, rows_of, sample, uses_of


def either(trace, transform):
    """A transform's result on the trace, and on streams of it."""
    yield transform(trace)
    for length in (1, 37):
        stream = transform(in_chunks(trace, length))
        assert type(stream) is not ja.Trace
        yield stream.load()


def assert_keeps(made, trace, kept, uses=None):
    """`made` has exactly those events of `trace`, with all that refers to them renumbered."""
    assert rows_of(made) == [rows_of(trace)[event] for event in kept]
    assert [born if born is None else kept[born] for born in births(made)] == [
        births(trace)[event] for event in kept
    ]
    asked = trace["free_requested"][kept]
    assert made["free_requested"].tolist() == [
        -1 if before == -1 else sum(event < before for event in kept) for before in asked
    ]
    assert made.origin.uses.tolist() == [
        (sum(other < event for other in kept), kept.index(born), written)
        for event, born, written in trace.origin.uses.tolist()
        if born in kept and (uses is None or event in uses)
    ]
    assert len(uses_of(made)) == len(made.origin.uses)
    assert ja.simulate(made, "tlsf").peak_requested == max(levels(made), default=0)


@pytest.mark.parametrize(("start", "stop"), [(0, 200), (2, 4), (74, 150), (111, 111), (190, 999)])
def test_a_window_starts_with_the_blocks_live_at_the_cut(start, stop):
    trace = sample(start)
    carried = [born for born in range(start) if births(trace)[:start].count(born) == 1]
    inside = list(range(start, min(stop, len(trace))))
    for window in either(trace, lambda given: given[start:stop]):
        assert_keeps(window, trace, carried + inside, uses=inside)
        assert levels(window)[len(carried) :] == levels(trace)[start:stop]
        assert window["step"].tolist() == [-1] * len(carried) + trace["step"][inside].tolist()
        old = len(carried) + sum(event < OLD for event in inside)
        assert window.origin.recording.start_blocks.tolist() == window.size[:old].tolist()


def test_a_window_counts_from_the_end_where_the_length_is_known():
    trace = sample(1)
    assert rows_of(trace[-50:-10]) == rows_of(trace[150:190])
    with pytest.raises(ja.ArgumentError, match="length is not known"):
        ja.Stream([trace])[-5:]


@pytest.mark.parametrize("key", [3, slice(0, 9, 2), slice(0.5, None)])
def test_a_window_needs_a_plain_slice(key):
    with pytest.raises(ja.ArgumentError, match="window"):
        sample(1)[key]


def test_a_window_of_a_stream_reads_nothing_early_and_nothing_past_its_end():
    read = []

    def chunks():
        while True:
            read.append(1)
            yield {"op": [0, 0, 1], "id": [len(read), 0, 0], "size": [8, 8, 0]}

    window = ja.Stream(chunks)[7:12].rescale(2)
    assert (repr(window), read) == ("<Stream from stream>", [])
    assert (levels(window.load()), len(read)) == ([16, 32, 48, 64, 48, 64, 80, 64], 4)


def test_a_reshaped_trace_keeps_the_allocator_but_not_its_addresses(tmp_path):
    trace = sample(1)[50:].without(category="gradient").rescale(2)
    trace.write(tmp_path / "reshaped.parquet")
    for each in (trace, ja.read_trace(tmp_path / "reshaped.parquet")):
        result = ja.simulate(each)
        assert result.policy == ja.policy("torch-caching", max_split_size_mb=64)
        assert result.start == "fresh"
        assert sum("addresses" in note for note in result.notes) == 1
        assert "address" not in each.columns
        assert (each.origin.framework, each.origin.device) == ("pytorch", "cuda:0")


@pytest.mark.parametrize(
    ("choice", "stacks", "categories"),
    [
        ({"source": "optimizer.py:74"}, [1], range(6)),
        ({"source": "optimizer.py"}, [1, 2], range(6)),
        ({"source": ["/job/model.py:9 in forward", "my_optimizer.py"]}, [3, 4], range(6)),
        ({"category": "gradient"}, range(5), [2]),
        ({"category": ["parameter", "gradient"], "source": "step"}, [1, 2, 3], [1, 2]),
    ],
)
def test_without_drops_the_chosen_blocks_and_their_frees(choice, stacks, categories):
    trace = sample(4)
    chosen = np.isin(trace["stack"], stacks) & np.isin(trace["category"], categories)
    kept = [event for event, born in enumerate(births(trace)) if born is None or not chosen[born]]
    assert len(kept) < len(trace)
    for made in either(trace, lambda given: given.without(**choice)):
        assert_keeps(made, trace, kept)
        assert made["step"].tolist() == trace["step"][kept].tolist()
        assert len(made.origin.recording.start_blocks) == sum(event < OLD for event in kept)


def test_a_mask_chooses_rows_of_allocations_and_a_null_chooses_none():
    trace = trace_of("a=1 b=2 -b c=4 -a")
    brief = pc.less(trace.allocations()["lifetime"], 2)
    nullable = [pd.Series(brief.to_pylist(), dtype=kind) for kind in ("boolean", "bool[pyarrow]")]
    nullable += [pl.Series(brief.to_pylist()), brief.combine_chunks()]
    for mask in (brief, [False, True, False], brief.to_pandas().eq(True), *nullable):
        for made in either(trace, lambda given, mask=mask: given.without(mask)):
            assert levels(made) == [1, 5, 4]


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({}, "say what to leave out"),
        ({"mask": [True]}, "1 values, but the trace has 1.. allocations"),
        ({"mask": [True] * 200}, "200 values"),
        ({"mask": [1, 5]}, "true or false"),
        ({"mask": pa.array([1, 5])}, "true or false"),
        ({"mask": pa.chunked_array([["model.py"]])}, "true or false"),
        ({"mask": [[True], [True, False]]}, "true or false"),
        ({"mask": "model.py"}, "use source="),
        ({"source": "optimizer.py:7"}, "no block .* include .*optimizer.py:74 in step"),
        ({"source": ""}, "a source is text"),
        ({"category": "gradients"}, "did you mean 'gradient'"),
    ],
)
def test_a_choice_that_cannot_be_meant_is_refused(choice, message):
    with pytest.raises(ja.ArgumentError, match=message):
        sample(1).without(**choice)


def test_rescale_multiplies_the_chosen_sizes():
    trace = sample(5)
    expected = np.where(trace["category"] == 4, trace.size // 2, trace.size).tolist()
    for made in either(trace, lambda given: given.rescale(0.5, category="activation")):
        assert made.size.tolist() == expected
        assert made.origin.uses.tolist() == trace.origin.uses.tolist()
        assert made["free_requested"].tolist() == trace["free_requested"].tolist()
        assert made.origin.recording.start_blocks.tolist() == expected[:OLD]


def test_rescale_keeps_a_block_a_block_and_within_the_limit():
    assert trace_of("a=1 b=0 c=1000").rescale(0.01).size.tolist() == [1, 0, 10]
    with pytest.raises(ja.ArgumentError, match="event 1 would be larger"):
        trace_of("a=1 b=2").rescale(2**50)
    for factor in (0, -1, float("nan"), None):
        with pytest.raises(ja.ArgumentError, match="factor"):
            trace_of("a=1").rescale(factor)


def test_a_reshaped_workload_can_be_sent_to_a_worker():
    stream = ja.workloads.steady(500, live=20)[100:].rescale(3)
    assert rows_of(pickle.loads(pickle.dumps(stream)).load()) == rows_of(stream.load())


def test_a_transform_of_an_iterator_can_be_read_only_once():
    assert not ja.Stream(iter([sample(1)]))[:5].repeatable


def test_a_recordings_inferred_categories_choose_blocks_and_survive(shared):
    trace = ja.read_trace(shared / "recordings" / "medium-training-ctx128-fp32.pickle.gz")
    rows = trace.allocations()
    others = rows.filter(pc.field("category") != "gradient")
    assert sum(rows["size"].to_pylist()) - sum(others["size"].to_pylist()) == 4 * 423_183_360
    made = trace.without(category="gradient")
    assert made.allocations().select(["size", "category"]) == others.select(["size", "category"])
    assert rows_of(in_chunks(trace, 999).without(category="gradient").load(), ["size"]) == rows_of(
        made, ["size"]
    )


def test_a_request_that_failed_in_the_recording_is_not_carried_as_a_block():
    trace = trace_of("a=1 survived=100 b=2 -a fatal=50")
    failures = np.array([(1, -1), (4, -1)], FAILURE)
    trace.origin = Origin(recording=Recording("torch-caching", failures=failures))
    assert trace.allocations()["failed"].to_pylist() == [False, True, False, True]
    assert trace.allocations(live_at=3)["size"].to_pylist() == [1, 2]
    assert levels(trace[3:]) == [1, 3, 2, 52]
    assert levels(trace.rescale(2)) == [2, 2, 6, 4, 104]
    assert trace.summary().peak == 52


def test_a_window_reads_past_a_length_that_was_stated_too_short():
    trace = ja.workloads.steady(100, live=5).load()
    assert np.array_equal(ja.Stream([trace], events=50)[10:].load().size, trace[10:].size)
