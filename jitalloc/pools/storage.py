"""The arenas behind the pools. They return a free segment to the operating system at once."""

import functools
import math

import numpy as np

from jitalloc.memory.arena import Arena, free_dead_arrays
from jitalloc.policies.registry import policy
from jitalloc.units import KiB

_OWN_SEGMENT = 64 * KiB
"""A block of this size or more has its own segment. Smaller blocks share one, to save pages."""


@functools.cache
def _arena(chunk_size: int) -> Arena:
    """Its segments have at least `chunk_size` bytes; with 0, each block has its own."""
    growth = policy("paddle-auto-growth", alignment=64, chunk_size=chunk_size, free_idle_chunk=True)
    return Arena(policy=growth)


def new_bytes(size: int, alignment: int = 1, arena: Arena | None = None) -> np.ndarray:
    """Zeros at a multiple of `alignment`, from the user's arena if there is one.

    Without an arena, the pages of a large array take no memory until they are touched.
    """
    has_new_pages = arena is None and size >= _OWN_SEGMENT
    arena = arena or _arena(0 if has_new_pages else 4 * _OWN_SEGMENT)
    if slack := alignment - math.gcd(alignment, arena.alignment):
        padded = arena.empty(size + slack, np.uint8)
        memory = padded[-padded.ctypes.data % alignment :][:size]
    else:
        memory = arena.empty(size, np.uint8)
    if not has_new_pages:
        memory.fill(0)
    return memory


def free_dead_blocks() -> None:
    """Free the blocks whose arrays have died. An arena keeps small ones until its next call."""
    for arena in (_arena(0), _arena(4 * _OWN_SEGMENT)):
        free_dead_arrays(arena)
