"""Numbers a trace's steps from the ranges that a profiler and an optimizer mark in time."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jitalloc.traces.origin import UNKNOWN

_PROFILER_STEP = re.compile(r"\s*Profiler?Step#")
_OPTIMIZER_STEP = re.compile(r"\s*(Optimizer\.step#\S*|Optimization Step)")


class TimeRange(NamedTuple):
    """A named range of time. `end` is infinite if the recording stops inside it."""

    name: str
    start: float
    end: float


def marks_a_step(name: object) -> bool:
    return isinstance(name, str) and bool(_PROFILER_STEP.match(name) or _OPTIMIZER_STEP.match(name))


def number_steps(marks: Iterable[TimeRange], times: np.ndarray) -> np.ndarray:
    """The step of each event, counted from 0, given the events' times in order.

    The profiler's steps are used unless there is only one, with several of an optimizer inside.
    An event outside the profiler's steps has the step `UNKNOWN`. Otherwise a step ends where the
    optimizer's step ends, and the events after the last one are an unfinished step.
    """
    ordered = sorted(marks, key=lambda mark: (mark.start, -mark.end))
    profiled = [mark for mark in ordered if _PROFILER_STEP.match(mark.name)]
    ends = _optimizer_ends(ordered)
    if len(profiled) > 1 or (profiled and len(ends) <= 1):
        step = np.searchsorted([mark.start for mark in profiled], times, side="right") - 1
        step[times > profiled[-1].end] = UNKNOWN
    elif ends:
        step = np.searchsorted(ends, times)
    else:
        return np.full(len(times), UNKNOWN)
    known = step != UNKNOWN
    step[known] -= step[known][:1]  # marks may be older than the oldest event that was kept
    return step


def _optimizer_ends(marks: list[TimeRange]) -> list[float]:
    """Where each step ends. Of several optimizers, the one that steps least often is used."""
    ends: dict[str, list[float]] = defaultdict(list)
    outer_end = -math.inf
    for mark in marks:
        optimizer = _OPTIMIZER_STEP.match(mark.name)
        if optimizer and outer_end < mark.end < math.inf:  # a wrapper's step encloses another
            outer_end = mark.end
            ends[optimizer[1]].append(mark.end)
    return min(ends.values(), key=lambda each: (len(each), -each[-1]), default=[])
