"""Pairs each allocation of a trace with its free."""

import numpy as np

from jitalloc.compiled.jit import entry
from jitalloc.engine.ops import OP_ALLOC, OP_FREE
from jitalloc.traces.chunk import Chunk
from jitalloc.traces.origin import UNKNOWN


def freed_at(trace: Chunk) -> np.ndarray:
    """For each event, the event that frees the block that it allocates. Takes linear time.

    The value is `UNKNOWN` for a block that is never freed, and for every free and release.
    `trace` must start with no live blocks, as a `Trace` and a stream's first chunk do.
    """
    freed = np.full(len(trace), UNKNOWN, np.int64)
    _pair(trace.op, trace.links.slot, np.empty(trace.links.slots, np.int64), freed)
    return freed


def born_at(trace: Chunk) -> np.ndarray:
    """For each event, the event that allocates its block. A release has its own number."""
    freed, born = freed_at(trace), np.arange(len(trace))
    made = np.flatnonzero(freed != UNKNOWN)
    born[freed[made]] = made
    return born


def pair_equals(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The places of pairs of equal rows: each value's first with its first, and so on."""
    rows = np.concatenate([left, right])
    kind = np.unique(rows, return_inverse=True, axis=0 if rows.ndim > 1 else None)[1].ravel()
    keys = []
    for side in np.split(kind, [len(left)]):
        order = np.argsort(side, kind="stable")
        rank = np.empty_like(order)
        rank[order] = np.arange(len(side)) - np.searchsorted(side[order], side[order])
        keys.append(side * len(rows) + rank)
    _, in_left, in_right = np.intersect1d(keys[0], keys[1], assume_unique=True, return_indices=True)
    return in_left, in_right


def still_live(trace: Chunk) -> np.ndarray:
    """The allocations that the trace never frees, in order."""
    allocated_at = np.full(trace.links.slots, UNKNOWN, np.int64)
    _follow(trace.op, trace.links.slot, allocated_at)
    return np.sort(allocated_at[allocated_at != UNKNOWN])


@entry
def _pair(op: np.ndarray, slot: np.ndarray, allocated_at: np.ndarray, freed: np.ndarray) -> None:
    for event in range(len(op)):
        if op[event] == OP_ALLOC:
            allocated_at[slot[event]] = event
        elif op[event] == OP_FREE:
            freed[allocated_at[slot[event]]] = event


@entry
def _follow(op: np.ndarray, slot: np.ndarray, allocated_at: np.ndarray) -> None:
    for event in range(len(op)):
        allocated_at[slot[event]] = event if op[event] == OP_ALLOC else UNKNOWN
