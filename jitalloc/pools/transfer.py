"""The two ways to copy bytes to and from a swap file. A failure of the file is an `OSError`."""

import errno
import io
from collections.abc import Iterator

import numpy as np

from jitalloc.memory.mappings import HUGE_PAGE, Pages
from jitalloc.memory.scratch import write_all
from jitalloc.units import KiB

_STRIDE = 256 * KiB
"""How much is compared at a time."""


class Mapped(Pages):
    """Copies through the mapping, a huge page at a time, since mapped pages count as resident."""

    def read(self, offset: int, data: np.ndarray) -> None:
        for start, part in self._parts(offset, len(data)):
            data[start : start + len(part)] = part

    def write(self, offset: int, data: np.ndarray) -> None:
        for start, part in self._parts(offset, len(data), to_write=True):
            part[:] = data[start : start + len(part)]

    def unchanged(self, offset: int, data: np.ndarray) -> int:
        """How many of the data's first bytes equal the file's, to within a stride."""
        for start, part in self._parts(offset, len(data)):
            for at in range(0, len(part), _STRIDE):
                theirs = part[at : at + _STRIDE]
                if _differ(data[start + at :][: len(theirs)], theirs):
                    return start + at
        return len(data)

    def _parts(
        self, offset: int, size: int, to_write: bool = False
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Each part of a range, with its start in the range. Only one is in memory at a time."""
        memory, at, end = np.asarray(self.memory), offset, offset + size
        while at < end:
            length = min(end - at, HUGE_PAGE - at % HUGE_PAGE)
            try:
                self.fill(at, length, to_write=to_write)
                yield at - offset, memory[at : at + length]
            finally:
                self.release(at, length)
            at += length


class Calls:
    """Copies by read and write calls, for a system on which a mapping cannot report a fault."""

    def __init__(self, file: io.FileIO) -> None:
        self._file = file

    def read(self, offset: int, data: np.ndarray) -> None:
        self._file.seek(offset)
        rest = data.data
        while rest:
            if not (count := self._file.readinto(rest)):
                raise OSError(errno.EIO, "it has been cut short")
            rest = rest[count:]

    def write(self, offset: int, data: np.ndarray) -> None:
        self._file.seek(offset)
        write_all(self._file, data.data)

    def unchanged(self, offset: int, data: np.ndarray) -> int:
        theirs = np.empty(min(len(data), _STRIDE), np.uint8)
        for start in range(0, len(data), _STRIDE):
            ours = data[start : start + _STRIDE]
            self.read(offset + start, theirs[: len(ours)])
            if _differ(ours, theirs[: len(ours)]):
                return start
        return len(data)


def _differ(ours: np.ndarray, theirs: np.ndarray) -> bool:
    word = np.uint8 if len(ours) % 8 else np.uint64
    return bool((ours.view(word) != theirs.view(word)).any())
