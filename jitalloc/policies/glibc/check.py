"""Verifies glibc's own lists, which the engine's index does not hold."""

from collections.abc import Iterator

import numpy as np

from jitalloc.errors import StateError
from jitalloc.kit import CACHED, FREE, NONE, Heap
from jitalloc.policies.glibc import layout
from jitalloc.policies.glibc.survey import arenas


def check(heap: Heap) -> None:
    """Each free or cached chunk is in the one list for it, and no free chunks are neighbours."""
    states = heap.state[: heap.blocks]
    unlisted = set(np.flatnonzero((states == FREE) | (states == CACHED)).tolist())
    unlisted.discard(heap.resizing)
    for thread in range(0, heap.lanes * layout.LANE_WORDS, layout.LANE_WORDS):
        for size in range(layout.MIN_CHUNK, layout.MAX_CACHED + 1, 16):
            count = _check_stack(heap, thread + layout.CACHE, size, unlisted)
            counted = heap.lane_state[thread + layout.CACHE_COUNT + size // 16]
            if count != counted:
                raise StateError(f"corrupt heap: a cache holds {count} chunks but counts {counted}")
    for arena in arenas(heap):
        if top := int(heap.lane_state[arena + layout.TOP]):
            _require(top in unlisted and layout.is_top(heap, top), top, "cannot be a top")
            unlisted.remove(top)
        for size in range(layout.MIN_CHUNK, layout.MAX_FAST + 1, 16):
            _check_stack(heap, arena + layout.FAST, size, unlisted)
        _check_maps(heap, arena)
        ends = heap.lane_state[arena + layout.FRONT : arena + layout.BACK + layout.LISTS]
        for number in np.flatnonzero(ends.reshape(2, -1).any(axis=0)).tolist():
            _check_list(heap, arena, number, unlisted)
    _require(not unlisted, min(unlisted, default=NONE), "is in no list")


def _require(condition: object, chunk: int, problem: str) -> None:
    if not condition:
        raise StateError(f"corrupt heap: block row {chunk} {problem}")


def _walk(heap: Heap, word: int, state: int, unlisted: set[int]) -> Iterator[int]:
    """The chunks of the list that starts at a word, each struck off `unlisted`."""
    chunk = int(heap.lane_state[word])
    while chunk != NONE:
        _require(chunk in unlisted and heap.state[chunk] == state, chunk, "is wrongly listed")
        unlisted.remove(chunk)
        yield chunk
        chunk = int(heap.next[chunk])


def _check_stack(heap: Heap, table: int, size: int, unlisted: set[int]) -> int:
    chunks = list(_walk(heap, table + size // 16, CACHED, unlisted))
    for chunk in chunks:
        _require(heap.size[chunk] == size, chunk, "is cached under another size")
    return len(chunks)


def _check_maps(heap: Heap, arena: int) -> None:
    words = heap.lane_state[arena:]
    lists = np.flatnonzero(words[layout.FRONT : layout.BACK])
    lists = lists[lists != layout.UNSORTED]
    maps = words[layout.WORD_MAP : layout.LIST_MAP], words[layout.LIST_MAP : layout.FAST]
    for bits, expected in zip(maps, (np.unique(lists >> 6), lists), strict=True):
        marked = np.flatnonzero(np.unpackbits(bits.view(np.uint8), bitorder="little"))
        if not np.array_equal(marked, expected):
            raise StateError("corrupt heap: an arena's bitmap disagrees with its bins")


def _check_list(heap: Heap, arena: int, number: int, unlisted: set[int]) -> None:
    before, sizes = NONE, []
    for chunk in _walk(heap, arena + layout.FRONT + number, FREE, unlisted):
        size = int(heap.size[chunk])
        _require(heap.previous[chunk] == before, chunk, f"does not follow row {before} in its bin")
        fits = number in (layout.UNSORTED, _list_of(size)) and heap.rank[chunk] == number
        _require(fits and layout.arena_of(heap, chunk) == arena, chunk, "is in the wrong bin")
        _require(heap.state[heap.right[chunk]] != FREE, chunk, "has a free neighbour")
        if number >= layout.FIRST_LARGE and size != heap.size[before]:
            _require(before == NONE or size < heap.size[before], chunk, "is out of order")
            sizes.append(chunk)
        before = chunk
    _require(heap.lane_state[arena + layout.BACK + number] == before, before, "ends its bin early")
    for higher, lower in zip(sizes, sizes[1:] + sizes[:1], strict=True):
        linked = heap.lower[higher] == lower and heap.higher[lower] == higher
        _require(linked, higher, "breaks its bin's ring of sizes")


def _list_of(size: int) -> int:
    """`layout.list_of`, which only compiled code can call."""
    width = max(size.bit_length() - 7, 4)
    return min(size // 2**width + 64 * (width - 4), layout.LISTS - 1)
