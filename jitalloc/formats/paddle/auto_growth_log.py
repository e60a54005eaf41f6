"""The log of Paddle's AutoGrowthBestFitAllocator.

The log states few settings. The others are the simplest values that explain its events.
"""

import math
from collections import defaultdict
from typing import Any

from jitalloc.files.source import Source
from jitalloc.formats.ledger import PoolLedger
from jitalloc.formats.paddle.glog import Messages, Requests
from jitalloc.traces.origin import agreed
from jitalloc.traces.trace import Trace

USUAL_ALIGNMENT = 256

_LOG = Messages(
    "auto_growth_best_fit_allocator.cc",
    {
        "made": "chunk_size_:{N}",
        "request": "Allocate {N} bytes, aligned to {N}, extra size {N}",
        "old request": "Allocate {N} bytes, aligned to {N}",
        "give back": "Free chunk with size {N}",
        "grow": "Not found and reallocate {N}({P})",
        "success": "Alloc {N} bytes, ptr = {P}",
        "free": "Free {N} bytes, ptr = {P}",
    },
)
matches = _LOG.is_in


def read(source: Source) -> Trace:
    reading = _Reading(source, free_idle_chunk=False)
    if reading.releases and not reading.kept_idle:
        reading = _Reading(source, free_idle_chunk=True)
    return reading.trace()


class _Reading:
    """One pass over the log. A release has no line: it shows as segments that are given back."""

    def __init__(self, source: Source, free_idle_chunk: bool) -> None:
        self._ledger = ledger = PoolLedger(source)
        self._requests = Requests(ledger)
        self._free_idle_chunk = free_idle_chunk
        self.releases = 0
        self.kept_idle = False
        """Whether a segment ever stayed idle after the free that emptied it."""
        self._chunk_sizes: list[int] = []
        self._padding = self._unit = self._most_rounding = 0
        self._growths: set[tuple[int, int]] = set()
        """Each rounded request that made a segment, and that segment's size."""
        self._needs: list[int] = []
        """The bytes that each request which gave segments back would otherwise have reserved."""
        self._idle: dict[int, list[int]] = {}
        """The idle segments of each size, while they are being given back."""
        self._held = 0
        self._last = ""
        self._devices: set[str] = set()
        for thread, kind, numbers in _LOG.messages(ledger, self._devices):
            if kind == "give back":
                self._give_back(thread, numbers[0])
            else:
                self.kept_idle |= self._last == "free" and bool(ledger.idle)
                self._follow(thread, kind, numbers)
            self._last = kind
        self._requests.finish(_LOG, len(self._chunk_sizes))

    def _follow(self, thread: str, kind: str, numbers: list[int]) -> None:
        ledger, requests = self._ledger, self._requests
        if kind == "made":
            self._chunk_sizes.append(numbers[0])
        elif kind.endswith("request"):
            size, rounded, self._padding = [*numbers, 0][:3]
            self._unit = math.gcd(self._unit, rounded)
            self._most_rounding = max(self._most_rounding, rounded - size - self._padding)
            requests.begin(thread, size, rounded)
            self._held = ledger.reserved
        elif kind == "grow" and thread in requests.open:
            self._growths.add((requests.open[thread].rounded, numbers[0]))
            if self._last == "give back":
                self._needs.append(self._held + numbers[0])
            ledger.get(numbers[1], numbers[0])
        elif kind == "success":
            requests.succeed(thread, numbers[1])
        elif kind == "free":
            requests.fail(thread)
            ledger.free(numbers[1])

    def _give_back(self, thread: str, size: int) -> None:
        ledger = self._ledger
        if self._last != "give back":
            self._idle = defaultdict(list)
            for base in reversed(ledger.idle):
                self._idle[ledger.segments[base]].append(base)
        in_request = thread in self._requests.open
        if not in_request and not self._free_idle_chunk and self._last != "give back":
            self.releases += 1
            ledger.release()
        if not self._idle[size]:
            ledger.saw_older_segment()
        else:
            ledger.give_back(self._idle[size].pop(), in_last_event=not in_request)

    def trace(self) -> Trace:
        ledger = self._ledger
        stated = self._chunk_sizes[:1]
        unit = math.gcd(self._unit, *stated) or USUAL_ALIGNMENT
        usual = unit % USUAL_ALIGNMENT == 0 and self._most_rounding < USUAL_ALIGNMENT
        alignment = USUAL_ALIGNMENT if usual else unit
        least = max(stated or [size for need, size in self._growths if size > need], default=0)
        settings: dict[str, Any] = {
            "alignment": alignment,
            "chunk_size": least if least > alignment else 0,
            "extra_padding_size": self._padding,
        }
        excess = {size - max(need, least) for need, size in self._growths}
        if excess == {alignment}:
            settings["use_aligned_allocator"] = True
        elif excess - {0}:
            ledger.missing = ledger.missing or "the settings of its small and large pools"
        if self._free_idle_chunk:
            settings["free_idle_chunk"] = True
        if self._requests.failed_beside_idle:
            settings["allow_free_idle_chunk"] = False
        unforced = any(need <= ledger.peak_reserved for need in self._needs)
        if unforced:
            settings["free_when_no_cache_hit"] = True
        refused = bool(ledger.failures or (self._needs and not unforced))
        recording = ledger.recording("paddle-auto-growth", settings, refused)
        return ledger.trace("paddle-auto-growth-log", agreed(self._devices), recording)
