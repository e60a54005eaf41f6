"""The Chrome trace that `paddle.profiler.Profiler(profile_memory=True)` exports."""

import re
from collections import defaultdict

import msgspec

from jitalloc.traces.formats.chrome.document import Document, Memory
from jitalloc.traces.formats.chrome.events import Profiler, build_trace
from jitalloc.traces.formats.source import Source
from jitalloc.traces.trace import Trace

_PROFILER = Profiler("paddle-profiler", "paddle-auto-growth", totals_count_older_cpu_blocks=True)
_START = re.compile(
    r'\s*[{\[].*?(?:"(?:span_index|increase_bytes)"\s*:|\d\((?:Python|C\+\+)\)")', re.DOTALL
)
_SEGMENT_EVENTS = ("ReservedAllocate", "ReservedFree")


class _Arguments(msgspec.Struct, gc=False):
    place: str
    increase_bytes: int
    addr: int | str | None = None
    current_allocated: int | None = None
    current_reserved: int | None = None


def matches(source: Source) -> bool:
    return _START.match(source.head_text) is not None


def read(source: Source, device: int | str | None) -> Trace:
    """The memory events of one place, in time order. `Place(gpu:1)` is the device `cuda:1`."""
    document = Document(source)
    devices: dict[str, list[Memory]] = defaultdict(list)
    for event, each in zip(document.memory, document.arguments(_Arguments), strict=True):
        if event.cat in _SEGMENT_EVENTS:
            continue  # the events of blocks carry the reserved total too
        try:
            address = None if each.addr is None else int(each.addr)
        except ValueError:
            raise document.error(event, "addr is not a decimal number") from None
        name = each.place.lower().removeprefix("place(").removesuffix(")").replace("gpu:", "cuda:")
        devices[name].append(
            Memory(
                event, each.increase_bytes, address, each.current_allocated, each.current_reserved
            )
        )
    if not devices:
        raise source.error("its memory events are of segments alone, with no allocation or free")
    return build_trace(document, _PROFILER, dict(sorted(devices.items())), device, {})
