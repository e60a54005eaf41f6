"""The log of TensorFlow's and XLA's BFC allocator: its events, or else its dump."""

import re
from collections import defaultdict, deque
from dataclasses import dataclass, field, replace
from typing import Any

from jitalloc.files.source import Source
from jitalloc.formats.bfc.dump import ALIGNMENT, Dump
from jitalloc.formats.bfc.frees import LogLine, freed_addresses
from jitalloc.formats.devices import Activity, Devices, Menu
from jitalloc.formats.ledger import BROKEN_LINES, COUNT, POINTER, PoolLedger, pointer
from jitalloc.support.cards import CARDS, parse_capacity
from jitalloc.traces.origin import UNKNOWN, agreed
from jitalloc.traces.tables.owners import CPU
from jitalloc.traces.trace import Trace
from jitalloc.units import MAX_SIZE, MiB

_PATHS = {
    "jax": ("external/xla/", "external/xla+/", "external/tsl/", "external/org_tensorflow/"),
    "tensorflow": ("local_xla/", "local_tsl/", "tensorflow/core/", "tensorflow/tsl/"),
}
"""Where each framework's build keeps the allocator. JAX's oldest path contains TensorFlow's."""
_WORDS = {
    "jax": re.compile(r"jaxlib\.|JaxRuntimeError|jax\._src|jax_plugins|for BFCAllocator\."),
    "tensorflow": re.compile(r"OOM when allocating tensor|requested by op \w|bfc_cpu_allocator"),
}

EMPTY_REQUESTS = "dropped requests for 0 bytes, which get a null pointer"
FIRST_REGION = 2 * MiB

_MARKS = (b"bfc_allocator.cc:", b"InUse at ", b"[mem-debug] ")
_EVENT = re.compile(rf"\[mem-debug\] (Allocate|Deallocate)Raw,([^,]{{1,200}}),{COUNT},{POINTER},")
_BRIEF_EVENT = re.compile(
    rf"(Allocate(?=Raw \S{{1,200}} +\d{{1,20}} [0(])|Deallocate)Raw (\S{{1,200}}) +{COUNT}"
    rf"(?: {POINTER})?\s*\n"
)
"""All that a log has of an event, unless it has `[mem-debug]` lines too."""
_IN_USE = re.compile(r"InUse at ([0-9a-f]{1,16}) ")
_CARD = re.compile(r"StreamExecutor (?:device )?[\[(](\d{1,4})[\])]: ([^,]{1,80}),")
_REGION = re.compile(rf"Allocated memory at {POINTER} to {POINTER}")
_COLLECTED = re.compile(rf"Deallocate region with ptr = {POINTER}")
_FAILED = re.compile(r"Allocator \(([^()]{1,200})\) ran out of memory")
_DUMP = re.compile(r"BFCAllocator dump for (\S{1,200})")
_NOT_A_FAILURE = ("freed_by_count", "not a failure")
_UNNAMED = "bfc"
_MOST_NEW_REGIONS = 64


@dataclass
class _Allocator:
    ledger: PoolLedger
    dumps: int = 0
    dump: Dump = field(default_factory=Dump)
    """The first, since later failures often only follow from it."""
    regions: list[tuple[int, int, int]] = field(default_factory=list)
    """The request that made each region, its size, and the reserved bytes with it."""
    failures: list[int] = field(default_factory=list)
    """What would have been reserved with each failed request."""
    collected: bool = False


def matches(source: Source) -> bool:
    return source.search(lambda block: any(mark in block for mark in _MARKS))


def _pair_frees(source: Source) -> dict[int, int]:
    """The address of the free on each line."""
    calls, dumping = defaultdict[str, list[LogLine]](list), _UNNAMED
    for number, line in source.lines():
        if event := _BRIEF_EVENT.search(line):
            calls[event[2]].append(
                LogLine(event[1], int(event[3]), pointer(event[4] or "0"), number)
            )
        elif chunk := _IN_USE.search(line):
            calls[dumping].append(LogLine("InUse", 0, pointer(chunk[1]), number))
        elif named := _DUMP.search(line):
            dumping = named[1]
    return dict(pair for each in calls.values() for pair in freed_addresses(each))


class _Log:
    """Sorts a log's lines by allocator."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.allocators: dict[str, _Allocator] = {}
        self.broken = 0
        self._by_path: set[str] = set()
        self._by_words: set[str] = set()
        self._new_regions: deque[tuple[int, int]] = deque(maxlen=_MOST_NEW_REGIONS)
        """A region's line names no allocator, so it waits here for its first allocation."""
        self._dump, self._dumping = self._allocator(_UNNAMED).dump, _UNNAMED
        self.cards: dict[str, str] = {}
        """The name of each device."""
        self.is_brief = not source.search(lambda block: b"[mem-debug] " in block)
        self._freed = _pair_frees(source) if self.is_brief else {}
        for number, line in source.lines():
            if "[mem-debug]" in line:
                self._event(number, line, _EVENT.search(line))
            elif "llocateRaw" in line or "    @ " in line:
                if self.is_brief and (event := _BRIEF_EVENT.search(line)):
                    self._event(number, line, event)
            elif card := _CARD.search(line):
                self.cards[f"cuda:{int(card[1])}"] = card[2]
            elif (region := _REGION.search(line)) and pointer(region[2]) > pointer(region[1]) != 0:
                self._new_regions.append((pointer(region[1]), pointer(region[2])))
            elif collected := _COLLECTED.search(line):
                self._collect(pointer(collected[1]))
            elif not any(words in line for words in _NOT_A_FAILURE):
                self._dump_line(number, line)

    def framework(self) -> str:
        """The allocator's source path decides, or other words where newer versions print none."""
        return agreed(self._by_path or self._by_words)

    def _see_framework(self, line: str) -> None:
        folder, found, _ = line.partition("bfc_allocator.cc:")
        for framework, paths in _PATHS.items() if found else ():
            if any(path in folder for path in paths):
                self._by_path.add(framework)
                return
        self._by_words.update(name for name, words in _WORDS.items() if words.search(line))

    def _allocator(self, name: str) -> _Allocator:
        if name not in self.allocators:
            self.allocators[name] = _Allocator(PoolLedger(self._source))
        return self.allocators[name]

    def _event(self, number: int, line: str, event: re.Match[str] | None) -> None:
        if not event:
            self.broken += 1
            return
        if event[2] not in self.allocators:
            self._see_framework(line)
        allocator, size = self._allocator(event[2]), int(event[3])
        address = pointer(event[4]) if event[4] else self._freed.get(number, size and UNKNOWN)
        ledger = allocator.ledger
        ledger.line = number
        if event[1] == "Deallocate":
            ledger.free(address)
        elif address:
            for start, end in [r for r in self._new_regions if r[0] <= address < r[1]]:
                self._new_regions.remove((start, end))
                ledger.get(start, end - start)
                allocator.regions.append((size, end - start, ledger.reserved))
            ledger.alloc(address, size)
        elif size:
            allocator.failures.append(ledger.reserved + size)
            ledger.fail(size)
        else:
            ledger.repairs[EMPTY_REQUESTS] += 1

    def _collect(self, base: int) -> None:
        for allocator in self.allocators.values():
            if base in allocator.ledger.segments:
                allocator.ledger.give_back(base)
                allocator.collected = True

    def _dump_line(self, number: int, line: str) -> None:
        self._see_framework(line)
        named = _FAILED.search(line) or _DUMP.search(line)
        if named and (named.re is _FAILED or named[1] != self._dumping or self._dump.blocks):
            allocator = self._allocator(named[1])
            allocator.dumps += 1
            self._dump = Dump() if allocator.dump.blocks else allocator.dump
            self._dumping = named[1]
        elif "Bin (256)" in line and self._dump.in_use:
            self._dump = Dump()
        self._dump.take(number, line)


def _device(name: str) -> str:
    """The device that an allocator's name shows; otherwise that name in lower case."""
    if gpu := re.fullmatch(r"(?:xla|(?:xla_)?gpu)_(\d{1,4})_bfc", name, re.I):
        return f"cuda:{int(gpu[1])}"
    return CPU if re.search("cpu|host", name, re.I) else name.lower()


def read(source: Source) -> Devices:
    """A second allocator of one device goes by its own name."""
    log = _Log(source)
    names: dict[str, str] = {}
    present = {}
    for name, each in log.allocators.items():
        if len(each.ledger) or each.dump.blocks:
            device = name.lower() if _device(name) in names else _device(name)
            names[device] = name
            present[device] = Activity(bool(each.failures or each.dump.blocks), len(each.ledger))
    if not present:
        raise source.not_a_trace(
            "this BFC log has neither events nor a dump of chunks; run with "
            "TF_CPP_MIN_LOG_LEVEL=0, and with TF_CPP_VMODULE=bfc_allocator=4 for events"
        )
    return Devices(Menu(source.name, present), lambda device: _trace(log, names[device]))


def _trace(log: _Log, name: str) -> Trace:
    allocator = log.allocators[name]
    dump, ledger = allocator.dump, allocator.ledger
    has_events = len(ledger) > 0
    ledger.repairs[BROKEN_LINES] += log.broken
    if not has_events:
        dump.replay(ledger)
        allocator.failures = [ledger.reserved + dump.request.size] if dump.request else []
        if allocator.dumps > 1:
            ledger.notes.append(f"This is the first of {allocator.dumps:,} dumps in the log.")
    settings, refused = _settings(allocator)
    recording = ledger.recording("bfc", settings, refused)
    device = "" if name == _UNNAMED else _device(name)
    recording = recording if has_events else dump.as_start(recording)
    if has_events and log.is_brief:
        recording = replace(recording, missing=recording.missing or "the addresses of frees")
    card = _card_memory(log.cards.get(device, ""))
    if log.framework() == "jax" and 0 < settings.get("total_memory", 0) < card:
        recording = replace(recording, card=card)
    return ledger.trace("tensorflow-bfc", device, recording, log.framework())


def _card_memory(name: str) -> int:
    """The capacity of a card that the driver calls so; 0 unless it is one of `CARDS`."""
    words = set(re.split(r"[ -]", name))
    known = (card for card in CARDS if set(card.split("-")) <= words)
    return 0 if words & {"Laptop", "MIG"} else max(map(parse_capacity, known), default=0)


def _is_doubling(size: int) -> bool:
    return size >= FIRST_REGION and size & (size - 1) == 0


def _settings(allocator: _Allocator) -> tuple[dict[str, Any], bool]:
    """The settings that the log states or implies, and whether the system refused a region."""
    dump, peak = allocator.dump, allocator.ledger.peak_reserved
    growth = dump.growth
    if growth is None and allocator.regions:
        request, size, _ = allocator.regions[0]
        growth = size <= FIRST_REGION or (_is_doubling(size) and size < 2 * request)
    elif growth is None:
        growth = len(dump.regions or allocator.ledger.segments) > 1
    trimmed = [reserved for _, size, reserved in allocator.regions if not _is_doubling(size)]
    total: int | None = None
    if dump.limit:
        total = peak if dump.limit.allows(peak) else max(dump.limit.size, peak)
    elif trimmed or allocator.failures or allocator.collected or not growth:
        total = peak
        if len(trimmed) > 1:
            allocator.ledger.missing = "the allocator's limit, from which it backed off"
    settings: dict[str, Any] = {"allow_growth": growth, "garbage_collection": allocator.collected}
    if dump.partitioned:
        settings["enable_spatial_partitioning"] = True
    if not total or total > MAX_SIZE:
        return settings, False
    backed_off = any(total - reserved >= ALIGNMENT for reserved in trimmed)
    refused = backed_off or any(need <= total - total % ALIGNMENT for need in allocator.failures)
    return {"total_memory": total, **settings}, refused
