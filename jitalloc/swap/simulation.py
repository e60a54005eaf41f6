"""The swap schedule without a disk."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from jitalloc.swap.element import Element
from jitalloc.swap.schedule import Schedule
from jitalloc.units import format_size


@dataclass(frozen=True)
class SwapStats:
    """The bytes that swap has read and written, and the most bytes that it has kept in memory.

    A tensor that is written counts with its full size, even if only its end has changed.
    """

    bytes_read: int = 0
    bytes_written: int = 0
    peak_resident: int = 0

    def __str__(self) -> str:
        return (
            f"{format_size(self.bytes_read)} read, {format_size(self.bytes_written)} written, "
            f"at most {format_size(self.peak_resident)} resident"
        )


class _CountingMover:
    """A mover that only counts."""

    def __init__(self) -> None:
        self.read = self.written = 0
        self.changed: set[Element] = set()

    def swap_in(self, element: Element, stored: bool) -> None:
        if stored:
            self.read += element.length

    def swap_out(self, element: Element, stored: bool) -> None:
        if not stored or element in self.changed:
            self.written += element.length
        self.discard(element)

    def discard(self, element: Element) -> None:
        self.changed.discard(element)


def simulate(
    elements: Collection[Element],
    budget: int | None,
    steps: Sequence[int] | None,
    cycles: int,
    writes: Mapping[Element, Collection[int]],
    flushed: bool,
    prefetch: bool,
) -> SwapStats:
    """Count the traffic of running `steps`, by default all in order, `cycles` times.

    `writes` gives the steps that change an element; an element that it leaves out changes at every
    use. With `flushed`, long-lived elements start in the file. Raises `OutOfMemory` if one step's
    elements exceed `budget`.
    """
    mover = _CountingMover()
    schedule = Schedule(mover, budget)
    schedule.track(elements)
    order = list(schedule.uses) if steps is None else steps
    for element in elements:
        if flushed and element.long_lived:
            schedule.validate(element)
            schedule.invalidate(element)
    mover.written = 0
    for _ in range(cycles):
        for step in order:
            schedule.enter(step)
            used = schedule.uses.get(step, ())
            mover.changed.update(e for e in used if e not in writes or step in writes[e])
            if prefetch:
                schedule.look_ahead()
            schedule.leave(completed=True)
    return SwapStats(mover.read, mover.written, schedule.peak_resident)
