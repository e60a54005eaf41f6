import pytest
from numba import njit

import jitalloc as ja
from jitalloc import kit
from jitalloc.engine.blocks import data_offset
from jitalloc.engine.heap import FREE, INVALID, NONE, USED, Heap

get_block = njit(lambda heap, size: kit.get_block(heap, 0, size))
split = njit(lambda heap, block, size: kit.split(heap, block, size, 64))
merge = njit(lambda heap, block, right: kit.merge(heap, block, right))
mark_free = njit(lambda heap, block: kit.mark_free(heap, block))
offsets = njit(lambda heap, block: (kit.offset_of(heap, block), data_offset(heap, block)))


@pytest.fixture
def heap():
    heap = Heap()
    heap.header = 64
    return heap


def test_split_links_the_rest_in_on_the_right(heap):
    block = get_block(heap, 4096)
    last = split(heap, block, 3000)
    middle = split(heap, block, 1000)
    rows = [block, middle, last]
    assert heap.size[rows].tolist() == [1000, 2000, 1096]
    assert heap.left[rows].tolist() == [NONE, block, middle]
    assert heap.right[rows].tolist() == [middle, last, NONE]
    assert heap.state[middle] == FREE
    assert offsets(heap, last) == (3000, 3064)


@pytest.mark.parametrize(("rest", "size"), [(0, 4096), (64, 4096), (65, 4031)])
def test_split_keeps_a_remainder_no_larger_than_the_header(heap, rest, size):
    block = get_block(heap, 4096)
    assert (split(heap, block, 4096 - rest) == NONE) == (rest <= 64)
    assert heap.size[block] == size


def test_split_refuses_a_size_that_does_not_fit(heap):
    block = get_block(heap, 4096)
    with pytest.raises(ja.ArgumentError, match="more than its size"):
        split(heap, block, 4097)
    assert heap.size[block] == 4096


def test_merge_takes_the_bytes_and_the_link_of_the_right_buddy(heap):
    block = get_block(heap, 4096)
    last, middle = split(heap, block, 3000), split(heap, block, 1000)
    merge(heap, block, middle)
    assert (heap.size[block], heap.right[block], heap.left[last]) == (3000, last, block)
    assert heap.state[middle] == INVALID


@pytest.mark.parametrize("used", [[0], [1], [0, 1]])
def test_merge_needs_both_blocks_free(heap, used):
    block = get_block(heap, 4096)
    pair = [block, split(heap, block, 1000)]
    heap.state[[pair[at] for at in used]] = USED
    with pytest.raises(ja.StateError, match="only free blocks"):
        merge(heap, *pair)


def test_merge_never_crosses_segments(heap):
    with pytest.raises(ja.StateError, match="right buddy"):
        merge(heap, get_block(heap, 4096), get_block(heap, 4096))


def test_mark_free_catches_a_double_free_and_an_invalid_block(heap):
    block = get_block(heap, 4096)
    heap.state[block] = USED
    mark_free(heap, block)
    with pytest.raises(ja.StateError, match="double free"):
        mark_free(heap, block)
    rest = split(heap, block, 1000)
    merge(heap, block, rest)
    with pytest.raises(ja.StateError, match="invalid block"):
        mark_free(heap, rest)


def test_the_system_gives_ascending_aligned_addresses_up_to_its_capacity():
    heap = Heap(capacity=5_000_000)
    blocks = [get_block(heap, size) for size in (1, 3_000_000, 2_000_000, 1_999_999)]
    assert blocks[2] == NONE
    assert (heap.address[[*blocks[:2], blocks[3]]] / 2**21).tolist() == [1, 2, 4]
    assert heap.reserved == 5_000_000
