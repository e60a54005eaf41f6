"""Runs that share a heap give the figures of runs that have their own."""

import pytest
from numba import njit

import jitalloc as ja
from jitalloc import kit
from jitalloc.answers.sweep import COUNTS, SHARES, jobs
from jitalloc.policies import BUILT_IN_NAMES
from jitalloc.policies.registry import MODELS
from jitalloc.replay import run
from tests import h200
from tests.events import MiB, trace_of

FIGURES = (set(COUNTS) | set(SHARES) | {"bytes_moved"}) - {"lower_bound", "first_failure"}


@pytest.fixture
def only_batches(monkeypatch):
    monkeypatch.setattr(jobs, "run_job", lambda shared, job: {"error": "it ran alone"})


def assert_as_alone(trace, table):
    for row in table.to_pylist():
        policy = f"{row['policy']} {row['settings']}"
        alone = ja.simulate(trace, policy, row["capacity"], start="fresh")
        assert row["error"] is None
        assert {name: row[name] for name in FIGURES} == {n: getattr(alone, n) for n in FIGURES}
        assert row["first_failure"] == min(alone.failures, default=None)
        assert row["lower_bound"] == trace.summary().peak


@pytest.mark.parametrize("name", BUILT_IN_NAMES)
def test_no_run_sees_what_an_earlier_one_left(name, only_batches, monkeypatch):
    """The tables grow in the middle of the batch, and each run takes several slices."""
    monkeypatch.setattr(run, "_FIRST_PLAIN_SLICE", 700)
    monkeypatch.setattr(run, "_LONGEST_SLICE", 700)
    threads = [ja.workloads.steady(2000, n, live=400, sizes=(8, 8 * MiB)) for n in range(3)]
    loaded = threads[0].interleave(*threads[1:]).load()
    trace = ja.Trace(loaded.op, loaded.id, loaded.size, stream=loaded.id % 3)
    capacities = [0, "30%", None, "101%", "150%", "5%", "300%", "90%"]
    table = ja.sweep(trace, name, [*capacities, *range(1, 9)], workers=1)
    assert_as_alone(trace, table)
    assert len(set(table["failure_count"].to_pylist())) >= 3


@pytest.mark.parametrize("name", BUILT_IN_NAMES)
def test_no_trace_sees_what_an_earlier_one_left(name, only_batches):
    """They differ in their live blocks, their streams and their columns."""
    traces = {}
    for n in range(24):
        made = ja.workloads.steady(900, n, live=(300, 5, 40)[n % 3], sizes=(8, 8 * MiB)).load()
        streams = (made.id % (n % 5 + 1) + 1) * (n % 2) * 7
        alignment = (made.size > 0) * 4096 * (n % 4 == 3)
        traces[str(n)] = ja.Trace(made.op, made.id, made.size, streams, alignment=alignment)
    table = ja.sweep(traces, name, [None, "105%"], workers=1)
    for number, trace in enumerate(traces.values()):
        assert_as_alone(trace, table.slice(2 * number, 2))


def test_settings_that_need_another_heap_or_order_of_addresses_get_it(shared):
    trace = h200.snapshot(shared, "unet_prefetching")
    settings = {
        "expandable_segments": [False, True],
        "version": ["2.11", "2.12", "2.14"],
        "align": [None, 4096],
        "max_split_size_mb": [None, 32],
    }
    table = ja.sweep(trace, "torch-caching", [None, "110%"], settings=settings, workers=1)
    assert_as_alone(trace, table)
    assert len(set(table["seconds"].to_pylist())) < len(table) / 2


@njit
def refuse_a_unit(heap, settings, size, lane):
    if settings.unit == 3:
        raise ValueError("not three")
    block = kit.get_segment(heap, 0, size * settings.unit)
    return kit.take(heap, 0, block, size) if block else kit.NONE


def test_an_error_in_a_batch_costs_only_its_own_row(monkeypatch):
    monkeypatch.setitem(MODELS, "picky", None)
    ja.register_policy("picky", refuse_a_unit, settings={"unit": 1})
    table = ja.sweep(trace_of("a=10"), "picky", settings={"unit": range(1, 21)}, workers=1)
    assert table["peak_reserved"].to_pylist() == [10, 20, None, *range(40, 201, 10)]
    assert table["error"][2].as_py() == (
        "ValueError: policy picky unit:3, event 0 (an allocation of 10 bytes): not three"
    )
