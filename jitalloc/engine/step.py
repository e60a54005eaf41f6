"""One event at a time, through the same compiled loop as a replay.

Each function here makes a chunk of one event and runs `heap.replay` on it. A handle is a slot
with a ticket above it, so one that is stale, or is another heap's, is told from a live one.
"""

from jitalloc.compiled.jit import call_entry, inlined, kernel
from jitalloc.compiled.struct import address_of
from jitalloc.engine.blocks import data_offset
from jitalloc.engine.heap import NONE, Heap
from jitalloc.engine.ops import OP_ALLOC, OP_FREE, OP_RELEASE
from jitalloc.units import MAX_SIZE

DONE = 0
REFUSED, NEEDS_ROOM, BAD_SIZE, BAD_HANDLE = -1, -2, -3, -4
"""What a step returns in place of a handle or DONE. Only a refusal has changed anything."""

SLOT_MASK = (1 << 32) - 1
TICKET_MASK = (1 << 30) - 1


@inlined
def _run(heap: Heap, op: int, slot: int, size: int, lane: int) -> None:
    heap.event_op[0], heap.event_slot[0] = op, slot
    heap.event_size[0], heap.event_lane[0] = size, lane
    heap.event, heap.end = 0, 1
    call_entry(heap.replay, address_of(heap))
    heap.first_event += 1


@kernel
def _lane_of(heap: Heap, stream: int, pool: int) -> int:
    for lane in range(heap.lanes):
        if heap.lane_stream[lane] == stream and heap.lane_pool[lane] == pool:
            return lane
    lane = heap.lanes
    if lane == heap.lane_rows:
        return NEEDS_ROOM
    heap.lane_stream[lane], heap.lane_pool[lane] = stream, pool
    heap.lanes += 1
    return lane


@kernel
def allocate(heap: Heap, size: int, stream: int, pool: int) -> int:
    """A handle, which is positive, or why there is none."""
    if not 0 <= size <= MAX_SIZE:
        return BAD_SIZE
    lane, slot = _lane_of(heap, stream, pool), heap.spare_slot or heap.slots
    if heap.paused or lane == NEEDS_ROOM or slot == heap.slot_rows:
        return NEEDS_ROOM
    failures = heap.failure_count
    _run(heap, OP_ALLOC, slot, size, lane)
    if heap.failure_count != failures:
        return REFUSED
    heap.slots += slot == heap.slots
    heap.spare_slot = heap.ticket[slot]
    heap.tickets += 1
    heap.ticket[slot] = handle = ((heap.tickets & TICKET_MASK) + 1) << 32 | slot
    return handle


@inlined
def is_live(heap: Heap, handle: int) -> bool:
    slot = handle & SLOT_MASK
    return handle > SLOT_MASK and slot < heap.slots and heap.ticket[slot] == handle


@kernel
def free(heap: Heap, handle: int, stream: int = 0) -> int:
    if not is_live(heap, handle):
        return BAD_HANDLE
    lane = _lane_of(heap, stream, 0) if stream else 0
    if heap.paused or lane == NEEDS_ROOM:
        return NEEDS_ROOM
    slot = handle & SLOT_MASK
    _run(heap, OP_FREE, slot, 0, lane)
    heap.ticket[slot], heap.spare_slot = heap.spare_slot, slot
    return DONE


@kernel
def release(heap: Heap) -> int:
    """The bytes given back."""
    if heap.paused:
        return NEEDS_ROOM
    before = heap.reserved
    _run(heap, OP_RELEASE, 0, 0, 0)
    return before - heap.reserved


@kernel
def address(heap: Heap, handle: int) -> int:
    """The user's pointer, which is 0 for a request of no bytes."""
    if not is_live(heap, handle):
        return BAD_HANDLE
    block = heap.block_of[handle & SLOT_MASK]
    return 0 if block == NONE else heap.segment_base[heap.segment[block]] + data_offset(heap, block)
