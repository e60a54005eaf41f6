"""The compiled way into an arena's heap: one event at a time, each logged as it happens.

It refuses an event while another is under way, and it logs in compiled code, where no interrupt can
come between an event and its row. The docstring of `core` has the protocol that this is part of.
"""

import numpy as np

from jitalloc.compiled.jit import brief_entry, inlined, kernel
from jitalloc.compiled.struct import Column, Counter, Struct, pointer_as
from jitalloc.engine import step
from jitalloc.engine.blocks import data_offset
from jitalloc.engine.heap import HEAP, NONE, Heap
from jitalloc.engine.ops import OP_ALLOC, OP_FREE, OP_RELEASE
from jitalloc.memory import guards

OPEN, BUSY, CLOSED = range(3)

NOT_OPEN = -5
"""What a step returns, beside the codes of `engine.step`, if the gate is not open."""

OVERRUN = -6
"""What a free returns, having changed nothing, if the block's guards are damaged."""

CALLED_SYSTEM = -7
"""A step that called the system pauses the heap, and returns this minus its outcome.

A refusal is returned as it is. So quick paths need only test the sign to know that they are done.
"""

_EVENT = np.dtype([("op", np.int64), ("id", np.int64), ("size", np.int64)])
_WIDTH = _EVENT.itemsize // 8  # in words of the log

FORGOTTEN = -1
"""In the log, the op of an event that a trace leaves out."""


class Gate(Struct):
    log = Column("event", np.int64)
    events = Counter()
    event_rows = Counter()  # 0 if nothing is logged
    heap = Counter()
    state = Counter()
    lead = Counter()  # the bytes that guards put before a block's data; 0 without guards

    def __init__(self, heap: Heap, logging: bool, lead: int) -> None:
        super().__init__()
        self.heap, self.lead = heap.pointer, lead
        self.log = np.zeros(1024 * _WIDTH if logging else 0, np.int64)
        self.event_rows = len(self.log) // _WIDTH

    def make_room(self) -> None:
        if self.events == self.event_rows:
            self.log = np.concatenate([self.log, np.zeros_like(self.log)])
            self.event_rows = len(self.log) // _WIDTH

    def table(self) -> np.ndarray:
        """A view of the log: `op`, `id` and `size`. A refused allocation's id is its row number."""
        return self.log.view(_EVENT)[: self.events]


GATE = Gate.numba_type


def step_outcome(outcome: int) -> int:
    """A step's own outcome, whether or not it called the system."""
    return CALLED_SYSTEM - outcome if outcome <= CALLED_SYSTEM else outcome


@inlined
def _log(gate: Gate, op: int, id: int, size: int) -> None:
    at = _WIDTH * gate.events
    gate.log[at], gate.log[at + 1], gate.log[at + 2] = op, id, size
    gate.events += 1


@kernel
def _run(gate: Gate, op: int, value: int) -> int:
    if gate.state != OPEN:
        return NOT_OPEN
    if gate.event_rows and gate.events == gate.event_rows:
        return step.NEEDS_ROOM
    heap = pointer_as(gate.heap, HEAP)
    calls = heap.system_allocations + heap.system_frees
    if gate.lead and op == OP_FREE and guards.damage(heap, value, gate.lead):
        return OVERRUN
    gate.state = BUSY
    if op == OP_ALLOC:
        value = guards.padded(value, gate.lead)
        outcome = step.allocate(heap, value, 0, 0)
        if gate.lead and outcome > 0:
            guards.write(heap, outcome, gate.lead)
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
    return outcome if outcome == step.REFUSED else CALLED_SYSTEM - outcome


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
    return outcome, heap.segment[block], data_offset(heap, block) + gate.lead
