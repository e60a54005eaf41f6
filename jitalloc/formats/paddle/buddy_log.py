"""The log of Paddle's BuddyAllocator."""

from jitalloc.files.source import Source
from jitalloc.formats.ledger import PoolLedger
from jitalloc.formats.paddle.glog import Messages, Requests
from jitalloc.traces.origin import agreed
from jitalloc.traces.trace import Trace
from jitalloc.units import MiB

HEADER = 64

_LOG = Messages(
    "buddy_allocator.cc",
    {
        "made": "min_chunk_size_: {N}, max_chunk_size_:{N}, extra_padding_size_: {N}",
        "rounding": "alloc: {N}, padding for desc: 64, extra padding: {N}, alignment: {N}",
        "request": "Allocate {N} bytes from chunk size {N}",
        "huge": "Allocated {P} size {N} from system allocator",
        "refill": "Creating and inserting new block {P} size {N} from system allocator",
        "success": "Left block ({P}, {N})",
        "free": "Free from address {P}",
        "release": "Release {N} chunks",
    },
    places=[r"naive_best_fit_allocator\.cc:\d+\] .{0,60} on Place\((cpu|gpu:\d{1,4})\)"],
)
matches = _LOG.is_in


def read(source: Source) -> Trace:
    ledger = PoolLedger(source)
    requests = Requests(ledger)
    settings: dict[str, int] = {}
    huge: set[int] = set()
    refills: list[tuple[bool, int, int]] = []
    allocators = 0
    devices: set[str] = set()
    for thread, kind, numbers in _LOG.messages(ledger, devices):
        if kind == "made":
            allocators += 1
            names = ("min_chunk_size", "max_chunk_size", "extra_padding_size")
            settings = dict(zip(names, numbers, strict=True)) | settings
        elif kind == "rounding":
            settings = {"min_chunk_size": numbers[2], "extra_padding_size": numbers[1]} | settings
        elif kind == "request":
            requests.begin(thread, *numbers)
        elif kind == "refill" and thread in requests.open:
            is_first = len(ledger.segments) == len(huge)
            refills.append((is_first, requests.open[thread].rounded, numbers[1]))
            ledger.get(*numbers)
        elif kind == "huge" and numbers[0] and thread in requests.open:
            huge.add(numbers[0])
            ledger.get(*numbers)
            requests.succeed(thread, numbers[0] + HEADER)
        elif kind == "success":
            requests.succeed(thread, numbers[0] + HEADER)
        elif kind == "free":
            requests.fail(thread)
            if ledger.free(numbers[0] + HEADER) is not None and numbers[0] in huge:
                huge.remove(numbers[0])
                ledger.give_back(numbers[0], in_last_event=True)
        elif kind == "release":
            requests.fail(thread)
            for base in sorted(ledger.idle):
                huge.discard(base)
                ledger.give_back(base)
            ledger.release()
    requests.finish(_LOG, allocators)
    _add_refill_sizes(settings, refills, ledger)
    recording = ledger.recording("paddle-buddy", settings, refused=bool(ledger.failures))
    return ledger.trace("paddle-buddy-log", agreed(devices), recording)


def _add_refill_sizes(
    settings: dict[str, int], refills: list[tuple[bool, int, int]], ledger: PoolLedger
) -> None:
    """Each refill is whether the pool was empty, the rounded request and the segment's size."""
    if "max_chunk_size" not in settings and refills:
        settings["max_chunk_size"] = max(size for _, _, size in refills)
    if all(size == settings["max_chunk_size"] for _, _, size in refills):
        return
    flags = {}
    for name, when_empty in (("initial", True), ("reallocate", False)):
        seen = [(request, size) for empty, request, size in refills if empty == when_empty]
        least = min((size for _, size in seen), default=settings["max_chunk_size"]) // MiB
        if not least or any(size != max(request, least * MiB) for request, size in seen):
            ledger.missing = "the device's free memory, which set the size of each refill"
            return
        flags[f"{name}_gpu_memory_in_mb"] = least
    settings |= flags
