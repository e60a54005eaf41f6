"""Says why malloc holds more than the live data."""

from jitalloc.answers.explain.explanation import FRAGMENTATION, IDLE, LIVE_DATA, Verdict
from jitalloc.answers.malloc.holdings import (
    ARENAS,
    CACHED_CHUNK,
    MOVED_THRESHOLD,
    OWN_CHUNK,
    Holdings,
)
from jitalloc.engine.heap import HUGE
from jitalloc.replay.moment import Moment
from jitalloc.replay.outcome import Outcome
from jitalloc.replay.run import Run
from jitalloc.units import MiB, format_size

_NEGLIGIBLE = 0.15
"""Free memory below this share of the bytes held is not worth reducing."""
_EXPLAINS = 0.5
"""A setting is the cause if changing it saves this share of the free memory."""

_HEADLINES = {
    MOVED_THRESHOLD: "The mmap threshold has moved.",
    ARENAS: "Each arena keeps free memory of its own.",
    FRAGMENTATION: "Blocks under the top keep free memory from being trimmed.",
    IDLE: "malloc keeps free memory for reuse.",
}


def verdict_on(holdings: Holdings) -> Verdict:
    parts, held = holdings.parts, holdings.held
    free = parts["cached"] + parts["below"] + parts["tops"]
    facts = (
        f"malloc holds {format_size(held)} for {format_size(parts['live'])} of live data, and "
        f"{format_size(free)} of that is free."
    )
    if free <= _NEGLIGIBLE * held:
        return Verdict(LIVE_DATA, "Blocks in use fill most of what malloc holds.", facts)
    fixed, shared = holdings.with_fixed_threshold, holdings.with_one_arena
    savings = {
        cause: held - other
        for cause, other in ((MOVED_THRESHOLD, fixed), (ARENAS, shared))
        if other is not None
    }
    cause = max(savings, key=savings.__getitem__, default="")
    if savings.get(cause, 0) < _EXPLAINS * free:
        cause = FRAGMENTATION if 2 * parts["below"] >= free else IDLE
    sizes = savings | {FRAGMENTATION: parts["below"]}
    notable = [each for each in sizes if each == cause or sizes[each] > _NEGLIGIBLE * held]
    reasons = [_REASONS[each](holdings) for each in sorted(notable, key=cause.__ne__)]
    return Verdict(cause, _HEADLINES[cause], " ".join([facts, *reasons]))


def about_the_end(outcome: Outcome, moment: Moment) -> list[str]:
    """A note, if much is free after the last event. That is what a service goes on holding."""
    last = outcome.events - 1
    if moment.event == last:
        return []
    heap = Run(outcome.setup).finish().heap
    if heap.reserved - heap.allocated <= max(_NEGLIGIBLE * outcome.peak_reserved, MiB):
        return []
    own = heap.state == HUGE
    held, live = heap.reserved - heap.size[own].sum(), heap.requested - heap.request[own].sum()
    return [
        f"At the end, malloc holds {format_size(int(held))} for {format_size(int(live))} of live "
        f"data. To see why, explain the event {last}."
    ]


def _about_threshold(holdings: Holdings) -> str:
    moved, fixed = holdings.threshold, holdings.with_fixed_threshold
    assert moved is not None
    assert fixed is not None
    return (
        f"Freeing a block from {moved.source or f'event {moved.event}'} raised the mmap threshold "
        f"to {format_size(moved.mmap)}, so smaller blocks go in the arenas, whose tops are trimmed "
        f"only from {format_size(moved.trim)}. With the threshold fixed, a replay holds "
        f"{format_size(fixed)} here."
    )


def _about_arenas(holdings: Holdings) -> str:
    assert holdings.with_one_arena is not None
    return (
        f"There are {len(holdings.arenas):,} arenas, and a thread cannot use what is free in "
        f"another's. With one arena, a replay holds {format_size(holdings.with_one_arena)} here."
    )


def _about_blockers(holdings: Holdings) -> str:
    worst = holdings.blockers[0]
    is_own = worst.source in (CACHED_CHUNK, OWN_CHUNK)
    above = worst.source.strip("()") if is_own else f"blocks from {worst.source}"
    return (
        f"An arena shrinks only at its top, and {format_size(holdings.parts['below'])} is free "
        f"under other blocks. The most, {format_size(worst.free)}, is just under {above}."
    )


_REASONS = {
    MOVED_THRESHOLD: _about_threshold,
    ARENAS: _about_arenas,
    FRAGMENTATION: _about_blockers,
}
