"""Places each block of a trace among the trace's steps."""

from functools import cached_property

import numpy as np

from jitalloc.answers.contents.blocks import Blocks

_WARM_UP = 1 / 4
"""The share of the steps, and at least the first, that is not yet steady."""


class SteppedBlocks:
    """A trace's blocks, and the events at which its steps start."""

    def __init__(self, blocks: Blocks, starts: np.ndarray) -> None:
        self.blocks, self.starts = blocks, starts
        self.born_in = np.searchsorted(starts, blocks.born, "right") - 1
        """For each block, the step that allocates it; -1 before the first."""
        self.died_in = (
            np.searchsorted(np.append(starts, len(blocks.trace)), blocks.died, "right") - 1
        )
        """For each block, the step that frees it; the number of steps if none does."""
        # A step counts only if a whole step follows it, which shows which of its blocks last.
        stop = len(starts) - (1 if self._ends_with_a_whole_step() else 2)
        self.steady = range(max(int(stop * _WARM_UP), 1), stop)
        """The steps by which growth is measured."""

    def _ends_with_a_whole_step(self) -> bool:
        """Whether the last step allocates as often as another, with no failure and no clean-up."""
        last, blocks = len(self.starts) - 1, self.blocks
        counts = np.bincount(self.born_in[self.born_in >= 0], minlength=last + 1)
        frees_old_blocks = ((self.died_in == last) & (self.born_in < last - 1)).any()
        is_long = counts[last] >= counts[last // 2 : last].min()
        return bool(is_long and not frees_old_blocks and not blocks.failed[-1])

    def _by_step(self, steps: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
        """The sum of the weights, or the count, for each steady step."""
        totals = np.bincount(steps + 1, weights, len(self.starts) + 2)
        return totals[self.steady.start + 1 : self.steady.stop + 1]

    def gains(self, rows: np.ndarray, in_bytes: bool = True) -> np.ndarray:
        """What each steady step adds to these blocks, less what it frees of them."""
        size = self.blocks.size[rows] if in_bytes else None
        return self._by_step(self.born_in[rows], size) - self._by_step(self.died_in[rows], size)

    @cached_property
    def batches_are_equal(self) -> bool:
        """Whether each steady step makes and frees the same number of bytes within itself."""
        passing = self.born_in == self.died_in
        totals = self._by_step(self.born_in[passing], self.blocks.size[passing])
        return bool(totals[0] > 0 and (totals == totals[0]).all())
