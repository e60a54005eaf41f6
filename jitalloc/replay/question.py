"""Settles once which trace, policy, capacity and start a call means. Every answer takes one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from jitalloc.errors import ArgumentError, unknown_name
from jitalloc.formats import TraceLike, as_events, read_traces
from jitalloc.policies.policy import Policy
from jitalloc.policies.registry import PolicyLike
from jitalloc.policies.registry import policy as as_policy
from jitalloc.replay.evidence import NO_HISTORY, NOTHING_RECORDED, Evidence
from jitalloc.replay.measures import NO_MEASURES, Measures
from jitalloc.replay.outcome import Outcome, replay
from jitalloc.replay.reproduction import is_exact
from jitalloc.replay.run import Setup
from jitalloc.replay.start import Inconsistent
from jitalloc.support.arguments import is_folder
from jitalloc.support.cards import capacity_note, card_of, parse_capacity
from jitalloc.traces.origin import Origin
from jitalloc.traces.trace import Events
from jitalloc.units import Size, format_size

STARTS = ("auto", "recorded", "fresh")

FAILURE_NEEDS_OLD_LAYOUT = (
    "From a fresh start the recorded failure does not occur: its cause is where blocks were placed "
    "before the recording began."
)


@dataclass(frozen=True)
class Question:
    """Make one with `ask`."""

    evidence: Evidence
    named: Policy
    """The policy as the caller gave it, without what the recording adds."""
    capacity: int | None
    start: str
    defaulted: bool = False
    """Whether the caller named no policy."""
    card: str = ""
    """The card's name, if the capacity was given as one."""
    ranks: Mapping[str, "Question"] = field(default_factory=dict)
    """If a job's several traces were given: the question of each, this one's first."""

    @property
    def other_card(self) -> str:
        """A note, if the capacity names another card than the one that a dry run imitated."""
        return other_card_note(self.trace.origin, self.card or None)

    @property
    def capacity_note(self) -> str:
        return capacity_note(self.card) if self.card else ""

    @property
    def trace(self) -> Events:
        return self.evidence.trace

    def about(self, policy: PolicyLike, capacity: Size | None = None) -> "Question":
        """The same trace and start under another policy and capacity."""
        named = as_policy(policy)
        defaulted = self.defaulted and named.name == self.named.name
        return Question(self.evidence, named, as_capacity(capacity), self.start, defaulted)

    def repeatable(self, purpose: str) -> "Question":
        """Itself. Raises `ArgumentError` if the trace can be read only once."""
        if not self.evidence.is_repeatable:
            raise ArgumentError(
                f"{purpose} needs a stream that can be read again: give Stream a function or a list"
            )
        return self

    def policy(self, resized: bool = False) -> Policy:
        """The named policy. If it is the recorded one and has no settings, it gets the recorded.

        A recorded size of the device is left out if a capacity is given, or if the answer will
        try `resized` devices.
        """
        named, model, recorded = self.named, self.named.model, self.evidence.policy
        settings, others = {}, named.ignored
        if self.evidence.is_of(named) and self.is_bare:
            settings, others = dict(recorded.given), recorded.ignored | others
            if resized or self.capacity is not None:
                settings.pop(model.recorded().device_size, None)
        platform = self.evidence.platform._replace(other_settings=tuple(others.items()))
        if not settings and not others and platform == named.platform:
            return named
        return Policy(type(model), settings | named.given | others, platform)

    @property
    def is_bare(self) -> bool:
        """Whether the policy was named without settings, apart from those of the device."""
        own = self.evidence.policy if self.evidence.is_of(self.named) else self.named
        return set(self.named.given) <= set(own.model.recorded().unstated)

    @property
    def limit(self) -> int | None:
        """The bytes to which the caller's settings hold the allocator, whatever the device."""
        model = self.named.model
        return model.limit(None) if model.controls(self.named.platform).limits else None

    @property
    def memory(self) -> int | None:
        """The capacity or the limit that was asked about: the smaller, if there are both."""
        return min((size for size in (self.capacity, self.limit) if size is not None), default=None)

    def what_if(self, resized: bool = False) -> Policy:
        """The policy for a fresh start, with what a reproduction has shown of the real one."""
        policy = self.evidence.placed(self.policy(resized))
        if resized and self.limit is not None:  # it is one more size to try
            limits = set(policy.model.controls(policy.platform).limits)
            policy = policy.replace(**dict.fromkeys(limits & {*policy.model.recorded().unstated}))
        if not self.evidence.is_of(policy):
            return policy
        recorded = policy.model.recorded()
        # Ties by address show only that the version is old, and `placed` has allowed for them.
        ties = [
            guess
            for guess in recorded.guesses[1:]
            if not policy.replace(**guess).model.recorded().ties_by_address
        ]
        size = recorded.device_size if recorded.lacks_device_size else recorded.missing_limit
        lacks_size = size and not resized and self.capacity is None
        shown = self.evidence.reproduction if ties or lacks_size else None
        if shown is None or not is_exact(shown):
            return policy
        found = next((tie for tie in ties if tie.items() <= shown.policy.changed.items()), {})
        return policy.replace(**found, **{size: shown.policy.settings[size]} if lacks_size else {})

    @property
    def is_foreign(self) -> bool:
        """Whether the program used another allocator, or this one is only a default."""
        evidence, framework = self.evidence, self.trace.origin.framework
        if evidence.recording or framework:
            own = evidence.is_of(self.named) or self.named.name == evidence.policy.name
            return not own or (not evidence.recording and self.named.model.framework != framework)
        return self.defaulted

    @property
    def assumption(self) -> str:
        """A sentence that says whose allocator this is, unless the trace or the caller shows it."""
        evidence, origin, name = self.evidence, self.trace.origin, self.named.name
        if evidence.recording and self.is_foreign:
            return (
                f"The program used {evidence.recording.allocator}; this is a what-if with {name}."
            )
        if origin.framework and self.is_foreign:
            return f"The program used {origin.framework}; this assumes {name} in its place."
        if self.is_foreign:
            return f"The trace names no allocator, so {name} is assumed."
        if origin.framework and not evidence.recording and not origin.coverage:
            return f"The trace records no allocator, so {name} is assumed."
        return ""

    @property
    def is_partial(self) -> bool:
        """Whether a dry run missed a part of the job that may need more memory."""
        return any(each.trace.origin.doubt for each in (self, *self.ranks.values()))

    @property
    def doubts(self) -> tuple[str, ...]:
        """The names of the reasons why a replay with no failure cannot show that the job fits."""
        evidence, coverage = self.evidence, self.trace.origin.coverage
        of_dry_run = coverage.doubts() if coverage else {}
        found = {
            "empty": evidence.is_empty,
            "ends at failure": bool(evidence.failures),
            "no history": not evidence.has_history,
            "blind spot": bool(evidence.blind_spot),
            "other rank": self.is_partial and not of_dry_run,
        }
        return (*of_dry_run, *(name for name, holds in found.items() if holds))

    @property
    def margin(self) -> int:
        """The bytes by which a GPU's need may differ from a dry run's; 0 for any other trace."""
        margin = self.trace.origin.margin
        return margin.size(self.evidence.lower_bound) if margin else 0

    def model_caveats(self) -> list[str]:
        return [*self.named.model.caveats(self.evidence.has_column, self.capacity is not None)]

    def notes(self) -> list[str]:
        """What limits any answer to this question."""
        evidence = self.evidence
        notes = [
            NOTHING_RECORDED if evidence.recording and evidence.is_empty else "",
            "" if evidence.has_history else NO_HISTORY,
            evidence.blind_spot,
            *self.model_caveats(),
            self.other_card,
            self.capacity_note,
            f"This is {next(iter(self.ranks), '')}, the worst of {len(self.ranks)} traces."
            if self.ranks
            else "",
        ]
        return [note for note in notes if note]

    def outcome(self, record: bool = False, measures: Measures = NO_MEASURES) -> Outcome:
        """Replay it: as a reproduction if `start` and the recording allow that, or else fresh."""
        outcome, notes = self._replayed(record, measures), self.notes()
        return replace(outcome, notes=(*notes, *outcome.notes)) if notes else outcome

    def _replayed(self, record: bool, measures: Measures) -> Outcome:
        evidence, policy, obstacle = self.evidence, self.policy(), ""
        # In other memory a refused workspace could be granted, and the trace never frees it.
        is_muted = bool(evidence.refused_workspaces)
        is_fresh = self.start == "fresh" or (self.start == "auto" and is_muted and self.memory)
        if not is_fresh and not (obstacle := evidence.obstacle(policy, self.capacity)):
            try:
                return evidence.reproduce(policy, self.capacity, record, measures)
            except Inconsistent as error:
                obstacle = str(error)
        if self.start == "recorded":
            raise ArgumentError(f"{self.trace.origin.source} cannot start as recorded: {obstacle}")
        policy = self.what_if()
        beside = evidence.recording if evidence.is_as_recorded(policy) else None
        trace = evidence.demand if is_muted else self.trace
        outcome = replay(Setup(trace, policy, self.capacity), beside, record, measures)
        return outcome.with_caveats(*self._fresh_notes(outcome, obstacle))

    def failing_outcome(self) -> Outcome:
        """`outcome`; but if that misses a recorded failure, one in the memory that the job had."""
        outcome, evidence = self.outcome(), self.evidence
        if self.fits(outcome) is False or not evidence.failures or self.limit:
            return outcome
        assert evidence.recording is not None
        if outcome.setup.recorded:
            return self.about(outcome.policy).outcome()
        had = evidence.recording.capacity
        if outcome.match and self.capacity is None and had is not None:
            return replace(self.about(outcome.policy, had), start="fresh").outcome()
        return outcome

    def fits(self, outcome: Outcome) -> bool | None:
        """Whether the job ran in this outcome; None if the trace is too short to show that."""
        evidence, failures = self.evidence, set(outcome.failures)
        harmless = failures and failures & {*evidence.survived, *evidence.workspaces}
        if outcome.failure_count > len(harmless):
            return False
        return None if self.doubts else True

    def _fresh_notes(self, outcome: Outcome, obstacle: str) -> Iterator[str]:
        """How a fresh start differs from the recorded run."""
        evidence, match = self.evidence, outcome.match
        if obstacle and match and not match.missing:
            yield f"It cannot start as recorded: {obstacle}."
        if not match and evidence.is_of(outcome.policy) and evidence.policy.changed:
            yield f"These settings replace the recorded ones: {evidence.policy}."
        had = evidence.capacity if evidence.failures else None
        if evidence.room_at_refusal and not outcome.failure_count:
            if self.memory is None:
                yield "The recorded job failed at a limit that the file lacks; this has none."
            return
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
    """Read the trace and check the arguments.

    For a folder, or what `read_traces` gives, the question is about the worst trace: one that
    fails, or else the one with the most live data. Only then does this replay anything.
    """
    if is_folder(trace):
        trace = read_traces(trace)
    if isinstance(trace, Mapping) and trace and all(isinstance(t, Events) for t in trace.values()):
        ranks = {str(name): ask(each, policy, capacity, start) for name, each in trace.items()}
        worst = max(ranks, key=lambda name: _severity(ranks[name].repeatable("comparing traces")))
        return replace(ranks[worst], ranks={worst: ranks[worst]} | ranks if len(ranks) > 1 else {})
    if start not in STARTS:
        raise unknown_name("start", start, STARTS)
    evidence = Evidence(as_events(trace))
    named = Policy(type(evidence.policy.model), {}) if policy is None else as_policy(policy)
    size, card = as_capacity(capacity), card_of(capacity)
    return Question(evidence, named, size, start, policy is None, card.name if card else "")


def other_card_note(origin: Origin, capacity: Size | None) -> str:
    card = card_of(capacity)
    if not origin.card or card is None or card.name == origin.card:
        return ""
    again = f" Make the dry run with card={card.name!r}." if card.product else ""
    return (
        f"The dry run imitated the {origin.card}, not the {card.name}, on which the script and its "
        f"kernels may need another amount.{again}"
    )


def _severity(question: Question) -> tuple[bool, int]:
    evidence = question.evidence
    fails = question.capacity is not None and question.fits(question.outcome()) is False
    return fails or (question.capacity is None and bool(evidence.failures)), evidence.lower_bound


def as_capacity(capacity: Size | None) -> int | None:
    return None if capacity is None else parse_capacity(capacity)
