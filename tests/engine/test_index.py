import random

import numpy as np
import pytest
from numba import njit

import jitalloc as ja
from jitalloc import kit
from jitalloc.engine.heap import LANDMARK, NONE, Heap

add = njit(lambda heap, pool, size: kit.get_segment(heap, pool, size))
remove = njit(lambda heap, block: kit.unindex(heap, block))
best_fit = njit(lambda heap, pool, size: kit.best_fit(heap, pool, size))
next_fit = njit(lambda heap, block: kit.next_fit(heap, block))
largest = njit(lambda heap, pool: kit.largest(heap, pool))


@pytest.mark.parametrize("sizes", [(1, 70), (4090, 4200), (1, 2**50), (2**40, 2**40 + 2)])
def test_searches_agree_with_a_sorted_list(sizes):
    rng, heap, pools = random.Random(0), Heap(pools=3), [[], [], []]

    def size():
        return min(rng.randint(*sizes) >> rng.choice([0, 0, rng.randrange(40)]), sizes[1]) or 1

    for made in range(3000):
        heap.make_room(blocks=1, segments=1)
        pool = rng.randrange(3)
        listed = pools[pool]
        if rng.random() < len(listed) / 150:
            remove(heap, listed.pop(rng.randrange(len(listed)))[2])
        else:
            listed.append((new := size(), made, add(heap, pool, new)))
        wanted = size()
        fitting = [block for held, _, block in sorted(listed) if held >= wanted] + [NONE] * 2
        assert best_fit(heap, pool, wanted) == fitting[0]
        if made % 7 == 0:
            assert largest(heap, pool) == max(listed, default=[NONE] * 3)[2]
            assert fitting[0] == NONE or next_fit(heap, fitting[0]) == fitting[1]


def test_a_long_bin_gets_a_shallow_tree_of_landmarks():
    heap = Heap()
    heap.make_room(blocks=20_000, segments=20_000)
    blocks = np.array([add(heap, 0, 4096) for _ in range(20_000)])
    marked = np.flatnonzero(heap.bin[blocks] & LANDMARK)
    assert np.diff([0, *marked, len(blocks)]).max() <= 16
    nodes, depth = blocks[marked], 0
    while len(nodes):
        nodes, depth = heap.parent[nodes][heap.parent[nodes] != NONE], depth + 1
    assert 11 <= depth < 40


def test_landmarks_stay_in_order_through_churn():
    allocator, rng = ja.Allocator("paddle-auto-growth alignment:1"), random.Random(0)
    live = [allocator.allocate(4096 + rng.randrange(40)) for _ in range(2000)]
    for step in range(4000):
        if len(live) > 500 + step // 4:
            allocator.free(live.pop(rng.randrange(len(live))))
        else:
            live.append(allocator.allocate(4096 + rng.randrange(40)))
        if step % 200 == 0:
            allocator.check()
    assert (allocator._heap.bin & LANDMARK != 0).sum() > 20


def test_first_from_never_gives_a_block_smaller_than_asked():
    rank = njit(lambda heap, block: kit.index_ranked(heap, 0, block, heap.size[block], block))
    first_from = njit(lambda heap, size: kit.first_from(heap, 0, size))
    heap = Heap()
    for size in (4096, 4111, 4120, 4112, 9000):  # the first four share a bin
        block = add(heap, 0, size)
        remove(heap, block)
        rank(heap, block)
    found = [heap.size[first_from(heap, size)] for size in (4096, 4097, 4112, 4121, 9001)]
    assert found == [4096, 4111, 4120, 9000, 0]
