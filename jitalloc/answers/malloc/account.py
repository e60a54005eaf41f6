"""Works out what malloc holds after one event, and what would change that."""

import itertools
from collections import Counter
from dataclasses import replace

import numpy as np

from jitalloc.answers.grouping import sums_by
from jitalloc.answers.malloc.holdings import (
    CACHED_CHUNK,
    OWN_CHUNK,
    ArenaRow,
    Blocker,
    Holdings,
    Threshold,
)
from jitalloc.engine.ops import OP_ALLOC
from jitalloc.policies.glibc.survey import MAPPED, Survey, survey
from jitalloc.policies.glibc.tunables import FIXED_IF_GIVEN
from jitalloc.replay.moment import Moment
from jitalloc.replay.run import Run, Setup
from jitalloc.traces.origin import Stack
from jitalloc.traces.stacks import blame
from jitalloc.traces.trace import Stream

_TRIM = {"op": ["release"], "id": [0], "size": [0]}


def holdings_at(setup: Setup, moment: Moment, most_blockers: int) -> Holdings:
    """It makes up to five more replays as far as the moment."""
    blocks, events = moment.blocks, moment.event + 1
    found, state, size = _survey(Run(setup).finish(events)), blocks["state"], blocks["size"]
    own_mappings = int(size[state == "huge"].sum())
    live = blocks["requested"] * (state == "used")
    parts = {
        "live": live,
        "headers": (size - live) * np.isin(state, ("used", "overhead")),
        "cached": size * (state == "cached"),
        "below": size * ((state == "free") & ~found.top),
        "tops": size * found.top,
    }

    def held_with(**settings: int) -> int:
        other = Setup(setup.trace, setup.policy.replace(**settings), None)
        return Run(other).finish(events).heap.reserved - own_mappings

    threshold, first_threshold = _threshold(setup, events, found), FIXED_IF_GIVEN["mmap_threshold"]
    then_trim = Stream(lambda: itertools.chain(setup.trace[:events], [_TRIM]))
    trimmed = Run(replace(setup, trace=then_trim)).finish()
    blockers = _blockers(blocks, found, parts["below"], setup.trace.origin.stacks)
    return Holdings(
        parts={name: int(sizes.sum()) for name, sizes in parts.items()},
        own_mappings=own_mappings,
        arenas=_arenas(found, size, live),
        blockers=blockers[:most_blockers],
        blocker_count=len(blockers),
        threshold=threshold,
        with_one_arena=held_with(arena_max=1) if found.threads[1:] else None,
        with_fixed_threshold=held_with(mmap_threshold=first_threshold) if threshold else None,
        trim_returns=max(moment.reserved - trimmed.heap.reserved, 0),
        trim_drops=int(_survey(trimmed).droppable.sum()),
    )


def _survey(run: Run) -> Survey:
    return survey(run.heap, run.heap.live_rows())


def _arenas(found: Survey, size: np.ndarray, live: np.ndarray) -> list[ArenaRow]:
    inside, count = found.arena != MAPPED, len(found.threads)
    totals = [
        sums_by(found.arena[inside], column[inside], count).tolist()
        for column in (size, live, size * found.top)
    ]
    rows = map(ArenaRow._make, zip(range(count), found.threads, *totals, strict=True))
    return sorted(rows, key=lambda row: -row.held)


def _blockers(
    blocks: dict[str, np.ndarray], found: Survey, below: np.ndarray, stacks: tuple[Stack, ...]
) -> list[Blocker]:
    """Each free chunk counts against the next block above it in its arena.

    The fence and the header between two heaps are skipped: they are freed with the later heap.
    """
    state = blocks["state"]
    ends_segment = np.append(blocks["segment"][1:] != blocks["segment"][:-1], True)[: len(state)]
    is_between_heaps = (state == "overhead") & (ends_segment | (blocks["offset"] == 0))
    order = np.argsort(found.arena, kind="stable")
    free, stops = np.flatnonzero(below[order]), ((state != "free") & ~is_between_heaps) | found.top
    above = np.flatnonzero(stops[order])
    rows, which = np.unique(order[above[np.searchsorted(above, free)]], return_inverse=True)
    frees, counts, sizes = Counter[str](), Counter[str](), Counter[str]()
    names = {stack: blame(stacks[stack]) for stack in np.unique(blocks["stack"][rows]).tolist()}
    columns = [blocks[name][rows].tolist() for name in ("state", "stack", "event", "size")]
    under = sums_by(which, below[order][free], len(rows)).tolist()
    for kind, stack, event, size, total in zip(*columns, under, strict=True):
        own = CACHED_CHUNK if kind == "cached" else OWN_CHUNK
        source = (names[stack] or f"event {event}") if kind == "used" else own
        frees[source] += total
        counts[source] += 1
        sizes[source] += size * (kind != "free")
    return [Blocker(n, counts[source], sizes[source], source) for source, n in frees.most_common()]


def _threshold(setup: Setup, events: int, found: Survey) -> Threshold | None:
    if found.moved_by is None:
        return None
    event = stack = 0
    for piece in Run(setup).slices(record=True, until=events):
        made = piece.chunk.op[piece.rows] == OP_ALLOC
        for at in np.flatnonzero(made & (piece.record["segment"] == found.moved_by))[-1:].tolist():
            event, stack = piece.first + at, int(piece.chunk["stack"][piece.rows][at])
    source = blame(setup.trace.origin.stacks[stack])
    return Threshold(found.mmap_threshold, found.trim_threshold, event, source)
