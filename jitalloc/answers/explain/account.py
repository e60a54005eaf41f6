"""Sorts every reserved byte of a moment into one of six parts, and finds who holds them."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from jitalloc.policies.model import Model
from jitalloc.replay.moment import Moment, source_line
from jitalloc.traces.origin import Stack

PARTS = {
    "live": "live data",
    "rounding": "rounding and headers",
    "stranded": "free, but stranded between live blocks",
    "delayed": "waiting on a delayed free",
    "other_pool": "cached in another pool or stream",
    "idle": "idle, and could be given back",
}
_SHOWN = 10


class Pin(NamedTuple):
    """A live block, and the free bytes beside it that it keeps from going back to the system."""

    pinned: int
    size: int
    id: int
    event: int
    source: str


class Holder(NamedTuple):
    """A source line, and the live data that was allocated there."""

    requested: int
    blocks: int
    source: str


class Account:
    """For each block of a moment, its bytes in each part."""

    def __init__(self, moment: Moment, model: Model) -> None:
        heap, blocks = moment.heap, moment.blocks
        self._moment, size, pending = moment, blocks["size"], blocks["pending"]
        self.free = blocks["state"] == "free"
        self._used = ~self.free & (blocks["state"] != "hole")
        held = self._used & ~pending

        # Without a failed request to serve, the stream that holds the most is the one that counts.
        busiest = int(np.bincount(blocks["lane"], size * held, minlength=1).argmax())
        self.elsewhere = blocks["lane"] != (moment.lane if moment.failed else busiest)
        pool = model.pool_for(heap, moment.lane, moment.request) if moment.failed else None
        self.usable = self.free & ~self.elsewhere & (pool is None or blocks["pool"] == pool)

        ordinary = (heap.segment_first != 0) & (heap.segment_expandable == 0)
        self.beyond = (heap.segment_held - heap.segment_size) * ordinary
        """For each row of the segment table, the bytes held beyond its blocks: rounding too."""

        idle = self._releasable(model)
        kept = size * self.free - idle
        self.bytes = {
            "live": blocks["requested"] * held,
            "rounding": (size - blocks["requested"]) * held,
            "stranded": kept * self.usable,
            "delayed": size * pending,
            "other_pool": kept * ~self.usable,
            "idle": idle,
        }

    def _releasable(self, model: Model) -> np.ndarray:
        """Whole free segments, and the whole pages in free blocks of expandable ones."""
        heap, rows, blocks = self._moment.heap, self._moment.rows, self._moment.blocks
        idle = blocks["size"] * (self.free & (heap.left[rows] | heap.right[rows] == 0))
        paged = self.free & heap.segment_expandable[heap.segment[rows]].astype(bool)
        pagings = (model.paging(heap, pool) for pool in blocks["pool"][paged].tolist())
        page = np.array([paging.page for paging in pagings if paging], np.int64)
        start = blocks["offset"][paged]
        pages = (start + blocks["size"][paged]) // page + start // -page
        idle[paged] = np.maximum(pages, 0) * page
        lane = blocks["lane"]  # a release leaves a private pool alone while it is in use
        return idle * ((heap.lane_pool[lane] == 0) | (heap.lane_flags[lane] != 0))

    def parts(self) -> dict[str, int]:
        """The bytes in each part. They add up to the reserved bytes."""
        parts = {name: int(sizes.sum()) for name, sizes in self.bytes.items()}
        parts["rounding"] += int(self.beyond.sum())
        return parts

    def free_by_stream(self) -> dict[int, int]:
        """The free bytes that each stream's pools hold, largest first."""
        blocks, totals = self._moment.blocks, Counter[int]()
        streams = self._moment.heap.lane_stream[blocks["lane"][self.free]]
        for stream, size in zip(streams.tolist(), blocks["size"][self.free].tolist(), strict=True):
            totals[stream] += size
        return dict(totals.most_common())

    def pins(self, stacks: tuple[Stack, ...]) -> list[Pin]:
        """A free block is laid to its live neighbours, in equal shares."""
        blocks, kept = self._moment.blocks, self.bytes["stranded"] + self.bytes["other_pool"]
        adjacent = blocks["segment"][1:] == blocks["segment"][:-1]
        on_left = np.concatenate([[False], adjacent & self._used[:-1]])[: len(kept)]
        on_right = np.concatenate([adjacent & self._used[1:], [False]])[: len(kept)]
        to_left = kept * on_left // (1 + on_right)
        pinned = np.roll(to_left, -1) + np.roll((kept - to_left) * on_right, 1)
        top = np.argsort(-pinned, kind="stable")[:_SHOWN]
        columns = [pinned, *(blocks[name] for name in ("size", "id", "event", "stack"))]
        return [
            Pin(free, size, id, event, source_line(stacks[stack]))
            for free, size, id, event, stack in np.column_stack([c[top] for c in columns]).tolist()
            if free
        ]

    def holders(self, stacks: tuple[Stack, ...]) -> list[Holder]:
        """Live data by source line, largest first; empty if the trace has no stacks."""
        live = self.bytes["live"] > 0
        numbers, which = np.unique(self._moment.blocks["stack"][live], return_inverse=True)
        totals = np.zeros(len(numbers), np.int64)
        np.add.at(totals, which, self.bytes["live"][live])
        sizes, counts = Counter[str](), Counter[str]()
        for number, total, count in zip(
            numbers, totals.tolist(), np.bincount(which).tolist(), strict=True
        ):
            source = source_line(stacks[number])
            sizes[source] += total
            counts[source] += count
        if not any(sizes):
            return []
        return [Holder(size, counts[source], source) for source, size in sizes.most_common(_SHOWN)]
