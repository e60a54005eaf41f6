"""A system that gives a reproduction the recorded addresses and refusals."""

import weakref

import numpy as np

from jitalloc.engine.heap import SEGMENT_ALIGNMENT, Heap
from jitalloc.engine.system import System
from jitalloc.traces.origin import Recording

UNRECORDED = 1 << 58
"""Where segments go that the recording does not have, so that they match no address in it."""
_COLUMNS = ("event", "address", "change")


def reserved_levels(recording: Recording) -> np.ndarray:
    """The bytes reserved at the start, and after each of the system calls."""
    start = recording.start_segments["size"].sum()
    return np.cumsum(np.concatenate([[start], recording.system_calls["change"]]))


class RecordedSystem(System):
    """Gives each segment the address that it had. With `refuses`, also refuses where it did."""

    def __init__(self, heap: Heap, recording: Recording, refuses: bool) -> None:
        self._heap, self._next = weakref.proxy(heap), UNRECORDED
        calls, levels = recording.system_calls, reserved_levels(recording)[1:]
        gets = calls["change"] > 0
        event, address, change = (calls[name][gets].tolist() for name in _COLUMNS)
        self._latest = dict(zip(event, address, strict=True))
        self._addresses = dict(zip(zip(event, change, strict=True), address, strict=True))
        self._levels = set(zip(event, levels[gets].tolist(), strict=True))
        self._failed = set(recording.failures["event"].tolist() if refuses else ())
        self._retried = set(calls["event"][calls["change"] < 0].tolist() if refuses else ())
        self._retries_before: dict[int, int] = {}
        self.attach(heap)

    def map(self, segment: int, size: int) -> bool:
        return self._grants(self._event(), size)

    def get(self, segment: int, size: int) -> tuple[int, int] | None:
        event = self._event()
        if not self._grants(event, size):
            return None
        return self._place(self._addresses.get((event, size)), size)

    def reserve(self, segment: int, size: int) -> tuple[int, int]:
        return self._place(self._latest.get(self._event()), size)

    def _event(self) -> int:
        return self._heap.first_event + self._heap.event

    def _grants(self, event: int, size: int) -> bool:
        heap = self._heap
        if event not in self._failed and event not in self._retried:
            return True
        if (event, heap.reserved + size) in self._levels:
            return True
        if event in self._failed:
            return False
        return heap.retries > self._retries_before.setdefault(event, heap.retries)

    def _place(self, address: int | None, size: int) -> tuple[int, int]:
        if address is None:
            address, self._next = self._next, self._next + size + -size % SEGMENT_ALIGNMENT
        return address, 0
