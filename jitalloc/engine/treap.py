"""The tree of one bin: a treap ordered by a key column and then by `tie`.

A block's priority is a hash of its row, so the depth is logarithmic whatever the trace.
"""

from typing import Any

import numpy as np

from jitalloc.engine.heap import NONE, Heap
from jitalloc.engine.jit import inlined, kernel, out_of_line

_MIX, _HALF = np.uint64(0x2545F4914F6CDD1D), np.uint64(32)  # signed overflow is undefined


@inlined
def priority(block: int) -> np.uint64:
    mixed = np.uint64(block) * _MIX
    return (mixed ^ (mixed >> _HALF)) * _MIX


@inlined
def _replace_child(heap: Heap, bin: int, parent: int, old: int, new: int) -> None:
    heap.parent[new] = parent
    if parent == NONE:
        heap.root[bin] = new
    elif heap.lower[parent] == old:
        heap.lower[parent] = new
    else:
        heap.higher[parent] = new


@inlined
def _rotate_up(heap: Heap, bin: int, block: int, parent: int) -> None:
    if heap.lower[parent] == block:
        inner = heap.lower[parent] = heap.higher[block]
        heap.higher[block] = parent
    else:
        inner = heap.higher[parent] = heap.lower[block]
        heap.lower[block] = parent
    heap.parent[inner] = parent
    _replace_child(heap, bin, heap.parent[parent], parent, block)
    heap.parent[parent] = block


@kernel
def link(heap: Heap, bin: int, block: int, keys: Any) -> None:
    """Add a block with no children to a tree that is not empty."""
    out_of_line()
    key, tie = keys[block], heap.tie[block]
    parent, node, before = NONE, heap.root[bin], False
    while node != NONE:
        parent = node
        before = (key < keys[node]) | ((key == keys[node]) & (tie < heap.tie[node]))
        lower, higher = heap.lower[node], heap.higher[node]
        node = lower if before else higher
    if before:
        heap.lower[parent] = block
    else:
        heap.higher[parent] = block
    heap.parent[block] = parent
    while parent != NONE and priority(block) > priority(parent):
        _rotate_up(heap, bin, block, parent)
        parent = heap.parent[block]


@kernel
def unlink(heap: Heap, bin: int, block: int) -> None:
    """Take a block out of a tree that holds others, and clear its links."""
    out_of_line()
    lower, higher = heap.lower[block], heap.higher[block]
    while lower != NONE and higher != NONE:
        _rotate_up(heap, bin, lower if priority(lower) > priority(higher) else higher, block)
        lower, higher = heap.lower[block], heap.higher[block]
    _replace_child(heap, bin, heap.parent[block], block, lower | higher)
    heap.lower[block] = heap.higher[block] = heap.parent[block] = NONE


@inlined
def lowest(heap: Heap, node: int) -> int:
    """The first block of a subtree."""
    while heap.lower[node] != NONE:
        node = heap.lower[node]
    return node


@inlined
def first_of_size(heap: Heap, node: int, size: int) -> int:
    """The first block of a subtree that has at least `size` bytes, or NONE."""
    found = NONE
    while node != NONE:
        if heap.size[node] >= size:
            found, node = node, heap.lower[node]
        else:
            node = heap.higher[node]
    return found


@kernel
def successor(heap: Heap, node: int) -> int:
    """The next block of the same tree, or NONE."""
    if heap.higher[node] != NONE:
        return lowest(heap, heap.higher[node])
    while heap.parent[node] != NONE and heap.higher[heap.parent[node]] == node:
        node = heap.parent[node]
    return heap.parent[node]
