import pickle

import numpy as np
import pytest

import jitalloc as ja
from jitalloc import workloads

MAKERS = [workloads.training, workloads.steady, workloads.ties, workloads.serving]
MAKERS += [lambda events, seed: workloads.crowded(events, seed, live=140_000)]
MAKERS += [
    lambda events, seed: workloads.synthetic(events, size=[1, "4KiB"], lifetime=[1, 90], seed=seed)
]


@pytest.mark.parametrize("make", MAKERS)
def test_a_workload_is_a_valid_trace_that_its_seed_decides(make):
    stream = make(300_001, 1)
    trace = stream.load()
    assert len(ja.Trace(trace.op, trace.id, trace.size)) == 300_001  # which refuses unpaired events
    assert max(map(len, stream)) < 200_000
    assert np.array_equal(pickle.loads(pickle.dumps(stream)).load().size, trace.size)
    assert np.array_equal(make(999, 1).load().size, trace.size[:999])
    assert not np.array_equal(make(300_001, 2).load().size, trace.size)
    assert ja.simulate(stream).to_dict() == ja.simulate(trace).to_dict()


def live_blocks(trace):
    return np.cumsum(np.where(trace.op == 0, 1, -1))


def test_each_workload_has_the_shape_that_it_claims():
    assert live_blocks(workloads.crowded(600_000).load()).max() == 500_000
    assert len(np.unique(workloads.ties(50_000).load().size)) == 8 + 1
    steady = workloads.steady(50_000).load()
    assert 256 <= steady.size[steady.op == 0].min() < steady.size.max() <= 2**24
    training = workloads.training(100_000).load()
    assert len(np.unique(training.size)) > 100
    assert live_blocks(training)[-2000:].min() == 3 * 24 * 8  # weights and Adam's moments
    serving = workloads.serving(9, requests=1, layers=1, token_bytes=10, prompt=(5, 5)).load()
    assert serving.size.tolist() == [200, 50, 0, 40, 60, 0, 0, 40, 70]


def test_a_lifetime_counts_allocations():
    sizes = lambda rng, count: np.full(count, 9.5)  # noqa: E731
    trace = workloads.synthetic(200_000, size=sizes, lifetime=3).load()
    assert trace.op[:7].tolist() == [0, 0, 0, 1, 0, 1, 0]
    assert (live_blocks(trace).max(), trace.size.max()) == (3, 10)


def test_a_billion_events_cost_nothing_until_they_are_read():
    assert len(workloads.training(events=10**9)) == 10**9
    assert ja.simulate(workloads.training(0)).events == 0


@pytest.mark.parametrize(
    "make",
    [
        lambda: workloads.training(-1),
        lambda: workloads.training(10, seed="x"),
        lambda: workloads.training(sequence=(9, 2)),
        lambda: workloads.training(sequence=(1, (2, 3))),
        lambda: workloads.steady(live=0),
        lambda: workloads.steady(sizes=5),
        lambda: workloads.synthetic(size=-5, lifetime=1),
        lambda: workloads.synthetic(size=[], lifetime=1),
        lambda: workloads.synthetic(size=1, lifetime=float("nan")),
        lambda: workloads.synthetic(size=lambda rng, count: 7, lifetime=1),
    ],
)
def test_bad_arguments_are_refused_at_once(make):
    with pytest.raises(ja.ArgumentError):
        make()


def test_with_seed_gives_the_workload_of_that_seed():
    first, other = (ja.workloads.steady(100, seed, live=9) for seed in (1, 2))
    before = first.load().size.tolist()
    assert first.with_seed(2).load().size.tolist() == other.load().size.tolist()
    assert first.load().size.tolist() == before
