"""The memory events of a Chrome trace, and the operators around them."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

import msgspec

from jitalloc.errors import TraceError
from jitalloc.files.json_file import decode_json
from jitalloc.files.source import Source
from jitalloc.formats.devices import NoEvents
from jitalloc.formats.steps import TimeRange, marks_a_step
from jitalloc.units import MAX_SIZE

OUT_OF_MEMORY = "[OutOfMemory]"
_MEMORY = frozenset(("[memory]", OUT_OF_MEMORY))
_MAX_TIME = 2.0**62

Arguments = TypeVar("Arguments")


class ProfileEvent(msgspec.Struct, gc=False):
    name: str | int | None = None
    ph: str | None = None
    cat: str | None = None
    pid: int | str | None = None
    tid: int | str | None = None
    ts: float | None = None
    dur: float | None = None
    args: msgspec.Raw = msgspec.Raw(b"null")
    """Left as text, since only those of memory events are wanted."""


class _Top(msgspec.Struct, rename="camel"):
    trace_events: list[ProfileEvent]
    device_properties: Any = None
    base_time_nanoseconds: int | None = None


class MemoryEvent(msgspec.Struct, gc=False):
    """An allocation (`change` > 0), a free or a failed request, as either profiler has it."""

    event: ProfileEvent
    change: int
    address: int | None
    allocated: int | None
    """The device's total after it."""
    reserved: int | None
    failed: bool = False


class Document:
    """A profiler's file. Raises `TraceError` if it is malformed or has no memory events."""

    def __init__(self, source: Source) -> None:
        self.repairs: dict[str, int] = {}
        top = decode_json(source, _Top | list[ProfileEvent], "profiler trace", self.repairs)
        if isinstance(top, list):
            top = _Top(top)
        self.name = source.name
        self.events: list[ProfileEvent] = top.trace_events
        self.capacities = _capacities(top.device_properties)
        base = top.base_time_nanoseconds or 0
        self.base_time: int = base // 1000 if 0 <= base < 2**63 else 0
        """What to add to `ts` for microseconds since the epoch."""
        self.memory = [event for event in self.events if event.name in _MEMORY]
        if not self.memory:
            raise NoEvents(
                f"{self.name}: it has no memory events: profile with profile_memory=True"
            )
        for event in self.memory:
            if event.ts is None or not abs(event.ts) < _MAX_TIME:
                raise self.error(event, "a memory event needs a time in ts")

    def error(self, event: ProfileEvent, problem: str) -> TraceError:
        index = next(index for index, each in enumerate(self.events) if each is event)
        return TraceError(f"{self.name}, traceEvents[{index}]: {problem}")

    def step_marks(self, process: int | str | None) -> list[TimeRange]:
        """One process's own marks. The profiler repeats each one on the GPU's timeline."""
        others = {event.pid for event in self.memory} - {process}
        names = set(filter(marks_a_step, {event.name for event in self.events}))
        return [
            TimeRange(str(event.name), event.ts, event.ts + event.dur)
            for event in (self.events if names else ())
            if event.name in names and event.cat != "gpu_user_annotation"
            if event.ts is not None and event.dur is not None and event.pid not in others
        ]

    def arguments(self, shape: type[Arguments]) -> list[Arguments]:
        """The `args` of each memory event."""
        decode = msgspec.json.Decoder(shape, strict=False).decode
        found = []
        for event in self.memory:
            try:
                found.append(decode(event.args))
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                raise self.error(event, f"its args are not valid: {error}") from None
        return found


def _capacities(properties: Any) -> dict[str, int]:
    return {
        f"cuda:{card['id']}": size
        for card in (properties if isinstance(properties, list) else ())
        if isinstance(card, dict)
        and isinstance(card.get("id"), int)
        and isinstance(size := card.get("totalGlobalMem"), int)
        and 0 < size <= MAX_SIZE
    }


def by_thread(events: Sequence[ProfileEvent]) -> dict[Hashable, list[int]]:
    """The indices of each thread's events. Paddle's `7(Python)` and `7(C++)` are one thread."""
    rows: dict[tuple[Any, Any], list[int]] = defaultdict(list)
    for row, event in enumerate(events):
        rows[event.pid, event.tid].append(row)
    threads: dict[Hashable, list[int]] = defaultdict(list)
    for (process, thread), indices in rows.items():
        threads[str(process), str(thread).partition("(")[0]] += indices
    return threads
