"""The Chrome trace that `torch.profiler` exports, with `profile_memory=True`."""

import re
from collections import defaultdict
from typing import Any

import msgspec

from jitalloc.traces.formats.chrome.document import OUT_OF_MEMORY, Document, Memory
from jitalloc.traces.formats.chrome.events import Profiler, build_trace
from jitalloc.traces.formats.devices import CPU
from jitalloc.traces.formats.source import Source
from jitalloc.traces.trace import Trace
from jitalloc.units import MAX_SIZE

# On the CPU, the total goes on counting blocks that were freed between two profiles.
_PROFILER = Profiler("torch-profiler", "torch-caching", totals_count_older_cpu_blocks=False)
_START = re.compile(
    r'\s*(?:\{.*?"(?:traceEvents|deviceProperties|distributedInfo)"|\[\s*\{.*?"ph")\s*:', re.DOTALL
)
_DEVICE_TYPES = {1: "cuda", 6: "cuda", 12: "xpu", 13: "mps"}
"""By their numbers in c10. PyTorch's own name for a HIP device, 6, is `cuda`."""


class _Arguments(msgspec.Struct, gc=False):
    change: int = msgspec.field(name="Bytes")
    kind: int = msgspec.field(name="Device Type")
    index: int = msgspec.field(name="Device Id", default=0)
    address: int | None = msgspec.field(name="Addr", default=None)
    allocated: int | None = msgspec.field(name="Total Allocated", default=None)
    reserved: int | None = msgspec.field(name="Total Reserved", default=None)


def matches(source: Source) -> bool:
    return _START.match(source.head_text) is not None


def read(source: Source, device: int | str | None) -> Trace:
    """The memory events of one device, in time order, named after the operators around them."""
    document = Document(source)
    devices: dict[str, list[Memory]] = defaultdict(list)
    for event, each in zip(document.memory, document.arguments(_Arguments), strict=True):
        failed = event.name == OUT_OF_MEMORY
        memory = Memory(event, each.change, each.address, each.allocated, each.reserved, failed)
        devices[_name(each.kind, each.index) if each.kind else CPU].append(memory)
    capacities = _capacities(document.device_properties)
    return build_trace(document, _PROFILER, dict(sorted(devices.items())), device, capacities)


def _name(kind: int, index: int) -> str:
    return f"{_DEVICE_TYPES.get(kind, f'type{kind}')}:{max(index, 0)}"


def _capacities(properties: Any) -> dict[str, int]:
    return {
        f"cuda:{card['id']}": size
        for card in (properties if isinstance(properties, list) else ())
        if isinstance(card, dict)
        and isinstance(card.get("id"), int)
        and isinstance(size := card.get("totalGlobalMem"), int)
        and 0 < size <= MAX_SIZE
    }
