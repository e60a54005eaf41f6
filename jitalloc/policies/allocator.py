"""A policy driven one call at a time, from Python or from the user's own `@njit` code."""

import itertools
import operator
from typing import Any, NamedTuple

import numpy as np
from numba.extending import overload_method, register_model, typeof_impl

from jitalloc.compiled.jit import brief_entry, kernel
from jitalloc.compiled.struct import StructModel, StructType, address_of, pointer_as
from jitalloc.engine import step
from jitalloc.engine.blocks import data_offset
from jitalloc.engine.check import check
from jitalloc.engine.heap import FREE, HEAP, NONE, Heap
from jitalloc.engine.system import System
from jitalloc.errors import ArgumentError, OutOfMemory, StateError
from jitalloc.policies.policy import Policy
from jitalloc.policies.registry import DEFAULT, PolicyLike
from jitalloc.policies.registry import policy as as_policy
from jitalloc.support.arguments import whole_number
from jitalloc.units import MAX_SIZE, Size, format_size, parse_size

_NOT_LIVE = "the block is already free, or is not from this allocator"
_NO_ROOM = "the allocator's tables are full: call reserve(blocks) before the compiled loop"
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


class Allocator:
    """A policy over simulated memory, driven step by step. It is not thread-safe.

    It can be passed to `@njit` code, which may call `allocate`, `free`, `release` and `address`.
    Tables cannot grow there, so call `reserve` first.
    """

    def __init__(self, policy: PolicyLike = DEFAULT, capacity: Size | None = None) -> None:
        self.policy = as_policy(policy)
        self.capacity = None if capacity is None else parse_size(capacity, "capacity")
        self._heap = stepping_heap(self.policy, self.capacity)
        self._pointer = self._heap.pointer
        self._step = _step.direct(5)

    def allocate(self, size: Size, stream: int = 0, pool: int = 0) -> int:
        """A handle for a new block. Raises `OutOfMemory` if the policy cannot serve it."""
        size = size if type(size) is int and 0 <= size < 2**40 else parse_size(size)
        if stream or pool:
            stream = whole_number(stream, "stream", -(2**63), 2**63 - 1)
            pool = whole_number(pool, "pool")
        handle = self._run(_ALLOCATE, size, stream or 0, pool or 0)
        if handle == step.REFUSED:
            raise out_of_memory(self._heap, size)
        return handle

    def free(self, handle: int) -> None:
        """Raises `StateError`, and changes nothing, if the handle is not live."""
        self._on_handle(_FREE, handle)

    def release(self) -> int:
        """Give back what the policy gives back on request, and return how many bytes that was."""
        return self._run(_RELEASE)

    def address(self, handle: int) -> int:
        """The user's pointer in the simulated address space; 0 for a request of no bytes."""
        return self._on_handle(_ADDRESS, handle)

    def block(self, handle: int) -> Block:
        """Where a live allocation lies."""
        self.address(handle)  # which refuses a handle that is not live
        return block_at(self._heap, handle)

    def blocks(self) -> dict[str, np.ndarray]:
        """The block table: `segment`, `offset`, `size`, `requested`, `state` and `index`."""
        return self._heap.block_table()

    def stats(self) -> Stats:
        return stats_of(self._heap)

    def check(self) -> None:
        """Verify every invariant. Raises `StateError`, which names the row that is corrupt."""
        check(self._heap)

    def reserve(self, blocks: int, streams: int = 0) -> None:
        """Make room for compiled code to hold this many more live blocks, on that many streams."""
        blocks = whole_number(blocks, "blocks", most=2**28)
        streams = whole_number(streams, "streams", most=2**28)
        self._heap.make_room(4 * blocks, 2 * blocks, blocks, streams)

    def __repr__(self) -> str:
        held = format_size(self._heap.allocated), format_size(self._heap.reserved)
        return f"<Allocator {self.policy}: {held[0]} allocated, {held[1]} reserved>"

    def _run(self, call: int, first: int = 0, second: int = 0, third: int = 0) -> int:
        while (outcome := self._step(self._pointer, call, first, second, third)) == step.NEEDS_ROOM:
            self._heap.make_room(slots=1, lanes=1)
        return outcome

    def _on_handle(self, call: int, handle: int) -> int:
        try:
            number = operator.index(handle)
        except TypeError:
            raise ArgumentError(f"a handle is what allocate returned, not {handle!r}") from None
        outcome = self._run(call, number) if 0 < number < 2**63 else step.BAD_HANDLE
        if outcome == step.BAD_HANDLE:
            raise StateError(f"handle {handle}: {_NOT_LIVE}")
        return outcome


_ALLOCATE, _FREE, _RELEASE, _ADDRESS = range(4)


@brief_entry
def _step(pointer: int, call: int, first: int, second: int, third: int) -> int:
    heap = pointer_as(pointer, HEAP)
    if call == _ALLOCATE:
        return step.allocate(heap, first, second, third)
    if call == _FREE:
        return step.free(heap, first)
    return step.release(heap) if call == _RELEASE else step.address(heap, first)


class _AllocatorType(StructType):
    """An `Allocator` in compiled code: its heap, with methods."""


register_model(_AllocatorType)(StructModel)
_ALLOCATOR = _AllocatorType(Heap, "Allocator")
typeof_impl.register(Allocator)(lambda allocator, context: _ALLOCATOR)


@kernel
def _raising(outcome: int) -> int:
    if outcome == step.REFUSED:
        raise OutOfMemory("the policy cannot serve this request")
    if outcome == step.NEEDS_ROOM:
        raise StateError(_NO_ROOM)
    if outcome == step.BAD_SIZE:
        raise ArgumentError("size must be from 0 to 1 PiB")
    if outcome == step.BAD_HANDLE:
        raise StateError(_NOT_LIVE)
    return outcome


@kernel
def _heap_of(allocator: Any) -> Heap:
    return pointer_as(address_of(allocator), HEAP)


@overload_method(_AllocatorType, "allocate", strict=False)
def _allocate(self: Any, size: Any, stream: Any = 0, pool: Any = 0) -> Any:
    def allocate(self: Any, size: Any, stream: Any = 0, pool: Any = 0) -> int:
        return _raising(step.allocate(_heap_of(self), int(size), int(stream), max(int(pool), 0)))

    return allocate


@overload_method(_AllocatorType, "free", strict=False)
def _free(self: Any, handle: Any) -> Any:
    def free(self: Any, handle: Any) -> None:
        _raising(step.free(_heap_of(self), int(handle)))

    return free


@overload_method(_AllocatorType, "release", strict=False)
def _release(self: Any) -> Any:
    return lambda self: _raising(step.release(_heap_of(self)))


@overload_method(_AllocatorType, "address", strict=False)
def _address(self: Any, handle: Any) -> Any:
    return lambda self, handle: _raising(step.address(_heap_of(self), int(handle)))
