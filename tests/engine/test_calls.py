"""What a policy learns of a malloc trace, and a segment that grows at its end."""

import numpy as np
import pytest
from numba import njit

import jitalloc as ja
from jitalloc import kit
from jitalloc.engine.check import check
from jitalloc.engine.heap import Heap
from jitalloc.policies.registry import MODELS
from jitalloc.replay.run import Run, Setup
from jitalloc.traces.chunk import Linker
from jitalloc.traces.columns import Places

SPAN = 1000


@njit
def allocate(heap, settings, size, lane):
    """Reuse the lane's cached block, or else make a segment whose size shows the call."""
    block, heap.lane_state[lane] = heap.lane_state[lane], kit.NONE
    if block == kit.NONE:
        extra = 100 * (kit.call_of(heap) == kit.CALLOC) + kit.alignment_of(heap)
        block = kit.get_block(heap, 0, max(size, 1) + extra, SPAN)
    if block != kit.NONE:
        heap.state[block] = kit.USED
    return block


@njit
def free(heap, settings, block, lane):
    if heap.lane_state[lane] == kit.NONE:
        heap.state[block], heap.lane_state[lane] = kit.CACHED, block
    else:
        kit.give_back(heap, block)


@njit
def resize(heap, settings, block, size, lane):
    return block if kit.extend(heap, block, size - heap.size[block]) else kit.NONE


@pytest.fixture(scope="module")
def policy():
    ja.register_policy("stretchy", allocate, free, resize=resize, serves_empty=True, lane_words=1)
    yield ja.policy("stretchy")
    del MODELS["stretchy"]


def replayed(policy, *rows, capacity=None):
    """Segment, block and reserved bytes after each event. Each event is a chunk of its own."""
    names = ("op", "id", "size", "stream", "call", "alignment")
    link = Linker(Places()).link
    chunks = [link({name: [cell] for name, cell in zip(names, row, strict=False)}) for row in rows]
    run, seen = Run(Setup(ja.Stream(chunks), policy, capacity)), []
    for piece in run.slices(record=True):
        check(run.heap)
        seen.append(tuple(int(piece.record[name][0]) for name in ("segment", "block", "reserved")))
    return seen, run.heap


def realloc(id, size):
    return ("free", id, 0, 0, kit.REALLOC), ("alloc", id, size, 0, kit.REALLOC)


def test_a_free_has_its_own_lane_and_a_cached_block_is_not_allocated(policy):
    rows = [("alloc", 1, 10, 5), ("free", 1, 0, 7), ("alloc", 2, 10, 5)]
    _, heap = replayed(policy, *rows)
    assert heap.block_table()["state"].tolist() == ["cached", "used"]
    assert (heap.allocated, heap.reserved) == (10, 20)
    assert replayed(policy, *rows, ("alloc", 3, 10, 7))[0][-1] == (0, 10, 20)


def test_a_lane_that_only_frees_does_not_renumber_those_that_allocate():
    trace = ja.Trace(["alloc", "free", "alloc"], [1, 1, 2], [8, 0, 8], [5, 7, 6])
    assert trace.links.lane.tolist() == [1, 3, 2]


def test_the_call_the_alignment_and_an_empty_request_reach_the_policy(policy):
    rows = ("alloc", 1, 1, 0, kit.CALLOC), ("alloc", 2, 1, 0, 0, 64), ("alloc", 3, 0)
    assert [block for _, block, _ in replayed(policy, *rows)[0]] == [101, 65, 1]
    with pytest.raises(ja.OutOfMemory):
        ja.Allocator(policy, capacity=0).allocate(0)


def test_a_realloc_resizes_in_place_until_the_span_ends_and_then_moves(policy):
    rows = ("alloc", 1, 10), *realloc(1, SPAN), *realloc(1, 5), *realloc(1, SPAN + 1)
    seen, heap = replayed(policy, *rows)
    assert seen[2::2] == [(0, SPAN, SPAN), (0, 5, 5), (1, SPAN + 1, SPAN + 6)]
    assert heap.block_table()["state"].tolist() == ["cached", "used"]
    assert heap.peaks()[0] == SPAN + 1


def test_a_realloc_that_fails_or_lacks_its_allocation_still_frees_the_block(policy):
    _, heap = replayed(policy, ("alloc", 1, 10), *realloc(1, 500), capacity=100)
    assert (heap.failure_count, heap.allocated, heap.lane_state[0]) == (1, 0, 1)
    seen, _ = replayed(policy, ("alloc", 1, 10), realloc(1, 500)[0], ("alloc", 2, 10))
    assert seen[-1] == (0, 10, 10)


def test_a_policy_without_resize_sees_a_free_and_an_allocation():
    marked, _ = replayed(ja.policy(), ("alloc", 1, 10), *realloc(1, 9000))
    assert marked == replayed(ja.policy(), ("alloc", 1, 10), ("free", 1, 0), ("alloc", 1, 9000))[0]


def test_only_a_segments_last_block_can_be_extended_and_never_to_nothing(monkeypatch):
    monkeypatch.setattr("jitalloc.engine.segments.out_of_line", lambda: None)
    heap = Heap()
    heap.size[1:3], heap.right[1] = np.array([8, 8]), 2
    with pytest.raises(ja.StateError, match="last block"):
        kit.extend(heap, 1, 8)
    with pytest.raises(ja.ArgumentError, match="at least one byte"):
        kit.extend(heap, 2, -8)
