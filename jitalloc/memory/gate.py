"""The compiled way into an arena's heap: one event at a time, each logged as it happens.

Python code can run in the middle of an event, in a system callback, and so can a finalizer or a
signal handler. The gate turns their calls away. It logs in compiled code, where no interrupt can
come between an event and its record.
"""

import numpy as np

from jitalloc.compiled.jit import brief_entry, inlined, kernel
from jitalloc.compiled.struct import Column, Counter, Struct, pointer_as
from jitalloc.engine import step
from jitalloc.engine.blocks import data_offset
from jitalloc.engine.heap import HEAP, NONE, Heap
from jitalloc.engine.ops import OP_ALLOC, OP_FREE, OP_RELEASE

OPEN, BUSY, CLOSED = range(3)

SHUT = -5
"""What a step returns, beside the codes of `engine.step`, if the gate is not open."""

UNSETTLED = -6
"""A step that called the system returns this less its outcome, and pauses the heap."""

LOG = ("op", "id", "size")
_WIDTH = len(LOG)

FORGOTTEN = -1
"""In the log, the op of an event that a trace leaves out."""


class Gate(Struct):
    log = Column("event", np.int64)
    events = Counter()
    event_rows = Counter()  # 0 if nothing is logged
    heap = Counter()
    state = Counter()

    def __init__(self, heap: Heap, logging: bool) -> None:
        super().__init__()
        self.heap = heap.pointer
        self.log = np.zeros(1024 * _WIDTH * logging, np.int64)
        self.event_rows = len(self.log) // _WIDTH

    def make_room(self) -> None:
        if self.events == self.event_rows:
            self.log = np.concatenate([self.log, np.zeros_like(self.log)])
            self.event_rows = len(self.log) // _WIDTH

    def table(self) -> np.ndarray:
        """The log itself, a row for each event. A refused allocation's id is its own row."""
        return self.log.reshape(-1, _WIDTH)[: self.events]


GATE = Gate.numba_type


def settled(outcome: int) -> int:
    """A step's own outcome, whether or not it called the system."""
    return UNSETTLED - outcome if outcome <= UNSETTLED else outcome


@inlined
def _log(gate: Gate, op: int, id: int, size: int) -> None:
    at = _WIDTH * gate.events
    gate.log[at], gate.log[at + 1], gate.log[at + 2] = op, id, size
    gate.events += 1


@kernel
def _run(gate: Gate, op: int, value: int) -> int:
    if gate.state != OPEN:
        return SHUT
    if gate.event_rows and gate.events == gate.event_rows:
        return step.NEEDS_ROOM
    heap = pointer_as(gate.heap, HEAP)
    calls = heap.system_allocations + heap.system_frees
    gate.state = BUSY
    if op == OP_ALLOC:
        outcome = step.allocate(heap, value, 0, 0)
    else:
        outcome = step.free(heap, value) if op == OP_FREE else step.release(heap)
    gate.state = OPEN
    if gate.event_rows and outcome >= step.REFUSED:
        if op == OP_ALLOC:
            _log(gate, op, gate.events if outcome == step.REFUSED else outcome, value)
        else:
            _log(gate, op, value if op != OP_RELEASE else 0, 0)
    if calls == heap.system_allocations + heap.system_frees:
        return outcome
    heap.paused = True
    return outcome if outcome == step.REFUSED else UNSETTLED - outcome


@brief_entry
def run(pointer: int, op: int, value: int) -> int:
    """Allocate that size, free that handle, or release."""
    return _run(pointer_as(pointer, GATE), op, value)


@brief_entry
def place(pointer: int, size: int) -> tuple[int, int, int]:
    """Allocate, and if the outcome is a handle, give the block's segment row and offset too."""
    gate = pointer_as(pointer, GATE)
    outcome, heap = _run(gate, OP_ALLOC, size), pointer_as(gate.heap, HEAP)
    if outcome <= 0:
        return outcome, NONE, 0
    block = heap.block_of[outcome & step.SLOT_MASK]
    return outcome, heap.segment[block], data_offset(heap, block)
