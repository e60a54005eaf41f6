"""What `Allocator` and `Arena` share: a heap to drive one call at a time, and its figures."""

import itertools
from typing import NamedTuple

import numpy as np

from jitalloc.engine import step
from jitalloc.engine.blocks import data_offset
from jitalloc.engine.heap import FREE, NONE, Heap
from jitalloc.engine.system import System
from jitalloc.errors import OutOfMemory
from jitalloc.policies.policy import Policy
from jitalloc.units import MAX_SIZE, format_size

_FIRST_TICKETS = itertools.count(0, 0x278DDE6D)  # far apart, so that heaps' handles differ


class Stats(NamedTuple):
    """An allocator's figures at one moment. Sizes are bytes."""

    requested: int
    allocated: int
    reserved: int
    peak_requested: int
    peak_allocated: int
    peak_reserved: int
    free: int
    """In free blocks: reserved, but not allocated."""
    largest_free: int
    failure_count: int
    system_allocations: int
    system_frees: int


class Block(NamedTuple):
    """Where an allocation lies. A request of no bytes has no block: its segment is -1."""

    segment: int
    offset: int
    """Of the user's pointer, in the segment."""
    size: int
    """Of the whole block, header and rounding included."""
    requested: int
    address: int


def stepping_heap(policy: Policy, capacity: int | None, system: System | None = None) -> Heap:
    """A heap that the functions of `engine.step` can drive. Compiles the policy if need be."""
    heap = policy.new_heap(capacity)
    policy.compile()
    heap.replay = policy.model.loop().address()
    heap.tickets = next(_FIRST_TICKETS) & step.TICKET_MASK
    heap.make_room(slots=64, lanes=1)
    if system:
        system.attach(heap)
    return heap


def block_at(heap: Heap, handle: int) -> Block:
    """Where the allocation of a live handle lies."""
    row = heap.block_of[handle & step.SLOT_MASK]
    if row == NONE:
        return Block(-1, 0, 0, 0, 0)
    segment, offset = heap.segment[row], int(data_offset(heap, row))
    sizes = int(heap.size[row]), int(heap.request[row])
    address = int(heap.segment_base[segment]) + offset
    return Block(int(heap.segment_number[segment]), offset, *sizes, address)


def stats_of(heap: Heap) -> Stats:
    """Takes O(blocks), to find the largest free one."""
    now = heap.requested, heap.allocated, heap.reserved
    calls = heap.failure_count, heap.system_allocations, heap.system_frees
    return Stats(*now, *heap.peaks(), *_free_bytes(heap), *calls)


def _free_bytes(heap: Heap) -> tuple[int, int]:
    """The sum of the free blocks, and the largest."""
    free = heap.size[np.flatnonzero(heap.state == FREE)]
    return int(free.sum()), int(free.max(initial=0))


def out_of_memory(heap: Heap, size: int) -> OutOfMemory:
    """The error for a request that this heap has just refused."""
    free, largest = _free_bytes(heap)
    message = (
        f"cannot allocate {format_size(size)}: {format_size(free)} is free, "
        f"but the largest free block is {format_size(largest)}"
    )
    if not free:
        message = f"cannot allocate {format_size(size)}: there is no free block"
    elif largest >= size:
        message += ", which this request cannot use"
    held = format_size(heap.reserved)
    limit = f" of {format_size(heap.capacity)}" if heap.capacity <= MAX_SIZE else ""
    return OutOfMemory(f"{message} ({held}{limit} is reserved)")
