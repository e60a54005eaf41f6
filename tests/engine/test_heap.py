import numpy as np
import pytest

import jitalloc as ja
from jitalloc.compiled.struct import Column
from jitalloc.engine.heap import ADDRESS_LIMIT
from tests.events import trace_of


def test_rows_are_used_again_so_tables_follow_live_blocks():
    allocator = ja.Allocator()
    for size in range(1, 20_000):
        allocator.free(allocator.allocate(size * 1000))
    assert allocator._heap.blocks < 10
    assert allocator._heap.slots == 2


@pytest.mark.parametrize("policy", ["paddle-auto-growth", "torch-caching expandable_segments:1"])
def test_running_out_of_addresses_changes_no_placement(policy):
    def run(shift):
        allocator, rng, live, places = ja.Allocator(policy), np.random.default_rng(0), [], []
        for step in range(600):
            allocator._heap.next_address += shift * (step % 50 == 0)
            live.append(allocator.allocate(int(rng.choice([1, 2, 30])) << 20, step % 3))
            places.append(allocator.block(live[-1])[:3])
            if len(live) > 20:
                allocator.free(live.pop(rng.integers(20)))
            if step % 9 == 0:
                allocator.release()
            if allocator._heap.next_address > ADDRESS_LIMIT:
                allocator._heap.make_room()
        allocator.check()
        return places

    assert run(ADDRESS_LIMIT // 2) == run(0)


def test_a_long_run_of_huge_requests_never_overflows_an_address():
    result = ja.simulate(trace_of("a=1 -a " * 20_000, unit=2**50), "paddle-buddy")
    assert (result.failure_count, result.system_frees) == (0, 20_000)


def test_a_release_that_cuts_every_free_block_in_three_has_the_rows_for_it():
    script = [f"{name}{n}={size}" for n in range(3000) for name, size in (("a", 3), ("b", 45))]
    script += [f"-b{n}" for n in range(3000)]
    trace = trace_of(" ".join([*script, "release"]), unit=2**20)
    result = ja.simulate(trace, ja.policy("torch-caching", expandable_segments=True))
    assert result.system_frees == 3000


@pytest.mark.parametrize("columns_done", [0, 1, 7, 13])
def test_growth_that_an_interrupt_cuts_short_is_finished_by_the_next(columns_done, monkeypatch):
    allocator, left, store = ja.Allocator(), iter(range(columns_done)), Column.__set__
    handle = allocator.allocate(1)

    def interrupted(column, heap, array):
        if next(left, None) is None:
            raise KeyboardInterrupt
        store(column, heap, array)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Column, "__set__", interrupted)
        allocator.reserve(5000)
    assert allocator.stats().requested == 1
    for _ in range(3000):
        allocator.allocate(1)
    allocator.free(handle)
    allocator.check()
