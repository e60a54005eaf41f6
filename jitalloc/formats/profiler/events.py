"""Makes a trace of one device's memory events."""

from collections import defaultdict
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from jitalloc.engine.ops import OP_ALLOC
from jitalloc.files.source import Source
from jitalloc.formats.devices import Activity, Devices, Menu, NoEvents, labelled
from jitalloc.formats.profiler.document import Document, MemoryEvent, ProfileEvent
from jitalloc.formats.profiler.operators import enclosing_stacks
from jitalloc.formats.profiler.pairing import Pairing, in_order
from jitalloc.formats.steps import number_steps
from jitalloc.traces.origin import FAILURE, UNKNOWN, Origin, Recording
from jitalloc.traces.tables.owners import CPU
from jitalloc.traces.trace import Trace, assemble
from jitalloc.units import MAX_SIZE, format_size

FAILED = "dropped requests that failed"
CPU_ESTIMATE = (
    "This trace is of the CPU. As an estimate for a GPU it leaves out the CUDA context, library "
    "workspaces, communication buffers, streams and the temporaries of GPU kernels, and it counts "
    "tensors that would stay on the host."
)
_NO_ADDRESSES = "It has no addresses, so frees are paired by size and lifetimes are a guess."
_MISSING = "requested sizes, streams and segments, which a profiler does not record"
_failed = attrgetter("failed")


class Profiler(NamedTuple):
    """What differs between the profilers."""

    format: str
    gpu_allocator: str
    arguments: type
    """The shape of a memory event's `args`."""
    memory: Callable[[ProfileEvent, Any], tuple[str, MemoryEvent] | None]
    """The device and the meaning of a memory event, if it is of a block."""
    totals_count_older_cpu_blocks: bool


def profile_devices(source: Source, profiler: Profiler) -> Devices:
    document = Document(source)
    devices = _by_device(document, profiler)
    is_merged = len({process for process, _ in devices}) > 1  # the profiles of a whole job
    names = {
        f"pid:{'_'.join(pid.lower().split())} {device}" if is_merged else device: (pid, device)
        for pid, device in devices
    }
    memory = {name: devices[key] for name, key in names.items()}
    present = {name: Activity(any(map(_failed, each)), len(each)) for name, each in memory.items()}
    menu = Menu(document.name, present)
    return labelled(menu, lambda name: _trace(document, profiler, names[name][1], memory[name]))


def _trace(
    document: Document, profiler: Profiler, device: str, recorded: list[MemoryEvent]
) -> Trace:
    """The trace of one device. Memory that predates the profile is its first events."""
    on_gpu = device.startswith("cuda:")
    memory, breaks = in_order([each for each in recorded if on_gpu or not each.failed])
    _check(document, memory)
    pairing = Pairing(memory)
    if dropped := len(recorded) - len(memory):
        pairing.repairs[FAILED] = dropped

    older = sorted(pairing.older, key=lambda row: memory[row].address or 0)
    trusted = device != CPU or profiler.totals_count_older_cpu_blocks
    unfreed = _total_before(memory) + sum(memory[row].change for row in older)
    rest = max(unfreed, 0) if trusted else 0
    start = [(OP_ALLOC, row, row) for row in older]
    start += [(OP_ALLOC, len(memory), len(memory))] if rest else []
    op, ids, row = np.array(start + pairing.events, np.int64).reshape(-1, 3).T

    # Each column has one more row than the memory events, for the rest of the older memory.
    size = np.array([abs(each.change) for each in memory] + [rest])[row]
    addresses = [UNKNOWN if each.address is None else each.address for each in memory]
    address = np.array([each % 2**64 for each in [*addresses, UNKNOWN]], np.uint64).view(np.int64)
    exact_time = np.array([each.event.ts or 0 for each in memory] + [0])[row]
    time = np.maximum(np.rint(exact_time).astype(np.int64) + document.base_time, 0)
    time[: len(start)] = UNKNOWN
    step = np.full(len(op), UNKNOWN)
    step[len(start) :] = number_steps(
        document.step_marks(recorded[0].event.pid), exact_time[len(start) :]
    )
    allocs = np.flatnonzero(op[len(start) :] == OP_ALLOC) + len(start)
    stack = np.zeros(len(op), np.int64)
    instants = [memory[each].event for each in row[allocs].tolist()]
    stack[allocs], stacks = enclosing_stacks(document.events, instants)

    recording = None
    if on_gpu:
        failed = np.array([*map(_failed, memory), False])[row]
        recording = Recording(
            profiler.gpu_allocator,
            capacity=document.capacities.get(device),
            peak_reserved=max((each.reserved or 0 for each in memory), default=0) or None,
            start_blocks=size[: len(start)],
            failures=np.array([(event, UNKNOWN) for event in np.flatnonzero(failed)], FAILURE),
            missing=_MISSING,
        )
    repairs = {**document.repairs, **pairing.repairs}
    notes = tuple(_notes(device, memory, rest, breaks))
    columns = {"op": op, "id": ids, "size": size, "time": time, "stack": stack, "step": step}
    columns["address"] = np.where(op == OP_ALLOC, address[row], UNKNOWN)
    origin = Origin(document.name, profiler.format, device, stacks, recording, repairs, notes)
    return assemble(columns, origin)


def _by_device(document: Document, profiler: Profiler) -> dict[tuple[str, str], list[MemoryEvent]]:
    """The memory events of each process and device."""
    devices: dict[tuple[str, str], list[MemoryEvent]] = defaultdict(list)
    decoded = map(profiler.memory, document.memory, document.arguments(profiler.arguments))
    for device, memory in filter(None, decoded):
        devices[str(memory.event.pid), device].append(memory)
    if not devices:
        raise NoEvents(f"{document.name}: its memory events are of segments alone")
    return dict(sorted(devices.items()))


def _check(document: Document, memory: list[MemoryEvent]) -> None:
    for each in memory:
        in_range = abs(each.change) <= MAX_SIZE and abs(each.allocated or 0) <= MAX_SIZE
        if not (in_range and 0 <= (each.reserved or 0) <= MAX_SIZE):
            raise document.error(each.event, f"a size is not from 0 to {format_size(MAX_SIZE)}")


def _total_before(memory: list[MemoryEvent]) -> int:
    if not memory or memory[0].allocated is None:
        return 0
    return memory[0].allocated - (0 if memory[0].failed else memory[0].change)


def _notes(device: str, memory: list[MemoryEvent], rest: int, breaks: int) -> list[str]:
    notes = [CPU_ESTIMATE] if device == CPU else []
    if rest:
        notes.append(
            f"{format_size(rest)} was allocated before the profile and never freed in it. "
            "The file does not tell its blocks, so one allocation stands for them."
        )
    if any(each.address is None and not each.failed for each in memory):
        notes.append(_NO_ADDRESSES)
    if breaks:
        notes.append(
            f"The profiler's own total jumps at {breaks:,} events: it missed some, as it does "
            "on threads that it does not follow."
        )
    return notes
