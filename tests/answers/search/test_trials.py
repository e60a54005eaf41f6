"""The work that a search saves changes none of its findings."""

import numpy as np
import pytest
from numba import njit

import jitalloc as ja
from jitalloc import kit
from jitalloc.answers.search import trials
from jitalloc.answers.search.choice import neighbours
from jitalloc.policies import BUILT_IN_NAMES
from jitalloc.policies.registry import MODELS
from jitalloc.replay import reruns
from jitalloc.replay.run import Run, Setup
from tests.events import MiB, placed


def fresh_trial(trace, policy, capacity):
    run = Run(Setup(trace, policy, capacity))
    heap = run.heap
    heap.pause_on_failure = True
    run.finish()
    calls = heap.system_allocations + heap.system_frees
    ran, peak = not heap.failure_count, heap.peaks()[2]
    return ran, peak, heap.least_refused, calls, heap.retries, run.events


@pytest.mark.parametrize("name", [name for name in BUILT_IN_NAMES if name != "bfc"])
def test_a_run_from_a_copied_heap_equals_a_run_from_the_start(name, monkeypatch):
    monkeypatch.setattr(trials, "_LEAST_SPACING", -(10**6))
    copied, copy = [], trials.contents_of
    monkeypatch.setattr(trials, "contents_of", lambda heap: copied.append(heap.event) or copy(heap))
    resumed, fill = [], reruns.fill

    def fill_and_note(heap, contents):
        fill(heap, contents)
        resumed.append(heap.event)

    monkeypatch.setattr(reruns, "fill", fill_and_note)
    trace = ja.workloads.steady(4000, live=60, sizes=(256, 64 * MiB)).load()
    policy = ja.policy(name)
    unconstrained = ja.simulate(trace, policy)
    capacities = np.random.default_rng(0).integers(
        unconstrained.peak_requested // 2, unconstrained.peak_reserved * 1.1, 40
    )
    trial = trials.Trials([Setup(trace, policy, None)])
    for capacity in [None, *capacities.tolist()]:
        assert trial(capacity)[1:] == fresh_trial(trace, policy, capacity)
    assert max(copied) > 0
    assert max(resumed) > 0


@njit
def seed(heap, settings):
    np.random.seed(1)


@njit
def pad_at_random(heap, settings, size, lane):
    size += np.random.randint(0, 50_000)
    block = kit.best_fit(heap, 0, size) or kit.get_segment(heap, 0, size)
    return kit.take(heap, 0, block, size) if block else kit.NONE


def test_a_policy_with_seeded_random_numbers_runs_in_its_least_capacity(monkeypatch):
    monkeypatch.setattr(trials, "_LEAST_SPACING", -(10**6))
    monkeypatch.setitem(MODELS, "random", None)
    ja.register_policy("random", pad_at_random, start=seed)
    for number in range(4):
        trace = ja.workloads.steady(4000, live=60, sizes=(8, 300_000), seed=number).load()
        assert not ja.simulate(trace, "random", ja.min_capacity(trace, "random")).failure_count


@pytest.mark.parametrize("largest", [MiB, 19 * MiB, 30 * MiB, 62 * MiB, 127 * MiB, 300 * MiB])
@pytest.mark.parametrize(
    ("name", "conf"),
    [
        ("torch-caching", "version:2.12"),
        ("torch-caching", "version:2.12,max_split_size_mb:64"),
        ("torch-caching", "version:2.12,roundup_power2_divisions:2"),
        ("torch-caching", "version:2.12,expandable_segments:True"),
        ("paddle-auto-growth", ""),
        ("paddle-auto-growth", "small_pool_size_in_mb:1"),
    ],
)
def test_a_setting_called_idle_moves_no_block(name, conf, largest):
    trace = ja.workloads.steady(1500, live=30, sizes=(largest // 64, largest)).load()
    tight = ja.simulate(trace, ja.policy(name, conf)).peak_requested * 11 // 10
    simplified = 0
    for policy in neighbours(ja.policy(name, conf), fixed=(), fitted={}):
        simplest = policy.replace(**dict.fromkeys(policy.model.shortcuts().idle_settings(largest)))
        if simplest != policy:
            simplified += 1
            for capacity in (None, tight):
                assert placed(trace, simplest, capacity) == placed(trace, policy, capacity)
    assert simplified or "max_split" in conf
