"""Why a job ran out of memory, or where its memory went at the peak."""

from dataclasses import dataclass, field, fields
from typing import Any

from jitalloc.answers.explain.account import PARTS, Account, Pin, Source
from jitalloc.answers.explain.verdict import LIVE_DATA, Judge, Room
from jitalloc.formats import TraceLike
from jitalloc.policies.registry import PolicyLike
from jitalloc.replay.moment import fullest_event, moment_after
from jitalloc.replay.outcome import Outcome
from jitalloc.replay.question import Question, ask
from jitalloc.support.arguments import whole_number
from jitalloc.support.text import Answer, Section, Table
from jitalloc.units import Size, format_size

_PRINTED = 5


@dataclass(frozen=True, repr=False)
class Explanation(Answer):
    """An account of every reserved byte after one event. Sizes are bytes."""

    cause: str
    """`"live data"`, `"fragmentation"`, `"streams"`, `"outside"`, `"setting"` or `"idle"`."""
    verdict: str
    event: int | None
    """None for a trace with no events."""
    failed: bool
    request: int
    reserved: int
    parts: dict[str, int]
    """`live`, `rounding`, `stranded`, `delayed`, `other_pool` and `idle`: all of `reserved`."""
    largest_free: int
    """The largest free block, in the failed request's own pool if there is one."""
    free_by_stream: dict[int, int]
    pins: list[Pin]
    """The ten live blocks that keep the most free memory from going back to the system."""
    holders: list[Source]
    """The ten source lines with the most live data."""
    notes: tuple[str, ...]
    _account: Account = field(compare=False)

    def to_dict(self) -> dict[str, Any]:
        """The same as plain values for JSON."""
        names = [field.name for field in fields(self) if field.compare]
        return {name: getattr(self, name) for name in names} | {
            "pins": [pin._asdict() for pin in self.pins],
            "holders": [holder._asdict() for holder in self.holders],
            "notes": list(self.notes),
        }

    def sections(self) -> list[Section]:
        moment = f"After event {self.event or 0}"
        if self.failed:
            moment = f"When {format_size(self.request)} failed, at event {self.event}"
        rows = [
            (PARTS[name], format_size(size), f"{size / max(self.reserved, 1):.1%}")
            for name, size in self.parts.items()
        ]
        rows.append(("reserved", format_size(self.reserved), ""))
        rows.append(("largest free block", format_size(self.largest_free), ""))
        sections: list[Section] = [self.verdict, Table(rows, (moment, "", ""), (1, 2))]
        if len(self.free_by_stream) > 1:
            streams = [(str(k), format_size(size)) for k, size in self.free_by_stream.items()]
            sections.append(Table(streams[:_PRINTED], ("stream", "free"), (0, 1)))
        if self.pins:
            pins = [
                (format_size(pin.pinned), format_size(pin.size), str(pin.event), pin.source)
                for pin in self.pins[:_PRINTED]
            ]
            sections.append(Table(pins, ("pins", "block", "event", "allocated at"), (0, 1, 2)))
        if self.holders:
            holders = [
                (format_size(holder.requested), f"{holder.blocks:,}", holder.source or "(no stack)")
                for holder in self.holders[:_PRINTED]
            ]
            sections.append(Table(holders, ("live", "blocks", "allocated at"), (0, 1)))
        return [*sections, *self.notes]


def explain(
    trace: TraceLike,
    policy: PolicyLike | None = None,
    capacity: Size | None = None,
    *,
    start: str = "auto",
    event: int | None = None,
) -> Explanation:
    """Replay as `simulate` does, and explain the first failure, the peak, or a given event.

    For a recording of a failure, give the device's size as `capacity` to learn whether memory
    taken outside the allocator was the cause.
    """
    question = ask(trace, policy, capacity, start).repeatable("explain")
    outcome = question.failing_outcome() if event is None else question.outcome()
    return explain_outcome(question, outcome, event)


def explain_outcome(question: Question, outcome: Outcome, event: int | None = None) -> Explanation:
    """Explain one replay of the question. It replays again, up to the event."""
    setup, model = outcome.setup, outcome.policy.model
    moment = moment_after(setup, _event_to_explain(question, outcome, event))
    account, stacks = Account(moment), question.trace.origin.stacks
    pins = account.pins(stacks)

    judge, notes = Judge(account, pins), list(outcome.notes)
    if moment.failed:
        capacity, device_free = outcome.capacity, None
        if setup.recorded and setup.capacity is None:  # it failed because the recording did
            device_free = question.evidence.failures.get(moment.event)
        if device_free is not None:
            capacity = moment.reserved + device_free
        device = None if question.capacity == setup.capacity else question.capacity
        enough = model.most_asked_for(moment.request)
        room = Room(model.limit(capacity), capacity, device, device_free, enough)
        verdict = judge.of_failure(moment.request, room)
        if verdict.cause == LIVE_DATA and device_free is not None:
            notes.append(
                "The memory available is worked out from the recording. If the device is much "
                "larger, the rest was taken outside the allocator: give its size as the capacity."
            )
    else:
        verdict = judge.of_peak()
    if outcome.match and outcome.match.first_difference is not None:
        notes.append(f"The replay departs from the recording: {outcome.match}.")
    return Explanation(
        cause=verdict.cause,
        verdict=verdict.words,
        event=moment.event if moment.event >= 0 else None,
        failed=moment.failed,
        request=moment.request,
        reserved=moment.reserved,
        parts=account.parts(),
        largest_free=account.largest_free,
        free_by_stream=account.free_by_stream(),
        pins=pins,
        holders=account.holders(stacks),
        notes=tuple(notes),
        _account=account,
    )


def _event_to_explain(question: Question, outcome: Outcome, event: int | None) -> int:
    """The given event; else the failure that ends the recording, the first failure or the peak."""
    if event is not None:
        return whole_number(event, "event", 0, outcome.events - 1)
    if (fatal := question.evidence.fatal_failure) in outcome.failures:
        return fatal
    if outcome.failures:
        return outcome.failures[0]
    return fullest_event(outcome.setup) if outcome.events else -1
