"""Settles once which trace, policy, capacity and start a call means. Every answer takes one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from jitalloc.errors import ArgumentError, unknown_name
from jitalloc.formats import TraceLike, as_events
from jitalloc.policies.policy import Policy
from jitalloc.policies.registry import PolicyLike
from jitalloc.policies.registry import policy as as_policy
from jitalloc.replay.evidence import Evidence
from jitalloc.replay.outcome import Outcome, replay
from jitalloc.replay.run import Setup
from jitalloc.replay.start import Inconsistent
from jitalloc.traces.trace import Events, Stream
from jitalloc.units import Size, format_size, parse_size

STARTS = ("auto", "recorded", "fresh")

FAILURE_NEEDS_OLD_LAYOUT = (
    "From a fresh start the recorded failure does not occur: the damage was done before the "
    "recording began."
)


@dataclass(frozen=True)
class Question:
    """Make one with `ask`."""

    evidence: Evidence
    named: Policy
    """The policy as the caller gave it, without what the recording adds."""
    capacity: int | None
    start: str

    @property
    def trace(self) -> Events:
        return self.evidence.trace

    def about(self, policy: PolicyLike, capacity: Size | None = None) -> "Question":
        """The same trace and start under another policy and capacity."""
        return replace(self, named=as_policy(policy), capacity=as_capacity(capacity))

    def repeatable(self, purpose: str) -> "Question":
        """Itself. Raises `ArgumentError` if the trace can be read only once."""
        if isinstance(self.trace, Stream) and not self.trace.repeatable:
            raise ArgumentError(
                f"{purpose} needs a stream that can be read again: give Stream a function or a list"
            )
        return self

    def policy(self, resized: bool = False) -> Policy:
        """The named policy. If it is the recorded one and has no settings, it gets the recorded.

        A recorded size of the device is left out if a capacity is given, or if the answer will
        try `resized` devices.
        """
        named, model = self.named, self.named.model
        if not self.evidence.is_of(named) or not set(named.given) <= set(model.unrecorded):
            return named
        recorded = dict(self.evidence.policy.given)
        if resized or self.capacity is not None:
            recorded.pop(model.device_size, None)
        return Policy(type(model), recorded | named.given)

    def what_if(self, resized: bool = False) -> Policy:
        """The policy for a fresh start, with a rule for ties that the recording has shown."""
        policy = self.policy(resized)
        for guess in policy.model.guesses()[1:] if self.evidence.is_of(policy) else ():
            guessed = policy.replace(**guess)
            # Fresh segments get rising addresses, so ties by address would change nothing.
            if guessed.model.ties_by_address():
                continue
            if guess.items() <= self.evidence.inferred.items():
                return guessed
        return policy

    def outcome(self, record: bool = False) -> Outcome:
        """Replay it: as a reproduction if `start` and the recording allow that, or else fresh."""
        evidence, policy, obstacle = self.evidence, self.policy(), ""
        if self.start != "fresh" and not (obstacle := evidence.obstacle(policy, self.capacity)):
            try:
                return evidence.reproduce(policy, self.capacity, record)
            except Inconsistent as error:
                obstacle = str(error)
        if self.start == "recorded":
            raise ArgumentError(f"{self.trace.origin.source} cannot start as recorded: {obstacle}")
        policy = self.what_if()
        beside = evidence.recording if evidence.is_as_recorded(policy) else None
        outcome = replay(Setup(self.trace, policy, self.capacity), beside, record)
        return replace(outcome, notes=(*outcome.notes, *self._fresh_notes(outcome, obstacle)))

    def failing_outcome(self) -> Outcome:
        """`outcome`; but if that misses a recorded failure, one in the memory that the job had."""
        outcome, evidence = self.outcome(), self.evidence
        if outcome.failure_count or not evidence.failures:
            return outcome
        assert evidence.recording is not None
        if outcome.setup.recorded:
            return self.about(outcome.policy).outcome()
        had = evidence.recording.capacity
        if outcome.match and self.capacity is None and had is not None:
            return replace(self.about(outcome.policy, had), start="fresh").outcome()
        return outcome

    def _fresh_notes(self, outcome: Outcome, obstacle: str) -> Iterator[str]:
        """How a fresh start differs from the recorded run."""
        evidence, match = self.evidence, outcome.match
        if obstacle and match and not match.missing:
            yield f"It cannot start as recorded: {obstacle}."
        if not match and evidence.is_of(outcome.policy) and evidence.policy.changed:
            yield f"These settings replace the recorded ones: {evidence.policy}."
        had = evidence.capacity if evidence.failures else None
        if had is None or outcome.failure_count:
            return
        if outcome.capacity is None and outcome.peak_reserved > had:
            yield f"The recorded job had only {format_size(had)}: give that capacity to test this."
        elif match and (outcome.capacity or 0) <= had and evidence.old_blocks:
            yield FAILURE_NEEDS_OLD_LAYOUT


def ask(
    trace: TraceLike,
    policy: PolicyLike | None = None,
    capacity: Size | None = None,
    start: str = "auto",
) -> Question:
    """Read the trace and check the arguments. It replays nothing."""
    if start not in STARTS:
        raise unknown_name("start", start, STARTS)
    evidence = Evidence(as_events(trace))
    named = as_policy(evidence.policy.name if policy is None else policy)
    return Question(evidence, named, as_capacity(capacity), start)


def as_capacity(capacity: Size | None) -> int | None:
    return None if capacity is None else parse_size(capacity, "capacity")
