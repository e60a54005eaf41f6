"""Where a test gives the search a minute, it is one that the search ends by itself in a moment."""

import os
import signal
import threading

import numpy as np
import pytest

from jitalloc.planning import plan, search, tactics
from tests.planning.problems import (
    NEEDS_A_GAP,
    assert_valid,
    fits,
    knotted,
    scattered,
    tiling,
)
from tests.processes import python

HARD = scattered(0, 3000, longest=600, largest=1 << 20)


@pytest.mark.parametrize("alignment", [1, 2, 4])
def test_small_problems_are_solved_and_proved_optimal(alignment):
    for seed in range(150):
        buffers = knotted(seed, 8 + seed % 12)
        found = plan(*buffers, alignment=alignment, time_limit=60)
        assert_valid(found, *buffers, alignment)
        assert found.optimal
        assert not fits(*buffers, found.size - 1, alignment)


def test_an_optimum_above_the_lower_bound_is_proved_whatever_the_unit_and_capacity():
    lower, upper, size = NEEDS_A_GAP
    found = plan(lower, upper, size << 40, time_limit=60, capacity=1)
    assert found.optimal
    assert found.size > found.lower_bound
    assert not fits(lower, upper, size, (found.size >> 40) - 1)


@pytest.mark.parametrize("seed", range(8))
def test_a_cut_up_square_is_put_together_again(seed):
    buffers = tiling(seed, 80)
    found = plan(*buffers, time_limit=60)
    assert_valid(found, *buffers)
    assert found.size == 1024


@pytest.mark.parametrize("name", "ABCDEFGHIJK")
def test_minimallocs_challenging_problems_fit(shared, name):
    path = shared / "plans" / f"{name}.1048576.csv"
    buffers = np.loadtxt(path, np.int64, delimiter=",", skiprows=1).T[1:]
    found = plan(*buffers, time_limit=60, capacity="1MiB")
    assert_valid(found, *buffers)
    assert found.size <= 1 << 20


@pytest.mark.parametrize("tactic", [tactics.pack_all, tactics.pack_cones, tactics.refill])
def test_each_tactic_alone_improves_on_greedy(monkeypatch, tactic):
    monkeypatch.setattr(search, "TACTICS", {tactic: 1})
    buffers = scattered(1, 500, longest=40, largest=1000)
    capacity = plan(*buffers, alignment=8).size * 99 // 100
    found = plan(*buffers, alignment=8, time_limit=60, capacity=capacity)
    assert_valid(found, *buffers, 8)
    assert found.size <= capacity


def test_the_search_stops_at_the_first_plan_within_the_capacity():
    quick = plan(*HARD)
    found = plan(*HARD, time_limit=np.inf, capacity=quick.size)
    assert (found.offsets == quick.offsets).all()
    assert not found.optimal


@pytest.mark.parametrize("seconds", [0, 1e-9, 0.2])
def test_when_time_runs_out_the_plan_is_no_worse_than_greedy_and_no_thread_is_left(seconds):
    threads = set(threading.enumerate())
    found = plan(*HARD, planner="search", time_limit=seconds, capacity=1)
    assert_valid(found, *HARD)
    assert found.size <= plan(*HARD).size
    assert set(threading.enumerate()) <= threads


def test_there_is_a_thread_for_each_core_that_the_process_may_use(monkeypatch):
    everyone = threading.Barrier(5, timeout=60)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(5)), raising=False)
    monkeypatch.setattr(search, "work", lambda race, seed: seeds.append(seed) or everyone.wait())
    seeds = []
    plan(*HARD, time_limit=60)
    assert sorted(seeds) == [0, 1, 2, 3, 4]


def test_an_error_in_a_thread_ends_the_search_and_is_raised(monkeypatch):
    def exhaust(*arguments):
        raise MemoryError

    monkeypatch.setattr(tactics, "cut_cone", exhaust)
    with pytest.raises(MemoryError):
        plan(*HARD, time_limit=np.inf)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_ctrl_c_ends_a_search_without_a_limit():
    script = """
import os, signal, threading, time
from tests.planning.test_search import HARD, plan

def interrupt():
    while not any(thread.name.startswith("jitalloc-plan") for thread in threading.enumerate()):
        time.sleep(0.1)
    os.kill(os.getpid(), signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Thread(target=interrupt, daemon=True).start()
plan(*HARD, time_limit=float("inf"))
"""
    assert "KeyboardInterrupt" in python("-c", script, status=-signal.SIGINT).stderr
