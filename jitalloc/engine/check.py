"""Verifies every invariant of a heap. It takes the place of the guards in Paddle's descriptors."""

import itertools
from types import SimpleNamespace

import numpy as np

from jitalloc.compiled.struct import Column
from jitalloc.engine.by_address import last_byte
from jitalloc.engine.heap import (
    BIN_BITS,
    CACHED,
    FREE,
    HOLE,
    HUGE,
    INVALID,
    LANDMARK,
    NODE_CELLS,
    NONE,
    STATE_NAMES,
    USED,
    Heap,
)
from jitalloc.engine.landmarks import priority
from jitalloc.errors import StateError


def check(heap: Heap) -> None:
    """Raise `StateError`, naming the row, if anything is inconsistent. Takes O(rows) in Python."""
    rows = {"block": heap.blocks, "segment": heap.segments, "slot": heap.slots}
    tables = SimpleNamespace()
    for name, field in Heap.fields.items():
        if isinstance(field, Column) and field.table in rows:
            setattr(tables, name, getattr(heap, name)[: rows[field.table]].tolist())
    _check_links(heap, tables)
    _check_rows(heap, tables, _check_segments(heap, tables))
    _check_index(heap, tables)
    _check_owners(heap, tables)
    if heap.check_policy:
        heap.check_policy(heap)


def _require(condition: object, table: str, row: int, problem: str) -> None:
    if not condition:
        raise StateError(f"corrupt heap: {table} row {row} {problem}")


def _check_links(heap: Heap, t: SimpleNamespace) -> None:
    _require(t.state[NONE] == INVALID and not t.size[NONE], "block", NONE, "is in use")
    for name in ("left", "right", "previous", "next", "lower", "higher", "parent", "segment"):
        limit = heap.segments if name == "segment" else heap.blocks
        for row in np.flatnonzero(getattr(heap, name)[: heap.blocks] >= limit).tolist():
            _require(False, "block", row, f"has a {name} outside the table")
    for row, first in enumerate(t.segment_first):
        _require(first < heap.blocks, "segment", row, "has a first block outside the table")
        pool = t.segment_pool[row]
        _require(pool < len(heap.tree), "segment", row, f"is in pool {pool}, which does not exist")


def _check_segments(heap: Heap, t: SimpleNamespace) -> set[int]:
    """Blocks tile their segments. Returns all the blocks found."""
    found: set[int] = set()
    touched = set(t.touched[: heap.touched_count])
    for segment, block in enumerate(t.segment_first):
        listed = segment in touched
        _require(listed == t.segment_touched[segment], "segment", segment, "is wrongly listed")
        if block == NONE:
            _require(not t.segment_held[segment], "segment", segment, "is gone but holds memory")
            continue
        left, at, mapped = NONE, t.segment_address[segment], 0
        while block != NONE:
            _require(block not in found, "block", left or block, "leads to a block twice")
            _require(t.left[block] == left, "block", block, f"is not the right buddy of row {left}")
            _require(t.segment[block] == segment, "block", block, "names the wrong segment")
            valid = t.state[block] != INVALID and t.state[block] < len(STATE_NAMES)
            _require(valid, "block", block, "is invalid")
            _require(t.size[block] > 0, "block", block, "has no bytes")
            _require(
                t.address[block] == at, "block", block, f"does not start where row {left} ends"
            )
            if t.state[block] == HOLE:
                _require(t.segment_expandable[segment], "block", block, "cannot be a hole")
            if t.state[block] == HUGE:
                _require(not left and not t.right[block], "block", block, "is huge but not whole")
            found.add(block)
            at += t.size[block]
            mapped += t.size[block] * (t.state[block] != HOLE)
            left, block = block, t.right[block]
        end = t.segment_address[segment] + t.segment_size[segment]
        _require(at == end, "block", left, "does not end where its segment ends")
        _require(mapped <= t.segment_held[segment], "segment", segment, "holds too little memory")
    _require(sum(t.segment_held) == heap.reserved, "segment", NONE, "and the rest miss `reserved`")
    return found


def _check_rows(heap: Heap, t: SimpleNamespace, found: set[int]) -> None:
    """Every row is in a segment or waits to be used again."""
    block = heap.spare_block
    while block != NONE:
        _require(block not in found and t.state[block] == INVALID, "block", block, "is not spare")
        found.add(block)
        block = t.right[block]
    for block in range(1, heap.blocks):
        _require(block in found, "block", block, "is in no segment")


def _check_index(heap: Heap, t: SimpleNamespace) -> None:
    """The index holds each free block and hole once, in order, and nothing else.

    With `own_lists`, a free block may be outside it.
    """
    bins = np.flatnonzero(heap.first[1:]) + 1  # bin 0 has no list
    for bits, expected in ((heap.bin_bits, bins), (heap.word_bits, np.unique(bins >> 6))):
        marked = np.flatnonzero(np.unpackbits(bits.view(np.uint8), bitorder="little"))
        for row in np.setxor1d(marked, expected).tolist():
            _require(False, "bitmap", row >> 6, "disagrees with the bins")
    indexed: set[int] = set()
    for bin in np.union1d(bins, np.flatnonzero(heap.root)).tolist():
        blocks = _check_list(heap, t, bin, indexed)
        marked_rows = [block for block in blocks if t.bin[block] & LANDMARK]
        _require(heap.root[bin] < heap.blocks, "bin", bin, "has a root outside the table")
        in_tree = _in_order(t, int(heap.root[bin]))
        for listed, found in itertools.zip_longest(marked_rows, in_tree):
            _require(listed == found, "block", listed or found, "is a misplaced landmark")
    for pool in np.flatnonzero(heap.tree).tolist():
        _check_tree(heap, t, pool, indexed)
    for block in range(1, heap.blocks):
        if t.state[block] in (FREE, HOLE):
            filed = block in indexed or (heap.own_lists and not t.bin[block])
            _require(filed, "block", block, "is free but not in the index")
        else:
            _require(not t.bin[block], "block", block, "is in the index but not free")


def _check_list(heap: Heap, t: SimpleNamespace, bin: int, indexed: set[int]) -> list[int]:
    pool, blocks = bin >> BIN_BITS, []
    keys = t.rank if heap.ranked[pool] else t.size
    before, block = NONE, int(heap.first[bin])
    _require(block < heap.blocks, "bin", bin, "has a first block outside the table")
    while block != NONE:
        follows = block not in indexed and t.previous[block] == before
        _require(follows, "block", block, f"does not follow row {before} in its bin")
        ordered = (keys[before], t.tie[before]) <= (keys[block], t.tie[block])
        _require(ordered or before == NONE, "block", block, f"is out of order after row {before}")
        fits = heap.ranked[pool] or bin % (1 << BIN_BITS) == _size_class(t.size[block])
        _require(fits and t.bin[block] & ~LANDMARK == bin, "block", block, "is in the wrong bin")
        _require_pool(t, block, pool)
        indexed.add(block)
        blocks.append(block)
        before, block = block, t.next[block]
    return blocks


def _check_tree(heap: Heap, t: SimpleNamespace, pool: int, indexed: set[int]) -> None:
    """A pool's B-tree has its blocks in address order, under true sizes and dividing addresses."""

    def leaves(node: int, level: int) -> list[int]:
        _require(0 < node < heap.cells, "node", node, "is outside the table")
        blocks: list[int] = []
        for cell in node + np.flatnonzero(heap.cell_size[node : node + NODE_CELLS]):
            address, row = heap.cell_address[cell], int(heap.cell_row[cell])
            below = leaves(row, level - 1) if level else [row]
            _require(below and max(below) < heap.blocks, "node", node, "has a cell with no block")
            largest = max(t.size[block] for block in below)
            _require(heap.cell_size[cell] == largest, "block", below[0], "is filed as another size")
            divides = not blocks or last_byte(heap, blocks[-1]) < address <= last_byte(
                heap, below[0]
            )
            exact = level or address == last_byte(heap, row)
            _require(divides and exact, "block", below[0], "is out of order, or is indexed twice")
            blocks += below
        return blocks

    for block in leaves(int(heap.tree[pool]), int(heap.tree_height[pool])):
        filed = t.bin[block] == LANDMARK | pool << BIN_BITS and block not in indexed
        _require(filed, "block", block, "is in the wrong bin")
        _require_pool(t, block, pool)
        indexed.add(block)


def _require_pool(t: SimpleNamespace, block: int, pool: int) -> None:
    own = t.state[block] == HOLE or t.segment_pool[t.segment[block]] == pool
    _require(own, "block", block, "is in another pool than its segment")


def _size_class(size: int) -> int:
    power = size.bit_length() - 1
    return 64 * power + 64 * size // 2**power


def _in_order(t: SimpleNamespace, root: int) -> list[int]:
    seen: set[int] = set()
    blocks: list[int] = []
    path: list[int] = []
    parent, block = NONE, root
    while block != NONE or path:
        if block == NONE:
            parent = path.pop()
            blocks.append(parent)
            block = t.higher[parent]
            continue
        _require(block not in seen, "block", parent or block, "leads to an indexed block twice")
        _require(t.parent[block] == parent, "block", block, f"is not the child of row {parent}")
        if parent != NONE:
            with np.errstate(over="ignore"):
                balanced = priority(block) <= priority(parent)
            _require(balanced, "block", block, "outranks its parent")
        seen.add(block)
        path.append(block)
        parent, block = block, t.lower[block]
    return blocks


def _check_owners(heap: Heap, t: SimpleNamespace) -> None:
    """Each block in use belongs to one slot, and the totals are their sums."""
    owned: set[int] = set()
    for slot, block in enumerate(t.block_of):
        if block != NONE:
            in_use = block < heap.blocks and t.state[block] in (USED, HUGE)
            _require(in_use and block not in owned, "slot", slot, f"cannot own block row {block}")
            owned.add(block)
    for block in range(1, heap.blocks):
        if t.state[block] in (USED, HUGE):
            _require(block in owned, "block", block, "is in use but has no owner")
            need = t.request[block] + heap.header + heap.alignment - heap.overlap
            _require(t.size[block] >= need, "block", block, "is smaller than its request")
    if block := heap.resizing:
        waits = block < heap.blocks and t.state[block] == CACHED
        _require(waits, "block", block, "is being resized but is not cached")
    for total, column in (("requested", t.request), ("allocated", t.size)):
        if getattr(heap, total) != sum(column[block] for block in owned):
            raise StateError(f"corrupt heap: the blocks in use do not add up to `{total}`")
