"""Lays a snapshot's starting state and entries out as the events of a trace."""

from typing import Any

import numpy as np

from jitalloc.engine.ops import OP_ALLOC, OP_FREE, OP_RELEASE
from jitalloc.formats.snapshot.lifetimes import Lifetimes
from jitalloc.formats.snapshot.segments import Rewound, pools_of_entries, segment_of
from jitalloc.formats.snapshot.tables import FREE_REQUESTED, OOM, Snapshot
from jitalloc.formats.steps import number_steps
from jitalloc.traces.origin import SYSTEM_CALL, UNKNOWN

_BEFORE = -1
"""The place of the starting state among the entries."""
_SAMPLE = 32
"""How many frees are compared with their allocations, to see if they have the same stacks."""


def _at(values: np.ndarray, index: np.ndarray, otherwise: Any) -> np.ndarray:
    """`values[index]`, with `otherwise` where the index is `UNKNOWN`."""
    return np.where(index == UNKNOWN, otherwise, values[index] if len(values) else 0)


class EventTable:
    """The columns of the trace, and where each entry falls among its events."""

    def __init__(
        self, snapshot: Snapshot, rewound: Rewound, lives: Lifetimes, releases: list[slice]
    ) -> None:
        entries, segments = snapshot.entries, snapshot.segments
        self._snapshot, self._rewound, self._releases = snapshot, rewound, releases
        pool = pools_of_entries(snapshot, rewound)
        block = np.arange(len(lives.allocated))
        known_by = np.where(lives.allocated == UNKNOWN, lives.freed, lives.allocated)
        segment = _at(snapshot.blocks.segment, lives.final, UNKNOWN)
        stream = _at(entries.stream, known_by, _at(segments["stream"], segment, 0))
        home_pool = _at(rewound.start["pool"], segment_of(rewound.start, lives.address), 0)
        freed = block[lives.freed != UNKNOWN]
        ooms = np.flatnonzero(entries.action == OOM)
        released = [
            (rewound.calls[rows.start], each)
            for rows in releases
            for each in [*sorted(set(rewound.pool[rows].tolist()) - {0}), 0]
        ]
        release_entry, release_pool = np.array(released, np.int64).reshape(-1, 2).T

        # Frees come first: an unrecorded one shares the entry of the allocation that reveals it.
        parts: list[dict[str, Any]] = [
            {"entry": lives.freed[freed], "op": OP_FREE, "id": freed, "stream": stream[freed]},
            {
                "entry": release_entry,
                "op": OP_RELEASE,
                "pool": release_pool,
                "stack": snapshot.stacks_of(release_entry),
            },
            {
                "entry": ooms,
                "op": OP_ALLOC,
                "id": len(block) + np.arange(len(ooms)),
                "size": entries.size[ooms],
                "stream": entries.stream[ooms],
                "pool": pool[ooms],
                "stack": snapshot.stacks_of(ooms),
            },
            {
                "entry": np.where(lives.allocated == UNKNOWN, _BEFORE, lives.allocated),
                "op": OP_ALLOC,
                "id": block,
                "size": lives.requested,
                "stream": stream,
                "pool": _at(pool, lives.allocated, home_pool),
                "stack": self._stacks_of_blocks(lives),
                "address": lives.address,
            },
        ]

        def joined(name: str, blank: int = 0) -> np.ndarray:
            return np.concatenate(
                [np.broadcast_to(part.get(name, blank), len(part["entry"])) for part in parts]
            )

        entry = joined("entry")
        order = np.argsort(entry, kind="stable")
        self._entry = entry[order]
        self._before = np.searchsorted(self._entry, np.arange(_BEFORE, len(entries.action) + 1))
        names = ("op", "id", "size", "stream", "pool", "stack")
        self.columns = {name: joined(name)[order] for name in names}
        self.columns["address"] = joined("address", UNKNOWN)[order]
        self.columns["time"] = _at(entries.time, self._entry, UNKNOWN)
        self.columns["step"] = self._steps()
        parts[-1]["free_requested"] = self._delays(lives)
        self.columns["free_requested"] = joined("free_requested", UNKNOWN)[order]

    def before(self, entries: np.ndarray) -> np.ndarray:
        """The number of events that come before each entry."""
        return self._before[entries - _BEFORE]

    def _steps(self) -> np.ndarray:
        time = np.maximum.accumulate(self.columns["time"])  # threads' clocks differ a little
        step, timed = np.full(len(time), UNKNOWN), time != UNKNOWN
        step[timed] = number_steps(self._snapshot.marks, time[timed])
        return step

    def _stacks_of_blocks(self, lives: Lifetimes) -> np.ndarray:
        snapshot, stack = self._snapshot, np.zeros(len(lives.allocated), np.int64)
        new = np.flatnonzero(lives.allocated != UNKNOWN)
        new = new[np.argsort(lives.allocated[new])]  # in the order in which they lie in memory
        stack[new] = snapshot.stacks_of(lives.allocated[new])
        old = lives.allocated == UNKNOWN
        kept = np.flatnonzero(old & (lives.final != UNKNOWN))
        stack[kept] = [snapshot.stacks.number(snapshot.blocks.frames[i]) for i in lives.final[kept]]

        # With context="alloc" a free carries the stack of its allocation, not one of its own.
        gone = np.flatnonzero(old & (lives.freed != UNKNOWN))
        paired = new[(lives.freed[new] != UNKNOWN) & (stack[new] != 0)][:_SAMPLE]
        if len(gone) and len(paired):
            pairs = zip(lives.freed[paired], stack[paired], strict=True)
            if all(snapshot.stacks_of(np.array([i]))[0] == own for i, own in pairs):
                stack[gone] = snapshot.stacks_of(lives.freed[gone])
        return stack

    def _delays(self, lives: Lifetimes) -> np.ndarray:
        """For each block whose free was delayed, the number of events before it was requested."""
        snapshot = self._snapshot
        old, unrequested = lives.allocated == UNKNOWN, lives.free_requested == UNKNOWN
        pending = _at(snapshot.blocks.pending, lives.final, False).astype(bool)
        asks = FREE_REQUESTED in snapshot.entries.action  # skip_actions can leave them all out
        from_start = old & unrequested & (pending | (lives.freed == 0) | (asks & (lives.freed > 0)))
        free_requested = self.before(np.where(from_start, 0, lives.free_requested))
        delayed = ~unrequested & (
            (lives.freed == UNKNOWN) | (self.before(lives.freed) > free_requested)
        )
        return np.select(
            [from_start | delayed, pending], [free_requested, len(self._entry)], UNKNOWN
        )

    def system_calls(self) -> np.ndarray:
        """Each call belongs to its release, or else to the allocation that follows it."""
        calls = self._rewound.calls
        allocs = np.flatnonzero(self.columns["op"] == OP_ALLOC)
        event = np.append(allocs, UNKNOWN)[np.searchsorted(allocs, self.before(calls))]
        for rows in self._releases:
            event[rows] = self.before(calls[rows.start] + 1) - 1
        table = np.zeros(len(calls), SYSTEM_CALL)
        table["event"], table["change"] = event, self._rewound.change
        table["address"] = self._snapshot.entries.address[calls]
        return table[event != UNKNOWN]
