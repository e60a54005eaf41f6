"""Cuts a small problem out of the top of a large plan, so that it can be packed anew."""

import bisect
from typing import NamedTuple

import numpy as np

from jitalloc.compiled.jit import entry
from jitalloc.planning.problem import Problem


class Cone(NamedTuple):
    """Some buffers of a plan and all that lie above them. The rest of the plan is their floor."""

    buffers: np.ndarray
    """Their rows in the whole problem, sorted by first section."""
    problem: Problem
    floors: np.ndarray
    nearby: np.ndarray
    """A mask of the buffers that overlap the cone in time, its own included."""


def cut_cone(
    problem: Problem, offsets: np.ndarray, rising: np.ndarray, buffer: int, most: int
) -> Cone:
    """The deepest cone of at most `most` buffers whose tip lies under `buffer`.

    `rising` lists the buffers by offset, and `buffer` has none above it. Costs O(n log n).
    """
    first, stop = problem.first[rising], problem.stop[rising]
    section, rows = problem.first[buffer], np.empty(most, np.int64)
    tips = np.flatnonzero((first <= section) & (section < stop))
    tip = bisect.bisect(tips, False, key=lambda tip: _above(first, stop, tip, rows) <= most)
    chosen = rows[: _above(first, stop, tips[tip], rows)]
    buffers = rising[chosen[np.argsort(first[chosen], kind="stable")]]

    edges, ranks = np.unique([problem.first[buffers], problem.stop[buffers]], return_inverse=True)
    first, stop = ranks.reshape(2, -1)
    part = Problem(first, stop, problem.size[buffers], problem.padded[buffers], len(edges) - 1)
    nearby = (problem.first < edges[-1]) & (problem.stop > edges[0])
    under = nearby.copy()
    under[buffers] = False
    piece = np.searchsorted(edges[1:-1], np.arange(problem.sections), "right")
    below = problem.take(under)
    first, stop = piece[below.first], piece[below.stop - 1] + 1
    below = Problem(first, stop, below.size, below.padded, part.sections)
    floors = below.greatest_by_section(offsets[under] + below.padded)
    return Cone(buffers, part, floors, nearby)


@entry
def _above(first: np.ndarray, stop: np.ndarray, tip: int, rows: np.ndarray) -> int:
    """Put in `rows` the buffers from `tip` up that must move if it does, and return their count.

    If they do not fit, it returns `len(rows) + 1`.
    """
    begin, end, count = first[tip], stop[tip], 0
    for row in range(tip, len(first)):
        if first[row] < end and stop[row] > begin:
            if count == len(rows):
                return count + 1
            begin, end, rows[count] = min(begin, first[row]), max(end, stop[row]), row
            count += 1
    return count
