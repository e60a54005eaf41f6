"""Closed loops and sweeps of many short runs."""

import timeit

import numpy as np
import pytest

import jitalloc as ja
from bench.timing import best_of
from jitalloc.policies import BUILT_IN_NAMES
from tests.conftest import absent

CALLS = 500


@pytest.mark.parametrize("policy", BUILT_IN_NAMES)
def test_a_failing_try_allocate(benchmark, report, policy):
    heap = ja.Allocator(policy, "1GiB")
    handles = [heap.allocate(1000 * size) for size in range(1, 500)]
    for handle in handles[::2]:
        heap.free(handle)
    assert benchmark(heap.try_allocate, 2**31) is None

    def seconds(size):
        got, names = [], {"heap": heap, "size": size}
        took = timeit.timeit(
            "got.append(heap.try_allocate(size))", number=CALLS, globals=names | {"got": got}
        )
        assert all(got) or size == 2**31
        for handle in filter(None, got):
            heap.free(handle)
        return took / CALLS

    ours, peer = np.min([[seconds(2**31), seconds(4096)] for _ in range(100)], axis=0)
    report(f"a failing try_allocate, {policy}", ours=ours, peer=peer, peer_name="a success")


@pytest.fixture(scope="module")
def cluster():
    try:
        from dask.distributed import Client
    except ImportError:
        absent("Dask is not installed")
    with Client(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as made:
        yield made


@pytest.mark.parametrize(("seeds", "policies"), [(500, ["bfc"]), (250, ["bfc", "tlsf"])])
def test_500_short_runs_on_dask(benchmark, report, cluster, seeds, policies):
    def sweep(**how):
        return ja.sweep(ja.workloads.steady(10_000, live=100), policies, seeds=seeds, **how)

    table = benchmark.pedantic(sweep, kwargs={"executor": cluster}, rounds=1)
    assert table["error"].null_count == 500
    calls = lambda: sweep(executor=cluster), lambda: sweep(workers=2)
    ours, peer = np.min([[best_of(call, 1) for call in calls] for _ in range(3)], axis=0)
    what = f"500 short runs of {seeds} workloads on a local Dask cluster of two"
    report(what, ours=ours, peer=peer, peer_name="two threads")
