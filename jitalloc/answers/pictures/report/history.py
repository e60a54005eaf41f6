"""Where every block lay and when every segment was held, from which the page draws any moment."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jitalloc.answers.contents.blocks import Blocks
from jitalloc.engine.heap import FREE, HOLE, INVALID, NONE, Heap
from jitalloc.engine.ops import OP_ALLOC, OP_RELEASE
from jitalloc.engine.replay import NOWHERE
from jitalloc.policies.model import Model
from jitalloc.replay.altered import Cut
from jitalloc.replay.outcome import Outcome, replay
from jitalloc.replay.run import Run, Setup

_MOST_EVENTS = 400_000
_MOST_CHANGES = 10_000
"""The most events that change the segments. At each, the replay stops and the heap is read."""
_MOST_WORK, _SEGMENT_WORK = 500_000_000, 100
"""The limit on the cost of all that reading, and a segment's cost. A block costs 1."""
_SPOT_CHECKS = 100
"""The heap is also read at this many other events, to find blocks neither live nor free."""

_STRETCH = ("segment", "offset", "size", "beyond", "pool", "lane", "releasable", "page")
"""A segment, or one mapped part of an expandable one. `page` is 0 unless it is expandable."""
_ROW = np.dtype((np.void, 8 * len(_STRETCH)))
"""A stretch as one bytes object, which a set holds much more cheaply than a tuple."""


@dataclass(frozen=True)
class History:
    rows: np.ndarray
    """The rows of `Blocks` that got a block."""
    placed: dict[str, np.ndarray]
    """The `segment`, `offset` and `size` of each."""
    stretches: dict[str, np.ndarray]
    """The columns of `_STRETCH`, and the events at which each is `born` and has `died`."""
    lanes: list[list[str]]
    """The stream and private pool of each lane, as text: a script would round a large handle."""
    failures: dict[str, list[Any]]
    """The `lane` of each failed request, and the one `pool` that could serve it or None."""


def follow(outcome: Outcome, blocks: Blocks) -> History | None:
    """None past the limits here, or if the record does not show where all blocks lie."""
    if outcome.events > _MOST_EVENTS or outcome.failure_count > len(outcome.failures):
        return None
    if outcome.bytes_moved:  # the record has only the first place of each block
        return None
    if blocks.trace["alignment"].any():  # the record has the pointer, and not the block's start
        return None
    setup, trace = replace(outcome.setup, trace=blocks.trace), blocks.trace
    record = replay(setup, record=True).placements
    assert record is not None
    first = max(blocks.old - 1, 0) if setup.recorded else 0
    changes = np.diff(record["reserved"], prepend=0) != 0
    changes |= np.diff(np.maximum.accumulate(record["segment"]), prepend=NOWHERE) != 0
    changes |= (trace.op == OP_RELEASE) & ("pool" in trace.columns)  # it may end a private pool
    changes[:: len(changes) // _SPOT_CHECKS + 1] = True
    changes[:first], changes[[first, -1]] = False, True
    if not (watched := _watch(setup, changes)):
        return None

    run, stretches = watched
    heap, model = run.heap, setup.policy.model
    rows = np.flatnonzero(record["segment"][blocks.born] != NOWHERE)
    segment, offset, size = (
        record[name][blocks.born[rows]] for name in ("segment", "offset", "block")
    )
    failed = (trace[name][outcome.failures].tolist() for name in ("stream", "pool", "size"))
    requests = [
        (run.lane_of(stream, private) if heap.pools_per_lane else 0, request)
        for stream, private, request in zip(*failed, strict=True)
    ]
    lanes = np.column_stack([heap.lane_stream, heap.lane_pool])[: heap.lanes]
    return History(
        rows,
        {"segment": segment, "offset": offset - heap.header, "size": size},
        dict(zip((*_STRETCH, "born", "died"), stretches.T, strict=True)),
        lanes.astype(str).tolist(),
        {
            "lane": [lane for lane, _ in requests],
            "pool": [model.pools().serving(heap, *request) for request in requests],
        },
    )


def _watch(setup: Setup, changes: np.ndarray) -> tuple[Run, np.ndarray] | None:
    """Replay, and look at the heap after each event that the mask `changes` marks.

    Returns the finished run, and a row for each stretch.
    """
    stops = np.flatnonzero(changes)
    if len(stops) > _MOST_CHANGES:
        return None
    run = Run(replace(setup, trace=Cut(setup.trace, np.union1d(stops - 1, stops))))
    heap, missed = run.heap, np.zeros_like(changes)
    born: dict[bytes, int] = {}
    rows, calls, work = [], 0, 0
    for piece in run.slices():
        event, calls_before = run.events - 1, calls
        calls = heap.system_calls()
        if changes[event]:
            work += heap.blocks + _SEGMENT_WORK * heap.segments
            if work > _MOST_WORK or not _has_only_live_and_free(heap):
                return None
            held: set[Any] = set(_stretches(heap, setup.policy.model).view(_ROW).ravel().tolist())
            rows += [(*_numbers(gone), born.pop(gone), event) for gone in born.keys() - held]
            born |= dict.fromkeys(held - born.keys(), event)
        elif calls != calls_before and event > stops[0]:
            # An allocation unmapped as many bytes as it mapped, so the record did not show it.
            missed[piece.first : event + 1] = piece.chunk.op[piece.rows] == OP_ALLOC
    if missed.any():
        return _watch(setup, changes | missed)
    rows += [(*_numbers(kept), since, run.events) for kept, since in born.items()]
    return run, np.array(sorted(rows), np.int64).reshape(-1, len(_STRETCH) + 2)


def _numbers(row: bytes) -> tuple[int, ...]:
    return tuple(np.frombuffer(row, np.int64).tolist())


def _has_only_live_and_free(heap: Heap) -> bool:
    state = heap.state[: heap.blocks]
    taken = (state != FREE) & (state != HOLE) & (state != INVALID)
    return bool(heap.size[: heap.blocks][taken].sum() == heap.allocated)


def _stretches(heap: Heap, model: Model) -> np.ndarray:
    """What the heap holds now, as rows of `_STRETCH`."""
    segments = np.flatnonzero(heap.segment_first[: heap.segments] != NONE)
    size, pool = heap.segment_size[segments], heap.segment_pool[segments].astype(np.int64)
    none = np.zeros_like(pool)
    lane = pool // heap.pools_per_lane if heap.pools_per_lane else none
    releasable = (heap.lane_pool[lane] == 0) | (heap.lane_flags[lane] != 0)
    beyond, number = heap.segment_held[segments] - size, heap.segment_number[segments]
    table = np.array([number, none, size, beyond, pool, lane, releasable, none], np.int64).T
    expandable = heap.segment_expandable[segments] != 0
    found = [table[~expandable]]
    holes = np.flatnonzero(heap.state[: heap.blocks] == HOLE)
    for segment, row in zip(segments[expandable], table[expandable].tolist(), strict=True):
        own = holes[heap.segment[holes] == segment]
        own = own[np.argsort(heap.address[own])]
        offsets = heap.address[own] - heap.segment_address[segment]
        paging = model.pools().paging(heap, row[_STRETCH.index("pool")])
        starts = np.append(0, offsets + heap.size[own])
        sizes = np.append(offsets, heap.segment_size[segment]) - starts
        parts = {"offset": starts, "size": sizes, "beyond": 0, "page": paging.page if paging else 0}
        columns = dict(zip(_STRETCH, row, strict=True)) | parts
        found.append(np.column_stack(np.broadcast_arrays(*columns.values()))[sizes > 0])
    return np.ascontiguousarray(np.concatenate(found))
