"""A planning problem in the planners' terms, and the check of an answer to it."""

from typing import NamedTuple

import numpy as np

from jitalloc.compiled.jit import entry, inlined
from jitalloc.errors import ArgumentError, StateError
from jitalloc.units import PiB, format_size

NONE = -1
"""No buffer, section or offset."""

MAX_TOTAL = 1024 * PiB
"""The most that all buffers may sum to, so that sums of a few offsets stay inside 64 bits."""

ENDLESS = 4 * MAX_TOTAL
"""Higher than any offset."""


class Problem(NamedTuple):
    """Buffers that are not empty, on a timeline of sections.

    A section is a moment at which a largest set of buffers is live together. Two buffers overlap
    in time exactly when they share one, and there are no more sections than buffers.
    """

    first: np.ndarray
    """Each buffer lives in the sections [first, stop)."""
    stop: np.ndarray
    size: np.ndarray
    padded: np.ndarray
    """The size rounded up to the alignment. Every offset is a sum of these."""
    sections: int

    def take(self, rows: np.ndarray) -> "Problem":
        """Those buffers, on the same timeline."""
        columns = self.first[rows], self.stop[rows], self.size[rows], self.padded[rows]
        return Problem(*columns, self.sections)

    def bound(self) -> int:
        """A height that no plan is below: all live buffers but the top one keep their padding."""
        padded = self.live(self.padded).max(initial=0) - (self.padded - self.size).max(initial=0)
        return int(self.live(self.size).max(initial=padded))

    def live(self, sizes: np.ndarray) -> np.ndarray:
        """For each section, the sum of `sizes` over its buffers."""
        change = np.zeros(self.sections + 1, np.int64)
        np.add.at(change, self.first, sizes)
        np.subtract.at(change, self.stop, sizes)
        return np.cumsum(change[:-1])

    def greatest_by_buffer(self, values: np.ndarray) -> np.ndarray:
        """For each buffer, the greatest of `values` over its sections. Costs O(n log n)."""
        found, span, width = np.empty(len(self.first), values.dtype), self.stop - self.first, 1
        while width <= span.max():
            rows = np.flatnonzero((width <= span) & (span < 2 * width))
            found[rows] = np.maximum(values[self.first[rows]], values[self.stop[rows] - width])
            values, width = np.maximum(values[:-width], values[width:]), 2 * width
        return found

    def greatest_by_section(self, values: np.ndarray) -> np.ndarray:
        """For each section, the greatest of `values` over its buffers, or 0. Costs O(n log n)."""
        found, span = np.zeros(self.sections, values.dtype), self.stop - self.first
        for level in reversed(range(self.sections.bit_length())):
            # Each entry now stands for the `width` sections that begin with its own.
            width, rows = 1 << level, np.flatnonzero(span >> level == 1)
            found[width:] = np.maximum(found[width:], found[:-width])
            np.maximum.at(found, self.first[rows], values[rows])
            np.maximum.at(found, self.stop[rows] - width, values[rows])
        return found

    def height(self, offsets: np.ndarray) -> int:
        """The bytes that a plan needs."""
        return int((offsets + self.size).max(initial=0))


def make_problem(lower: np.ndarray, upper: np.ndarray, size: np.ndarray, alignment: int) -> Problem:
    """The problem of these buffers. Refuses one whose offsets could overflow."""
    padded = -(-size // alignment) * alignment
    if padded.sum(dtype=float) > MAX_TOTAL:
        raise ArgumentError(f"the buffers sum to more than the limit of {format_size(MAX_TOTAL)}")
    births, deaths = np.argsort(lower), np.argsort(upper)
    ends, first, stop = upper[deaths], np.empty_like(lower), np.empty_like(upper)
    # A section is the moment before the first death that follows a birth.
    next_ends = ends[np.searchsorted(ends, lower[births], "right")]
    moments, first[births] = np.unique(next_ends, return_inverse=True)
    stop[deaths] = np.searchsorted(moments, ends, "right")
    return Problem(first, stop, size, padded, len(moments))


def validate(
    lower: np.ndarray, upper: np.ndarray, size: np.ndarray, offsets: np.ndarray, alignment: int
) -> None:
    """Raise `StateError` unless all buffers are aligned and apart. Costs O(n log n).

    It shares no code with the planners, and so takes the lifetimes and not the sections.
    """
    misplaced = (offsets < 0) | (offsets % alignment != 0)
    if misplaced.any():
        raise StateError(f"the plan is invalid: a buffer lies at {offsets[misplaced][0]}")
    edges, ranks = np.unique(np.concatenate([offsets, offsets + size]), return_inverse=True)
    bottom, top = np.split(ranks + 1, 2)
    counts = np.zeros((2, len(edges) + 1), np.int32)
    clash = _first_clash(lower, upper, np.argsort(lower), np.argsort(upper), bottom, top, counts)
    if clash != NONE:
        raise StateError(
            f"the plan is invalid: two buffers overlap above {offsets[clash]} "
            f"at time {lower[clash]}"
        )


@inlined
def _count(fenwick: np.ndarray, rank: int, change: int) -> None:
    while rank < len(fenwick):
        fenwick[rank] += change
        rank += rank & -rank


@inlined
def _up_to(fenwick: np.ndarray, rank: int) -> int:
    total = 0
    while rank:
        total += fenwick[rank]
        rank &= rank - 1
    return total


@entry
def _first_clash(
    lower: np.ndarray,
    upper: np.ndarray,
    births: np.ndarray,
    deaths: np.ndarray,
    bottom: np.ndarray,
    top: np.ndarray,
    counts: np.ndarray,
) -> int:
    """A new buffer is clear if each live one that begins below its top ends by its bottom."""
    bottoms, tops = counts[0], counts[1]
    dead = 0
    for buffer in births:
        while upper[deaths[dead]] <= lower[buffer]:
            _count(bottoms, bottom[deaths[dead]], -1)
            _count(tops, top[deaths[dead]], -1)
            dead += 1
        if _up_to(bottoms, top[buffer] - 1) != _up_to(tops, bottom[buffer]):
            return buffer
        _count(bottoms, bottom[buffer], 1)
        _count(tops, top[buffer], 1)
    return NONE
