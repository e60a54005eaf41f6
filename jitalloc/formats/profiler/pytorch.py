"""The Chrome trace that `torch.profiler` exports, with `profile_memory=True`."""

import re

import msgspec

from jitalloc.files.source import Source
from jitalloc.formats.devices import Devices
from jitalloc.formats.profiler.document import OUT_OF_MEMORY, MemoryEvent, ProfileEvent
from jitalloc.formats.profiler.events import Profiler, profile_devices
from jitalloc.traces.tables.owners import CPU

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


def _memory(event: ProfileEvent, args: _Arguments) -> tuple[str, MemoryEvent]:
    kind = _DEVICE_TYPES.get(args.kind, f"type{args.kind}")
    failed = event.name == OUT_OF_MEMORY
    memory = MemoryEvent(event, args.change, args.address, args.allocated, args.reserved, failed)
    return f"{kind}:{max(args.index, 0)}" if args.kind else CPU, memory


# On the CPU, the total goes on counting blocks that were freed between two profiles.
_PROFILER = Profiler(
    "torch-profiler", "torch-caching", _Arguments, _memory, totals_count_older_cpu_blocks=False
)


def matches(source: Source) -> bool:
    return _START.match(source.head_text) is not None


def read(source: Source) -> Devices:
    """The memory events of each device, in time order, named after the operators around them."""
    return profile_devices(source, _PROFILER)
