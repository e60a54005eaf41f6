"""Lengthens a leaking job by repeating its steady steps, to find the step at which it fails."""

from typing import NamedTuple

import numpy as np

from jitalloc.answers.contents.loop import SteppedBlocks
from jitalloc.engine.ops import OP_ALLOC, OP_FREE
from jitalloc.policies.policy import Policy
from jitalloc.replay.outcome import replay
from jitalloc.replay.run import Setup
from jitalloc.traces.trace import Trace
from jitalloc.units import MAX_SIZE, MiB

MOST_EVENTS = 4_000_000
"""About the most events that are added to a trace for one replay."""
_MANY_SEGMENTS = 256 * MiB
"""Reserved memory rises in jumps, so its trend shows only over a gain of this much."""


class Leak(NamedTuple):
    """The growth of one source line."""

    rows: np.ndarray
    per_step: int
    grows_in_size: bool = False
    """Whether its blocks grow in size, and not in number."""


class Forecast(NamedTuple):
    loop: SteppedBlocks
    leaks: list[Leak]

    def step_of_failure(self, policy: Policy, capacity: int) -> int:
        """The step of the first failure in a run that goes on as the steady steps did."""
        steady, starts = self.loop.steady, self.loop.starts
        per_step = sum(leak.per_step for leak in self.leaks)
        # Within this many more steps, the live data alone is more than the capacity.
        spare = max(capacity - self.loop.blocks.level[starts[steady.stop] - 1], 0)
        more = int(spare // per_step) + len(steady)
        events_a_step = (starts[steady.stop] - starts[steady.start]) / len(steady)
        steps = steady.stop + min(more, max(int(MOST_EVENTS / events_a_step), 2))

        longer, step_of = self._lengthened(steps)
        full = replay(Setup(longer, policy, capacity))
        if full.failures:
            return int(step_of[full.failures[0]])
        half = replay(Setup(self._lengthened(steps // 2)[0], policy, capacity))
        gain = full.peak_allocated - half.peak_allocated
        if gain >= _MANY_SEGMENTS:
            gain = max(gain, full.peak_reserved - half.peak_reserved)
        rate = max(gain / (steps - steps // 2), per_step)
        return steps + int((capacity - full.peak_reserved) // rate)

    def _lengthened(self, steps: int) -> tuple[Trace, np.ndarray]:
        """A trace of so many steps, and the step of each of its events."""
        loop, blocks, steady = self.loop, self.loop.blocks, self.loop.steady
        leaking, increase = self._leaks_by_block()
        # A longer run keeps the leaked blocks and the model's, even if the last step frees them.
        last = len(loop.starts) - 1
        lasting = leaking | ((loop.born_in < steady.start) & (blocks.died > blocks.born[-1]))
        kept = (loop.died_in > last) | (
            lasting & (loop.died_in == last) & (loop.born_in < last - 1)
        )

        recorded = np.flatnonzero(~blocks.failed & (loop.born_in < steady.stop))
        repeated = recorded[((loop.born_in >= steady.start) & (leaking | ~kept))[recorded]]
        shifts = np.arange(len(steady), steps - steady.start, len(steady))
        rows = np.concatenate([recorded, np.tile(repeated, len(shifts))])
        shift = np.concatenate([np.zeros_like(recorded), np.repeat(shifts, len(repeated))])
        size = np.minimum(blocks.size[rows] + np.rint(increase[rows] * shift), MAX_SIZE)

        # An event keeps its place within its step, and moves by full steps.
        ids = np.concatenate([np.arange(len(rows)), np.flatnonzero(~kept[rows])])
        row, allocates = rows[ids], np.arange(len(ids)) < len(rows)
        step = np.where(allocates, loop.born_in[row], loop.died_in[row])
        place = np.where(allocates, blocks.born[row], blocks.died[row])
        place -= np.append(0, loop.starts)[step + 1]
        step += shift[ids]
        order = np.flatnonzero(step < steps)
        order = order[np.lexsort((place[order], step[order]))]

        op, ids = np.where(allocates[order], OP_ALLOC, OP_FREE), ids[order]
        stream, pool = (blocks.trace[name][blocks.born[row[order]]] for name in ("stream", "pool"))
        return Trace(op, ids, size[ids], stream, pool=pool), np.maximum(step[order], 0)

    def _leaks_by_block(self) -> tuple[np.ndarray, np.ndarray]:
        """For each block: whether it is part of a leak, and how much larger the next step's is."""
        born_in, size = self.loop.born_in, self.loop.blocks.size
        leaking, increase = np.zeros(len(size), bool), np.zeros(len(size))
        for rows, per_step, grows_in_size in self.leaks:
            leaking[rows] = True
            if grows_in_size:
                of_step = np.bincount(born_in[rows] + 1, size[rows])[born_in[rows] + 1]
                increase[rows] = per_step * size[rows] / np.maximum(of_step, 1)
        return leaking, increase
