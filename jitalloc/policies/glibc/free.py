"""Returning a chunk to its arena: glibc's `_int_free` and `malloc_consolidate`."""

from jitalloc.compiled.jit import inlined, kernel
from jitalloc.kit import NONE, USED, Heap, absorb, is_free, mark_free, out_of_line, split
from jitalloc.policies.glibc.layout import HAS_FAST, MAX_FAST, MIN_CHUNK, TOP, is_top
from jitalloc.policies.glibc.lists import (
    cache_has_room,
    cache_put,
    fast_bin,
    pop,
    push,
    put_unsorted,
    unlink,
)
from jitalloc.policies.glibc.system import drop_empty_heaps, trim_top
from jitalloc.policies.model import Settings
from jitalloc.units import KiB

_TRIM_AFTER = 64 * KiB
"""Only a free that leaves a chunk this large consolidates and trims."""


@inlined
def merge(heap: Heap, arena: int, chunk: int) -> int:
    """Join a chunk with its free neighbours. The result is the top, or is unsorted."""
    mark_free(heap, chunk)
    left, right = heap.left[chunk], heap.right[chunk]
    if is_free(heap, left):
        unlink(heap, arena, left)
        absorb(heap, left, chunk)
        chunk = left
    if is_free(heap, right):
        if is_top(heap, right):
            absorb(heap, chunk, right)
            heap.lane_state[arena + TOP] = chunk
            return chunk
        unlink(heap, arena, right)
        absorb(heap, chunk, right)
    put_unsorted(heap, arena, chunk)
    return chunk


@kernel
def consolidate(heap: Heap, arena: int) -> None:
    """Merge every fast chunk: the smallest bin first, and the newest first."""
    out_of_line()
    heap.lane_state[arena + HAS_FAST] = False
    for size in range(MIN_CHUNK, MAX_FAST + 1, 16):
        while heap.lane_state[fast_bin(arena, size)] != NONE:
            merge(heap, arena, pop(heap, fast_bin(arena, size)))


@kernel
def free_chunk(heap: Heap, settings: Settings, thread: int, arena: int, chunk: int) -> None:
    """Give a chunk to the first that takes it: the thread's cache, a fast bin, or a merge."""
    out_of_line()
    size = heap.size[chunk]
    if cache_has_room(heap, settings, thread, size):
        cache_put(heap, thread, chunk)
    elif size <= settings.fast_limit:
        push(heap, fast_bin(arena, size), chunk)
        heap.lane_state[arena + HAS_FAST] = True
    elif heap.size[merge(heap, arena, chunk)] >= _TRIM_AFTER:
        if heap.lane_state[arena + HAS_FAST]:
            consolidate(heap, arena)
        if arena != settings.main_arena:
            drop_empty_heaps(heap, settings, arena)
        if heap.size[heap.lane_state[arena + TOP]] >= settings.trim_threshold:
            trim_top(heap, settings, arena, settings.top_pad)


@kernel
def free_beyond(
    heap: Heap, settings: Settings, thread: int, arena: int, chunk: int, size: int
) -> None:
    """Free what a chunk in use has beyond `size`, if that makes a chunk."""
    rest = split(heap, chunk, size, MIN_CHUNK - 1)
    if rest != NONE:
        heap.state[rest] = USED
        free_chunk(heap, settings, thread, arena, rest)
