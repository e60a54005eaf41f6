"""The dump that TensorFlow's and XLA's BFC allocator prints when it runs out of memory."""

import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from jitalloc.formats.ledger import BROKEN_LINES, COUNT, PoolLedger, pointer
from jitalloc.traces.origin import SEGMENT, SYSTEM_CALL, Recording
from jitalloc.units import MAX_SIZE

ALIGNMENT = 256

UNLISTED = "dropped bytes of regions that the dump does not list"
REPEATED = "dropped repeats of a chunk's line"

_SHOWN = r"(\d{1,20}(?:\.\d{1,6})?) ?(?:([KMGTPE])iB|B)?"
_LINES = {
    "chunk": rf"(InUse|Chunk|Free)\s+at (?:0x)?([0-9a-fA-F]{{1,16}})(?: next \d+)? of size {COUNT}",
    "region": rf"Next region of size {COUNT}",
    "request": rf"an out of memory trying to allocate {_SHOWN}(?: \(rounded to {COUNT}\))?",
    "in use": rf"Sum Total of in-use chunks: {_SHOWN}",
    "limit": rf"(?:memory_limit_:|pool limit|(?<![\w.])Limit:)\s+{_SHOWN}",
    "growth": r"\(growth (enabled|disabled)",
    "partitioned": r"Spatial partitioning summary|tag central_gap",
}
_ANY = re.compile("|".join(f"({pattern})" for pattern in _LINES.values()))
_EACH = {kind: re.compile(pattern) for kind, pattern in _LINES.items()}


class Shown(NamedTuple):
    """A size that was printed, perhaps rounded, and how far from it the true one may lie."""

    size: int
    error: int

    def allows(self, size: int) -> bool:
        return abs(size - self.size) <= self.error


def _shown(number: str, prefix: str | None) -> Shown:
    whole, _, decimals = number.partition(".")
    unit, scale = 1024 ** ("KMGTPE".index(prefix) + 1) if prefix else 1, 10 ** len(decimals)
    return Shown(int(whole + decimals) * unit // scale, unit // scale if prefix else 0)


class DumpedBlock(NamedTuple):
    size: int
    in_use: bool
    line: int
    starts_region: bool


@dataclass
class Dump:
    """One dump, which takes the lines of a log as they come."""

    request: Shown | None = None
    blocks: dict[int, DumpedBlock] = field(default_factory=dict)
    regions: list[int] = field(default_factory=list)
    in_use: Shown | None = None
    limit: Shown | None = None
    growth: bool | None = None
    partitioned: bool = False
    repeats: int = 0
    broken: int = 0
    _new_region: bool = False

    def take(self, number: int, line: str) -> None:
        for kind, pattern in _EACH.items() if _ANY.search(line) else ():
            if match := pattern.search(line):
                self._add(kind, match, number)

    def _add(self, kind: str, match: re.Match[str], number: int) -> None:
        if kind == "chunk":
            address, size = pointer(match[2]), int(match[3])
            if address in self.blocks:
                self.repeats += 1
            elif not size or size % ALIGNMENT or address + size >= 2**63:
                self.broken += 1
            else:
                self.blocks[address] = DumpedBlock(
                    size, match[1] != "Free", number, self._new_region
                )
                self._new_region = False
        elif kind == "region":
            if not (self._new_region and self.regions[-1] == int(match[1])):
                self.regions.append(int(match[1]))
            self._new_region = True
        elif kind == "request":
            self.request = Shown(int(match[3]), 0) if match[3] else _shown(match[1], match[2])
        elif kind == "in use":
            self.in_use = _shown(match[1], match[2])
        elif kind == "limit":
            limit = _shown(match[1], match[2])
            if 0 < limit.size <= MAX_SIZE and (not self.limit or limit.error < self.limit.error):
                self.limit = limit
        elif kind == "partitioned":
            self.partitioned = True
        else:
            self.growth = match[1] == "enabled"

    def replay(self, ledger: PoolLedger) -> None:
        """Enter the listed regions, their chunks in use and the failed request in a new ledger."""
        blocks = sorted(self.blocks.items())
        segments: list[list[int]] = []
        end = -(2**63) - 1
        for address, block in blocks:
            ledger.line = block.line
            if address < end:
                raise ledger.source.error("this chunk overlaps the one before it", block.line)
            if address > end or block.starts_region:
                segments.append([address, 0])
            segments[-1][1] = ledger.checked(segments[-1][1] + block.size)
            end = address + block.size
        for base, size in segments:
            ledger.get(base, size)
        for address, block in blocks:
            if block.in_use:
                ledger.alloc(address, block.size)

        ledger.notes.append(
            "This is one state with no history. Its sizes are those of chunks, which can be up to "
            "twice what was requested."
        )
        unlisted = max(0, sum(self.regions) - ledger.reserved)
        ledger.repairs.update({UNLISTED: unlisted, REPEATED: self.repeats})
        ledger.repairs[BROKEN_LINES] += self.broken
        if unlisted or not (self.in_use and self.in_use.allows(ledger.requested)):
            ledger.missing = "the rest of the dump, which is cut short"
            ledger.notes.append("The dump is cut short, so more memory was in use than it lists.")
        if self.request is None:
            ledger.notes.append("The line with the request that failed is missing.")
        else:
            if self.request.error:
                ledger.notes.append("The size of the failed request is rounded, as it was printed.")
            ledger.fail(self.request.size)

    def as_start(self, recording: Recording) -> Recording:
        """The recording of `replay`, with its segments and blocks as the starting state."""
        segments = np.zeros(len(recording.system_calls), SEGMENT)
        segments["address"] = recording.system_calls["address"]
        segments["size"] = recording.system_calls["change"]
        sizes = [block.size for _, block in sorted(self.blocks.items()) if block.in_use]
        return replace(
            recording,
            start_segments=segments,
            start_blocks=np.array(sizes, np.int64),
            system_calls=np.empty(0, SYSTEM_CALL),
        )
