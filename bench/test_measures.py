"""What the tools for experiments cost: first fit, observers, measures and checking."""

import pytest
from numba import njit

import jitalloc as ja
from bench.timing import best_of

EVENTS = 2_000_000


def in_turns(benchmark, ours, peer, rounds=5):
    """The least time of each, taken in turns so that a slow spell falls on both."""
    peer()
    benchmark.pedantic(ours, rounds=1, warmup_rounds=1)
    times = [(best_of(ours, 1), best_of(peer, 1)) for _ in range(rounds)]
    return {"ours": min(pair[0] for pair in times), "peer": min(pair[1] for pair in times)}


@pytest.mark.parametrize("alignment", [1, 256])
@pytest.mark.parametrize("fit", ["first", "next"])
def test_a_fit_by_address_against_best_fit_at_500_000_blocks(benchmark, report, fit, alignment):
    trace = ja.workloads.crowded(2 * EVENTS, live=500_000).load()
    ours, best = (ja.policy("sequential-fit", fit=f, alignment=alignment) for f in (fit, "best"))
    times = in_turns(benchmark, lambda: ja.simulate(trace, ours), lambda: ja.simulate(trace, best))
    report(f"{fit} fit, aligned to {alignment}", **times, peer_name="best fit")
    assert times["ours"] <= 5 * times["peer"]


@njit
def add_up(heap, state, event):
    if event.is_alloc:
        state.rounding += heap.size[event.block] - event.size


@pytest.mark.parametrize("policy", ["paddle-buddy", "torch-caching"])
@pytest.mark.parametrize("workload", ["training", "steady"])
def test_a_simple_observer_against_a_plain_replay(benchmark, report, workload, policy):
    trace = getattr(ja.workloads, workload)(EVENTS).load()
    observer = ja.Observer(add_up, {"rounding": 0})
    times = in_turns(
        benchmark,
        lambda: ja.simulate(trace, policy, measure=observer),
        lambda: ja.simulate(trace, policy),
    )
    report(f"an observer of {policy} on {workload}", **times, peer_name="a plain replay")
    assert times["ours"] <= 1.5 * times["peer"]


@pytest.mark.parametrize(
    "options", [{"measure": "means"}, {"measure": "free_blocks"}, {"check": True}], ids=str
)
def test_an_option_against_a_plain_replay(benchmark, report, options):
    trace = ja.workloads.steady(EVENTS).load()
    times = in_turns(benchmark, lambda: ja.simulate(trace, **options), lambda: ja.simulate(trace))
    report(f"simulate with {options}", **times, peer_name="a plain replay")
    ours, plain = ja.simulate(trace, **options), ja.simulate(trace)
    assert (ours.peak_reserved, ours.system_calls) == (plain.peak_reserved, plain.system_calls)
