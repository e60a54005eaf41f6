import re

import numpy as np
import pytest

import jitalloc as ja
from jitalloc.engine.heap import FREE, INVALID, USED


@pytest.fixture
def allocator():
    allocator = ja.Allocator()
    handles = [allocator.allocate(4000) for _ in range(20)]
    for handle in handles[::2]:
        allocator.free(handle)
    allocator.check()
    return allocator


@pytest.mark.parametrize("state", [FREE, USED])
@pytest.mark.parametrize("column", ["address", "left", "segment", "state", "bin", "size", "right"])
def test_a_changed_cell_is_found_and_a_row_at_or_beside_it_is_named(allocator, column, state):
    heap = allocator._heap
    row = np.flatnonzero(heap.state == state)[3]
    near = {row, heap.right[row], heap.right[row] + 1, 1}
    getattr(heap, column)[row] ^= 1 if column == "state" else 2
    with pytest.raises(ja.StateError, match="corrupt heap") as caught:
        allocator.check()
    assert near & set(map(int, re.findall(r"row (\d+)", str(caught.value))))


@pytest.mark.parametrize(
    ("column", "row", "value", "message"),
    [
        ("right", 5, 10**6, "block row 5 has a right outside the table"),
        ("state", 6, INVALID, "block row 6 is invalid"),
        ("request", 6, 5000, "block row 6 is smaller than its request"),
        ("segment_held", 1, 7, "segment row 1 holds too little"),
        ("block_of", 2, 0, "has no owner"),
        ("previous", 5, 9, "block row 5 does not follow row 3"),
        ("root", 13 * 64, 5, "block row 5 is a misplaced landmark"),
        ("word_bits", 0, 0, "bitmap"),
    ],
)
def test_each_table_is_checked(allocator, column, row, value, message):
    getattr(allocator._heap, column)[row] = value
    with pytest.raises(ja.StateError, match=message):
        allocator.check()


@pytest.mark.parametrize("total", ["requested", "allocated", "reserved"])
def test_totals_are_checked(allocator, total):
    setattr(allocator._heap, total, 1)
    with pytest.raises(ja.StateError, match=total):
        allocator.check()
