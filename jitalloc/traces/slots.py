"""Maps a trace's ids to slots: small numbers that are used again once a block is freed.

A replay then finds a block by indexing, and needs memory only for the live blocks.
"""

import numpy as np

from jitalloc.compiled.jit import entry, inlined
from jitalloc.engine.ops import OP_ALLOC, OP_FREE

NO_SLOT = 0
"""The slot of a release, and of a free whose id is not live."""

_ID, _SLOT = range(2)
_STREAM, _POOL = range(2)
_TAKEN, _SPARE = range(2)
_GOLDEN, _HALF = np.uint64(0x9E3779B97F4A7C15), np.uint64(32)


class SlotMap:
    """A hash table of the live ids, with linear probing."""

    def __init__(self) -> None:
        self._cells = np.zeros((1024, 2), np.int64)
        self._spare = np.zeros(256, np.uint32)
        self._counts = np.zeros(2, np.int64)

    @property
    def slots(self) -> int:
        """One more than the highest slot given so far."""
        return int(self._counts[_TAKEN]) + 1

    def live(self) -> np.ndarray:
        """The ids that are live, in no order."""
        return self._cells[self._cells[:, _SLOT] != NO_SLOT, _ID]

    def assign(self, op: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """The slot of each event, stopping short at an allocation whose id is live."""
        slot = np.zeros(len(op), np.uint32)
        done = 0
        while True:
            done, full = _assign(op, ids, slot, done, self._cells, self._spare, self._counts)
            if not full:
                return slot[:done]
            old, self._cells = self._cells, np.zeros((4 * len(self._cells), 2), np.int64)
            self._spare = np.zeros(4 * len(self._spare), np.uint32)
            _rehash(old, self._cells)


class LaneMap:
    """Numbers the pairs of stream and private pool as they appear. The pair (0, 0) is 0.

    A chunk's frees are numbered last, so they do not change the numbers of its other events.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._cells = np.zeros(0, np.uint32)
        self._pairs = np.zeros((1, 2), np.int64)
        self._count = 1

    @property
    def pairs(self) -> tuple[tuple[int, int], ...]:
        return tuple((stream, pool) for stream, pool in self._pairs[: self._count].tolist())

    def assign(self, op: np.ndarray, stream: np.ndarray, pool: np.ndarray) -> np.ndarray | None:
        """Each event's number, or None if there are too many. An empty column is all 0."""
        if not len(self._cells):
            self._cells = np.zeros(2 << self._most.bit_length(), np.uint32)
            self._pairs = np.zeros((self._most, 2), np.int64)
        lane = np.zeros(len(op), np.uint32)
        for frees in (False, True):
            tables = self._cells, self._pairs, self._count
            self._count = _assign_lanes(op, frees, stream, pool, lane, *tables)
        return lane if self._count <= self._most else None


@inlined
def _home(key: int, mask: int) -> int:
    mixed = np.uint64(key) * _GOLDEN
    return np.int64((mixed ^ (mixed >> _HALF)) * _GOLDEN >> _HALF) & mask  # type: ignore[return-value]


@inlined
def _find(cells: np.ndarray, key: int) -> int:
    """The cell that holds the id, or the empty one where it belongs."""
    mask = len(cells) - 1
    at = _home(key, mask)
    while cells[at, _SLOT] != NO_SLOT and cells[at, _ID] != key:
        at = (at + 1) & mask
    return at


@inlined
def _delete(cells: np.ndarray, gap: int) -> None:
    """Empty a cell, and move back the later ones that a probe would no longer reach."""
    mask = len(cells) - 1
    at = (gap + 1) & mask
    while cells[at, _SLOT] != NO_SLOT:
        if (at - _home(cells[at, _ID], mask)) & mask >= (at - gap) & mask:
            cells[gap, _ID], cells[gap, _SLOT] = cells[at, _ID], cells[at, _SLOT]
            gap = at
        at = (at + 1) & mask
    cells[gap, _SLOT] = NO_SLOT


@entry
def _assign(
    op: np.ndarray,
    ids: np.ndarray,
    slot: np.ndarray,
    start: int,
    cells: np.ndarray,
    spare: np.ndarray,
    counts: np.ndarray,
) -> tuple[int, bool]:
    for event in range(start, len(op)):
        at = _find(cells, ids[event])
        if op[event] == OP_ALLOC:
            if cells[at, _SLOT] != NO_SLOT:
                return event, False
            if counts[_SPARE]:
                counts[_SPARE] -= 1
                slot[event] = spare[counts[_SPARE]]
            elif counts[_TAKEN] < len(spare):
                counts[_TAKEN] += 1
                slot[event] = counts[_TAKEN]
            else:
                return event, True
            cells[at, _ID], cells[at, _SLOT] = ids[event], slot[event]
        elif op[event] == OP_FREE and cells[at, _SLOT] != NO_SLOT:
            slot[event] = spare[counts[_SPARE]] = cells[at, _SLOT]
            counts[_SPARE] += 1
            _delete(cells, at)
    return len(op), False


@entry
def _rehash(old: np.ndarray, cells: np.ndarray) -> None:
    for row in range(len(old)):
        if old[row, _SLOT] != NO_SLOT:
            at = _find(cells, old[row, _ID])
            cells[at, _ID], cells[at, _SLOT] = old[row, _ID], old[row, _SLOT]


@entry
def _assign_lanes(
    op: np.ndarray,
    frees: bool,
    streams: np.ndarray,
    pools: np.ndarray,
    lane: np.ndarray,
    cells: np.ndarray,
    pairs: np.ndarray,
    count: int,
) -> int:
    mask = len(cells) - 1
    for event in range(len(op)):
        stream = streams[event] if len(streams) else 0
        pool = pools[event] if len(pools) else 0
        if (op[event] == OP_FREE) != frees or stream == pool == 0:
            continue
        at = _home(int(stream + pool * _GOLDEN), mask)
        while cells[at] and (
            pairs[cells[at], _STREAM] != stream or pairs[cells[at], _POOL] != pool
        ):
            at = (at + 1) & mask
        if not cells[at]:
            if count >= len(pairs):
                return len(pairs) + 1
            cells[at], pairs[count, _STREAM], pairs[count, _POOL] = count, stream, pool
            count += 1
        lane[event] = cells[at]
    return count
