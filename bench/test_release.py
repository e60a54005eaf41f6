"""Replays, searches and first answers beside the first release, whose figures must be equal."""

import os
import subprocess
import sys
import time

import pytest

import jitalloc as ja
from bench.instructions import count
from bench.release import in_turns_with_release, released_code
from tests.conftest import ROOT

POLICIES = ("paddle-buddy", "paddle-auto-growth", "torch-caching")
WORKLOADS = ("training", "steady")


def timings(trace, call, figures, calls):
    """Times a call, that many `calls` a turn. The others are expressions for both sides."""
    import time

    import jitalloc as ja

    names = {"ja": ja}
    names["trace"], call = eval(trace, names), compile(call, "call", "eval")
    while True:
        began = time.perf_counter()
        for _ in range(calls):
            names["found"] = eval(call, names)
        yield (time.perf_counter() - began) / calls, eval(figures, names)


@pytest.fixture
def beside(report):
    def measure(what, trace, call, figures=None, rounds=15, calls=1):
        figures = figures or (
            "[found.peak_allocated, found.peak_reserved, found.system_calls,"
            " found.timeline['reserved'].tolist()]"
        )
        today, release = in_turns_with_release(timings, trace, call, figures, calls, rounds=rounds)
        (ours, found), (theirs, released) = min(today), min(release)
        assert found == released
        report(what, ours=ours, peer=theirs, peer_name="the release")

    return measure


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("workload", WORKLOADS)
def test_the_loop(beside, workload, policy):
    trace = f"ja.workloads.{workload}(2_000_000).load()"
    beside(f"{workload} under {policy}", trace, f"ja.simulate(trace, {policy!r})", rounds=25)


def test_the_instructions_of_an_event(report):
    traces = {name: getattr(ja.workloads, name)(1_000_000).load() for name in WORKLOADS}
    cases = [(name, policy) for name in WORKLOADS for policy in POLICIES]
    counts = count([(traces[name], policy, None) for name, policy in cases])
    for (name, policy), each in zip(cases, counts, strict=True):
        value = f"{each.instructions:.0f} instructions, {each.mispredictions:.1f} mispredictions"
        report(f"An event of {name} under {policy}", value=value)


@pytest.mark.parametrize("policy", [*POLICIES, "bfc"])
def test_a_repeating_job(beside, policy):
    trace = "ja.workloads.training(50_000_000, sequence=(512, 512))"
    what = f"50 million events of training at one length under {policy}"
    beside(what, trace, f"ja.simulate(trace, {policy!r})", rounds=2)


def test_a_billion_repeating_events(report, shared):
    step = ja.read_trace(shared / "traces/torch-snapshot/lm-train-midrun.pickle.gz")
    streams = {
        "training at one length": ja.workloads.training(10**9, sequence=(512, 512)),
        "lm-train-midrun, repeated": step.repeat(10**9 // len(step)),
    }
    ja.simulate(step.repeat(2))
    for name, stream in streams.items():
        began = time.perf_counter()
        events = ja.simulate(stream, "torch-caching").events
        report(
            f"{events:,} events of {name}", value=1000 * (time.perf_counter() - began), unit="ms"
        )


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("workload", WORKLOADS)
def test_searches(beside, workload, policy):
    trace, what = f"ja.workloads.{workload}(1_000_000).load()", f"on {workload} under {policy}"
    call = f"ja.min_capacity(trace, {policy!r})"
    beside(f"min_capacity {what}", trace, call, "[found, found.proven]", rounds=5)
    # The release recommended any gain, however small, so only the present settings can be compared.
    beside(
        f"tune {what}", trace, f"ja.tune(trace, {policy!r})", "found.baseline.capacity", rounds=2
    )


@pytest.mark.parametrize("policy", POLICIES)
def test_a_few_events(beside, policy):
    trace = "ja.workloads.steady(10).load()"
    call = f"ja.simulate(trace, {policy!r})"
    beside(f"Ten events under {policy}", trace, call, rounds=50, calls=50)


def test_a_reproduction(beside, shared):
    trace = f"ja.read_trace({str(shared / 'traces/torch-snapshot/lm-train-midrun.pickle.gz')!r})"
    call, figures = "ja.simulate(trace, 'torch-caching')", "[str(found.policy), str(found.match)]"
    beside("Reproducing lm-train-midrun", trace, call, figures, rounds=25, calls=3)


def seconds_of(command, folder, cache):
    environment = os.environ | {"PYTHONPATH": str(folder), "NUMBA_CACHE_DIR": str(cache)}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    began = time.perf_counter()
    command = [sys.executable, "-m", "jitalloc", *map(str, command)]
    subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
    return time.perf_counter() - began


@pytest.mark.parametrize(
    ("command", "cold", "rounds"),
    [("explain", True, 2), ("compare", True, 1), ("replay", False, 25), ("--help", False, 5)],
)
def test_a_command(report, shared, tmp_path, command, cold, rounds):
    path = shared / "traces/torch-snapshot/lm-small-midrun.pickle.gz"
    if command == "replay":
        ja.workloads.steady(100).write(path := tmp_path / "small.csv")
    with released_code() as release:
        sides = {"today": ROOT, "release": release}
        for folder in sides.values():
            seconds_of(["replay", "--help"], folder, tmp_path)  # Python compiles its own code
        times = [
            [
                seconds_of([command, path], folder, tmp_path / f"{side}{number if cold else ''}")
                for side, folder in sides.items()
            ]
            for number in range(rounds)
        ]
    ours, theirs = map(min, zip(*times, strict=True))
    what = f"jitalloc {command}, with {'an empty' if cold else 'a warm'} compile cache"
    report(what, ours=ours, peer=theirs, peer_name="the release")
