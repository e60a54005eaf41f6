"""A search assumes of a user's policy only what it has declared."""

import numpy as np
import pytest
from numba import njit

import jitalloc as ja
from jitalloc import kit
from jitalloc.answers.search import trials
from jitalloc.policies.registry import MODELS
from tests.events import trace_of

PLAIN, SHARE_OF_DEVICE, ONLY_WITH_A_LIMIT, KEEPS_A_RESERVE, RANDOM = range(5)
IMPURE = [SHARE_OF_DEVICE, ONLY_WITH_A_LIMIT, KEEPS_A_RESERVE]


@njit
def allocate(heap, settings, request, lane):
    size, is_limited = kit.round_up(request, settings.unit), heap.capacity != kit.NO_LIMIT
    if settings.rule == RANDOM:
        size += np.random.randint(0, 2000)
    block, segment = kit.best_fit(heap, 0, size), size
    if block == kit.NONE:
        if settings.rule == SHARE_OF_DEVICE and is_limited:
            segment = max(size, heap.capacity // 3)
        if settings.rule == ONLY_WITH_A_LIMIT and not is_limited:
            return kit.NONE
        if settings.rule == KEEPS_A_RESERVE and heap.reserved + size > heap.capacity // 2:
            return kit.NONE
        block = kit.get_segment(heap, 0, segment)
    if block == kit.NONE:
        kit.release_idle(heap)
        block = kit.get_segment(heap, 0, size)
    return block if block == kit.NONE else kit.take(heap, 0, block, size)


@pytest.fixture(scope="module", autouse=True)
def _registered():
    settings = {"unit": 512, "rule": PLAIN}
    ja.register_policy("undeclared", allocate, settings=settings)
    ja.register_policy("declared", allocate, settings=settings, pure=True)
    yield
    del MODELS["undeclared"], MODELS["declared"]


def steady(seed):
    return ja.workloads.steady(300, seed, live=10, sizes=(100, 50_000)).load()


def runs(trace, policy, capacity):
    return ja.simulate(trace, policy, capacity).fits


@pytest.mark.parametrize("rule", IMPURE)
@pytest.mark.parametrize("seed", range(4))
def test_a_policy_that_reads_the_capacity_runs_in_its_answer_and_not_in_a_byte_less(rule, seed):
    trace, policy = steady(seed), ja.policy("undeclared", rule=rule)
    found = ja.min_capacity(trace, policy)
    assert runs(trace, policy, found)
    assert not runs(trace, policy, found - 1)
    assert not found.proven


def test_the_answer_for_several_traces_runs_each():
    job = {str(seed): steady(seed) for seed in range(3)}
    policy = ja.policy("undeclared", rule=SHARE_OF_DEVICE)
    found = ja.min_capacity(job, policy)
    assert all(runs(trace, policy, found) for trace in job.values())


@pytest.mark.parametrize("rule", IMPURE)
@pytest.mark.parametrize("device", [None, 10**6])
def test_each_tuned_candidate_runs_in_its_capacity(rule, device):
    tuning = ja.tune(steady(0), ja.policy("undeclared", rule=rule), device, fixed=["rule"])
    assert len(tuning) > 1
    assert all(runs(steady(0), each.policy, each.capacity) for each in tuning)


@pytest.mark.parametrize("name", ["undeclared", "declared"])
def test_with_random_numbers_the_least_capacity_is_that_of_the_seed(name, monkeypatch):
    monkeypatch.setattr(trials, "_LEAST_SPACING", -(10**6))
    policies = [ja.policy(name, rule=RANDOM, seed=seed) for seed in range(3)]
    found = [ja.min_capacity(steady(0), policy) for policy in policies]
    assert len(set(found)) == 3
    for policy, need in zip(policies, found, strict=True):
        assert runs(steady(0), policy, need)
        assert not runs(steady(0), policy, need - 1)


@pytest.mark.parametrize("seed", range(4))
def test_a_declaration_adds_the_proof_and_keeps_the_answer(seed, monkeypatch):
    monkeypatch.setattr(trials, "_LEAST_SPACING", -(10**6))
    trace = steady(seed)
    sizes = range(trace.summary().peak // 512 * 512, 10**7, 512)
    least = next(size for size in sizes if runs(trace, "declared", size))
    declared, undeclared = (ja.min_capacity(trace, name) for name in ("declared", "undeclared"))
    assert (declared, declared.proven) == (least, True)
    assert (undeclared, undeclared.proven) == (least, False)


def test_a_false_declaration_that_spoils_the_answer_is_an_error():
    with pytest.raises(ja.StateError, match="declared pure"):
        ja.min_capacity(steady(0), ja.policy("declared", rule=KEEPS_A_RESERVE))


def test_the_largest_job_is_proven_only_for_a_declared_policy():
    job = ja.scale(lambda size: trace_of(f"a={size * 512}"))
    found = [job.largest(5120, name) for name in ("declared", "undeclared")]
    assert [(each, each.proven) for each in found] == [(10, True), (10, False)]
