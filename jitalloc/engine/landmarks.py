"""Finds a place in a long bin without walking all of its list.

A walk makes every few blocks that it passes *landmarks*, and a treap of those gives later walks a
start near their goal. A block becomes one at most once while it is indexed, which pays for the
walk, so a search costs O(log n) amortised. Priorities are a hash of the row, so that holds
whatever the trace.
"""

from typing import Any

import numpy as np

from jitalloc.compiled.jit import inlined, kernel, out_of_line
from jitalloc.engine.heap import LANDMARK, NONE, Heap

_SPACING = 8
_MIX, _HALF = np.uint64(0x2545F4914F6CDD1D), np.uint64(32)  # signed overflow is undefined


@inlined
def priority(block: int) -> np.uint64:
    mixed = np.uint64(block) * _MIX
    return (mixed ^ (mixed >> _HALF)) * _MIX


@inlined
def precedes(heap: Heap, keys: Any, key: int, tie: int, block: int) -> bool:
    """Whether (key, tie) comes before a block. The sum compares both without a branch."""
    return key < keys[block] + (tie < heap.tie[block])


@kernel
def seek(heap: Heap, bin: int, keys: Any, key: int, tie: int) -> int:
    """The last block of a bin that (key, tie) does not precede, or NONE."""
    out_of_line()
    block, node = NONE, heap.root[bin]
    while node != NONE:
        if precedes(heap, keys, key, tie, node):
            node = heap.lower[node]
        else:
            block, node = node, heap.higher[node]
    following, passed = heap.first[bin] if block == NONE else heap.next[block], 0
    while following != NONE and not precedes(heap, keys, key, tie, following):
        block, following, passed = following, heap.next[following], passed + 1
        if passed % _SPACING == 0 and not heap.bin[block] & LANDMARK:
            _mark(heap, bin, keys, block)
    return block


@kernel
def _mark(heap: Heap, bin: int, keys: Any, block: int) -> None:
    out_of_line()
    heap.bin[block] |= LANDMARK
    parent, node, is_lower = NONE, heap.root[bin], False
    while node != NONE:
        parent, is_lower = node, precedes(heap, keys, keys[block], heap.tie[block], node)
        node = heap.lower[node] if is_lower else heap.higher[node]
    heap.lower[block], heap.higher[block], heap.parent[block] = NONE, NONE, parent
    if parent == NONE:
        heap.root[bin] = block
    elif is_lower:
        heap.lower[parent] = block
    else:
        heap.higher[parent] = block
    while heap.parent[block] != NONE and priority(block) > priority(heap.parent[block]):
        _rotate_up(heap, bin, block)


@kernel
def unmark(heap: Heap, bin: int, block: int) -> None:
    """Take a landmark out of its bin's tree."""
    out_of_line()
    lower, higher = heap.lower[block], heap.higher[block]
    while lower != NONE and higher != NONE:
        _rotate_up(heap, bin, lower if priority(lower) > priority(higher) else higher)
        lower, higher = heap.lower[block], heap.higher[block]
    _replace(heap, bin, block, lower | higher)


@inlined
def _replace(heap: Heap, bin: int, old: int, new: int) -> None:
    parent = heap.parent[new] = heap.parent[old]
    if parent == NONE:
        heap.root[bin] = new
    elif heap.lower[parent] == old:
        heap.lower[parent] = new
    else:
        heap.higher[parent] = new


@inlined
def _rotate_up(heap: Heap, bin: int, block: int) -> None:
    parent = heap.parent[block]
    if heap.lower[parent] == block:
        inner = heap.lower[parent] = heap.higher[block]
        heap.higher[block] = parent
    else:
        inner = heap.higher[parent] = heap.lower[block]
        heap.lower[block] = parent
    heap.parent[inner] = parent
    _replace(heap, bin, parent, block)
    heap.parent[parent] = block
