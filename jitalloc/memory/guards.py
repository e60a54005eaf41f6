"""Guard words on both sides of a block's data, which show a write that went past either end.

A guarded request is `lead` bytes, the data, and `GUARD` bytes. The last `GUARD` bytes of the lead
are the other guard; the rest of it keeps the data aligned. A `lead` of 0 means no guards.
"""

import numba
import numpy as np

from jitalloc.compiled.jit import brief_entry, inlined, kernel
from jitalloc.compiled.struct import pointer_as
from jitalloc.engine import step
from jitalloc.engine.heap import HEAP, NONE, Heap
from jitalloc.errors import StateError
from jitalloc.policies.allocator import Block, block_at
from jitalloc.units import MAX_SIZE

GUARD = 64
"""The bytes of each guard."""

_BEFORE, _AFTER = 1, 2
_SIDES = {
    _BEFORE: "the guard before its data was",
    _AFTER: "the guard after its data was",
    _BEFORE | _AFTER: "the guards on both sides of its data were",
}
_WORD = numba.from_dtype(np.dtype([("value", np.int64)]))  # a record needs no alignment
_FIXED_BITS, _VARYING_BITS = -0x5F5F5F5F5F5F5F60, 0x1F1F1F1F1F1F1F1F
_SPREAD = 0x2545F4914F6CDD1D


@inlined
def padded(size: int, lead: int) -> int:
    """The request for that much data and its guards. A request of no bytes has none."""
    return min(lead + size + GUARD, MAX_SIZE) if lead and size else size


@inlined
def _pattern(address: int) -> int:
    """Eight bytes from 0xA0 to 0xBF, which data seldom has. They depend on the address."""
    return _FIXED_BITS | (address * _SPREAD & _VARYING_BITS)


@kernel
def _guards_of(heap: Heap, handle: int, lead: int) -> tuple[int, int]:
    """The address of each guard; zeros unless the handle has a block."""
    start = step.address(heap, handle)
    if start <= 0:
        return 0, 0
    request = heap.request[heap.block_of[handle & step.SLOT_MASK]]
    return start + lead - GUARD, start + request - GUARD


@kernel
def write(heap: Heap, handle: int, lead: int) -> None:
    for guard in _guards_of(heap, handle, lead):
        for address in range(guard, guard + GUARD if guard else 0, 8):
            pointer_as(address, _WORD).value = _pattern(address)


@kernel
def _is_damaged(guard: int) -> bool:
    for address in range(guard, guard + GUARD if guard else 0, 8):
        if pointer_as(address, _WORD).value != _pattern(address):
            return True
    return False


@kernel
def damage(heap: Heap, handle: int, lead: int) -> int:
    """A bit for each damaged guard; 0 also for a handle that is not live."""
    before, after = _guards_of(heap, handle, lead)
    return _BEFORE * _is_damaged(before) | _AFTER * _is_damaged(after)


@brief_entry
def _damage(pointer: int, handle: int, lead: int) -> int:
    return damage(pointer_as(pointer, HEAP), handle, lead)


def data_block(heap: Heap, handle: int, lead: int) -> Block:
    """Where the data of a live handle lies, between its guards."""
    block = block_at(heap, handle)
    if not lead or heap.block_of[handle & step.SLOT_MASK] == NONE:
        return block
    offset, address = block.offset + lead, block.address + lead
    return block._replace(offset=offset, address=address, requested=block.requested - lead - GUARD)


def overrun(heap: Heap, handle: int, lead: int) -> StateError:
    """The error for a block whose guards are damaged."""
    block = data_block(heap, handle, lead)
    return StateError(
        f"the block of {block.requested} bytes at address {block.address:#x} (handle {handle}, "
        f"segment {block.segment}, offset {block.offset}) was overrun: "
        f"{_SIDES[_damage(heap.pointer, handle, lead)]} overwritten"
    )


def check_guards(heap: Heap, lead: int) -> None:
    """Raise `StateError` for the damaged block with the lowest address. Takes O(blocks).

    A long overrun also damages the blocks above the one that it began in.
    """
    handles = heap.ticket[: heap.slots].tolist() if lead else []
    if damaged := [handle for handle in handles if _damage(heap.pointer, handle, lead)]:
        raise overrun(heap, min(damaged, key=lambda each: block_at(heap, each).address), lead)
