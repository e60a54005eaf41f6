"""Files that stand in for memory: private, reserved in full, and gone when the process ends."""

import contextlib
import errno
import io
import itertools
import os
import shutil
from pathlib import Path
from typing import Any

from jitalloc.errors import ArgumentError, FileError
from jitalloc.units import MiB, format_size

Folder = str | os.PathLike[str] | None

_ZEROS_PER_WRITE = 2 * MiB
_SERIAL = itertools.count()
_DELETE_ON_CLOSE = getattr(os, "O_TEMPORARY", 0)  # Windows cannot unlink an open file
_FLAGS = os.O_RDWR | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0) | _DELETE_ON_CLOSE


def read_folder(folder: Any, what: str = "swap_path") -> str:
    """The path as text; empty for the current folder."""
    is_path = isinstance(folder, str | bytes | os.PathLike | None)
    if not is_path or "\0" in os.fsdecode(folder or ""):
        raise ArgumentError(f"{what} must be the path of a folder, not {folder!r}")
    return os.path.expanduser(os.fsdecode(folder or ""))


def failure(action: str, cause: OSError) -> FileError:
    error = FileError(f"cannot {action}: {cause.strerror or cause}")
    error.errno = cause.errno
    return error


def create(folder: Path, name: str, size: int) -> tuple[io.FileIO, Path]:
    """An open file of zeros with its disk space reserved, and the path that it had.

    Only its owner may read it, and it has already left the folder. Raises `OSError`.
    """
    while True:
        path = folder / f"{name}-{os.getpid()}-{next(_SERIAL)}.swap"
        with contextlib.suppress(FileExistsError):
            file = io.FileIO(os.open(path, _FLAGS, 0o600), "r+")
            break
    try:
        if not _DELETE_ON_CLOSE:
            path.unlink(missing_ok=True)
        _reserve(file, size, folder)
    except BaseException:
        file.close()
        raise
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
    zeros = memoryview(bytes(min(size, _ZEROS_PER_WRITE)))
    for offset in range(0, size, len(zeros)):
        write_all(file, zeros[: size - offset])


def write_all(file: io.FileIO, rest: memoryview) -> None:
    while rest:
        rest = rest[file.write(rest) :]
