"""Feeds a trace's chunks to the compiled loop, a slice at a time."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jitalloc.engine import observers
from jitalloc.engine.check import check
from jitalloc.engine.guard import Guard
from jitalloc.engine.ops import OP_ADOPT, OP_FREE, OP_RELEASE
from jitalloc.engine.replay import RECORD
from jitalloc.policies.model import from_record
from jitalloc.policies.policy import Policy
from jitalloc.replay.measures import NO_MEASURES, Measured, Measures
from jitalloc.replay.start import lay_out
from jitalloc.replay.system import RecordedSystem
from jitalloc.support.progress import progress
from jitalloc.traces.chunk import Chunk
from jitalloc.traces.trace import Events, Stream

_SLICE_SECONDS = 0.05
"""Python sees Ctrl-C only between slices, so their length adapts to take about this long."""
_FIRST_SLICE, _LONGEST_SLICE = 1 << 12, 1 << 18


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


def length_of(trace: Events) -> int | None:
    """The number of events; None for a stream that does not tell beforehand."""
    return trace.events if isinstance(trace, Stream) else len(trace)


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
        self.setup = setup
        self.heap = setup.policy.new_heap(setup.capacity)
        self.events = 0
        self._lanes = {(0, 0): 0}
        self._lane_rows = np.zeros(1, np.uint32)
        self._system: RecordedSystem | None = None
        self._measures, self._guard = measures, Guard(self.heap) if measures.check else None
        measures.compile()
        self._states = {w: w.new_state(length_of(setup.trace)) for w in measures.watchers}
        watching = [(watcher.entry, state) for watcher, state in self._states.items()]
        observers.attach(self.heap, [self._guard.observer, *watching] if self._guard else watching)

    def measured(self) -> Measured:
        """What the measures and the policy's state are now."""
        state = from_record(self.heap.settings_record, self.setup.policy.model.state)
        return self._measures.read(self._states, state)

    def finish(self, until: int | None = None) -> "Run":
        """Replay the trace, or its first `until` events."""
        for _ in self.slices(until=until):
            pass
        return self

    def slices(self, record: bool = False, until: int | None = None) -> Iterator[Slice]:
        """Replay as `finish` does. With `heap.pause_on_failure`, stop at the first failure."""
        heap, loop = self.heap, self.setup.policy.compile(self._measures.check)
        heap.recording = record
        chunks, adopted = self._start()
        length = _FIRST_SLICE
        with progress("replaying", until or length_of(self.setup.trace)) as advance:
            for chunk in chunks:
                lane, done = self._admit(chunk), 0
                while done < len(chunk) and self.events != until:
                    count = length if until is None else min(length, until - self.events)
                    rows = slice(done, min(done + count, len(chunk)))
                    table = self._load(chunk, lane, rows, adopted - self.events, record)
                    began = time.perf_counter()
                    while (
                        not (heap.pause_on_failure and heap.failure_count) and heap.event < heap.end
                    ):
                        self._advance(loop)
                    quick = time.perf_counter() - began < _SLICE_SECONDS
                    length = min(4 * length, _LONGEST_SLICE) if quick else max(length // 4, 1)
                    count = heap.event
                    columns = dict(zip(RECORD, table[:count].T, strict=True)) if record else {}
                    self.events += count
                    yield Slice(heap.first_event, chunk, slice(done, done + count), columns)
                    done += count
                    advance(count)
                    if heap.pause_on_failure and heap.failure_count:
                        return
                if self.events == until:
                    return
        if self._guard:
            with self._blaming(lambda: f"by the end of its {self.events} events"):
                check(heap)

    def lane_of(self, stream: int, pool: int) -> int:
        """The heap's row for a pair of stream and private pool."""
        heap, lane = self.heap, self._lanes.setdefault((stream, pool), len(self._lanes))
        if lane == heap.lanes:
            if lane == heap.lane_rows:
                heap.make_room(lanes=1)
            heap.lane_stream[lane], heap.lane_pool[lane] = stream, pool
            heap.lanes += 1
        return lane

    def _advance(self, loop: Callable[[int], int]) -> None:
        """Replay until the slice ends or the heap pauses."""
        heap, guard = self.heap, self._guard or contextlib.nullcontext()
        with self._blaming(lambda: self._describe(heap.event - bool(heap.observer_state))), guard:
            loop(heap.pointer)
        if self._system:
            self._system.raise_pending()
        if heap.paused:
            with self._blaming(lambda: self._describe(heap.event - 1)):
                if heap.suspect:
                    check(heap)
                heap.make_room()

    @contextlib.contextmanager
    def _blaming(self, place: Callable[[], str]) -> Iterator[None]:
        """Put the policy and a place in front of any error's message. Its type stays."""
        try:
            yield
        except Exception as error:
            cause = str(error) or type(error).__name__
            error.args = (f"policy {self.setup.policy}, {place()}: {cause}",)
            raise

    def _describe(self, row: int) -> str:
        """An event of the present slice."""
        heap = self.heap
        allocation = f"an allocation of {heap.event_size[row]} bytes"
        kind = {OP_FREE: "a free", OP_RELEASE: "a release"}.get(heap.event_op[row], allocation)
        observing = any(heap.observer_state == s.ctypes.data for s in self._states.values())
        return f"{'an observer of ' if observing else ''}event {heap.first_event + row} ({kind})"

    def _start(self) -> tuple[Iterator[Chunk], int]:
        """The chunks, and how many of their first events are in place already."""
        chunks, recording = iter(self.setup.trace), self.setup.trace.origin.recording
        if not self.setup.recorded or recording is None:
            return chunks, 0
        head: list[Chunk] = []
        while sum(map(len, head)) < len(recording.start_blocks):
            head.append(next(chunks))
            self._admit(head[-1])
        policy = self.setup.policy
        self.heap.follow_system = policy.model.ties_by_address()
        self._system = RecordedSystem(self.heap, recording, self.setup.capacity is None)
        lay_out(self.heap, policy.model, recording, head, self.lane_of, self.setup.oldest_first)
        return itertools.chain(head, chunks), len(recording.start_blocks)

    def _admit(self, chunk: Chunk) -> np.ndarray | None:
        """Make room for a chunk's slots and lanes, and return its lanes as the heap's rows."""
        heap, new = self.heap, chunk.links.lanes[len(self._lane_rows) :]
        if chunk.links.slots > heap.slots or new:
            more = max(chunk.links.slots - heap.slots, 0)
            heap.slots += more
            heap.make_room(blocks=more + more // 4, lanes=len(new))
            rows = np.array([self.lane_of(*pair) for pair in new], np.uint32)
            self._lane_rows = np.concatenate([self._lane_rows, rows])
        renumbered = self.setup.recorded and chunk.links.lane is not None
        return self._lane_rows[chunk.links.lane] if renumbered else chunk.links.lane

    def _load(
        self, chunk: Chunk, lane: np.ndarray | None, rows: slice, adopted: int, record: bool
    ) -> np.ndarray:
        """Point the heap at some events, and return the table that will record them."""
        heap, op = self.heap, chunk.op[rows]
        if adopted > 0:
            op = op.copy()
            op[:adopted] = OP_ADOPT
        heap.event_op, heap.event_slot, heap.event_size = (
            op,
            chunk.links.slot[rows],
            chunk.size[rows],
        )
        if lane is None:
            heap.event_lane, heap.lane_mask = self._lane_rows, 0
        else:
            heap.event_lane, heap.lane_mask = lane[rows], -1
        heap.event_call, heap.call_mask = _optional(chunk, "call", rows)
        heap.event_alignment, heap.alignment_mask = _optional(chunk, "alignment", rows)
        table = np.empty((len(op) * record, len(RECORD)), np.int64)
        heap.record = table.reshape(-1)
        heap.first_event, heap.event, heap.end = self.events, 0, len(op)
        return table


def _optional(chunk: Chunk, name: str, rows: slice) -> tuple[np.ndarray, int]:
    """A column and a mask for its row numbers. One that the trace lacks is a single 0."""
    return (chunk[name][rows], -1) if name in chunk.columns else (np.zeros(1, np.int64), 0)
