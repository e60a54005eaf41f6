"""The swap schedule without a disk."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from jitalloc.pools.arguments import read_budget, read_order, whole
from jitalloc.swap.element import Element
from jitalloc.swap.schedule import Schedule
from jitalloc.units import Size, format_size


@dataclass(frozen=True)
class SwapStats:
    """The bytes that swap has moved, in whole tensors, and the most that it has kept in memory."""

    bytes_read: int = 0
    bytes_written: int = 0
    peak_resident: int = 0

    def __str__(self) -> str:
        return (
            f"{format_size(self.bytes_read)} read, {format_size(self.bytes_written)} written, "
            f"at most {format_size(self.peak_resident)} resident"
        )


class _Tally:
    """A mover that only counts."""

    def __init__(self) -> None:
        self.read = self.written = 0
        self.changed: set[Element] = set()

    def swap_in(self, element: Element, stored: bool) -> None:
        self.read += element.length * stored

    def swap_out(self, element: Element, stored: bool) -> None:
        self.written += element.length * (not stored or element in self.changed)
        self.discard(element)

    def discard(self, element: Element) -> None:
        self.changed.discard(element)


def simulate(
    elements: Collection[Element],
    memory_budget: Size | None,
    steps: Iterable[int] | None,
    cycles: int,
    writes: Mapping[Element, Collection[int]],
    flushed: bool,
    prefetch: bool,
) -> SwapStats:
    """Run the steps `cycles` times. An element not in `writes` changes at every use."""
    tally = _Tally()
    schedule = Schedule(tally, read_budget(memory_budget))
    schedule.track(elements)
    order = list(schedule.uses) if steps is None else read_order(steps, "steps")
    for element in elements:
        if flushed and element.long_lived:
            schedule.validate(element)
            schedule.invalidate(element)
    tally.written = 0
    for _ in range(whole(cycles, "cycles")):
        for step in order:
            schedule.enter(step)
            used = schedule.uses.get(step, ())
            tally.changed.update(e for e in used if e not in writes or step in writes[e])
            if prefetch:
                schedule.look_ahead()
            schedule.leave(completed=True)
    return SwapStats(tally.read, tally.written, schedule.peak_resident)
