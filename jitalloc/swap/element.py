"""An element: one request of a pool, and the unit that is swapped in and out."""

from collections.abc import Sequence
from dataclasses import dataclass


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
