"""Replays beside the first release, which must give the same figures."""

import pytest

from bench.release import in_turns_with_release

POLICIES = ("paddle-buddy", "paddle-auto-growth", "bfc", "torch-caching")


def replays(workload, events, policy):
    import time

    import jitalloc as ja

    trace = getattr(ja.workloads, workload)(events).load()
    while True:
        began = time.perf_counter()
        result = ja.simulate(trace, policy)
        seconds = time.perf_counter() - began
        yield seconds, [result.peak_allocated, result.peak_reserved, result.system_calls]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(
    ("workload", "events"), [("training", 2_000_000), ("steady", 2_000_000), ("steady", 10)]
)
def test_a_replay(report, workload, events, policy):
    today, release = in_turns_with_release(replays, workload, events, policy, rounds=15)
    (ours, figures), (theirs, released_figures) = min(today), min(release)
    assert figures == released_figures
    what = f"{events:,} events of {workload} under {policy}"
    report(what, ours=ours, peer=theirs, peer_name="the release")
