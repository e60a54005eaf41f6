"""Why a job ran out of memory, or where its memory went at the peak."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from jitalloc.answers.explain.account import PARTS, Account, Holder, Pin
from jitalloc.answers.explain.verdict import LIVE_DATA, Judge, Room
from jitalloc.answers.result import Result
from jitalloc.answers.simulate import simulate
from jitalloc.engine.ops import OP_ALLOC
from jitalloc.policies.registry import PolicyLike
from jitalloc.policies.settings import whole
from jitalloc.replay.inputs import Events, TraceLike, repeatable
from jitalloc.replay.moment import fullest_event, moment_after
from jitalloc.replay.run import Setup
from jitalloc.support.text import Answer, Section, Table
from jitalloc.traces.origin import UNKNOWN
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
    holders: list[Holder]
    """The ten source lines with the most live data."""
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """The same as plain values for JSON."""
        return {field.name: getattr(self, field.name) for field in fields(self)} | {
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
    return simulate(repeatable(trace, "explain"), policy, capacity, start=start).explain(event)


def event_to_explain(result: Result, event: int | None) -> int:
    """The given event; else the failure that ends the recording, the first failure or the peak."""
    setup, last = result._setup, result.events - 1
    if event is not None:
        return whole(None, 0, last).parse("event", event)
    recording = setup.trace.origin.recording
    failed = recording.failures["event"][-1:].tolist() if recording else []
    if failed and failed[0] in result.failures and failed[0] == _last_allocation(setup.trace):
        return failed[0]  # only the unwinding follows it
    if result.failures:
        return result.failures[0]
    return fullest_event(setup) if result.events else -1


def _last_allocation(trace: Events) -> int:
    last, first = -1, 0
    for chunk in trace:
        last = int((first + np.flatnonzero(chunk.op == OP_ALLOC)).max(initial=last))
        first += len(chunk)
    return last


def result_to_explain(result: Result, event: int | None) -> Result:
    """If the real job failed and this replay did not, one in the memory that the job had."""
    trace = repeatable(result._setup.trace, "explain")
    recording = trace.origin.recording
    if event is not None or result.failure_count or not (recording and len(recording.failures)):
        return result
    if result.start == "recorded":
        return simulate(trace, result.policy)
    if result.match and result.capacity is None and recording.capacity is not None:
        return simulate(trace, result.policy, recording.capacity, start="fresh")
    return result


def explain_result(given: Result, event: int | None) -> Explanation:
    result = result_to_explain(given, event)
    device = None if result is given else given.capacity
    setup, policy = result._setup, result.policy
    event = event_to_explain(result, event)
    moment = moment_after(setup, event)
    account, stacks = Account(moment, policy.model), setup.trace.origin.stacks
    pins = account.pins(stacks)
    free = account.usable if moment.failed else account.free
    largest_free = int(moment.blocks["size"][free].max(initial=0))

    judge, notes = Judge(account, pins, largest_free), list(result.notes)
    if moment.failed:
        capacity, device_free = result.capacity, _device_free(setup, event)
        if device_free is not None:
            capacity = moment.heap.reserved + device_free
        limit = policy.model.limit(capacity)
        verdict = judge.of_failure(moment.request, Room(limit, capacity, device, device_free))
        if verdict.cause == LIVE_DATA and device_free is not None:
            notes.append(
                "The memory available is worked out from the recording. If the device is much "
                "larger, the rest was taken outside the allocator: give its size as the capacity."
            )
    else:
        verdict = judge.of_peak()
    if result.match and result.match.first_difference is not None:
        notes.append(f"The replay departs from the recording: {result.match}.")
    return Explanation(
        cause=verdict.cause,
        verdict=verdict.words,
        event=event if event >= 0 else None,
        failed=moment.failed,
        request=moment.request,
        reserved=moment.heap.reserved,
        parts=account.parts(),
        largest_free=largest_free,
        free_by_stream=account.free_by_stream(),
        pins=pins,
        holders=account.holders(stacks),
        notes=tuple(notes),
    )


def _device_free(setup: Setup, event: int) -> int | None:
    """What the device still had, if the replay failed here because the recording did."""
    recording = setup.trace.origin.recording
    if recording is None or not setup.recorded or setup.capacity is not None:
        return None
    free = dict(recording.failures.tolist()).get(event, UNKNOWN)
    return None if free == UNKNOWN else free
