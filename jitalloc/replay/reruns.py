"""Many replays on one heap, which is reset between them and not rebuilt."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jitalloc.compiled.jit import call_entry, entry
from jitalloc.compiled.struct import Column, Counter, Struct, pointer_as
from jitalloc.engine.contents import HeapContents, compile_copies, contents_of, fill, load
from jitalloc.engine.heap import HEAP, NO_LIMIT
from jitalloc.replay.run import Run, Setup
from jitalloc.support.progress import check_cancelled
from jitalloc.traces.origin import UNKNOWN
from jitalloc.traces.trace import Trace


class Totals(NamedTuple):
    """The figures of one run of a batch, under the names that `Outcome` has for them."""

    peak_requested: int
    peak_allocated: int
    peak_reserved: int
    failure_count: int
    first_failure: int
    system_calls: int
    retries: int
    bytes_moved: int


_WIDTH = len(Totals._fields)


class _Batch(Struct):
    capacity = Column("run", np.int64)
    settings = Column("run", np.int64)  # the address of the run's own record
    totals = Column("total", np.int64)
    heap = Counter()
    image = Counter()  # of the empty heap
    events = Counter()
    runs = Counter()
    done = Counter()
    is_begun = Counter()  # whether the heap holds a part of the next run


_BATCH = _Batch.numba_type


class Reruns(Run):
    """Its runs start fresh, and have the policy's layout, alignment and order of addresses.

    They may differ in the capacity and in the kernels' record. The timeline has a single point.
    """

    def __init__(self, setup: Setup, pause_on_failure: bool = False) -> None:
        super().__init__(setup)
        self.heap.expect(NO_LIMIT)
        self.heap.pause_on_failure = pause_on_failure
        self._take_events()

    def switch(self, trace: Trace) -> None:
        """Keep the heap for runs of another trace."""
        fill(self.heap, self._empty)
        self.heap.slots = self.heap.lanes = 1
        self._lanes, self._lane_rows = {(0, 0): 0}, self._lane_rows[:1]
        events = trace._categorised if "category" in self.reads else trace
        self.setup, self.events = replace(self.setup, trace=events), 0
        self._take_events()

    def _take_events(self) -> None:
        trace = self.setup.trace
        assert isinstance(trace, Trace)
        self.length = len(trace)
        self._load(trace, self._admit(trace), slice(self.length), record=False)
        self._empty: HeapContents = contents_of(self.heap)

    def restart(self, capacity: int | None, start: HeapContents | np.ndarray) -> None:
        """Go back to a copy of the heap; or to before the first event, with this record."""
        if not isinstance(start, HeapContents):
            start = self._empty._replace(settings=start)
        fill(self.heap, start)
        self.heap.capacity = NO_LIMIT if capacity is None else capacity
        self.events = self.heap.event

    def go_on(self, until: int) -> None:
        """Replay the events before `until`. With `heap.pause_on_failure`, stop at a failure."""
        heap = self.heap
        while heap.event < until and not self.stopped:
            began, first = time.perf_counter(), heap.event
            heap.end = min(first + self._slice, until)
            self._advance()
            self._adapt(began, heap.event - first)
            check_cancelled()
        self.events = heap.event

    def batch(self, capacities: Sequence[int | None], records: np.ndarray) -> list[Totals]:
        """Make a whole run for each capacity and record. Python sees only the pauses."""
        heap, batch, count = self.heap, _Batch(), len(capacities)
        batch.capacity = np.array([NO_LIMIT if each is None else each for each in capacities])
        batch.settings = records.ctypes.data + records.itemsize * np.arange(count)
        batch.totals = np.empty(count * _WIDTH, np.int64)
        batch.heap, batch.image = heap.pointer, self._empty.image.ctypes.data
        batch.events, batch.runs = self.length, count
        own, heap.replay = heap.settings, heap.replay or self.setup.policy.model.loop().address()
        try:
            while batch.done < count:
                began = time.perf_counter()
                _run_batch.direct(2)(batch.pointer, self._slice)
                self._adapt(began, 0 if heap.paused else self._slice)
                if heap.paused:
                    heap.make_room()
                check_cancelled()
        finally:
            heap.settings = own
        return list(map(Totals._make, batch.totals.reshape(-1, _WIDTH).tolist()))


def compile_batches() -> None:
    """Threads cannot be interrupted while compiling, so call this first."""
    compile_copies()
    _run_batch.direct(2)


@entry
def _run_batch(pointer: int, events: int) -> int:
    """Go on with the batch for that many events, or until the heap's tables must grow."""
    batch = pointer_as(pointer, _BATCH)
    heap = pointer_as(batch.heap, HEAP)
    while batch.done < batch.runs and events > 0 and not heap.paused:
        if not batch.is_begun:
            load(heap, batch.image)
            heap.capacity, heap.settings = batch.capacity[batch.done], batch.settings[batch.done]
        heap.end = min(heap.event + events, batch.events)
        events -= heap.end - heap.event + 1
        call_entry(heap.replay, batch.heap)
        batch.is_begun = heap.event < batch.events
        if not batch.is_begun:
            totals, at = batch.totals, batch.done * _WIDTH
            totals[at], totals[at + 1] = heap.timeline[0], heap.timeline[1]
            totals[at + 2] = max(heap.timeline[2], heap.reserved)
            totals[at + 3] = heap.failure_count
            totals[at + 4] = heap.failures[0] if heap.failure_count else UNKNOWN
            totals[at + 5] = heap.system_allocations + heap.system_frees
            totals[at + 6], totals[at + 7] = heap.retries, heap.bytes_moved
            batch.done += 1
    return batch.done
