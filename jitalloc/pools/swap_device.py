"""The swap file."""

import contextlib
import errno
import io
import itertools
import os
import re
import shutil
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jitalloc.errors import ArgumentError, BoundsError, FileError, StateError
from jitalloc.pools.arguments import Folder, positive_size, read_folder, read_name
from jitalloc.pools.storage import new_bytes
from jitalloc.units import KiB, MiB, Size, format_size, parse_size

WINDOW = 2 * MiB
"""How much of the file is mapped at a time, since mapped pages count as resident."""

STRIDE = 256 * KiB
"""How much is compared at a time."""

PROBE = 4 * KiB
"""How much is read first. Most changes show there, and then nothing need be mapped."""

_SERIAL = itertools.count()
_DELETE_ON_CLOSE = getattr(os, "O_TEMPORARY", 0)  # Windows cannot unlink an open file
_FLAGS = os.O_RDWR | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0) | _DELETE_ON_CLOSE


class SwapDevice:
    """A private file in `swap_path`, from which ranges of bytes are taken and put back.

    The file leaves its folder as soon as it is open, so that none outlives the process, however
    that ends. A failure of the file is a `FileError`, and a forked child is refused its use.
    """

    def __init__(self, name: str = "swap", swap_path: Folder = "") -> None:
        self._name = re.sub(r"[^\w.-]", "_", read_name(name, "a swap device"))[:48]
        self._folder = read_folder(swap_path)
        self._file: io.FileIO | None = None
        self._buffers: dict[int, tuple[np.ndarray, int, bool]] = {}
        self.path: Path | None = None
        """The name under which the file was created; `None` while there is no file."""
        self.size = 0
        self.bytes_read = 0
        self.bytes_written = 0
        """The bytes written to the file. The unchanged start of a large buffer is not written."""

    def start(self, size: Size) -> None:
        """Create a file of that many zero bytes, with its disk space reserved.

        Raises `FileError` if the folder cannot hold it, and `StateError` if already started.
        """
        size = positive_size(size, "the size of a swap file")
        if self._file:
            raise StateError(f"the swap file {self.path} is already started")
        try:
            folder = Path(self._folder).absolute()
            file, path = _create(folder, self._name)
            try:
                _reserve(file, size, folder)
            except BaseException:
                file.close()
                raise
        except OSError as error:
            place = self._folder or "the current folder"
            raise _failure(f"make a swap file of {format_size(size)} in {place}", error) from error
        self._close = weakref.finalize(self, file.close)
        self._close.atexit = False  # the user's own exit handlers may still swap
        self._lock, self._pid = threading.Lock(), os.getpid()
        self._file, self.path, self.size = file, path, size

    def get_buffer(self, offset: Size, size: Size, *, read: bool = True) -> np.ndarray:
        """A copy of those bytes as a `uint8` array, or zeros with `read=False`.

        Raises `BoundsError` for bytes outside the file, and `StateError` before `start`.
        """
        self._open()
        offset, size = parse_size(offset, "offset"), positive_size(size, "size")
        if offset + size > self.size:
            raise BoundsError(
                f"the bytes [{offset}, {offset + size}) lie outside a swap file of {self.size}"
            )
        buffer = new_bytes(size)
        if read:
            self._read(offset, buffer)
        self._buffers[id(buffer)] = buffer, offset, read
        return buffer

    def put_buffer(self, buffer: np.ndarray, *, write: bool = True) -> None:
        """Take a buffer back, and write it unless it is unchanged.

        Its memory is freed with its last view. After a failure it can be put again.
        """
        self._open()
        if id(buffer) not in self._buffers:
            raise ArgumentError("the buffer is not from this swap device, or was put back before")
        _, offset, was_read = self._buffers[id(buffer)]
        if write:
            self._write(offset, buffer.reshape(-1).view(np.uint8), compare=was_read)
        del self._buffers[id(buffer)]

    def finish(self) -> None:
        """Remove the file, if there is one. The device can be started again."""
        if self._file:
            with self._lock if self._pid == os.getpid() else contextlib.nullcontext():
                self._file, self.path, self.size = None, None, 0
                self._buffers.clear()
                self._close()

    def _open(self) -> io.FileIO:
        if not self._file:
            raise StateError("the swap device is not started: call start(size) first")
        refuse_child(self._pid)
        return self._file

    @contextlib.contextmanager
    def _at(self, offset: int, verb: str) -> Iterator[io.FileIO]:
        file = self._open()
        with self._lock:
            try:
                file.seek(offset)
                yield file
            except OSError as error:
                raise _failure(f"{verb} the swap file {self.path}", error) from error

    # `_read` and `_write` also serve `Buffers`; the underscore keeps them out of the public API.
    # Data moves by system calls, which report a full or failing disk. A mapping would raise SIGBUS.

    def _read(self, offset: int, data: np.ndarray) -> None:
        with self._at(offset, "read") as file:
            rest = data.data
            while rest:
                if not (count := file.readinto(rest)):
                    raise OSError(errno.EIO, "it has been cut short")
                rest = rest[count:]
            self.bytes_read += len(data)

    def _write(self, offset: int, data: np.ndarray, compare: bool) -> bool:
        """Write the data, with `compare` from its first change on. Returns whether it wrote."""
        with self._at(offset, "write") as file:
            unchanged = _unchanged(file, offset, data) if compare else 0
            file.seek(offset + unchanged)
            _write_all(file, data[unchanged:].data)
            self.bytes_written += len(data) - unchanged
        return unchanged < len(data)


def refuse_child(pid: int) -> None:
    """Raise `StateError` outside process `pid`: a forked child shares the file, not the memory."""
    if pid != os.getpid():
        raise StateError(
            f"the swap file belongs to process {pid}: a forked process needs a pool of its own"
        )


def _create(folder: Path, name: str) -> tuple[io.FileIO, Path]:
    while True:
        path = folder / f"{name}-{os.getpid()}-{next(_SERIAL)}.swap"
        with contextlib.suppress(FileExistsError):
            file = io.FileIO(os.open(path, _FLAGS, 0o600), "r+")
            if not _DELETE_ON_CLOSE:
                path.unlink(missing_ok=True)
            return file, path


def _reserve(file: io.FileIO, size: int, folder: Path) -> None:
    disk = shutil.disk_usage(folder)
    if disk.total and size > disk.free:  # to try would fill the disk for everyone
        raise OSError(errno.ENOSPC, f"only {format_size(disk.free)} is free on its disk")
    if hasattr(os, "posix_fallocate"):
        try:
            return os.posix_fallocate(file.fileno(), 0, size)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP, errno.ENOSYS):
                raise
    zeros = memoryview(bytes(min(size, WINDOW)))
    for offset in range(0, size, WINDOW):
        _write_all(file, zeros[: size - offset])


def _write_all(file: io.FileIO, rest: memoryview) -> None:
    while rest:
        rest = rest[file.write(rest) :]


def _unchanged(file: io.FileIO, offset: int, data: np.ndarray) -> int:
    """How many of the data's first bytes equal those in the file, rounded down to a stride."""
    file.seek(offset)
    if file.read(min(PROBE, len(data))) != data[:PROBE].tobytes():
        return 0
    done = 0 if len(data) > PROBE else len(data)
    while done < len(data):
        ours = data[done : done + WINDOW - (offset + done) % WINDOW]
        try:
            theirs = np.asarray(np.memmap(file, np.uint8, "r", offset + done, ours.shape))
        except (OSError, ValueError):  # it cannot be mapped, and writing is always right
            return done
        for start in range(0, len(ours), STRIDE):
            if _differ(ours[start : start + STRIDE], theirs[start : start + STRIDE]):
                return done + start
        done += len(ours)
    return done


def _differ(ours: np.ndarray, theirs: np.ndarray) -> bool:
    word = np.uint8 if len(ours) % 8 else np.uint64
    return bool((ours.view(word) != theirs.view(word)).any())


def _failure(action: str, cause: OSError) -> FileError:
    error = FileError(f"cannot {action}: {cause.strerror or cause}")
    error.errno = cause.errno
    return error
