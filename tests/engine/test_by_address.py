import bisect
import random

import pytest
from numba import njit

import jitalloc as ja
from jitalloc import kit
from jitalloc.engine.check import check
from jitalloc.engine.heap import ADDRESS_LIMIT, NODE_CELLS, NONE, Heap

new_block = njit(lambda heap, pool, size: kit.get_block(heap, pool, size))
add = njit(lambda heap, pool, block: kit.index_by_address(heap, pool, block))
remove = njit(lambda heap, block: kit.unindex(heap, block))
give_back = njit(lambda heap, block: kit.give_back(heap, block))
first_fit = njit(lambda heap, pool, size, start: kit.first_fit(heap, pool, size, start))


def heap_of(sizes, pools=1):
    """A heap with a segment of each size, and their blocks, which are in no index yet."""
    heap = Heap(pools=pools)
    heap.make_room(blocks=len(sizes), segments=len(sizes), nodes=len(sizes))
    return heap, [new_block(heap, at % pools, size) for at, size in enumerate(sizes)]


def walk(heap, blocks, size, start=0):
    fits = (b for b in blocks if heap.size[b] >= size and heap.address[b] + heap.size[b] > start)
    return next(fits, NONE)


def test_the_search_agrees_with_a_walk_while_the_trees_grow_and_shrink():
    rng = random.Random(0)
    heap, blocks = heap_of([int(2 ** rng.uniform(0, 21)) for _ in range(1600)], pools=2)
    listed, heights = [[], []], set()
    for change in ("add", "remove", "add"):
        for block in rng.sample(blocks, len(blocks)):
            pool = (block - 1) % 2
            if change == "add":
                add(heap, pool, block)
                bisect.insort(listed[pool], block)
            else:
                remove(heap, block)
                listed[pool].remove(block)
            size, near = int(2 ** rng.uniform(0, 21.1)), rng.choice(blocks)
            end = int(heap.address[near] + heap.size[near])
            for start in (0, end - 1, end):
                assert first_fit(heap, pool, size, start) == walk(heap, listed[pool], size, start)
            heights.add(int(heap.tree_height[pool]))
        assert (change == "remove") == (heap.tree_height.max() == 0)
    check(heap)
    assert heights == {0, 1, 2}


def test_nodes_are_used_again():
    heap, blocks = heap_of([8] * 500)
    for _ in range(10):
        for block in blocks:
            add(heap, 0, block)
        for block in blocks:
            remove(heap, block)
    assert heap.cells < 80 * NODE_CELLS


def test_the_order_survives_a_renumbering_of_addresses():
    heap, blocks = heap_of([100 + at % 37 for at in range(600)])
    for block in blocks:
        add(heap, 0, block)
    kept = [block for block in blocks if block % 8 in (2, 3, 5) and not 100 < block < 300]
    for block in set(blocks) - set(kept):
        give_back(heap, block)
    heap.next_address = ADDRESS_LIMIT + 1
    heap.make_room()
    assert heap.next_address < 2**30
    check(heap)
    for start in heap.address[kept].tolist():
        assert first_fit(heap, 0, 130, start) == walk(heap, kept, 130, start)


@pytest.mark.parametrize("column", ["cell_size", "cell_address", "cell_row"])
def test_a_changed_cell_of_a_tree_is_found(column):
    heap, blocks = heap_of(range(1, 100))
    for block in blocks:
        add(heap, 0, block)
    getattr(heap, column)[heap.cell_row[heap.tree[0]] + 1] += 1
    with pytest.raises(ja.StateError, match="corrupt heap"):
        check(heap)
