"""Works out which block each free means, in a log that gives a free's size but not its address."""

import bisect
import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jitalloc.formats.bfc.dump import ALIGNMENT


class LogLine(NamedTuple):
    """One line about one allocator."""

    kind: str
    """`Allocate`, `Deallocate`, or `InUse` for a chunk that a dump lists."""
    size: int
    address: int
    line: int


def freed_addresses(calls: Sequence[LogLine]) -> Iterator[tuple[int, int]]:
    """The line of each free, and the address of its block. A free that has none is left out.

    Of the live blocks of its size, a free takes the one whose bytes are handed out again soonest,
    and passes over those that are seen in use later. The newest wins a tie. Any choice gives the
    same live bytes after every event.
    """
    last_seen, reused = _bounds(calls)
    waiting: dict[int, list[tuple[int, int]]] = defaultdict(list)
    ready: dict[int, list[tuple[float, int]]] = defaultdict(list)
    for at, (kind, size, address, line) in enumerate(calls):
        if kind == "Allocate" and address:
            heapq.heappush(waiting[size], (last_seen[at], at))
        elif kind == "Deallocate":
            while waiting[size] and (waiting[size][0][0] < at or not ready[size]):
                _, block = heapq.heappop(waiting[size])
                heapq.heappush(ready[size], (reused.get(block, math.inf), -block))
            if ready[size]:
                yield line, calls[-heapq.heappop(ready[size])[1]].address


def _bounds(calls: Sequence[LogLine]) -> tuple[dict[int, int], dict[int, int]]:
    """For each block, the last call that shows it in use, and the first that takes its bytes.

    A new block starts a free chunk, so a block that ends where it starts is still in use.
    """
    last_seen: dict[int, int] = {}
    reused: dict[int, int] = {}
    intact: list[tuple[int, int, int]] = []  # the end, start and call of each, in address order
    for at, (kind, size, start, _) in enumerate(calls):
        if not start:
            continue
        first = past = bisect.bisect_left(intact, (start + 1,))
        if kind == "InUse":
            if first < len(intact) and intact[first][1] == start:
                last_seen[intact[first][2]] = at
            continue
        end = start + size + -size % ALIGNMENT
        while past < len(intact) and intact[past][1] < end:
            reused[intact[past][2]] = at
            past += 1
        if first and intact[first - 1][0] == start:
            last_seen[intact[first - 1][2]] = at
        intact[first:past], last_seen[at] = [(end, start, at)], at
    return last_seen, reused
