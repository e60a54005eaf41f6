"""The Chrome trace that `paddle.profiler.Profiler(profile_memory=True)` exports."""

import re
from typing import Annotated

import msgspec

from jitalloc.files.source import Source
from jitalloc.formats.devices import Devices
from jitalloc.formats.profiler.document import MemoryEvent, ProfileEvent
from jitalloc.formats.profiler.events import Profiler, profile_devices

_START = re.compile(
    r'\s*[{\[].*?(?:"(?:span_index|increase_bytes)"\s*:|\d\((?:Python|C\+\+)\)")', re.DOTALL
)
_SEGMENT_EVENTS = ("ReservedAllocate", "ReservedFree")


class _Arguments(msgspec.Struct, gc=False):
    place: Annotated[str, msgspec.Meta(pattern=r"\A[\w():]{1,64}\Z")]
    increase_bytes: int
    addr: int | None = None
    current_allocated: int | None = None
    current_reserved: int | None = None


def _memory(event: ProfileEvent, args: _Arguments) -> tuple[str, MemoryEvent] | None:
    if event.cat in _SEGMENT_EVENTS:
        return None  # the events of blocks carry the reserved total too
    place = args.place.lower().removeprefix("place(").removesuffix(")").replace("gpu:", "cuda:")
    totals = args.current_allocated, args.current_reserved
    return place, MemoryEvent(event, args.increase_bytes, args.addr, *totals)


_PROFILER = Profiler(
    "paddle-profiler", "paddle-auto-growth", _Arguments, _memory, totals_count_older_cpu_blocks=True
)


def matches(source: Source) -> bool:
    return _START.match(source.head_text) is not None


def read(source: Source) -> Devices:
    """The memory events of each place, in time order. `Place(gpu:1)` is the device `cuda:1`."""
    return profile_devices(source, _PROFILER)
