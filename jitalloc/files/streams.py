"""Streams of bytes over a part of a file, and over an iterator."""

import io
import os
from collections.abc import Iterator
from typing import IO, Any

from jitalloc.errors import FileError
from jitalloc.units import MiB


def read_all(stream: IO[bytes]) -> bytes:
    """Everything in a stream, without holding it twice."""
    buffer = io.BytesIO()
    while data := stream.read(MiB):
        buffer.write(data)
    return buffer.getvalue()


class FilePart(io.RawIOBase):
    """A part of a file, with a position of its own. Closing it leaves the file open."""

    def __init__(self, file: Any, name: str, start: int, size: int) -> None:
        self._name = name
        self._file, self._start, self._size, self._at = file, start, size, 0
        self.consumed = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(0, (0, self._at, self._size)[whence] + offset)
        return self._at

    def readinto(self, buffer: Any) -> int:
        try:
            self._file.seek(self._start + self._at)
            count = self._file.readinto(buffer)
        except OSError as error:
            raise FileError(f"cannot read {self._name}: {error.strerror or error}") from None
        self._at += count
        self.consumed += count
        return count


class IteratorStream(io.RawIOBase):
    """The stream of the bytes that an iterator yields."""

    def __init__(self, parts: Iterator[bytes]) -> None:
        self._parts, self._part = parts, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._part = self._part or memoryview(next(self._parts, b""))
        count = min(len(buffer), len(self._part))
        buffer[:count], self._part = self._part[:count], self._part[count:]
        return count
