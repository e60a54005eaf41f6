"""The exact best-fit index of free blocks, for any number of pools.

A pool files its blocks in bins by size, 64 for each power of two. Two levels of bitmap find the
next bin that holds any, and a tree orders each bin by size and then by `tie`. Every operation is
O(log n) in the blocks of one bin, and O(1) for the usual bin of one block.
"""

from typing import Any

from jitalloc.engine import treap
from jitalloc.engine.heap import BIN_BITS, NONE, Heap
from jitalloc.engine.jit import float_bits, highest_bit, inlined, kernel, lowest_bit

BIN_SHIFT = 46
BIN_OFFSET = 1022 << 6  # leaves the bins below 64 empty, so that bin 0 can mean "not indexed"


@inlined
def bin_of(pool: int, size: int) -> int:
    """A double's exponent and its next six bits number the bins."""
    return (pool << BIN_BITS) + (float_bits(size) >> BIN_SHIFT) - BIN_OFFSET


@inlined
def _file(heap: Heap, bin: int, block: int, keys: Any) -> None:
    heap.bin[block] = bin
    if heap.root[bin] == NONE:
        heap.root[bin] = block
        heap.bin_bits[bin >> 6] |= 1 << (bin & 63)
        heap.word_bits[bin >> BIN_BITS] |= 1 << ((bin >> 6) & 63)
    else:
        treap.link(heap, bin, block, keys)


@inlined
def index(heap: Heap, pool: int, block: int) -> None:
    """Offer a free block to a pool's searches. Its size must not change until `unindex`."""
    _file(heap, bin_of(pool, heap.size[block]), block, heap.size)


@kernel
def index_ranked(heap: Heap, pool: int, block: int, size: int, rank: int) -> None:
    """File a block as if it had `size` bytes, and by `rank` among those filed alike.

    A pool is filled either this way or by `index`. Search it with `first_from`.
    """
    heap.ranked[pool] = True
    heap.rank[block] = rank
    _file(heap, bin_of(pool, size), block, heap.rank)


@inlined
def unindex(heap: Heap, block: int) -> None:
    """Take a block out of the index."""
    bin = heap.bin[block]
    heap.bin[block] = 0
    if heap.lower[block] | heap.higher[block] | heap.parent[block] == NONE:
        heap.root[bin] = NONE
        word = heap.bin_bits[bin >> 6] ^ (1 << (bin & 63))
        heap.bin_bits[bin >> 6] = word
        heap.word_bits[bin >> BIN_BITS] ^= (word == 0) << ((bin >> 6) & 63)
    else:
        treap.unlink(heap, bin, block)


@inlined
def _first_above(heap: Heap, bin: int) -> int:
    """The first block of the pool's next bin that holds any."""
    at = bin >> 6
    word = heap.bin_bits[at] & (-2 << (bin & 63))
    if word == 0:
        words = heap.word_bits[bin >> BIN_BITS] & (-2 << (at & 63))
        if words == 0:
            return NONE
        at = (at & -64) + lowest_bit(words)
        word = heap.bin_bits[at]
    return treap.lowest(heap, heap.root[(at << 6) + lowest_bit(word)])


@inlined
def best_fit(heap: Heap, pool: int, size: int) -> int:
    """The pool's least block, by size and then `tie`, of at least `size` > 0 bytes, or NONE."""
    bin = bin_of(pool, size)
    block = treap.first_of_size(heap, heap.root[bin], size)
    return block if block != NONE else _first_above(heap, bin)


@kernel
def first_from(heap: Heap, pool: int, size: int) -> int:
    """A ranked pool's first block among those filed as `size` or more, or NONE."""
    return _first_above(heap, bin_of(pool, size) - 1)


@kernel
def next_fit(heap: Heap, block: int) -> int:
    """The block that follows an indexed one in its pool's order, or NONE."""
    following = treap.successor(heap, block)
    return following if following != NONE else _first_above(heap, heap.bin[block])


@kernel
def largest(heap: Heap, pool: int) -> int:
    """The last block in a pool's order, or NONE."""
    if heap.word_bits[pool] == 0:
        return NONE
    at = (pool << (BIN_BITS - 6)) + highest_bit(heap.word_bits[pool])
    block = heap.root[(at << 6) + highest_bit(heap.bin_bits[at])]
    while heap.higher[block] != NONE:
        block = heap.higher[block]
    return block
