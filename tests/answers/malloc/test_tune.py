import json

import pytest

import jitalloc as ja
from jitalloc.answers.malloc.draws import draws_of
from jitalloc.answers.malloc.tune import _Comparison
from jitalloc.answers.malloc.tuning import Spread
from jitalloc.units import MiB
from tests.answers.malloc.programs import MOVED, PINNED, SHORT_THREADS, THREADS
from tests.conftest import ROOT


def test_the_setting_that_removes_the_cause_is_recommended():
    assert ja.tune(THREADS, "glibc").line == "GLIBC_TUNABLES=glibc.malloc.arena_max=1"
    assert ja.tune(MOVED, "glibc").line == "GLIBC_TUNABLES=glibc.malloc.mmap_threshold=131072"


def test_no_change_is_recommended_where_none_helps():
    found = ja.tune(PINNED, "glibc")
    assert (found.line, found[0]) == ("", found.baseline)
    assert "No setting that was tried" in found.advice


def test_fixed_settings_a_grid_and_a_capacity_are_respected():
    assert ja.tune(THREADS, "glibc", fixed=["arena_max"]).line == ""
    found = ja.tune(THREADS, "glibc", "25MiB", settings={"arena_max": [4, 2]})
    rows = [(each.policy.conf, each.fits) for each in found]
    assert rows == [("arena_max:2", True), ("arena_max:4", False), ("", False)]


def test_the_figures_are_those_of_a_replay_and_lie_in_their_ranges():
    path = ROOT / "tests/data/vectors/glibc/threads.csv.gz"
    found = ja.tune(path, settings={"arena_max": [1]})
    for candidate, row in zip(
        found, json.loads(json.dumps(found.to_dict()))["candidates"], strict=True
    ):
        result, (low, high) = ja.simulate(path, candidate.policy), row["ranges"]["peak"]
        assert low <= result.peak_reserved == candidate.peak_reserved <= high
        assert candidate.system_calls == result.system_calls
    assert len(set(found.spreads[found.baseline.policy].end)) > 1


@pytest.mark.parametrize(
    ("peak", "end", "wins"),
    [
        ((100, 100), (20, 20), True),
        ((100, 100), (1, 50), False),
        ((100, 120), (1, 1), False),
        ((98, 98), (48, 48), False),
    ],
)
def test_a_change_must_save_enough_in_every_draw_and_lose_in_none(peak, end, wins):
    def spread(peak, end):
        return Spread(*([size * MiB for size in sizes] for sizes in (peak, end)), (1, 1))

    base, other = ja.policy("glibc"), ja.policy("glibc", arena_max=1)
    tried = _Comparison(base)
    tried.spreads = {base: spread((100, 100), (50, 50)), other: spread(peak, end)}
    assert tried.best() == (other if wins else base)


def test_draws_differ_only_in_small_sizes_and_in_which_threads_end():
    trace = ja.read_trace(ROOT / "tests/data/vectors/glibc/all-calls.csv.gz")
    first, *variants = draws_of(trace)
    assert first is trace
    for variant in variants:
        grown = variant.size - trace.size
        assert 0 == grown.min() == grown[trace.size >= 1024].max() < grown.max() <= 16
        assert (variant["call"] == trace["call"]).all()
    assert [len(set(draw.stream)) for draw in draws_of(SHORT_THREADS)[:3]] == [6, 2, 6]
