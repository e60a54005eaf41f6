"""The state of a glibc heap as plain data, for the answers that speak of it."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from jitalloc.kit import FREE, NONE, Heap
from jitalloc.policies.glibc import layout

MAPPED = -1
"""The arena number of a mapping."""
NOT_MOVED = -1
"""In `settings.moved_by`, until the thresholds move."""
_FREE_HEADER = 48
"""The bytes at the start of a free chunk that `malloc_trim` leaves in memory."""


class Survey(NamedTuple):
    """Its columns have a value for each of `heap.live_rows()`."""

    arena: np.ndarray
    """0 for the main arena, and then in order of creation; or `MAPPED`."""
    top: np.ndarray
    trimmed: np.ndarray
    """The bytes that `malloc_trim` would cut from the main top, before any consolidation."""
    droppable: np.ndarray
    """The bytes of the whole pages that `malloc_trim` would drop from inside a free chunk."""
    threads: list[int]
    """How many threads use each arena."""
    mmap_threshold: int
    trim_threshold: int
    moved_by: int | None
    """The number of the segment whose unmapping last raised the thresholds."""


def arenas(heap: Heap) -> list[int]:
    """Every arena's record: the main one, then the others from oldest to newest."""
    settings = heap.settings_record[0]
    ring = [int(settings["main_arena"])][: settings["arenas"]]
    while len(ring) < settings["arenas"]:
        ring.append(int(heap.lane_state[ring[-1] + layout.NEXT_ARENA]))
    return ring[:1] + ring[:0:-1]


def survey(heap: Heap, rows: np.ndarray) -> Survey:
    settings, records = heap.settings_record[0], arenas(heap)
    numbers = {layout.NO_ARENA: MAPPED} | {arena: at for at, arena in enumerate(records)}
    segment, size, free = heap.segment[rows], heap.size[rows], heap.state[rows] == FREE
    stamps, which = np.unique(heap.segment_stamp[segment], return_inverse=True)
    arena = np.array([numbers[stamp] for stamp in stamps.tolist()], np.int64)[which]
    top = free & (heap.right[rows] == NONE)
    start = heap.address[rows] - heap.segment_address[segment]
    first_page = (start + _FREE_HEADER + layout.PAGE - 1) & -layout.PAGE
    users = Counter(heap.lane_state[layout.ARENA :: layout.LANE_WORDS][: heap.lanes].tolist())
    return Survey(
        arena,
        top,
        np.maximum((size - layout.MIN_CHUNK - 1) & -layout.PAGE, 0) * (top & (arena == 0)),
        np.maximum((start + size - first_page) & -layout.PAGE, 0) * (free & ~top),
        [users[record] for record in records],
        int(settings["mmap_threshold"]),
        int(settings["trim_threshold"]),
        None if settings["moved_by"] == NOT_MOVED else int(settings["moved_by"]),
    )
