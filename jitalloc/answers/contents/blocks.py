"""A trace's blocks as plain columns, and those that are alive after an event."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jitalloc.answers.grouping import sums_by
from jitalloc.engine.ops import OP_ALLOC
from jitalloc.traces.allocations import failed_events
from jitalloc.traces.categories import OPTIMIZER, TEMPORARY, first_recorded, infer_categories
from jitalloc.traces.columns import CATEGORIES
from jitalloc.traces.lifetimes import freed_at
from jitalloc.traces.origin import UNKNOWN
from jitalloc.traces.phases import stack_marks
from jitalloc.traces.stacks import source_line
from jitalloc.traces.trace import Trace


@dataclass(eq=False, repr=False)
class Blocks:
    """Each array has a row for each allocation, in order."""

    trace: Trace

    def __post_init__(self) -> None:
        trace = self.trace
        self.freed = freed_at(trace)
        self.born = np.flatnonzero(trace.op == OP_ALLOC)
        self.died = np.where(self.freed == UNKNOWN, len(trace), self.freed)[self.born]
        """The event that frees it, or the trace's length."""
        self.size, self.stack = trace.size[self.born], trace["stack"][self.born]
        self.failed = np.isin(self.born, failed_events(trace.origin))
        """Whether the real allocator refused it."""
        self.old = first_recorded(trace, trace.origin)
        """How many of the first rows are older than the recording."""

    @cached_property
    def mark(self) -> np.ndarray:
        """The `Mark` of each block's stack."""
        return stack_marks(self.trace.origin)[self.stack]

    @cached_property
    def category(self) -> np.ndarray:
        """Each block's code of `CATEGORIES`."""
        return infer_categories(self.trace, self.trace.origin, self.freed)[self.born]

    @cached_property
    def level(self) -> np.ndarray:
        """The live bytes after each event. A request that failed counts for its own event only."""
        length = len(self.trace)
        ends = np.where(self.failed, self.born + 1, self.died)
        change = np.bincount(self.born, self.size, length + 1)
        change -= np.bincount(ends, self.size, length + 1)
        return np.cumsum(change[:length])

    def sources(self, rows: np.ndarray) -> tuple[list[str], np.ndarray]:
        """The distinct source lines of some rows, and the index of each row's."""
        stacks, index = np.unique(self.stack[rows], return_inverse=True)
        numbers: dict[str, int] = {}
        lines = (source_line(self.trace.origin.stacks[stack]) for stack in stacks.tolist())
        number = np.array([numbers.setdefault(line, len(numbers)) for line in lines], np.int64)
        return list(numbers), number[index]

    @property
    def peak(self) -> int:
        """The first event after which the most data is live."""
        return int(self.level.argmax()) if len(self.trace) else 0

    def live_at(self, event: int) -> np.ndarray:
        """The rows that are alive after an event."""
        refused = self.failed & (self.born != event)
        return np.flatnonzero((self.born <= event) & (self.died > event) & ~refused)

    def category_at(self, event: int) -> np.ndarray:
        """`category`, but optimizer state that has been replaced by this event is temporary."""
        codes = self.category.copy()
        codes[self._replaced_state(event)] = TEMPORARY
        return codes

    def bytes_by_category(self, event: int) -> dict[str, int]:
        """The live bytes of each category after an event."""
        rows = self.live_at(event)
        totals = sums_by(self.category_at(event)[rows], self.size[rows], len(CATEGORIES))
        return dict(zip(CATEGORIES, totals.tolist(), strict=True))

    def _replaced_state(self, event: int) -> np.ndarray:
        """The old optimizer state that an out-of-place update holds beside the new state."""
        codes, rows = self.category, self.live_at(event)
        state = codes == OPTIMIZER
        others = self.born[~state & (codes != TEMPORARY)]
        start = others[others <= event].max(initial=0)
        end = others[others > event].min(initial=len(self.trace) - 1)
        before, now, after = (
            self.size[state & (self.born <= at) & (self.died > at)].sum()
            for at in (start, event, end)
        )
        older = rows[state[rows] & (self.born[rows] <= start) & (self.died[rows] <= end)]
        older = older[np.argsort(self.died[older])]
        return older[np.cumsum(self.size[older]) <= now - max(before, after)]
