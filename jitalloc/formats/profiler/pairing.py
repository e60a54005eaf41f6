"""Puts one device's memory events in order, and pairs each free with its allocation."""

from collections import Counter, defaultdict
from itertools import groupby, pairwise, starmap
from operator import attrgetter

from jitalloc.engine.ops import OP_ALLOC, OP_FREE
from jitalloc.formats.profiler.document import MemoryEvent

EMPTY = "dropped memory events of 0 bytes"
OVERWRITTEN = "blocks freed where their address was allocated again"
UNSEEN = "dropped frees whose allocation was not recorded"
_MAX_TIE = 64
_TIME = attrgetter("event.ts")


def in_order(memory: list[MemoryEvent]) -> tuple[list[MemoryEvent], int]:
    """The events by time, and how often a total is then not the one before plus the change.

    Events of the same instant keep their order, unless their totals call for another.
    """
    memory = sorted(memory, key=_TIME)
    if all(starmap(_follows, pairwise(memory))):
        return memory, 0
    ordered: list[MemoryEvent] = []
    for _, group in groupby(memory, key=_TIME):
        tied = list(group)
        ordered += _chained(ordered[-1], tied) if ordered and len(tied) <= _MAX_TIE else tied
    return ordered, sum(not _follows(*pair) for pair in pairwise(ordered))


def _follows(earlier: MemoryEvent, later: MemoryEvent) -> bool:
    if earlier.allocated is None or later.allocated is None:
        return True
    change = 0 if later.failed else later.change
    return earlier.allocated + change == later.allocated


def _chained(last: MemoryEvent, tied: list[MemoryEvent]) -> list[MemoryEvent]:
    chain, rest = [last], list(tied)
    while rest:
        row = next((row for row, each in enumerate(rest) if _follows(chain[-1], each)), None)
        if row is None:
            return tied
        chain.append(rest.pop(row))
    return chain[1:]


class Pairing:
    """The events that the memory events stand for. A block's id is the row that first shows it.

    Without addresses, a free goes to the latest live block of its size.
    """

    def __init__(self, memory: list[MemoryEvent]) -> None:
        self.events: list[tuple[int, int, int]] = []
        """The op, the id and the row of the memory event."""
        self.older: list[int] = []
        """The rows that free blocks from before the trace."""
        self.repairs: Counter[str] = Counter()
        at_address: dict[int, int | None] = {}
        of_size: dict[int, list[int]] = defaultdict(list)
        add = self.events.append
        for row, each in enumerate(memory):
            change, address = each.change, each.address
            if not change:
                self.repairs[EMPTY] += 1
            elif each.failed:
                add((OP_ALLOC, row, row))
            elif change > 0:
                if address is None:
                    of_size[change].append(row)
                else:
                    if (block := at_address.get(address)) is not None:
                        self.repairs[OVERWRITTEN] += 1
                        add((OP_FREE, block, row))
                    at_address[address] = row
                add((OP_ALLOC, row, row))
            else:
                if address is None:
                    block = of_size[-change].pop() if of_size[-change] else row
                else:
                    block, at_address[address] = at_address.get(address, row), None
                if block is None:
                    self.repairs[UNSEEN] += 1
                    continue
                if block == row:
                    self.older.append(row)
                add((OP_FREE, block, row))
