"""One device of a snapshot, of any generation, as checked columns."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jitalloc.errors import TraceError
from jitalloc.files.source import NotATrace
from jitalloc.formats.devices import Activity, NoEvents
from jitalloc.formats.snapshot.records import LISTS, Records, joined, records_of
from jitalloc.formats.snapshot.stacks import StackNumbers
from jitalloc.formats.steps import TimeRange, marks_a_step
from jitalloc.traces.origin import SEGMENT, UNKNOWN
from jitalloc.traces.tables.owners import CPU, device_name

MAX_DEVICES = 1024
HOST_NOT_READ = "The snapshot also has the host's pinned memory, which is not read."
_NO_HISTORY = Records((), str), np.zeros(0, np.uint8)

ALLOC, OOM, FREE_REQUESTED, FREE, SEGMENT_ALLOC, MAP, SEGMENT_FREE, UNMAP, REMARK, OTHER = range(10)
_ACTIONS = {
    "alloc": ALLOC,
    "oom": OOM,
    "free_requested": FREE_REQUESTED,
    "free_completed": FREE,
    "free": FREE,
    "segment_alloc": SEGMENT_ALLOC,
    "segment_map": MAP,
    "segment_free": SEGMENT_FREE,
    "segment_unmap": UNMAP,
    "snapshot": REMARK,
    "annotate": REMARK,
}
_ACTIVE, _PENDING, _INACTIVE, _NO_STATE = range(4)
_STATES = {
    "active_allocated": _ACTIVE,
    "active_pending_free": _PENDING,
    "active_awaiting_free": _PENDING,
    "inactive": _INACTIVE,
}


class Entries(NamedTuple):
    """What the allocator did, oldest first."""

    records: Records
    action: np.ndarray
    address: np.ndarray
    size: np.ndarray
    stream: np.ndarray
    pool: np.ndarray
    """`UNKNOWN` where the entry does not say."""
    time: np.ndarray


class LiveBlocks(NamedTuple):
    """The blocks in use when the snapshot was taken."""

    address: np.ndarray
    size: np.ndarray
    requested: np.ndarray
    pending: np.ndarray
    segment: np.ndarray
    frames: list[Any]


@dataclass
class Snapshot:
    """One device. Streams and pools are numbered from 0, which is the default one."""

    source: str
    device: str
    entries: Entries
    segments: np.ndarray
    """The final segments, in address order."""
    blocks: LiveBlocks
    settings: Any
    stacks: StackNumbers
    marks: list[TimeRange]
    has_layout: bool
    """Whether the file has a final state at all."""
    invented: bool
    """Whether `profile_plot` made it up from a profiler run."""
    notes: list[str]
    repairs: Counter[str] = field(default_factory=Counter)

    def stacks_of(self, entries: np.ndarray) -> np.ndarray:
        """The number of each entry's stack. New stacks are numbered in this order."""
        frames, index = self.entries.records.some(entries).distinct("frames")
        return np.fromiter(map(self.stacks.number, frames), np.int64)[index]


class WholeSnapshot:
    """A whole snapshot, sorted by device."""

    def __init__(self, data: Any, source: str) -> None:
        if isinstance(data, LISTS) and (not data or any(map(_is_segment, data))):
            data = {"segments": data}
        if not isinstance(data, Mapping) or not ("segments" in data or "device_traces" in data):
            raise NotATrace(f"{source}: it is not a PyTorch snapshot: it has no segments")
        self._data, self._source = data, source
        self._segments = records_of(_list(data, "segments", source), _places(f"{source}, segment"))
        self._owner = owner = self._segments.integers("device", 0)
        self._segments.refuse(
            (owner < 0) | (owner >= MAX_DEVICES), "device is not a device's index"
        )
        traces = _device_traces(_list(data, "device_traces", source), source)
        self._histories = {
            index: (trace, trace.codes("action", _ACTIONS, OTHER))
            for index, trace in enumerate(traces)
            if len(trace)
        }
        self._invented = not any(self._segments.values("segment_type")) and self._is_profile()
        self._marks = step_marks(_list(data, "external_annotations", source), source)
        self._indices = {
            CPU if self._invented and index == len(traces) - 1 else device_name(index): index
            for index in sorted({*self._histories, *owner.tolist()})
        } or {device_name(0): 0}
        self._has_host = any(data.get(key) for key in ("host_segments", "host_traces"))
        if self._has_host and not (self._histories or len(owner)):
            raise NoEvents(
                f"{source}: the snapshot has only the host's pinned memory, whose allocator is not "
                "modelled, and nothing of a GPU; record the GPU's memory too"
            )

    def _is_profile(self) -> bool:
        """`profile_plot` gives each allocation a category, and its segments have no type."""
        for trace, action in self._histories.values():
            if ALLOC in action:
                return "category" in trace.rows[int(np.argmax(action == ALLOC))]
        return bool(self._histories and len(self._segments))

    def present(self) -> dict[str, Activity]:
        reserved = np.bincount(self._owner, self._segments.sizes("total_size"), MAX_DEVICES)
        present = {}
        for name, index in self._indices.items():
            _, action = self._histories.get(index, _NO_HISTORY)
            present[name] = Activity(OOM in action, len(action), int(reserved[index]))
        return present

    def tabulate(self, device: str) -> Snapshot:
        """The columns of one device that is present."""
        index = self._indices[device]
        mine = np.flatnonzero(self._owner == index)
        records = self._segments.some(mine[np.argsort(self._segments.addresses("address")[mine])])
        trace, action = self._histories.get(index, _NO_HISTORY)
        streams = _number_streams(records, trace)
        pools = _number_pools(_pool_ids(records, "segment_pool_id"), _pool_ids(trace, "pool_id"))
        segments = _segments(records, streams[0], np.maximum(pools[0], 0))
        return Snapshot(
            self._source,
            device,
            _entries(trace, action, streams[1], pools[1]),
            segments,
            _blocks(records, segments),
            self._data.get("allocator_settings"),
            StackNumbers(self._source),
            self._marks,
            has_layout=self._data.get("segments") is not None,
            invented=self._invented,
            notes=[HOST_NOT_READ] if self._has_host else [],
        )


def _is_segment(item: Any) -> bool:
    return isinstance(item, Mapping) and ("total_size" in item or "blocks" in item)


def _places(kind: str) -> Callable[[int], str]:
    return lambda row: f"{kind} {row}"


def _list(data: Mapping[str, Any], key: str, source: str) -> Sequence[Any]:
    value = data.get(key)
    if not isinstance(value, LISTS | None):
        raise TraceError(f"{source}: {key} is not a list")
    return value or ()


def _are_distinct_lists(lists: Sequence[Any]) -> bool:
    """A pickle can name one long list many times over, at two bytes a time."""
    filled = [id(each) for each in lists if each]
    return all(isinstance(each, LISTS) for each in lists) and len({*filled}) == len(filled)


def _device_traces(lists: Sequence[Any], source: str) -> list[Records]:
    if len(lists) > MAX_DEVICES:
        raise TraceError(f"{source}: it has more than the limit of {MAX_DEVICES:,} devices")
    if not _are_distinct_lists(lists):
        raise TraceError(f"{source}: device_traces must hold a list of its own for each device")
    return [
        records_of(rows, _places(f"{source}, device {i}, entry")) for i, rows in enumerate(lists)
    ]


def _number_streams(*tables: Records) -> list[np.ndarray]:
    handles = [table.integers("stream", 0).view(np.uint64) for table in tables]
    known = np.unique(np.concatenate([np.zeros(1, np.uint64), *handles]))
    return [np.searchsorted(known, column) for column in handles]


def _number_pools(*columns: tuple[list[Any], np.ndarray]) -> list[np.ndarray]:
    private = sorted({pair for ids, _ in columns for pair in ids} - {None, (0, 0)})
    numbers = {None: UNKNOWN, (0, 0): 0} | {pair: n for n, pair in enumerate(private, start=1)}
    return [np.fromiter(map(numbers.__getitem__, ids), np.int64)[index] for ids, index in columns]


def _pool_ids(table: Records, key: str) -> tuple[list[Any], np.ndarray]:
    """As `Records.distinct` gives them, with each pair as a tuple."""
    ids, index = table.distinct(key)
    for at, pair in enumerate(ids):
        if isinstance(pair, LISTS) and len(pair) == 2 and type(pair[0]) is type(pair[1]) is int:
            ids[at] = tuple(pair)
        elif pair is not None:
            table.refuse(index == at, f"{key} is not a pair of numbers")
    return ids, index


def _entries(trace: Records, action: np.ndarray, stream: np.ndarray, pool: np.ndarray) -> Entries:
    address = trace.addresses("addr", UNKNOWN)
    placed = (action != OOM) & (action < REMARK)
    trace.refuse(placed & (address == UNKNOWN), "addr is missing")
    size = trace.sizes("size", 0)
    for row in np.flatnonzero((size == 0) & (action < REMARK)).tolist():
        if trace.rows[row].get("size") is None:
            raise trace.error(row, "size is missing")
    time = np.maximum(trace.integers("time_us", UNKNOWN), UNKNOWN)
    return Entries(trace, action, np.where(placed, address, UNKNOWN), size, stream, pool, time)


def _segments(records: Records, stream: np.ndarray, pool: np.ndarray) -> np.ndarray:
    table = np.zeros(len(records), SEGMENT)
    table["address"], table["size"] = records.addresses("address"), records.sizes("total_size")
    table["stream"], table["pool"] = stream, pool
    table["small"] = [kind == "small" for kind in records.values("segment_type")]
    table["expandable"] = [bool(flag) for flag in records.values("is_expandable")]
    records.refuse(table["size"] == 0, "total_size is 0")
    ends = table["address"] + table["size"]
    records.refuse(table["address"][1:] < ends[:-1], "it overlaps the next segment")
    return table


def _blocks(records: Records, segments: np.ndarray) -> LiveBlocks:
    lists = records.values("blocks", ())
    if not _are_distinct_lists(lists):
        raise records.error(0, "each segment must have a list of blocks of its own")
    counts = np.array([len(each) for each in lists], np.int64)
    segment = np.repeat(np.arange(len(lists)), counts)
    first = (np.cumsum(counts) - counts)[segment]
    blocks = records_of(
        joined(lists),
        lambda row: f"{records.place(segment[row])}, block {row - first[row]}",
    )
    size, state = blocks.sizes("size"), blocks.codes("state", _STATES, _NO_STATE)
    blocks.refuse(state == _NO_STATE, f"state is none of {', '.join(_STATES)}")

    before = np.cumsum(size) - size
    base = segments["address"][segment]
    address = blocks.addresses("address", UNKNOWN)
    address = np.where(address == UNKNOWN, base + before - before[first], address)
    outside = (address < base) | (address + size > base + segments["size"][segment])
    live = np.flatnonzero((state != _INACTIVE) & (size > 0))
    blocks.refuse(outside & (state != _INACTIVE), "it lies outside its segment")
    live = live[np.argsort(address[live], kind="stable")]
    overlaps = live[:-1][address[live[1:]] < (address + size)[live[:-1]]]
    if len(overlaps):
        raise blocks.error(overlaps[0], "it overlaps the next block")

    asked = blocks.some(live)
    if any(asked.distinct("history")[0]):
        asked = Records(list(map(_request, asked.rows)), asked.place)
    requested = asked.sizes("requested_size", 0)
    requested = np.where((requested > 0) & (requested <= size[live]), requested, size[live])
    pending = state[live] == _PENDING
    return LiveBlocks(
        address[live], size[live], requested, pending, segment[live], asked.values("frames")
    )


def _request(block: Mapping[str, Any]) -> dict[str, Any]:
    """The oldest snapshots keep a block's request and stack in its `history`."""
    history = block.get("history")
    if isinstance(history, LISTS) and history and isinstance(history[0], Mapping):
        return {"requested_size": history[0].get("real_size"), "frames": history[0].get("frames")}
    return {key: block.get(key) for key in ("requested_size", "frames")}


def step_marks(annotations: Sequence[Any], source: str) -> list[TimeRange]:
    """Each `START` paired with its `END`. One whose other half was not recorded is open there.

    An annotation's device is only the current one, so every device of the file gets all marks.
    """
    records = records_of(annotations, lambda row: f"{source}, annotation {row}")
    records = records.some(np.flatnonzero([*map(marks_a_step, records.values("name"))]))
    times = records.integers("time_us", UNKNOWN).tolist()
    starts: dict[str, list[float]] = defaultdict(list)
    marks = []
    rows = zip(records.values("name"), records.values("stage"), times, strict=True)
    for name, stage, time in rows:
        if stage == "START" and time != UNKNOWN:
            starts[name].append(time)
        elif stage == "END" and time != UNKNOWN:
            marks.append(TimeRange(name, starts[name].pop() if starts[name] else -math.inf, time))
    return marks + [TimeRange(name, start, math.inf) for name in starts for start in starts[name]]
