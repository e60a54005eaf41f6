"""Runs of one policy in many capacities, which share the events that they have in common.

If the rules do not read the capacity, two runs differ only once the system answers them
differently. A run that has reserved at most `peak`, and was refused nothing below `least_refused`,
is so far the run in every capacity from the one up to the other. A later run in such a capacity
starts from a copy of its heap. A user's policy always starts afresh, since it may have state
outside its heap, such as the random numbers.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jitalloc.engine.contents import Contents, contents_of, fill
from jitalloc.engine.heap import NO_LIMIT
from jitalloc.policies.policy import Policy
from jitalloc.replay.finishing import finish_for_figures
from jitalloc.replay.run import Run, Setup
from jitalloc.traces.reshape.rows import take
from jitalloc.traces.trace import Events, Trace
from jitalloc.units import MiB

_LEAST_SPACING, _SPACING_PER_BLOCK, _SPACING_SHARE = 1 << 14, 16, 8
"""The events between copies: enough to pay for one, and an eighth of those replayed so far."""
_COPIED_BYTES = 128 * MiB


class Trial(NamedTuple):
    capacity: int | None
    ran: bool
    peak_reserved: int
    least_refused: int
    system_calls: int
    retries: int
    events: int


class _Copy(NamedTuple):
    events: int
    contents: Contents
    size: int


class Trials:
    """Several threads may use it at once. No result depends on the order of the calls."""

    def __init__(
        self, traces: Sequence[Events], policy: Policy, advance: Callable[[int], object] = int
    ) -> None:
        self._traces, self.policy, self._advance = traces, policy, advance
        self.step = policy.model.capacity_step()
        self._done: dict[int | None, Trial] = {}
        self._copies: dict[tuple[int, range], _Copy] = {}
        """By the trace's number, and the capacities that the copy holds for."""

    def __call__(self, capacity: int | None) -> Trial:
        """A run of each trace, up to the first failure. The figures are the highest of any."""
        if capacity not in self._done:
            trials: list[Trial] = []
            while len(trials) < len(self._traces) and all(each.ran for each in trials[-1:]):
                trials.append(self._run(len(trials), capacity))
            is_last = len(trials) == 1 or not trials[-1].ran
            self._done[capacity] = (
                trials[-1] if is_last else Trial(*map(max, zip(*trials, strict=True)))
            )
        return self._done[capacity]

    def forget(self) -> None:
        """Let go of the copies of heaps."""
        self._copies = {}

    def _run(self, number: int, capacity: int | None) -> Trial:
        trace = self._traces[number]
        run = Run(Setup(trace, self.policy, capacity))
        heap = run.heap
        heap.pause_on_failure = True
        can_copy = self.policy.model.is_built_in and not self.step
        if can_copy and isinstance(trace, Trace) and len(trace) > _LEAST_SPACING:
            self._resume(run, number, trace)
        else:
            finish_for_figures(run)
        self._advance(1)
        ran, peak = not heap.failure_count, heap.peaks()[2]
        if ran and not self.step:
            capacity = peak  # every answer of the system would have been the same
        calls = heap.system_allocations + heap.system_frees
        return Trial(capacity, ran, peak, heap.least_refused, calls, heap.retries, run.events)

    def _resume(self, run: Run, number: int, trace: Trace) -> None:
        """Finish a run from the latest copy that holds for its capacity, and leave new copies."""
        heap, capacity, copies = run.heap, run.heap.capacity, self._copies
        known = list(copies.items())
        usable = (c for (of, at), c in known if of == number and min(capacity, NO_LIMIT - 1) in at)
        if latest := max(usable, key=lambda copy: copy.events, default=None):
            fill(heap, latest.contents)
            heap.capacity, run.events = capacity, latest.events
        room = _COPIED_BYTES - sum(copy.size for _, copy in known)
        while True:
            spacing = _LEAST_SPACING, _SPACING_PER_BLOCK * heap.blocks, run.events // _SPACING_SHARE
            run.consume(take(trace, slice(run.events, run.events + max(spacing))))
            if run.stopped or run.events == len(trace):
                return
            if room > 0 and heap.capacity == capacity:  # a policy that cannot start lowers it
                key, contents = (
                    (number, range(heap.peaks()[2], heap.least_refused)),
                    contents_of(heap),
                )
                size = sum(column.nbytes for column in contents.columns.values())
                room -= 0 if key in copies else size
                copies[key] = _Copy(run.events, contents, size)
