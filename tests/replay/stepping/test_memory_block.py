import contextlib
import random

import pytest

import jitalloc as ja
from jitalloc.replay.stepping.memory_block import MemoryBlock

Type = MemoryBlock.Type
SEGMENT = 16384


@pytest.fixture
def heap():
    return ja.Allocator(ja.policy("paddle-buddy", max_chunk_size=SEGMENT), record=True)


def new_block(heap, size):
    return heap.memory_block(heap.address(heap.allocate(size)))


def sizes(heap):
    heap.check()
    return heap.blocks()["size"].tolist()


def test_a_block_has_the_fields_of_paddles_descriptor(heap):
    handle = heap.allocate(100)
    block = heap.memory_block(heap.address(handle))
    assert (block.type, block.index) == (Type.ARENA_CHUNK, 0)
    assert (block.size, block.total_size) == (4032, 4096)
    assert (block.data, block.metadata) == (heap.address(handle), heap.address(handle) - 64)
    rest = block.right_buddy
    assert (rest.type, rest.total_size, rest.left_buddy) == (Type.FREE_CHUNK, 12288, block)
    assert (block.left_buddy, rest.right_buddy) == (None, None)
    assert repr(rest) == "<MemoryBlock FREE_CHUNK of 12,288 bytes at offset 4,096 of segment 0>"


def test_every_address_in_a_block_leads_to_it(heap):
    block = new_block(heap, 100)
    start = block.metadata
    found = [heap.memory_block(start + offset) for offset in (0, 4095, 4096, SEGMENT - 1)]
    assert found == [block, block, block.right_buddy, block.right_buddy]
    for outside in (0, start - 1, start + SEGMENT):
        with pytest.raises(ja.BoundsError, match="no block holds"):
            heap.memory_block(outside)


def test_split_keeps_a_remainder_no_larger_than_the_header(heap):
    block = new_block(heap, 100)
    block.split(4096 - 64)
    assert sizes(heap) == [4096, 12288]
    block.split(4096 - 65)
    assert (sizes(heap), heap.allocated) == ([4031, 65, 12288], 4031)
    assert (block.right_buddy.type, block.right_buddy.size) == (Type.FREE_CHUNK, 1)


def test_the_policy_uses_a_block_that_was_split_by_hand(heap):
    rest = new_block(heap, 100).right_buddy
    rest.split(8192)
    assert new_block(heap, 100) == rest.right_buddy  # the best fit


def test_split_refuses_to_pass_the_end_or_to_cut_into_the_header_or_data(heap):
    used = new_block(heap, 100)
    for block, size in ((used, 4097), (used, 163), (used.right_buddy, 64)):
        with pytest.raises(ja.ArgumentError, match="cannot split"):
            block.split(size)
    used.split(164)
    assert sizes(heap) == [164, 3932, 12288]


def test_mark_as_free_ends_the_handle_and_merges_nothing(heap):
    handle = heap.allocate(100)
    block = heap.memory_block(heap.address(handle))
    block.mark_as_free()
    assert (block.type, sizes(heap), heap.requested) == (Type.FREE_CHUNK, [4096, 12288], 0)
    for again in (block.mark_as_free, lambda: heap.free(handle)):
        with pytest.raises(ja.StateError, match="already free"):
            again()
    assert heap.trace().op.tolist() == [0, 1]
    assert "by hand" in heap.trace().origin.notes[0]


def test_merge_needs_a_free_block_and_its_free_right_buddy(heap):
    first, second = new_block(heap, 100), new_block(heap, 100)
    rest = second.right_buddy
    first.mark_as_free()
    for left, right, problem in [
        (first, second, "only free"),
        (second, rest, "only free"),
        (first, rest, "right buddy"),
        (first, first, "right buddy"),
    ]:
        with pytest.raises(ja.StateError, match=problem):
            left.merge(right)
    for stranger in (None, heap.copy().memory_block(second.data)):
        with pytest.raises(ja.ArgumentError, match="same allocator"):
            first.merge(stranger)
    second.mark_as_free()
    first.merge(second)
    first.merge(rest)
    assert (sizes(heap), second.type, heap.release()) == ([SEGMENT], Type.INVALID_CHUNK, SEGMENT)


def test_a_stale_view_does_not_reach_the_block_that_took_its_row(heap):
    handle = heap.allocate(100)
    stale = heap.memory_block(heap.address(handle))
    row = stale.row
    heap.free(handle)
    heap.release()
    assert (new_block(heap, 100).row, stale.type) == (row, Type.INVALID_CHUNK)
    for use in (stale.mark_as_free, lambda: stale.split(1000), lambda: stale.data):
        with pytest.raises(ja.StateError, match="invalid"):
            use()
    assert sizes(heap) == [4096, 12288]


def test_a_huge_block_and_the_blocks_of_other_policies_are_read_only(heap):
    huge, other = new_block(heap, SEGMENT), new_block(ja.Allocator("binary-buddy"), 1000)
    assert (huge.type, other.size, other.right_buddy.size) == (Type.HUGE_CHUNK, 1024, 1024)
    for block, problem in ((huge, "huge block"), (other, "binary-buddy are read-only")):
        for edit, *arguments in ([block.split, 512], [block.merge, block], [block.mark_as_free]):
            with pytest.raises(ja.StateError, match=problem):
                edit(*arguments)


@pytest.mark.parametrize("conf", ["", "align=256"])
def test_no_sequence_of_edits_corrupts_the_heap(conf):
    heap = ja.Allocator(f"paddle-buddy max_chunk_size=64KiB min_chunk_size=256 {conf}", record=True)
    rng, handles = random.Random(0), [heap.allocate(1)]
    views, done = [heap.memory_block(heap.address(handles[0]))], set()
    actions = {
        "allocate": lambda view: handles.append(heap.allocate(rng.randrange(1, 70_000))),
        "free": lambda view: heap.free(rng.choice(handles[-20:])),
        "release": lambda view: heap.release(),
        "look up": lambda view: views.append(heap.memory_block(heap.address(handles[-1]))),
        "walk": lambda view: views.append(view.right_buddy or view.left_buddy or view),
        "split": lambda view: view.split(rng.randrange(view.total_size + 99)),
        "merge": lambda view: view.merge(rng.choice([view.right_buddy, rng.choice(views)])),
        "mark": lambda view: view.mark_as_free(),
    }
    for _ in range(1500):
        name = rng.choice(list(actions))
        with contextlib.suppress(ja.StateError, ja.ArgumentError):
            actions[name](rng.choice(views[-10:]))
            done.add(name)
        heap.check()
    assert done == set(actions)
    assert ja.simulate(heap.trace()).peak_requested == heap.stats().peak_requested


def test_the_tables_hold_the_links_and_cannot_be_written(heap):
    handles = [heap.allocate(100) for _ in range(6)]
    for handle in (handles[0], handles[2], handles[5]):
        heap.free(handle)
    tables = heap.tables()
    row, chain = tables["segment_first"][1], []
    while row != ja.kit.NONE:
        chain.append(row)
        row = tables["right"][row]
    assert tables["state"][chain].tolist() == [ja.kit.FREE, ja.kit.USED] * 2
    assert tables["request"][chain].tolist() == [0, 100] * 2
    assert tables["left"][chain].tolist() == [ja.kit.NONE, *chain[:-1]]
    assert (tables["next"][chain[0]], tables["previous"][chain[2]]) == (chain[2], chain[0])
    assert tables["size"].sum() == tables["segment_size"].sum() == 2 * SEGMENT
    assert not any(column.flags.writeable for column in tables.values())
