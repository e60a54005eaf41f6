"""Finds the live data that a job gains with every step, and the lines that allocate it."""

import math
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from jitalloc.answers.contents.blocks import Blocks
from jitalloc.answers.contents.forecast import Forecast, Leak
from jitalloc.answers.contents.loop import SteppedBlocks
from jitalloc.answers.contents.steps import find_steps
from jitalloc.policies.registry import PolicyLike
from jitalloc.replay.question import ask
from jitalloc.units import Size

_OUTLIER = 10
"""A step that gains over this many times the median is left out of the mean gain."""
_WORST_ERROR = 0.9
"""Keeps the latest step of a forecast finite, however unsteady the gains."""


@dataclass(frozen=True, eq=False)
class Growth:
    """What a job gains with each step."""

    per_step: int
    """The bytes of live data gained each step; 0 if none, or if there are under four steps."""
    steps: np.ndarray
    """The event at which each step starts."""
    lines: list[tuple[str, int]]
    """The source lines that grow and their bytes a step, largest first."""
    _forecast: Forecast | None = field(default=None, repr=False)

    def runs_out_at(self, capacity: Size, policy: PolicyLike | None = None) -> int | None:
        """The step, counted from 0, at which a longer run first fails; None if nothing grows.

        It replays the steady steps again and again from a fresh start, by default under the
        recorded policy. Beyond four million events, it extends the replay's trend.
        """
        if self._forecast is None:
            return None
        question = ask(self._forecast.loop.blocks.trace, policy, capacity)
        assert question.capacity is not None
        return self._forecast.step_of_failure(question.what_if(), question.capacity)

    def margin_around(self, step: int) -> tuple[int, int]:
        """The earliest and the latest step that a forecast of this one stands for.

        Beyond the recording the rate may be off by twice its standard error, and both ends are
        rounded outwards to two digits.
        """
        ahead = step - len(self.steps)
        if self._forecast is None or ahead <= 0:
            return step, step
        loop, leaks = self._forecast
        gains = loop.gains(np.concatenate([leak.rows for leak in leaks]))
        error = min(2 * gains.std(ddof=1) / math.sqrt(len(gains)) / self.per_step, _WORST_ERROR)
        first, last = (len(self.steps) + round(ahead / (1 + off)) for off in (error, -error))
        unit = 10 ** max(len(str(first)) - 2, 0)
        return first // unit * unit, -(-last // unit) * unit


def find_growth(blocks: Blocks) -> Growth | None:
    """The steady growth of a trace's live data; None if the trace has no steps."""
    starts = find_steps(blocks)
    if starts is None:
        return None
    loop = SteppedBlocks(blocks, starts)
    if len(loop.steady) < 2:
        return Growth(0, starts, [])

    carried = np.flatnonzero(loop.died_in > loop.born_in)
    names, line = blocks.sources(carried)
    order = np.argsort(line, kind="stable")
    groups = np.split(carried[order], np.flatnonzero(np.diff(line[order])) + 1)
    leaks = {name: _leak(loop, rows) for name, rows in zip(names, groups, strict=False)}
    growing = {name: leak for name, leak in leaks.items() if leak.per_step > 0}
    per_step = sum(leak.per_step for leak in growing.values())
    # A line's blocks may only be taking the place of another's, as in a queue that is full.
    counted = np.concatenate([carried[:0], *(leak.rows for leak in leaks.values())])
    if not growing or 2 * loop.gains(counted).mean() < per_step:
        return Growth(0, starts, [])
    lines = [(name, leak.per_step) for name, leak in growing.items()]
    lines.sort(key=lambda each: -each[1])
    return Growth(per_step, starts, lines, Forecast(loop, list(growing.values())))


def _leak(loop: SteppedBlocks, carried: np.ndarray) -> Leak:
    """The growth of one line, given its blocks that outlive their step."""
    lasting = carried[loop.died_in[carried] - loop.born_in[carried] > 1]
    if _is_steady(loop.gains(lasting, in_bytes=False)):
        return Leak(lasting, _rate(loop.gains(lasting)))
    # A block that a larger one replaces is a leak too, unless the batch has grown with it.
    if loop.batches_are_equal and len(loop.steady) > 2 and (loop.gains(carried) > 0).all():
        return Leak(carried, _rate(loop.gains(carried)), grows_in_size=True)
    return Leak(lasting, 0)


def _is_steady(gains: np.ndarray) -> bool:
    """Whether each third of the steps gains, and the gains have not stopped by the end."""
    thirds = np.linspace(0, len(gains), min(len(gains), 3) + 1).round().astype(int)
    if any(gains[start:stop].sum() <= 0 for start, stop in pairwise(thirds)):
        return False
    pauses = np.diff(np.flatnonzero(gains > 0), prepend=-1, append=len(gains))
    return bool(pauses[-1] <= pauses[:-1].max())


def _rate(gains: np.ndarray) -> int:
    """The mean gain of a step."""
    usual = np.median(gains[gains > 0]) if (gains > 0).any() else np.inf
    return round(float(gains[gains <= _OUTLIER * usual].mean()))
