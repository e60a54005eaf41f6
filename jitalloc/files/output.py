"""Writes files whole or not at all."""

import gzip
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from jitalloc.errors import ArgumentError, FileError, JitallocError


def path_of(path: str | os.PathLike[str]) -> str:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise ArgumentError(f"a file is written to a path, not {path!r}")
    return os.path.expanduser(path)


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A new file that replaces `path` when the block ends. After an exception it is deleted."""
    target = os.path.realpath(path_of(path))
    draft = os.path.join(os.path.dirname(target), f".jitalloc-{secrets.token_hex(8)}.part")
    try:
        if os.path.exists(target) and not os.path.isfile(target):
            raise FileError(f"cannot write {path}: it is not a regular file")
        if os.path.exists(target) and not os.access(target, os.W_OK):
            raise FileError(f"cannot write {path}: it is read-only")
        with open(draft, "xb") as file:
            with suppress(OSError):
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        if isinstance(error, JitallocError):
            raise
        raise FileError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            os.remove(draft)


@contextmanager
def compressed_by_name(path: str, file: IO[bytes]) -> Iterator[Any]:
    """What to write to: a gzip stream over `file` if `path` ends in `.gz`, or else `file`."""
    if path.lower().endswith(".gz"):
        with gzip.GzipFile("", "wb", 4, file, mtime=0) as packed:
            yield packed
    else:
        yield file
