"""An element: one request of a pool, and the unit that is swapped in and out."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

NEVER = -1
"""The next use of an element that no step uses."""


@dataclass(eq=False, slots=True)
class Element:
    pool: int
    """A number that no other pool of this process has."""
    id: int
    length: int
    interval: range
    """The steps during which no other element may use its planned bytes."""
    steps: Sequence[int]
    """The steps that use it, ascending."""
    long_lived: bool
    offset: int = 0

    def spans(self, step: int) -> bool:
        """Whether its data matters during that step."""
        return self.long_lived or self.steps[0] <= step <= self.steps[-1]

    def next_use(self, step: int) -> int:
        """The first step after that one to use it, going round from the last step to the first."""
        if not self.steps:
            return NEVER
        return self.steps[bisect_right(self.steps, step) % len(self.steps)]
