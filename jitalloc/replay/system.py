"""A system that gives a reproduction the recorded addresses and refusals."""

import weakref
from collections import defaultdict

import numpy as np

from jitalloc.engine.heap import SEGMENT_ALIGNMENT, Heap
from jitalloc.engine.system import System
from jitalloc.traces.origin import Recording

UNRECORDED = 1 << 58
"""Where segments go that the recording does not have, so that they match no address in it."""


def reserved_levels(recording: Recording) -> np.ndarray:
    """The bytes reserved at the start, and after each of the system calls."""
    start = recording.start_segments["size"].sum()
    return np.cumsum(np.concatenate([[start], recording.system_calls["change"]]))


class RecordedSystem(System):
    """Gives each segment the address that it had. With `refuses`, also refuses where it did."""

    def __init__(self, heap: Heap, recording: Recording, refuses: bool) -> None:
        self._heap, self._next = weakref.proxy(heap), UNRECORDED
        calls, levels = recording.system_calls, reserved_levels(recording)[1:]
        self._got: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
        for (event, address, change), level in zip(calls.tolist(), levels.tolist(), strict=True):
            if change > 0:
                self._got[event].append((address, change, level))
        self._failed = set(recording.failures["event"].tolist() if refuses else ())
        self._retried = set(calls["event"][calls["change"] < 0].tolist() if refuses else ())
        self._retries_before: dict[int, int] = {}
        self.attach(heap)

    @property
    def _event(self) -> int:
        return self._heap.first_event + self._heap.event

    def map(self, segment: int, size: int) -> bool:
        event, heap = self._event, self._heap
        if any(level == heap.reserved + size for *_, level in self._got.get(event, ())):
            return True
        if event in self._retried and event not in self._failed:
            return heap.retries > self._retries_before.setdefault(event, heap.retries)
        return event not in self._failed

    def get(self, segment: int, size: int) -> tuple[int, int] | None:
        if not self.map(segment, size):
            return None
        calls = self._got.get(self._event, [])
        return self._place([address for address, got, _ in calls if got == size], size)

    def reserve(self, segment: int, size: int) -> tuple[int, int]:
        return self._place([address for address, *_ in self._got.get(self._event, [])], size)

    def _place(self, addresses: list[int], size: int) -> tuple[int, int]:
        if addresses:
            return addresses[-1], 0
        address, self._next = self._next, self._next + size + -size % SEGMENT_ALIGNMENT
        return address, 0
