"""The figures of one replay."""

from dataclasses import dataclass, replace

import numpy as np

from jitalloc.policies.policy import Policy
from jitalloc.replay.finishing import finish_for_figures
from jitalloc.replay.match import Match, Matcher
from jitalloc.replay.measures import NO_MEASURES, Measured, Measures
from jitalloc.replay.observer import LEVELS
from jitalloc.replay.run import Run, Setup, length_of
from jitalloc.traces.origin import Recording
from jitalloc.traces.reshape.loading import MAX_LOADED, check_length

_PLACEMENTS = ("segment", "offset", "block", "reserved")


@dataclass(frozen=True, eq=False, repr=False)
class Outcome:
    """Sizes are bytes. Only `placements` grows with the trace."""

    setup: Setup
    policy: Policy
    capacity: int | None
    start: str
    """`"recorded"` or `"fresh"`."""
    events: int
    peak_requested: int
    peak_allocated: int
    peak_reserved: int
    failure_count: int
    failures: list[int]
    """The indices of the first 100,000 allocations that failed."""
    system_allocations: int
    system_frees: int
    retries: int
    """How often the allocator gave its cache back to try a request again."""
    bytes_moved: int
    """The sizes of the blocks in use that the allocator moved, added up over all moves."""
    match: Match | None
    """How well it follows the recording, if the policy is the recorded one."""
    notes: tuple[str, ...]
    caveats: tuple[str, ...]
    """Those of the notes that say how this replay differs from the recorded run."""
    timeline: dict[str, np.ndarray]
    """At most 4,096 points: the `event` at which each begins, and the most bytes `requested`,
    `allocated` and `reserved` from then until the next."""
    placements: dict[str, np.ndarray] | None
    """With `record=True`: `segment`, `offset`, `block` and `reserved` after each event. The first
    three are -1 for an event that got no block."""
    measured: Measured

    def with_caveats(self, *caveats: str) -> "Outcome":
        return replace(self, notes=self.notes + caveats, caveats=self.caveats + caveats)

    @property
    def system_calls(self) -> int:
        """How often memory was got from the system or given back."""
        return self.system_allocations + self.system_frees

    @property
    def internal_fragmentation(self) -> float:
        """The share of the peak allocated that the peak requested leaves over."""
        return unused_share(self.peak_requested, self.peak_allocated)

    @property
    def external_fragmentation(self) -> float:
        """The share of the peak reserved that the peak allocated leaves over."""
        return unused_share(self.peak_allocated, self.peak_reserved)


def unused_share(used: int, whole: int) -> float:
    return 1 - used / whole if whole else 0.0


class Departure(Exception):
    """A replay has left the recording that it had to follow."""

    def __init__(self, holds_more: bool) -> None:
        self.holds_more = holds_more


def replay(
    setup: Setup,
    beside: Recording | None = None,
    record: bool = False,
    measures: Measures = NO_MEASURES,
    exactly: bool = False,
) -> Outcome:
    """Run a setup to its end. `beside` is a recording of the same policy, to compare it with.

    If it must follow that `exactly`, raises `Departure` soon after the first difference.
    """
    run, matcher = Run(setup, measures), beside and Matcher(beside)
    parts = {name: [np.empty(0, np.int64)] for name in _PLACEMENTS}
    if not record and not setup.recorded:
        finish_for_figures(run)
    for piece in run.slices(record=True) if record or setup.recorded else ():
        if matcher and setup.recorded:
            matcher.add(piece)
            if exactly and matcher.first_difference is not None:
                raise Departure(matcher.holds_more or run.forced_retry(matcher.first_difference))
        if record:
            check_length(length_of(setup.trace) or run.events, "record=True", MAX_LOADED)
            for name in _PLACEMENTS:
                parts[name].append(piece.record[name].copy())

    heap, capacity = run.heap, setup.capacity
    if beside and setup.recorded and capacity is None and len(beside.failures):
        capacity = beside.capacity
    starts = np.arange(0, run.events, heap.stride)
    levels = heap.timeline.reshape(-1, len(LEVELS))[: len(starts)].T.copy()
    peak_requested, peak_allocated, peak_reserved = heap.peaks()
    return Outcome(
        setup=setup,
        policy=setup.policy,
        capacity=capacity,
        start="recorded" if setup.recorded else "fresh",
        events=run.events,
        peak_requested=peak_requested,
        peak_allocated=peak_allocated,
        peak_reserved=peak_reserved,
        failure_count=heap.failure_count,
        failures=heap.failures[: heap.failure_count].tolist(),
        system_allocations=heap.system_allocations,
        system_frees=heap.system_frees,
        retries=heap.retries,
        bytes_moved=heap.bytes_moved,
        match=matcher.match(peak_reserved) if matcher else None,
        notes=tuple(setup.trace.origin.remarks()),
        caveats=(),
        timeline=dict(zip(("event", *LEVELS), (starts, *levels), strict=True)),
        placements={name: np.concatenate(parts[name]) for name in parts} if record else None,
        measured=run.measured(),
    )
