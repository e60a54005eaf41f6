import json

import pytest

import jitalloc as ja
from tests.events import MiB, trace_of

TRACE = ja.workloads.training(4000, layers=3, hidden=512).load()


@pytest.mark.parametrize(
    "name", ["torch-caching", "paddle-auto-growth", "paddle-buddy", "bfc", "tlsf"]
)
def test_candidates_are_ranked_and_each_runs_in_its_capacity_at_its_cost(name):
    tuning = ja.tune(TRACE, name)
    assert [c.capacity for c in tuning] == sorted(c.capacity for c in tuning)
    assert tuning.lower_bound == ja.simulate(TRACE).peak_requested <= tuning[0].capacity
    for candidate in (tuning[0], tuning.baseline):
        assert candidate.capacity == ja.min_capacity(TRACE, candidate.policy)
    for candidate in tuning:
        result = ja.simulate(TRACE, candidate.policy, candidate.capacity)
        assert not result.failures
        assert (result.system_calls, result.retries) == (candidate.system_calls, candidate.retries)
    assert json.loads(json.dumps(tuning.to_dict()))["line"] == tuning[0].line


def test_the_line_to_paste_is_printed_whole_and_gives_the_best_policy():
    tuning = ja.tune(TRACE, "torch-caching")
    assert tuning[0].capacity < tuning.baseline.capacity
    assert tuning[0].line in str(tuning).splitlines()
    assert ja.policy(tuning[0].line) == tuning[0].policy


def test_given_values_are_tried_in_every_combination():
    settings = {"max_split_size_mb": [32, 64], "expandable_segments": [False, True]}
    assert len(ja.tune(TRACE, "torch-caching", settings=settings)) == 4 + 1


def test_a_version_is_offered_only_the_settings_that_it_has():
    tuning = ja.tune(TRACE, "torch-caching version:2.0")
    assert not any(candidate.policy.settings["expandable_segments"] for candidate in tuning)


def test_a_candidate_fits_only_if_it_ran_in_that_very_capacity():
    trace = trace_of("a=50 -a b=60 c=12 -b d=90", MiB)  # runs in 102 MiB, but not in 120
    tuning = ja.tune(trace, "torch-caching", 120 * MiB)
    assert (tuning.baseline.capacity, tuning.baseline.fits, tuning[0].fits) == (
        102 * MiB,
        False,
        True,
    )
    assert tuning[0].line in str(tuning)
    for candidate in tuning:
        assert candidate.fits == (not ja.simulate(trace, candidate.policy, 120 * MiB).failures)


def test_a_fraction_that_is_too_low_is_blamed_and_lifted():
    trace, policy = trace_of("a=400 b=200", MiB), "torch-caching per_process_memory_fraction:0.5"
    assert ja.explain(trace, policy, 1000 * MiB).cause == "setting"
    best = ja.tune(trace, policy, 1000 * MiB)[0]
    assert (best.fits, best.policy.settings["per_process_memory_fraction"]) == (True, None)


def test_delayed_frees_are_not_passed_off_as_live_data():
    trace = trace_of("a=100 b=100 -a -b", MiB, free_requested=[1, 2, -1, -1])
    assert "delayed frees" in ja.tune(trace, "torch-caching", 150 * MiB).advice


def test_settings_must_be_a_dict():
    with pytest.raises(ja.ArgumentError, match="dict of the values"):
        ja.tune(TRACE, "bfc", settings=["allow_growth"])
