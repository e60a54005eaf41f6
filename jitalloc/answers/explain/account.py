"""Sorts every reserved byte of a moment into one of six parts, and finds who holds them."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from jitalloc.replay.moment import Moment
from jitalloc.traces.origin import Stack
from jitalloc.traces.stacks import source_line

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


class Source(NamedTuple):
    """A source line, and the live data that was allocated there."""

    requested: int
    blocks: int
    source: str


class Account:
    """For each block of a moment, its bytes in each part."""

    def __init__(self, moment: Moment) -> None:
        self.moment, blocks = moment, moment.blocks
        size, pending = blocks["size"], blocks["pending"]
        self.free = blocks["state"] == "free"
        self._used = ~self.free & (blocks["state"] != "hole")
        held = self._used & ~pending

        # Without a failed request to serve, the stream that holds the most is the one that counts.
        busiest = int(np.bincount(blocks["lane"], size * held, minlength=1).argmax())
        self.elsewhere = blocks["lane"] != (moment.lane if moment.failed else busiest)
        self.usable = self.free & ~self.elsewhere
        if moment.pool is not None:
            self.usable &= blocks["pool"] == moment.pool

        kept = size * self.free - blocks["releasable"]
        self.bytes = {
            "live": blocks["requested"] * held,
            "rounding": (size - blocks["requested"]) * held + blocks["beyond"],
            "stranded": kept * self.usable,
            "delayed": size * pending,
            "other_pool": kept * ~self.usable,
            "idle": blocks["releasable"],
        }

    @property
    def largest_free(self) -> int:
        """The largest free block, among those that a failed request could use if there is one."""
        free = self.usable if self.moment.failed else self.free
        return int(self.moment.blocks["size"][free].max(initial=0))

    def parts(self) -> dict[str, int]:
        """The bytes in each part. They add up to the reserved bytes."""
        return {name: int(sizes.sum()) for name, sizes in self.bytes.items()}

    def free_by_stream(self) -> dict[int, int]:
        """The free bytes that each stream's pools hold, largest first."""
        blocks, totals = self.moment.blocks, Counter[int]()
        streams = blocks["stream"][self.free]
        for stream, size in zip(streams.tolist(), blocks["size"][self.free].tolist(), strict=True):
            totals[stream] += size
        return dict(totals.most_common())

    def pins(self, stacks: tuple[Stack, ...]) -> list[Pin]:
        """The live blocks that pin the most. Two neighbours share a free block equally."""
        blocks, kept = self.moment.blocks, self.bytes["stranded"] + self.bytes["other_pool"]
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

    def holders(self, stacks: tuple[Stack, ...]) -> list[Source]:
        """Live data by source line, largest first; empty if the trace has no stacks."""
        live = self.bytes["live"] > 0
        numbers, which = np.unique(self.moment.blocks["stack"][live], return_inverse=True)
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
        return [Source(size, counts[source], source) for source, size in sizes.most_common(_SHOWN)]
