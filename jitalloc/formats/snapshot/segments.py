"""Rewinds the segments from the final state to the start of the recording."""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from jitalloc.errors import TraceError
from jitalloc.formats.snapshot.settings import Settings
from jitalloc.formats.snapshot.tables import (
    ALLOC,
    MAP,
    SEGMENT_ALLOC,
    SEGMENT_FREE,
    UNMAP,
    Snapshot,
)
from jitalloc.policies.torch_caching.pools import SMALL_SEGMENT, SMALL_SIZE
from jitalloc.traces.origin import SEGMENT, UNKNOWN
from jitalloc.units import MAX_SIZE, format_size


class Span(NamedTuple):
    """A segment or a mapped stretch, as in `SEGMENT`. `small` is None while it is unknown."""

    address: int
    size: int
    stream: int
    pool: int
    small: bool | None
    expandable: bool

    @property
    def end(self) -> int:
        return self.address + self.size


class Rewound(NamedTuple):
    start: np.ndarray
    """The segments before the first entry."""
    calls: np.ndarray
    """The entries that got or gave back memory. The next three arrays have a value for each."""
    change: np.ndarray
    reserved_before: np.ndarray
    pool: np.ndarray
    peak_reserved: int
    contradictions: int
    """How many of those entries contradict the later ones."""


class _Spans:
    """Spans that do not overlap, in address order."""

    def __init__(self, segments: np.ndarray) -> None:
        self.spans = [Span(*row) for row in segments.tolist()]
        self.reserved = sum(span.size for span in self.spans)

    def _after(self, address: int) -> int:
        """The first span that begins beyond the address."""
        return bisect_left(self.spans, (address + 1,))

    def remove(self, gone: Span) -> Span | None:
        """Take out a segment, or pages of a stretch. Returns what held them, if anything did."""
        at = self._after(gone.address) - 1
        if at < 0:
            return None
        held = self.spans[at]
        fits = gone.end <= held.end if gone.expandable else gone[:2] == held[:2]
        if not fits or held.expandable != gone.expandable:
            return None
        left = Span(held.address, gone.address - held.address, *held[2:])
        right = Span(gone.end, held.end - gone.end, *held[2:])
        self.spans[at : at + 1] = [part for part in (left, right) if part.size]
        self.reserved -= gone.size
        return held

    def add(self, new: Span) -> Span | None:
        """Put in a segment, or pages, which join their neighbours. None if the place is taken."""
        first = last = self._after(new.address)
        left = self.spans[first - 1] if first else None
        right = self.spans[last] if last < len(self.spans) else None
        if (left and left.end > new.address) or (right and right.address < new.end) or not new.size:
            return None
        self.reserved += new.size
        if left and left.end == new.address and _joinable(left, new):
            new, first = _joined(left, new), first - 1
        if right and new.end == right.address and _joinable(new, right):
            new, last = _joined(new, right), last + 1
        self.spans[first:last] = [new]
        return new


def _joinable(left: Span, right: Span) -> bool:
    return left.expandable and right.expandable and left.stream == right.stream


def _joined(left: Span, right: Span) -> Span:
    small = right.small if left.small is None else left.small
    pool = max(left.pool, right.pool)
    return Span(left.address, left.size + right.size, left.stream, pool, small, True)


def rewind_segments(snapshot: Snapshot, settings: Settings) -> Rewound:
    """Undo each entry that got or gave back memory, the latest first."""
    entries = snapshot.entries
    calls = np.flatnonzero((entries.action >= SEGMENT_ALLOC) & (entries.action <= UNMAP))
    spans = _Spans(snapshot.segments)
    peak, contradictions = spans.reserved, 0
    before, pools = [], []
    columns = (entries.action, entries.address, entries.size, entries.stream, entries.pool)
    backwards = (column[calls[::-1]].tolist() for column in columns)
    for action, address, size, stream, pool in zip(*backwards, strict=True):
        pages = action in (MAP, UNMAP)
        small = None if pages else size == SMALL_SEGMENT
        span = Span(address, size, stream, max(pool, 0), small, pages)
        held = spans.add(span) if action >= SEGMENT_FREE else spans.remove(span)
        contradictions += held is None
        peak = max(peak, spans.reserved)
        before.append(spans.reserved)
        pools.append((held or span).pool)
    if peak > MAX_SIZE:
        raise TraceError(f"{snapshot.source}: its segments total more than {format_size(MAX_SIZE)}")

    start = np.array([(*span[:4], bool(span.small), span[5]) for span in spans.spans], SEGMENT)
    unknown = np.array([span.small is None for span in spans.spans], bool)
    if unknown.any():
        start["small"] |= unknown & _seem_small(start, snapshot, settings)
    change = entries.size[calls] * np.where(entries.action[calls] >= SEGMENT_FREE, -1, 1)
    reserved_before, pool = (np.array(column[::-1], np.int64) for column in (before, pools))
    return Rewound(start, calls, change, reserved_before, pool, peak, contradictions)


def _seem_small(stretches: np.ndarray, snapshot: Snapshot, settings: Settings) -> np.ndarray:
    """Whether each fully unmapped stretch was in the small pool, going by its size and blocks."""
    entries = snapshot.entries
    small = stretches["size"] % settings.large_segment != 0
    held = segment_of(stretches, entries.address[entries.size <= SMALL_SIZE])
    small[held[held != UNKNOWN]] = True
    return small


def segment_of(segments: np.ndarray, addresses: np.ndarray) -> np.ndarray:
    """The row of the segment that holds each address, or `UNKNOWN`."""
    if not len(segments):
        return np.full(len(addresses), UNKNOWN)
    row = np.searchsorted(segments["address"], addresses, side="right") - 1
    return np.where(addresses < (segments["address"] + segments["size"])[row], row, UNKNOWN)


def pools_of_entries(snapshot: Snapshot, rewound: Rewound) -> np.ndarray:
    """Each entry's pool: the one that it names, or else that of the final segment around it."""
    entries, segments = snapshot.entries, snapshot.segments
    private = segments[segments["pool"] != 0]
    if not len(private):
        return np.maximum(entries.pool, 0)
    # An address may have belonged to another segment before this one was made.
    made_at = np.zeros(len(private), np.int64)
    made = rewound.calls[entries.action[rewound.calls] == SEGMENT_ALLOC]
    row = segment_of(private, entries.address[made])
    np.maximum.at(made_at, row[row != UNKNOWN], made[row != UNKNOWN])
    row = segment_of(private, entries.address)
    inside = (row != UNKNOWN) & (np.arange(len(row)) >= made_at[row])
    return np.where(entries.pool == UNKNOWN, private["pool"][row] * inside, entries.pool)


def count_outside_segments(snapshot: Snapshot, rewound: Rewound) -> int:
    """How many allocations lie in no segment that the file ever mentions."""
    entries = snapshot.entries
    begins = np.concatenate([snapshot.segments["address"], entries.address[rewound.calls]])
    ends = begins + np.concatenate([snapshot.segments["size"], entries.size[rewound.calls]])
    order = np.argsort(begins)
    reach = np.concatenate([[np.iinfo(np.int64).min], np.maximum.accumulate(ends[order])])
    address = entries.address[entries.action == ALLOC]
    return int(np.sum(reach[np.searchsorted(begins[order], address, side="right")] <= address))
