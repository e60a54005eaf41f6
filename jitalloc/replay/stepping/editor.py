"""Splits, merges and frees a block by hand, with the engine's kernels, and keeps the heap whole."""

import numpy as np

from jitalloc.compiled.jit import brief_entry
from jitalloc.compiled.struct import pointer_as
from jitalloc.engine import step
from jitalloc.engine.blocks import is_free, mark_free, merge, shelve, split
from jitalloc.engine.heap import FREE, HEAP, HUGE, NONE, USED, Heap
from jitalloc.engine.index import unindex
from jitalloc.engine.ops import OP_FREE
from jitalloc.errors import ArgumentError, StateError
from jitalloc.policies.paddle_buddy import PaddleBuddy
from jitalloc.policies.policy import Policy
from jitalloc.replay.stepping.stepper import STEPPER, Stepper, log_event


class Editor:
    """The caller holds the heap. A method that raises has changed nothing.

    Only Paddle's BuddyAllocator works on any chain of blocks. Other policies rely on more, such as
    sizes that are powers of two, or state of their own about each block.
    """

    def __init__(self, policy: Policy, stepper: Stepper) -> None:
        self._policy, self._stepper = policy, stepper
        self.edits = 0

    def split(self, heap: Heap, block: int, size: int) -> None:
        self._admit(heap, block)
        total = int(heap.size[block])
        if size > total:
            raise ArgumentError(f"cannot split a block of {total} bytes at {size}")
        if total - size <= heap.header:
            return
        least, kept = heap.header + 1, "its header and a byte"
        if heap.state[block] == USED:
            least = heap.header + heap.alignment + int(heap.request[block])
            kept = "its header and its data"
        if size < least:
            raise ArgumentError(f"cannot split the block at {size}: {kept} take {least} bytes")
        self.edits += 1
        _split(heap.pointer, block, size)

    def merge(self, heap: Heap, block: int, right: int) -> None:
        self._admit(heap, block)
        if right != heap.right[block]:
            raise StateError("a block can be merged only with its right buddy")
        if heap.state[block] != FREE or heap.state[right] != FREE:
            raise StateError("only free blocks can be merged")
        self.edits += 1
        _merge(heap.pointer, block, right)

    def mark_as_free(self, heap: Heap, block: int) -> None:
        self._admit(heap, block)
        if heap.state[block] == FREE:
            raise StateError("double free: the block is already free")
        self._stepper.make_room(1)
        self.edits += 1
        slot = int(np.argmax(heap.block_of == block))
        _mark_as_free(self._stepper.pointer, slot)

    def _admit(self, heap: Heap, block: int) -> None:
        if not isinstance(self._policy.model, PaddleBuddy):
            raise StateError(
                f"the blocks of {self._policy.name} are read-only: "
                f"only those of {PaddleBuddy.name} can be changed by hand"
            )
        if heap.state[block] == HUGE:
            raise StateError("a huge block is outside the pool: end it with the allocator's free")
        heap.make_room()


@brief_entry
def _split(pointer: int, block: int, size: int) -> None:
    heap = pointer_as(pointer, HEAP)
    if is_free(heap, block):
        unindex(heap, block)
    rest = split(heap, block, size, heap.header)
    shelve(heap, rest)
    if is_free(heap, block):
        shelve(heap, block)
    else:
        heap.allocated -= heap.size[rest]


@brief_entry
def _merge(pointer: int, block: int, right: int) -> None:
    heap = pointer_as(pointer, HEAP)
    unindex(heap, block)
    unindex(heap, right)
    merge(heap, block, right)
    shelve(heap, block)


@brief_entry
def _mark_as_free(pointer: int, slot: int) -> None:
    stepper = pointer_as(pointer, STEPPER)
    heap = pointer_as(stepper.heap, HEAP)
    block, handle = heap.block_of[slot], heap.ticket[slot]
    mark_free(heap, block)
    shelve(heap, block)
    heap.requested -= heap.request[block]
    heap.allocated -= heap.size[block]
    heap.block_of[slot] = NONE
    step.free(heap, handle)  # which now finds no block, and only ends the handle
    if stepper.recording:
        log_event(stepper, OP_FREE, handle, 0, 0, 0)
