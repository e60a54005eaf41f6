"""The default planner: the better of two quick passes."""

import numpy as np

from jitalloc.pools.planning.first_fit import first_fit
from jitalloc.pools.planning.problem import Problem
from jitalloc.pools.planning.skyline import skyline

_STEPS, _STEPS_PER_BUFFER = 1 << 24, 256
"""What first fit may spend. It needs more only when thousands of gaps are open at once."""


def greedy(problem: Problem, enough: int) -> np.ndarray:
    """Fill the skyline with the longest-lived first; if above `enough`, try largest first too."""
    offsets = skyline(problem, np.lexsort((-problem.size, problem.first - problem.stop)))
    assert offsets is not None
    height = problem.height(offsets)
    if height <= enough:
        return offsets
    budget = _STEPS + _STEPS_PER_BUFFER * len(offsets)
    lower = first_fit(problem, np.argsort(-problem.size, kind="stable"), height, budget)
    return offsets if lower is None else lower
