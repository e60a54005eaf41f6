"""Fills a heap with the segments and blocks that a recording started with."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jitalloc.compiled.jit import entry
from jitalloc.compiled.struct import pointer_as
from jitalloc.engine.blocks import shelve
from jitalloc.engine.heap import FREE, HEAP, HOLE, NONE, SEGMENT_ALIGNMENT, USED, Heap
from jitalloc.errors import TraceError
from jitalloc.policies.model import Model
from jitalloc.replay.system import UNRECORDED
from jitalloc.traces.chunk import Chunk
from jitalloc.traces.origin import Recording
from jitalloc.units import MAX_SIZE

_IMPOSSIBLE = range(UNRECORDED, 2 * UNRECORDED)
_HIGHEST = 2**63 - UNRECORDED
"""Addresses with bit 63 set, as on XPU, are negative numbers, which keep their order."""


class Inconsistent(TraceError):
    """A recorded start that no allocator could have been in."""


class _Segment(NamedTuple):
    base: int
    size: int
    pool: int
    expandable: bool
    stretches: list[tuple[int, int]]
    """The start and end of each part that has memory."""


def lay_out(
    heap: Heap,
    model: Model,
    recording: Recording,
    head: list[Chunk],
    lane_of: Callable[[int, int], int],
    oldest_first: bool,
) -> None:
    """Fill an empty heap with the recorded start, whose blocks are the first events in `head`."""
    count = len(recording.start_blocks)
    address, request, slot = (
        np.concatenate([np.empty(0, np.int64), *map(column, head)])[:count]
        for column in (lambda c: c["address"], lambda c: c.size, lambda c: c.links.slot)
    )
    segments = _segments(heap, model, recording, lane_of)
    if not oldest_first:
        segments.reverse()
    heap.make_room(2 * count + 3 * len(recording.start_segments) + 1, len(segments))
    order = np.argsort(address, kind="stable")
    starts = address[order] - heap.header
    used = np.column_stack([starts, recording.start_blocks[order], request[order], slot[order]])
    placed = 0
    for segment in segments:
        pieces, at = [], segment.base
        for start, end in segment.stretches:
            pieces.append((HOLE, start - at, 0, 0))
            at = start
            inside = used[slice(*np.searchsorted(starts, (start, end)))].tolist()
            for block, size, asked, owner in inside:
                pieces += [(FREE, block - at, 0, 0), (USED, size, asked, owner)]
                at = block + size
            pieces.append((FREE, end - at, 0, 0))
            at, placed = end, placed + len(inside)
        pieces.append((HOLE, segment.base + segment.size - at, 0, 0))
        if any(size < asked or (state == USED and not size) for state, size, asked, _ in pieces):
            raise Inconsistent(f"the blocks of the segment at {segment.base:#x} overlap")
        _add_segment(heap, segment, [piece for piece in pieces if piece[1]])
    if placed != count or len(set(slot.tolist()) - {0}) != count:
        raise Inconsistent("some of the first blocks lie in no segment")
    heap.high_reserved = heap.reserved
    _shelve_all(heap.pointer)


def _segments(
    heap: Heap, model: Model, recording: Recording, lane_of: Callable[[int, int], int]
) -> list[_Segment]:
    """The starting segments, with the mapped stretches of each reservation put together."""
    found: dict[object, _Segment] = {}
    rows = sorted(recording.start_segments.tolist())
    for before, (address, size, stream, private, small, expandable) in zip(
        [None, *rows], rows, strict=False
    ):
        if not 0 < size <= MAX_SIZE or address in _IMPOSSIBLE or address >= _HIGHEST:
            raise Inconsistent(f"the segment at {address:#x} has an impossible size or address")
        if before and before[0] + before[1] > address:
            raise Inconsistent(f"the segment at {address:#x} overlaps the one before")
        pool = model.pool_for(heap, lane_of(stream, private), 1 if small else MAX_SIZE) or 0
        if not expandable:
            found[address] = _Segment(address, size, pool, False, [(address, address + size)])
            continue
        paging = model.paging(heap, pool)
        if paging is None:
            raise Inconsistent("expandable segments were turned off while the program ran")
        page, reservation = paging
        if size % page:
            raise Inconsistent(f"the stretch at {address:#x} is not made of whole pages")
        if (pool, address % page) not in found:
            base = _reservation_start(
                address, page, recording, sum(before[:2]) if before else -(2**63)
            )
            found[pool, address % page] = _Segment(
                base, reservation + -reservation % page, pool, True, []
            )
        stretches = found[pool, address % page].stretches
        start = stretches.pop()[0] if stretches and stretches[-1][1] == address else address
        stretches.append((start, address + size))
    return [s._replace(size=max(s.size, s.stretches[-1][1] - s.base)) for s in found.values()]


def _reservation_start(address: int, page: int, recording: Recording, floor: int) -> int:
    """No snapshot says where a reservation starts, but pages that are mapped later can show it.

    Pages farther below the first stretch than the allocator ever held are taken to be another's.
    """
    calls = recording.system_calls
    floor = max(floor, address - (recording.peak_reserved or 0))
    maps = calls[(calls["change"] > 0) & (calls["change"] % page == 0)]["address"]
    return int(maps[(maps >= floor) & ((address - maps) % page == 0)].min(initial=address))


def _add_segment(heap: Heap, segment: _Segment, pieces: list[tuple[int, int, int, int]]) -> None:
    row, blocks = heap.segments, np.arange(heap.blocks, heap.blocks + len(pieces))
    state, size, request, slot = np.array(pieces, np.int64).T
    address = segment.base if heap.follow_system else heap.next_address
    held = int(size[state != HOLE].sum())
    heap.state[blocks], heap.size[blocks], heap.request[blocks] = state, size, request
    heap.segment[blocks], heap.address[blocks] = row, address + np.cumsum(size) - size
    heap.left[blocks], heap.right[blocks] = [NONE, *blocks[:-1]], [*blocks[1:], NONE]
    if heap.own_ties:
        heap.tie[blocks] = blocks
    heap.block_of[slot[state == USED]] = blocks[state == USED]
    heap.segment_first[row], heap.segment_pool[row] = blocks[0], segment.pool
    heap.segment_address[row], heap.segment_base[row] = address, segment.base
    heap.segment_size[row], heap.segment_held[row] = segment.size, held
    heap.segment_number[row], heap.segment_expandable[row] = heap.segments_made, segment.expandable
    heap.blocks += len(pieces)
    heap.segments += 1
    heap.segments_made += 1
    heap.reserved += held
    heap.next_address += segment.size + -segment.size % SEGMENT_ALIGNMENT


@entry
def _shelve_all(pointer: int) -> None:
    heap = pointer_as(pointer, HEAP)
    for block in range(1, heap.blocks):
        if heap.state[block] == FREE:
            shelve(heap, block)
