import json

import pytest

import jitalloc as ja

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
