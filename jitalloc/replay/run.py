"""Feeds a trace's chunks to the compiled loop, a slice at a time."""

import contextlib
import functools
import itertools
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jitalloc.engine import observers
from jitalloc.engine.calls import ON_REQUEST
from jitalloc.engine.check import check
from jitalloc.engine.guard import Guard
from jitalloc.engine.heap import RISING, Layout, Rows
from jitalloc.engine.ops import OP_ADOPT, OP_FREE, OP_RELEASE
from jitalloc.engine.replay import RECORD
from jitalloc.policies.model import from_record
from jitalloc.policies.policy import Policy
from jitalloc.replay.measures import NO_MEASURES, Measured, Measures
from jitalloc.replay.start import RecordedSystem, lay_out
from jitalloc.support.progress import check_cancelled, progress
from jitalloc.traces.chunk import Chunk
from jitalloc.traces.trace import Events, Stream

_SLICE_SECONDS = 0.05
"""Python sees Ctrl-C only between slices, so their length adapts to take about this long."""
_FIRST_SLICE, _LONGEST_SLICE = 1 << 12, 1 << 18
_FIRST_PLAIN_SLICE = 1 << 15
"""For a built-in policy that nothing watches, which is known to be quick."""
_ROWS: weakref.WeakKeyDictionary[Events, dict[Layout, Rows]] = weakref.WeakKeyDictionary()
"""The tables of the latest replay of each trace. To grow them costs as much as a short replay."""

_UNGUARDED = contextlib.nullcontext()
_OF_MALLOC = ("call", "alignment")
_NO_COLUMN = np.zeros(1, np.int64)
"""Stands for a column that the trace lacks, whose row numbers are masked to 0."""


@dataclass(frozen=True)
class Setup:
    """Everything that decides a replay's outcome."""

    trace: Events
    policy: Policy
    capacity: int | None
    recorded: bool = False
    """Whether it starts from the recording's own state, with the recorded addresses."""
    oldest_first: bool = True
    """For a recorded start: whether the segments' ages are taken to follow their addresses."""
    addresses: int | None = None
    """For a fresh start: `Heap.addresses`, if not the usual one on the policy's platform."""
    limit: str = ""
    """For a search: the setting that is given each capacity, in place of the system."""


def length_of(trace: Events) -> int | None:
    """The number of events; None for a stream that does not tell beforehand."""
    return trace.events if isinstance(trace, Stream) else len(trace)


@functools.lru_cache(maxsize=256)
def _columns_read(names: frozenset[str]) -> list[str]:
    return [column for column in ON_REQUEST if f"event_{column}" in names]


class Slice(NamedTuple):
    """Events that have just been replayed."""

    first: int
    """The index in the trace of the first of them."""
    chunk: Chunk
    rows: slice
    """Where they are in the chunk."""
    record: dict[str, np.ndarray]
    """What happened to each, if the run is recording."""


class Run:
    """One replay. Its `heap` is the allocator's state after the events replayed so far."""

    def __init__(self, setup: Setup, measures: Measures = NO_MEASURES) -> None:
        self._loop = setup.policy.compile(measures.check)
        is_plain = setup.policy.model.is_built_in and not (measures.check or measures.watchers)
        self._slice = _FIRST_PLAIN_SLICE if is_plain else _FIRST_SLICE
        entries = setup.policy.model.loop(measures.check), *(w.entry for w in measures.watchers)
        self.reads = [name for entry in entries for name in _columns_read(entry.names)]
        """Those of the columns `ON_REQUEST` that the policy or an observer reads."""
        if "category" in self.reads:
            setup = replace(setup, trace=setup.trace._categorised)
        self.setup = setup
        known, layout = _ROWS.setdefault(setup.trace, {}), setup.policy.model.layout()
        self.heap = setup.policy.new_heap(setup.capacity, known.get(layout))
        known[layout] = self.heap.rows
        order = setup.policy.platform.addresses[0] if setup.addresses is None else setup.addresses
        if order != RISING and not setup.recorded:
            self.heap.addresses = order
            self.heap.make_room()
        self.heap.expect(length_of(setup.trace) or 0)
        self.events = 0
        self.skipped_from: int | None = None
        """If repetitions were skipped: from this event on, all only repeat earlier ones."""
        self._adopted = 0
        """How many of the first events are in place already."""
        self._lanes = {(0, 0): 0}
        self._lane_rows = np.zeros(1, np.uint32)
        self._system: RecordedSystem | None = None
        self.measures, self._guard = measures, Guard(self.heap) if measures.check else None
        measures.compile()
        self.states = {w: w.new_state(length_of(setup.trace)) for w in measures.watchers}
        """The record that each of the measures keeps."""
        watching = [(watcher.entry, state) for watcher, state in self.states.items()]
        if watching := [self._guard.observer, *watching] if self._guard else watching:
            observers.attach(self.heap, watching)

    def measured(self) -> Measured:
        """What the measures and the policy's state are now."""
        state = from_record(self.heap.settings_record, self.setup.policy.model.state)
        return self.measures.read(self.states, state)

    @property
    def stopped(self) -> bool:
        """Whether it has met a failure, and `heap.pause_on_failure` is set."""
        return bool(self.heap.pause_on_failure and self.heap.failure_count)

    def finish(self, until: int | None = None) -> "Run":
        """Replay the trace, or its first `until` events."""
        for _ in self.slices(until=until):
            pass
        return self

    def slices(self, record: bool = False, until: int | None = None) -> Iterator[Slice]:
        """Replay as `finish` does. With `heap.pause_on_failure`, stop at the first failure."""
        with progress("replaying", until or length_of(self.setup.trace)) as advance:
            for chunk in self._start():
                for piece in self.feed(chunk, record, until):
                    yield piece
                    advance(piece.rows.stop - piece.rows.start)
                if self.stopped or self.events == until:
                    return
        self.conclude()

    def consume(self, chunk: Chunk, advance: Callable[[int], None] = check_cancelled) -> int:
        """Replay the next chunk, and return how many of its events that was."""
        first = self.events
        for piece in self.feed(chunk):
            advance(piece.rows.stop - piece.rows.start)
        return self.events - first

    def feed(self, chunk: Chunk, record: bool = False, until: int | None = None) -> Iterator[Slice]:
        """Replay the next chunk, a slice at a time."""
        heap, lane, done = self.heap, self._admit(chunk), 0
        heap.recording = record
        while done < len(chunk) and self.events != until and not self.stopped:
            count = self._slice if until is None else min(self._slice, until - self.events)
            table = self._load(chunk, lane, slice(done, min(done + count, len(chunk))), record)
            began = time.perf_counter()
            while heap.event < heap.end and not self.stopped:
                self._advance()
            count = heap.event
            self._adapt(began, count)
            columns = dict(zip(RECORD, table[:count].T, strict=True)) if record else {}
            self.events += count
            yield Slice(heap.first_event, chunk, slice(done, done + count), columns)
            done += count

    def conclude(self) -> "Run":
        """After the last event of a checked run, check the whole heap."""
        try:
            if self._guard and not self.stopped:
                check(self.heap)
        except Exception as error:
            self._blame(error, f"by the end of its {self.events} events")
            raise
        return self

    def lane_of(self, stream: int, pool: int) -> int:
        """The heap's row for a pair of stream and private pool."""
        heap, lane = self.heap, self._lanes.setdefault((stream, pool), len(self._lanes))
        if lane == heap.lanes:
            if lane == heap.lane_rows:
                heap.make_room(lanes=1)
            heap.lane_stream[lane], heap.lane_pool[lane] = stream, pool
            heap.lanes += 1
        return lane

    def _adapt(self, began: float, events: int) -> None:
        """Choose the next slice's length, after one of that many events."""
        if time.perf_counter() - began >= _SLICE_SECONDS:
            self._slice = max(self._slice // 4, 1)
        elif events == self._slice:
            self._slice = min(4 * self._slice, _LONGEST_SLICE)

    def _advance(self) -> None:
        """Replay until the slice ends or the heap pauses."""
        heap = self.heap
        try:
            with self._guard or _UNGUARDED:
                self._loop(heap.pointer)
        except Exception as error:
            self._blame(error, self._describe(heap.event))
            raise
        if self._system:
            self._system.raise_pending()
        try:
            if heap.paused and heap.suspect:
                check(heap)
            if heap.paused:
                heap.make_room()
        except Exception as error:
            self._blame(error, self._describe(heap.event - 1))
            raise

    def _blame(self, error: Exception, place: str) -> None:
        """Put the policy and a place in front of an error's message. Its type stays."""
        cause = str(error) or type(error).__name__
        error.args = (f"policy {self.setup.policy}, {place}: {cause}",)

    def forced_retry(self, event: int) -> bool:
        return self._system is not None and self._system.forced_retry(event)

    def _describe(self, row: int) -> str:
        """An event of the present slice."""
        heap = self.heap
        allocation = f"an allocation of {heap.event_size[row]} bytes"
        kind = {OP_FREE: "a free", OP_RELEASE: "a release"}.get(heap.event_op[row], allocation)
        observing = any(heap.observer_state == s.ctypes.data for s in self.states.values())
        return f"{'an observer of ' if observing else ''}event {heap.first_event + row} ({kind})"

    def _start(self) -> Iterator[Chunk]:
        """Lay out a recorded start, and return the chunks."""
        chunks, recording = iter(self.setup.trace), self.setup.trace.origin.recording
        if not self.setup.recorded or recording is None:
            return chunks
        head: list[Chunk] = []
        while sum(map(len, head)) < len(recording.start_blocks):
            head.append(next(chunks))
            self._admit(head[-1])
        policy = self.setup.policy
        self.heap.follow_system = policy.model.recorded().ties_by_address
        # A capacity, or a limit that the recording lacks, takes the place of its refusals.
        limits = set(policy.model.controls(policy.platform).limits) - set(recording.settings)
        refuses = self.setup.capacity is None and limits.isdisjoint(policy.changed)
        self._system = RecordedSystem(self.heap, recording, refuses)
        lay_out(self.heap, policy.model, recording, head, self.lane_of, self.setup.oldest_first)
        self._adopted = len(recording.start_blocks)
        return itertools.chain(head, chunks)

    def _admit(self, chunk: Chunk) -> np.ndarray | None:
        """Make room for a chunk's slots and lanes, and return its lanes as the heap's rows."""
        heap, new = self.heap, chunk.links.lanes[len(self._lane_rows) :]
        slots = chunk.links.slots
        if slots - heap.slots > len(chunk):  # it may be the start of a longer trace
            slots = int(chunk.links.slot.max(initial=0)) + 1
        more = max(slots - heap.slots, 0)
        heap.slots += more
        if heap.slots > heap.slot_rows or new:
            heap.make_room(blocks=more + more // 4, lanes=len(new))
        if new:
            rows = np.array([self.lane_of(*pair) for pair in new], np.uint32)
            self._lane_rows = np.concatenate([self._lane_rows, rows])
        renumbered = self.setup.recorded and chunk.links.lane is not None
        return self._lane_rows[chunk.links.lane] if renumbered else chunk.links.lane

    def _load(self, chunk: Chunk, lane: np.ndarray | None, rows: slice, record: bool) -> np.ndarray:
        """Point the heap at some events, and return the table that will record them."""
        heap, op = self.heap, chunk.op[rows]
        if self.events < self._adopted:
            op = op.copy()
            op[: self._adopted - self.events] = OP_ADOPT
        heap.event_op, heap.event_size = op, chunk.size[rows]
        heap.event_slot = chunk.links.slot[rows]
        read = {n: chunk[n] if n in chunk.columns else None for n in (*_OF_MALLOC, *self.reads)}
        for name, column in {"lane": lane, **read}.items():
            if column is not None or getattr(heap, f"{name}_mask"):
                setattr(heap, f"event_{name}", _NO_COLUMN if column is None else column[rows])
                setattr(heap, f"{name}_mask", 0 if column is None else -1)
        table = np.empty((len(op) * record, len(RECORD)), np.int64)
        if record:
            heap.record = table.reshape(-1)
        heap.first_event, heap.event, heap.end = self.events, 0, len(op)
        return table
