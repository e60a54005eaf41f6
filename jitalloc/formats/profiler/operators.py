"""Names each allocation after the operators and Python calls that were running on its thread."""

import re
from collections.abc import Sequence
from functools import cache

import numpy as np

from jitalloc.formats.profiler.document import ProfileEvent, by_thread
from jitalloc.traces.origin import Frame, Stack

MAX_DEPTH = 256
"""The most enclosing events in a stack: the innermost ones."""

_PYTHON_CALL = re.compile(r"(.{1,4096})\((\d{1,9})\): (.*)", re.DOTALL)
_VARYING = re.compile(r"(?<=Step)#\d+|\[[\d.]+ [mnu]?s\]$| at 0x[0-9a-f]+")


def enclosing_stacks(
    events: Sequence[ProfileEvent], instants: Sequence[ProfileEvent]
) -> tuple[list[int], tuple[Stack, ...]]:
    """The number of each instant's stack, and the stacks. `instants` are in time order."""
    spans = [event for event in events if event.ph == "X" and event.dur and event.ts is not None]
    spans_of = by_thread(spans)
    frame_of = cache(_frame)
    numbers: dict[Stack, int] = {(): 0}

    @cache
    def number(names: tuple[object, ...]) -> int:
        return numbers.setdefault(tuple(map(frame_of, names)), len(numbers))

    found = [0] * len(instants)
    for thread, rows in by_thread(instants).items():
        rows.sort()
        times = np.array([instants[row].ts for row in rows])
        waiting = _covering([spans[row] for row in spans_of.get(thread, ())], times)
        running: list[tuple[float, object]] = []
        for row, now in zip(rows, times.tolist(), strict=True):
            while waiting and waiting[-1][0] <= now:
                start, end, name = waiting.pop()
                while running and running[-1][0] <= start:
                    running.pop()
                running.append((end, name))
            while running and running[-1][0] < now:
                running.pop()
            innermost = running[: -MAX_DEPTH - 1 : -1]
            found[row] = number(tuple([name for end, name in innermost if end >= now]))
    return found, tuple(numbers)


def _covering(spans: list[ProfileEvent], times: np.ndarray) -> list[tuple[float, float, object]]:
    """The spans that cover any of the times. The last is the earliest and outermost."""
    start = np.array([span.ts for span in spans], float)
    with np.errstate(over="ignore", invalid="ignore"):
        end = start + np.array([span.dur for span in spans], float)
    rows = np.flatnonzero(np.searchsorted(times, start) < np.searchsorted(times, end, "right"))
    rows = rows[np.lexsort((-end[rows], start[rows]))][::-1]
    names = [spans[row].name for row in rows.tolist()]
    return list(zip(start[rows].tolist(), end[rows].tolist(), names, strict=True))


def _frame(label: object) -> Frame:
    """An operator has no file. Step numbers, durations and addresses vary, so they are removed."""
    name = _VARYING.sub("", str(label))
    if call := _PYTHON_CALL.fullmatch(name):
        return Frame(call[1], int(call[2]), call[3])
    return Frame("", 0, name)
