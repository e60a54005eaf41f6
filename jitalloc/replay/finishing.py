"""Takes a run to its end by the quickest way that gives the same figures.

A stream is read beside its replay. Its repetitions are skipped if each would do to the heap what
the last one did.

A `Cycle`'s body is replayed until the heap is as it was some bodies earlier, apart from row numbers
and the distances between segments, which decide nothing. Those bodies are then a *period* of the
replay itself. One more period is replayed and recorded, and its figures stand for all later ones.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import numpy as np

from jitalloc.engine.by_address import is_by_address
from jitalloc.engine.heap import DRIVER, FREE, LANDMARK, LAST, MAX_FAILURES, NONE, RISING, Heap
from jitalloc.replay.observer import LEVELS, MEANS
from jitalloc.replay.run import Run, length_of
from jitalloc.support.progress import progress
from jitalloc.support.threads import cores, threads
from jitalloc.traces.chunk import Chunk, Cycle, cycle_of
from jitalloc.traces.reshape.rows import joined, take
from jitalloc.traces.trace import Stream

_HANDED_OVER = range(1 << 13, 1 << 23)
"""A shorter chunk is not worth another thread, and a longer one should show its progress."""
_READ_AHEAD = 1 << 19
"""The events that may wait for their replay, so that one slow chunk holds up neither thread."""


def finish_for_figures(run: Run) -> Run:
    """Like `Run.finish`, but the heap's segments may end with other numbers and addresses."""
    trace, events = run.setup.trace, length_of(run.setup.trace)
    if not isinstance(trace, Stream) or run.setup.recorded:
        return run.finish()
    # Of the measures, only the means can be carried over repetitions that are skipped.
    # A cycle lacks the columns that are read on request, since times and steps do not repeat.
    can_skip = set(run.states) <= {MEANS} and not run.measures.check and not run.reads
    cycle = cycle_of(trace) if can_skip else None
    # A user's code may need the thread that called it.
    is_built_in = run.setup.policy.model.is_built_in and not run.measures.observers
    with progress("replaying", events) as advance:
        if cycle and events:
            finish_skipping(run, cycle, events, advance)
        elif is_built_in and _has_spare_core():
            _while_reading(run, advance)
        else:
            return run.finish()
    return run.conclude()


def _has_spare_core() -> bool:
    """A run that is not on the main thread is taken to be one of several."""
    return cores() > 1 and threading.current_thread() is threading.main_thread()


def _while_reading(run: Run, advance: Callable[[int], None]) -> None:
    """Replay each chunk on another thread. A user's iterator is still read by the user's thread."""
    pending: deque[Future[int]] = deque()

    def wait(most: int) -> None:
        while len(pending) > most:
            advance(pending.popleft().result())

    def read() -> Iterator[Chunk]:
        try:
            yield from run.setup.trace
        except Exception:
            wait(0)
            if not run.stopped:  # or else one thread would not have read this far
                raise

    with threads(1) as pool:
        for chunk in read():
            if len(chunk) in _HANDED_OVER:
                pending.append(pool.submit(run.consume, chunk))
                wait(max(_READ_AHEAD // len(chunk), 1))
            else:
                wait(0)
                run.consume(chunk, advance)
            if run.stopped:
                break
        wait(0)


_LEAST_BATCH, _BATCH_PER_BLOCK = 1 << 14, 8
"""The heap is compared after each batch of bodies, which must take longer than the comparison."""
_LONGEST_PERIOD = 1 << 22
"""In events. A period is held in memory, so a longer one is found only if it is one batch."""
_LEAST_SKIPPED = 4
"""Recording a period takes about as long as replaying this many."""

_TOTALS = ("failure_count", "system_allocations", "system_frees", "retries", "bytes_moved")
_SEGMENT_COLUMNS = tuple(f"segment_{name}" for name in ("pool", "span", "held", "expandable"))


def finish_skipping(run: Run, cycle: Cycle, events: int, advance: Callable[[int], None]) -> None:
    """Give a fresh run the figures of all the `events`. Its segments may have other numbers."""

    def replay(chunk: Chunk) -> bool:
        """Whether there is more to do afterwards."""
        run.consume(take(chunk, slice(events - run.events)), advance)
        return run.events < events and not run.stopped

    if not replay(cycle.head):
        return
    least = min(max(_LEAST_BATCH, _BATCH_PER_BLOCK * run.heap.blocks), events)
    batch = joined([cycle.body] * -(-least // len(cycle.body)))
    search = _PeriodSearch(run, max(_LONGEST_PERIOD // len(batch), 1))
    while replay(batch):
        batches = search.step()
        if batches and events - run.events >= (1 + _LEAST_SKIPPED) * batches * len(batch):
            _skip(run, [batch] * batches, events, advance)
            break
    while run.events < events and not run.stopped:
        replay(batch)


class _PeriodSearch:
    """Brent's search for a cycle: compares the heap with a mark that is moved ever less often."""

    def __init__(self, run: Run, longest: int) -> None:
        self._heap, self._model, self._longest = run.heap, run.setup.policy.model, longest
        self._mark: tuple[Any, list[np.ndarray]] | None = None
        self._steps = self._window = 0

    def step(self) -> int:
        """Look at the heap. Return how many looks ago it was in the same state, or else 0."""
        heap, own = self._heap, self._model.shortcuts().carried_state(self._heap)
        if own is None:
            return 0
        self._steps += 1
        brief = own, _checksum(heap)
        if (
            self._mark
            and brief == self._mark[0]
            and all(map(np.array_equal, _state(heap), self._mark[1]))
        ):
            return self._steps
        if self._steps >= self._window:
            self._mark, self._steps = (brief, _state(heap)), 0
            self._window = min(max(2 * self._window, 1), self._longest)
        return 0


def _checksum(heap: Heap) -> tuple[int, ...]:
    """Equal for equal states, and quick. It may wrap round."""
    size, owned = heap.size[: heap.blocks], heap.block_of[: heap.slots]
    offset = heap.address[owned] - heap.segment_address[heap.segment[owned]]
    free = size * (heap.state[: heap.blocks] == FREE)
    return heap.reserved, heap.capacity, int(free @ free), int(offset @ np.arange(len(owned)))


def _state(heap: Heap) -> list[np.ndarray]:
    """All that later placements depend on, with each block numbered by its place in the heap."""
    rows = heap.live_rows()
    number = np.zeros(heap.blocks, np.int64)
    number[rows] = np.arange(1, len(rows) + 1)
    bins, owned = heap.bin[rows].astype(np.int64) & ~LANDMARK, heap.block_of[: heap.slots]
    is_first = heap.left[rows] == NONE
    segments = heap.segment[rows[is_first]]
    return [
        *(heap.state[rows], heap.size[rows], is_first, bins),
        number[np.where(is_by_address(bins), NONE, heap.next[rows])],
        np.unique(heap.tie[rows], return_inverse=True)[1] if heap.own_ties else rows[:0],
        *(number[owned], heap.request[owned], heap.lane_flags[: heap.lanes].copy()),
        *(getattr(heap, name)[segments] for name in _SEGMENT_COLUMNS),
        *(_driver_state(heap, segments) if heap.addresses != RISING else ()),
    ]


def _driver_state(heap: Heap, segments: np.ndarray) -> list[np.ndarray]:
    """The order of the segments and gaps, and the ranges that they tile. A seed never recurs."""
    addresses, ranges = (
        np.append(
            getattr(heap, f"segment_{name}")[segments], getattr(heap, f"gap_{name}")[: heap.gaps]
        )
        for name in ("address", "range")
    )
    return [
        np.argsort(addresses),
        np.unique(ranges, return_inverse=True)[1],
        heap.gap_size[: heap.gaps].copy(),
        np.array(heap.segments_made * (heap.addresses > DRIVER)),
    ]


def _skip(run: Run, period: list[Chunk], events: int, advance: Callable[[int], None]) -> None:
    """Replay one period, and add the figures of as many more as lie within `events`."""
    heap, first = run.heap, run.events
    means = run.states[MEANS].copy() if MEANS in run.states else None
    before = {name: getattr(heap, name) for name in _TOTALS}
    is_drawn = heap.stride < events  # else the timeline's one point has the peaks already
    records = (piece.record for chunk in period for piece in run.feed(chunk, record=is_drawn))
    highs = [np.array([record[f"high_{name}"] for name in LEVELS]) for record in records if record]
    length, run.skipped_from = run.events - first, run.events
    times = (events - run.events) // length

    if before["failure_count"] < heap.failure_count < MAX_FAILURES:
        failed = heap.failures[before["failure_count"] : heap.failure_count]
        count = min(times * len(failed), MAX_FAILURES - heap.failure_count)
        lap, at = np.divmod(np.arange(count), len(failed))
        heap.failures[heap.failure_count :][:count] = failed[at] + (lap + 1) * length
    for name, value in before.items():
        setattr(heap, name, min(getattr(heap, name) + times * (getattr(heap, name) - value), LAST))
    if is_drawn:
        _draw(heap, np.hstack(highs), run.events, run.events + times * length)
    if means is not None:
        MEANS.repeat(run.states[MEANS], means, times)
    run.events += times * length
    advance((times + 1) * length)


def _draw(heap: Heap, highs: np.ndarray, start: int, stop: int) -> None:
    """Extend the timeline from event `start` to `stop`, given the highs of each of a period's."""
    stride, length, line = heap.stride, highs.shape[1], heap.timeline.reshape(-1, len(LEVELS))
    first, last = start // stride, stop // stride
    for point in (first, last):
        begin, end = max(point * stride, start), min((point + 1) * stride, stop)
        events = np.arange(min(end - begin, length)) + (begin - start) % length
        line[point] = np.maximum(line[point], highs[:, events % length].max(axis=1, initial=0))
    if stride >= length:
        line[first + 1 : last] = highs.max(axis=1)
    else:
        for doubling in range(stride.bit_length() - 1):  # until each is the high of a whole point
            highs = np.maximum(highs, np.roll(highs, -(1 << doubling), axis=1))
        line[first + 1 : last] = highs.T[(np.arange(first + 1, last) * stride - start) % length]
    heap.point, heap.point_end = last, (last + 1) * stride
