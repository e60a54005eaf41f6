"""Pairs each allocation of a trace with its free."""

import numpy as np

from jitalloc.compiled.jit import entry
from jitalloc.engine.ops import OP_ALLOC, OP_FREE
from jitalloc.traces.origin import UNKNOWN
from jitalloc.traces.trace import Trace


def freed_at(trace: Trace) -> np.ndarray:
    """For each event, the event that frees the block that it allocates. Takes linear time.

    The value is `UNKNOWN` for a block that is never freed, and for every free and release.
    """
    freed = np.full(len(trace), UNKNOWN, np.int64)
    _pair(trace.op, trace.links.slot, np.empty(trace.links.slots, np.int64), freed)
    return freed


@entry
def _pair(op: np.ndarray, slot: np.ndarray, allocated_at: np.ndarray, freed: np.ndarray) -> None:
    for event in range(len(op)):
        if op[event] == OP_ALLOC:
            allocated_at[slot[event]] = event
        elif op[event] == OP_FREE:
            freed[allocated_at[slot[event]]] = event
