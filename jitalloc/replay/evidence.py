"""What a trace's recording knows about the real run, and how to reproduce that run."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from jitalloc.engine.ops import OP_ALLOC
from jitalloc.policies.policy import Policy
from jitalloc.policies.registry import DEFAULT, MODELS
from jitalloc.replay.bound import lower_bound
from jitalloc.replay.outcome import Outcome, replay
from jitalloc.replay.run import Setup
from jitalloc.replay.start import Inconsistent
from jitalloc.traces.origin import UNKNOWN
from jitalloc.traces.trace import Events
from jitalloc.units import format_size


class Evidence:
    """Each fact is worked out on first use. A trace with no recording gives few."""

    def __init__(self, trace: Events) -> None:
        self.trace = trace
        self.recording = recording = trace.origin.recording
        self.old_blocks = len(recording.start_blocks) if recording else 0
        """How many of the first events stand for blocks that are older than the recording."""
        self.failures: dict[int, int | None] = {
            event: None if free == UNKNOWN else free
            for event, free in (recording.failures.tolist() if recording else ())
        }
        """Each event that failed in the real run, and the bytes that the device still had."""

    @functools.cached_property
    def policy(self) -> Policy:
        """The allocator that made the trace, with its settings, or else the default one."""
        if self.recording and self.recording.allocator in MODELS:
            return Policy(MODELS[self.recording.allocator], self.recording.settings)
        return Policy(MODELS[DEFAULT], {})

    @functools.cached_property
    def capacity(self) -> int | None:
        """The memory that the recorded job had, where the trace tells."""
        if self.recording is None:
            return None
        return self.recording.capacity or self.policy.model.limit(None)

    @functools.cached_property
    def lower_bound(self) -> int:
        """The peak of live data: the requested bytes, if no allocation fails."""
        return lower_bound(self.trace)

    @functools.cached_property
    def fatal_failure(self) -> int | None:
        """The recorded failure after which nothing more was allocated."""
        if not self.failures:
            return None
        last, first = UNKNOWN, 0
        for chunk in self.trace:
            last = int((first + np.flatnonzero(chunk.op == OP_ALLOC)).max(initial=last))
            first += len(chunk)
        return last if last in self.failures else None

    @functools.cached_property
    def inferred(self) -> dict[str, Any]:
        """The settings with which the recording is reproduced exactly; empty if it is not."""
        if self.obstacle(self.policy, None):
            return {}
        try:
            outcome = self.reproduce(self.policy, None)
        except Inconsistent:
            return {}
        exact = outcome.match and outcome.match.first_difference is None
        return outcome.policy.changed if exact else {}

    def is_of(self, policy: Policy) -> bool:
        """Whether this is the allocator that made the trace, whatever its settings."""
        return self.recording is not None and policy.name == self.recording.allocator

    def is_as_recorded(self, policy: Policy) -> bool:
        """Whether this is the allocator that made the trace, with the same settings."""
        if not self.is_of(policy):
            return False
        unstated = dict.fromkeys(policy.model.unrecorded)
        return self.policy.replace(**unstated) == policy.replace(**unstated)

    def obstacle(self, policy: Policy, capacity: int | None) -> str:
        """Why a replay with these cannot start as recorded; empty if it can."""
        recording = self.recording
        if recording is None:
            return "it does not record what an allocator did"
        if not self.is_as_recorded(policy):
            return f"it was recorded with {self.policy}, not {policy}"
        if not len(recording.start_segments) and not len(recording.system_calls):
            return "it records no segments"
        reserved = int(recording.start_segments["size"].sum())
        if capacity is not None and reserved > capacity:
            held = format_size(reserved)
            return f"it starts with {held} reserved, which is more than the capacity"
        return ""

    def reproduce(self, policy: Policy, capacity: int | None, record: bool = False) -> Outcome:
        """Try each guess at what the file leaves out, and keep the replay that follows it best.

        There must be no `obstacle`. Raises `Inconsistent` if the recorded start is impossible.
        """
        assert self.recording is not None
        guesses = [policy.replace(**guess) for guess in policy.model.guesses()]
        setups = [Setup(self.trace, guess, capacity, recorded=True) for guess in guesses]
        if len(self.recording.start_segments) > 1:
            by_age = [setup for setup in setups if not setup.policy.model.ties_by_address()]
            setups += [replace(setup, oldest_first=False) for setup in by_age]
        best, most = None, -1
        for setup in setups:
            outcome = replay(setup, self.recording, record)
            assert outcome.match is not None
            if outcome.match.first_difference is None:
                return outcome
            if outcome.match.matched > most:
                best, most = outcome, outcome.match.matched
        assert best is not None
        return best
