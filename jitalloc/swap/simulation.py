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
    schedule = Schedule(None, budget)
    schedule.track(elements)
    for element in elements:
        if flushed and element.long_lived:
            schedule.validate(element)
            schedule.invalidate(element)
    cache = schedule.cache
    cache.bytes_written = 0
    schedule.run_cycles(list(schedule.uses) if steps is None else steps, cycles, writes, prefetch)
    return SwapStats(cache.bytes_read, cache.bytes_written, cache.peak_resident)
