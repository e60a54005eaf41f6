"""The default planner: the better of two quick passes."""

import numpy as np

from jitalloc.planning.first_fit import first_fit
from jitalloc.planning.problem import Problem
from jitalloc.planning.skyline import skyline

_BUDGET = 1 << 26
"""The steps that first fit may take: under a second, where its worst case is quadratic."""


def greedy(problem: Problem, enough: int) -> np.ndarray:
    """Fill the skyline with the longest-lived first; if above `enough`, try largest first too."""
    offsets = skyline(problem, np.lexsort((-problem.size, problem.first - problem.stop)))
    assert offsets is not None
    height = problem.height(offsets)
    if height <= enough:
        return offsets
    smaller = first_fit(problem, np.argsort(-problem.size, kind="stable"), height, _BUDGET)
    return offsets if smaller is None else smaller
