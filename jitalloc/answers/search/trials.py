"""Runs of one policy in many capacities, which share the events that they have in common.

If the rules do not read the capacity, two runs differ only once the system answers them
differently. A run that has reserved at most `peak`, and was refused nothing below `least_refused`,
is so far the run in every capacity from the one up to the other. A later run in such a capacity
starts from a copy of its heap. It leaves a copy too, just before the refusal at which it will part
from the run in the next smaller capacity. None of that holds for a policy that is not known to be
pure, so each of its runs starts afresh and speaks only for its own capacity.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from jitalloc.engine.contents import HeapContents, contents_of
from jitalloc.engine.heap import NO_LIMIT
from jitalloc.replay.finishing import finish_for_figures
from jitalloc.replay.reruns import Reruns
from jitalloc.replay.run import Run, Setup
from jitalloc.traces.trace import Trace
from jitalloc.units import MiB

_LEAST_SPACING = 1024
"""A copy must save this many events, and one more for each block, to pay for itself."""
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
    capacities: range
    """Those in which a run passes through this state."""
    contents: HeapContents


class _Shared:
    """The runs of one setup that is in memory: their heap, and what each leaves for the next."""

    def __init__(self, setup: Setup) -> None:
        self.run = Reruns(setup, pause_on_failure=True)
        self._copies: list[_Copy] = []
        self._room = _COPIED_BYTES
        self._refusals: dict[int, list[tuple[int, int]]] = {}
        """By capacity: the events that lowered `least_refused`, and to what."""

    def finish(self, capacity: int | None) -> Run:
        run, heap = self.run, self.run.heap
        size = NO_LIMIT - 1 if capacity is None else capacity
        usable = (copy for copy in self._copies if size in copy.capacities)
        latest = max(usable, key=lambda copy: copy.events, default=None)
        run.restart(capacity, latest.contents if latest else run.setup.policy.record(capacity))
        below = max((known for known in self._refusals if known < size), default=None)
        refusals = () if below is None else self._refusals[below]
        fork = next((event for event, least in refusals if least <= size), 0)
        if self._room > 0 and fork - run.events >= _LEAST_SPACING + heap.blocks:
            run.go_on(fork)
            if not run.stopped and heap.capacity == capacity:  # a failed start lowers it
                capacities = range(heap.peaks()[2], heap.least_refused)
                self._copies.append(_Copy(fork, capacities, contents_of(heap)))
                self._room -= self._copies[-1].contents.image.nbytes
        run.go_on(run.length)
        events, leasts = (
            c[: heap.refusals].tolist() for c in (heap.refused_at, heap.refused_below)
        )
        self._refusals[size] = list(zip(events, leasts, strict=True))
        return run


class Trials:
    """No result depends on the order of the calls. One thread may use it at a time."""

    def __init__(self, setups: Sequence[Setup], advance: Callable[[int], object] = int) -> None:
        """A capacity works only if all the `setups` run in it. They have one policy."""
        self._setups, self.policy, self._advance = setups, setups[0].policy, advance
        shortcuts = self.policy.model.shortcuts()
        self.step, self.is_pure = shortcuts.capacity_step, shortcuts.is_pure
        self.shares = self.is_pure and not self.step and not setups[0].limit
        """Whether a run stands for those in other capacities."""
        self._done: dict[int | None, Trial] = {}
        self._shared: dict[int, _Shared] = {}
        """By the setup's number."""

    def __call__(self, capacity: int | None) -> Trial:
        """A run of each setup, up to the first failure. The figures are the highest of any."""
        if capacity not in self._done:
            self._done[capacity] = self._run_all(capacity, self.shares)
        return self._done[capacity]

    def runs_from_the_start(self, capacity: int) -> bool:
        """The same verdict, from replays in that very capacity which use no copy of a heap."""
        return (self._run_all(capacity, shares=False) if self.shares else self(capacity)).ran

    def forget(self) -> None:
        """Let go of the heaps and their copies."""
        self._shared = {}

    def _run_all(self, capacity: int | None, shares: bool) -> Trial:
        trials: list[Trial] = []
        for number in range(len(self._setups)):
            trials.append(_trial(self._run(number, capacity, shares), capacity))
            self._advance(1)
            if not trials[-1].ran:
                return trials[-1]
        highest = Trial(*map(max, zip(*(t._replace(capacity=0) for t in trials), strict=True)))
        least = min(trial.least_refused for trial in trials)
        # With that much, every answer of the system would have been the same.
        capacity = highest.peak_reserved if self.shares else capacity
        return highest._replace(capacity=capacity, least_refused=least)

    def _run(self, number: int, capacity: int | None, shares: bool) -> Run:
        setup = self._setups[number]
        policy = setup.policy
        if setup.limit:
            policy, capacity = policy.replace(**{setup.limit: capacity or 1}), None
        if not isinstance(setup.trace, Trace):
            run = Run(replace(setup, policy=policy, capacity=capacity))
            run.heap.pause_on_failure = True
            run.heap.expect(NO_LIMIT)
            return finish_for_figures(run)
        if number not in self._shared:
            self._shared[number] = _Shared(replace(setup, policy=policy, capacity=capacity))
        shared = self._shared[number]
        if shares:
            return shared.finish(capacity)
        shared.run.restart(capacity, policy.record(capacity))
        shared.run.go_on(shared.run.length)
        return shared.run


def _trial(run: Run, capacity: int | None) -> Trial:
    heap = run.heap
    ran, calls = not heap.failure_count, heap.system_calls()
    return Trial(
        capacity, ran, heap.peaks()[2], heap.least_refused, calls, heap.retries, run.events
    )
