"""The allocator's state after one event, with the story of each block in it."""

import re
from dataclasses import dataclass

import numpy as np

from jitalloc.engine.heap import Heap
from jitalloc.engine.ops import OP_ALLOC
from jitalloc.replay.run import Run, Setup, Slice
from jitalloc.traces.origin import UNKNOWN, Stack

_LIBRARY = re.compile(r"(site|dist)-packages|[/\\]lib[/\\]python[\d.]*[/\\]|[/\\]Lib[/\\]|^<frozen")
_PYTHON = re.compile(r"\.(py|ipynb)$|^<(ipython|stdin|string)")
_EVALUATE = "autograd::engine::evaluate_function: "
_OWNER = ("id", "stack", "free_requested")


@dataclass(frozen=True)
class Moment:
    heap: Heap
    rows: np.ndarray
    """The heap's row for each block below."""
    blocks: dict[str, np.ndarray]
    """The block table, by segment and offset. It also has each block's `pool` and `lane`, the
    `event`, `id` and `stack` of its allocation, and whether it is `pending` a delayed free."""
    request: int
    """What the event asked for; 0 if it is no allocation."""
    lane: int
    failed: bool


def moment_after(setup: Setup, event: int) -> Moment:
    """Replay up to and including an event. Memory follows the live blocks."""
    run = Run(setup)
    owners = np.zeros((1 + len(_OWNER), 0), np.int64)
    last = None
    for last in run.slices(until=event + 1):
        if owners.shape[1] < run.heap.slot_rows:
            owners = np.pad(owners, ((0, 0), (0, run.heap.slot_rows - owners.shape[1])))
        _note_owners(owners, last)

    heap, rows = run.heap, run.heap.live_rows()
    slots = np.flatnonzero(heap.block_of[: owners.shape[1]])
    by_row = np.zeros((len(owners), heap.blocks), np.int64)
    by_row[[0, -1]] = UNKNOWN
    by_row[:, heap.block_of[slots]] = owners[:, slots]
    born, ids, stack, let_go = by_row[:, rows]
    pool = heap.segment_pool[heap.segment[rows]].astype(np.int64)
    per_lane = heap.pools_per_lane
    blocks = heap.block_table() | {"event": born, "id": ids, "stack": stack, "pool": pool}
    blocks["lane"] = pool // per_lane if per_lane else np.zeros_like(pool)
    # A block let go just after this event was still held during it. The first events only spell
    # out a state, though, and a block that is pending in that state is let go after the last.
    recording = setup.trace.origin.recording
    now = max(event, len(recording.start_blocks) if recording else 0)
    blocks["pending"] = (let_go != UNKNOWN) & (let_go <= now)
    if last is None:
        return Moment(heap, rows, blocks, 0, 0, False)
    at = last.rows.stop - 1
    request = int(last.chunk.size[at])
    lane = run.lane_of(int(last.chunk.stream[at]), int(last.chunk["pool"][at])) if per_lane else 0
    return Moment(heap, rows, blocks, request, lane, request > 0 and event not in born)


def _note_owners(owners: np.ndarray, piece: Slice) -> None:
    chunk, rows = piece.chunk, piece.rows
    made = np.flatnonzero(chunk.op[rows] == OP_ALLOC)
    latest = np.full(owners.shape[1], -1)
    np.maximum.at(latest, chunk.links.slot[rows][made], made)
    slots = np.flatnonzero(latest >= 0)
    owners[0, slots] = piece.first + latest[slots]
    for row, name in enumerate(_OWNER, start=1):
        owners[row, slots] = chunk[name][rows][latest[slots]]


def fullest_event(setup: Setup) -> int:
    """Among the events after which the most is reserved, the first with the most allocated."""
    best = (-1, -1, 0)
    for piece in Run(setup).slices(record=True):
        reserved, allocated = piece.record["reserved"], piece.record["allocated"]
        at = int(np.where(reserved == reserved.max(), allocated, -1).argmax())
        best = max(best, (int(reserved[at]), int(allocated[at]), -(piece.first + at)))
    return -best[2]


def source_line(stack: Stack) -> str:
    """The innermost line of the user's own code; failing that, the best that the stack has."""
    python = [frame for frame in stack if _PYTHON.search(frame.filename)]
    own = [frame for frame in python if not _LIBRARY.search(frame.filename)]
    if stack and not any(frame.filename or "(" in frame.name for frame in stack):
        return _operator([frame.name for frame in stack])
    if not python and any("::" in frame.name for frame in stack):
        backward = any("autograd::Engine" in frame.name for frame in stack)
        return "(the backward pass, in C++)" if backward else "(C++ code)"
    for frame in (own or python or stack)[:1]:
        place = f"{frame.filename}:{frame.line}" if frame.line else frame.filename.strip("?")
        return f"{place} in {frame.name}" if place and frame.name else place or frame.name
    return ""


def _operator(names: list[str]) -> str:
    """A profiler's stack is operators: name the one that the program called, and its caller."""
    at = max((at for at, name in enumerate(names) if name.startswith("aten::")), default=0)
    callers = [name.removeprefix(_EVALUATE) for name in names[at + 1 : at + 2]]
    return " in ".join([names[at], *callers])
