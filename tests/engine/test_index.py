import random

import pytest
from numba import njit

from jitalloc import kit
from jitalloc.engine.heap import NONE, Heap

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


def test_equal_blocks_in_address_order_make_a_shallow_tree():
    heap = Heap()
    heap.make_room(blocks=20_000, segments=20_000)
    nodes = heap.parent[[add(heap, 0, 4096) for _ in range(20_000)]]
    depth = 0
    while nodes.any():
        nodes, depth = heap.parent[nodes[nodes != NONE]], depth + 1
    assert 14 <= depth < 50
