"""Long streams, parallel sweeps and the cost of a search."""

from functools import partial

import pytest

import jitalloc as ja
from bench import real
from bench.recordings import RECORDINGS
from bench.timing import best_of
from tests.processes import python

STREAM = """
import sys, time, pathlib, jitalloc as ja
def cost(events):
    began = time.perf_counter()
    assert ja.simulate(ja.workloads.training(events), "torch-caching").events == events
    return (time.perf_counter() - began) / events
cost(10**6)
short = sorted(cost(10**7) for _ in range(5))[2]
long = cost(10**9)
status = pathlib.Path("/proc/self/status").read_text()
print(short, long, status.split("VmHWM:")[1].split()[0])
"""


def test_a_billion_events(benchmark, report):
    done = benchmark.pedantic(python, ("-c", STREAM), rounds=1)
    short, long, kib = map(float, done.stdout.split())
    report("a billion events, peak resident memory", value=kib / 1024, unit="MiB")
    report("a billion events, generated and replayed", value=long * 1e9, unit="s")
    report("their cost an event", value=long / short, unit="times that of ten million")
    assert kib < 512 * 1024  # the events' sizes alone would take 8 GB


@pytest.mark.parametrize("job", ["training at one length", "lm-train-midrun, repeated"])
def test_a_billion_repeating_events(benchmark, report, shared, job):
    step = ja.read_trace(shared / "traces/torch-snapshot/lm-train-midrun.pickle.gz")

    def stream(events):
        if job == "training at one length":
            return ja.workloads.training(events, sequence=(512, 512))
        return step.repeat(events // len(step))

    long = stream(10**9)
    result = benchmark.pedantic(ja.simulate, (long, "torch-caching"), rounds=1, warmup_rounds=1)
    report(f"{result.events:,} events of {job}", value=1000 * benchmark.stats["min"], unit="ms")
    assert result.events == len(long)
    assert result.peak_reserved == ja.simulate(stream(10**6).load(), "torch-caching").peak_reserved


def test_a_sweep_on_two_threads(benchmark, report):
    trace = ja.workloads.training(2_000_000).load()

    def sweep(workers):
        settings = {"max_split_size_mb": [None, 64, 128, 256], "roundup_power2_divisions": [0, 4]}
        return ja.sweep(trace, "torch-caching", [None, "80GiB"], settings=settings, workers=workers)

    table = benchmark.pedantic(sweep, (2,), rounds=7, warmup_rounds=1)
    peer = best_of(lambda: sweep(1), 7)
    report("a sweep on two threads", ours=benchmark.stats["min"], peer=peer, peer_name="one thread")
    assert table["error"].null_count == 16


@pytest.mark.parametrize("job", ["lm-train", "2,000 events"])
def test_a_sweep_of_a_thousand_settings(report, shared, job):
    short = ja.workloads.steady(2000, live=100).load()
    trace = ja.read_trace(shared / RECORDINGS[job]) if job in RECORDINGS else short

    def sweep(workers):
        settings = {"max_split_size_mb": range(30, 1030)}
        return ja.sweep(trace, "torch-caching", settings=settings, workers=workers)

    tables = [sweep(1) for _ in range(5)]
    loop = min(sum(table["seconds"].to_pylist()) for table in tables)
    one, two = (best_of(partial(sweep, workers)) for workers in (1, 2))
    report(f"1,000 runs of {job} on one thread", ours=one, peer=loop, peer_name="the bare loop")
    report(f"1,000 runs of {job} on two threads", ours=two, peer=one, peer_name="one thread")
    assert tables[0]["error"].null_count == 1000


@pytest.mark.parametrize("job", RECORDINGS)
@pytest.mark.parametrize("answer", [ja.explain, ja.tune])
def test_an_answer_on_a_real_snapshot(report, shared, job, answer):
    traces = iter([ja.read_trace(shared / RECORDINGS[job]) for _ in range(5)])
    trace = next(traces)
    assert str(answer(trace))
    ours = best_of(lambda: str(answer(next(traces))), 4)  # each works out its own categories
    peer = best_of(lambda: ja.simulate(trace, start="fresh"))
    report(f"{answer.__name__} on {job}", ours=ours, peer=peer, peer_name="a fresh simulate")


@pytest.mark.parametrize("workload", ["training", "steady"])
def test_tune_against_the_real_allocator(benchmark, report, tmp_path, workload):
    if not real.is_installed("torch-caching"):
        pytest.skip(real.MISSING)
    trace = getattr(ja.workloads, workload)(1_000_000).load()
    trace.write(tmp_path / "events.csv")
    tuning = benchmark.pedantic(ja.tune, (trace, "torch-caching"), rounds=2, warmup_rounds=1)
    policy = ja.policy("torch-caching")
    an_event = min(real.seconds_an_event(policy, tmp_path / "events.csv") for _ in range(3))
    report(
        f"tune on a million events of {workload}, {len(tuning)} candidates",
        value=benchmark.stats["min"] / (an_event * len(trace)),
        unit="replays by the real allocator",
    )
    assert ja.simulate(trace, tuning[0].policy, tuning[0].capacity).failure_count == 0
