"""The arenas behind the pools. They keep nothing idle: what a pool frees leaves the process."""

import functools

import numpy as np

from jitalloc.memory.arena import Arena
from jitalloc.policies.registry import policy
from jitalloc.units import KiB

OWN_SEGMENT = 64 * KiB
"""From this size on a block is a segment of its own. Smaller ones share, to waste no pages."""


@functools.cache
def _arena(chunk_size: int) -> Arena:
    eager = policy("paddle-auto-growth", alignment=64, chunk_size=chunk_size, free_idle_chunk=True)
    return Arena(policy=eager)


def new_bytes(size: int) -> np.ndarray:
    """Zeros, aligned to 64 bytes. Those of a large array take no memory until they are touched."""
    if size >= OWN_SEGMENT:
        return _arena(0).empty(size, np.uint8)
    memory = _arena(4 * OWN_SEGMENT).empty(size, np.uint8)
    memory.fill(0)
    return memory


def give_back() -> None:
    """Free the blocks whose arrays have died. An arena leaves small ones to its next call."""
    for arena in (_arena(0), _arena(4 * OWN_SEGMENT)):
        arena.free(arena.allocate(0))  # release() would also walk all the live arrays
