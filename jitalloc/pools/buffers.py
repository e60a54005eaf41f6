"""The memory of resident elements, and its moves to and from the swap files."""

import contextlib
import weakref
from dataclasses import dataclass

import numpy as np

from jitalloc.errors import FileError
from jitalloc.pools.storage import give_back, new_bytes
from jitalloc.pools.swap_device import SwapDevice
from jitalloc.swap.element import Element


@dataclass(slots=True)
class _Buffer:
    memory: np.ndarray
    loan: "weakref.ref[np.ndarray] | None" = None
    """The array of which all the user's arrays are views; `None` if there never was one."""

    def lent(self) -> np.ndarray | None:
        return None if self.loan is None else self.loan()


class Buffers:
    """The schedule's mover for real memory.

    If the user still holds an array of an element that is swapped out, the memory is not reused.
    It stays with the element, outside the budget. The element's next swap in uses that memory
    again, and what the user writes to it reaches the file.
    """

    def __init__(self, alignment: int) -> None:
        self._alignment = alignment
        self.devices: dict[int, SwapDevice] = {}
        self.bytes_read = self.bytes_written = 0
        self.pinned: dict[Element, np.ndarray] = {}
        """The arrays of the running step, which need no wait for the background thread."""
        self._resident: dict[Element, _Buffer] = {}
        self._held: dict[Element, _Buffer] = {}
        self._spares: dict[int, list[np.ndarray]] = {}

    def lend(self, element: Element) -> np.ndarray:
        """The bytes of a resident element."""
        buffer = self._resident[element]
        if (array := buffer.lent()) is None:
            # NumPy's views refer to the last array before a base of another type: this one.
            array = np.frombuffer(buffer.memory.data, np.uint8)
            buffer.loan = weakref.ref(array)
        return array

    def swap_in(self, element: Element, stored: bool) -> None:
        if element in self._held:
            self._resident[element] = self._held.pop(element)
            return
        memory = self._take(element.length, zeroed=not stored)
        if stored:
            self.devices[element.pool]._read(element.offset, memory)
            self.bytes_read += element.length
        self._resident[element] = _Buffer(memory)

    def swap_out(self, element: Element, stored: bool) -> None:
        self.pinned.pop(element, None)
        buffer = self._resident[element]
        held = buffer.lent() is not None  # asked first: the user may write during the save
        self._save(element, buffer, stored)
        if held:
            self._held[element] = self._resident.pop(element)
        else:
            self.discard(element)

    def discard(self, element: Element) -> None:
        self.pinned.pop(element, None)
        buffer = self._resident.pop(element, None) or self._held.pop(element, None)
        if buffer and buffer.lent() is None:
            self._spares.setdefault(element.length, []).append(buffer.memory)

    def collect(self) -> None:
        """Save and free the swapped-out elements whose arrays the user no longer holds."""
        for element in [e for e, buffer in self._held.items() if buffer.lent() is None]:
            with contextlib.suppress(FileError):  # it stays in memory, and is tried again
                self._save(element, self._held[element], stored=True)
                del self._held[element]

    def free_spares(self) -> None:
        self._spares.clear()
        give_back()

    def _save(self, element: Element, buffer: _Buffer, stored: bool) -> None:
        if stored and buffer.loan is None:
            return
        if self.devices[element.pool]._write(element.offset, buffer.memory, compare=stored):
            self.bytes_written += element.length

    def _take(self, length: int, zeroed: bool) -> np.ndarray:
        """Reuse a spare of this length, to save page faults; else free as much and allocate."""
        if length in self._spares:
            memory = self._pop_spare(length)
            if zeroed:
                memory.fill(0)
            return memory
        freed = 0
        while self._spares and freed < length:
            freed += len(self._pop_spare(next(iter(self._spares))))
        return new_bytes(length, self._alignment)

    def _pop_spare(self, length: int) -> np.ndarray:
        memory = self._spares[length].pop()
        if not self._spares[length]:
            del self._spares[length]
        return memory
