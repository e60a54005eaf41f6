"""Drafts: files that are being written, and that are removed if their writer is killed.

On Linux a draft has no name until it is complete. Elsewhere, and on file systems that cannot do
that, it is a hidden `.part` file which its writer keeps locked, and which a later write removes if
nobody holds that lock.
"""

import os
import re
import secrets
import stat
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

_DRAFT = re.compile(r"\.jitalloc-[0-9a-f]{16,24}\.part")
_ABANDONED_AFTER = 24 * 3600
"""Seconds. Locks may not reach other hosts, so another file's draft must also be this old."""


@contextmanager
def draft_of(target: str) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `target` if the block ends without an exception."""
    folder, name = os.path.split(target)
    prefix = f".jitalloc-{zlib.crc32(os.fsencode(name)):08x}"
    path = os.path.join(folder, f"{prefix}{secrets.token_hex(8)}.part")
    _remove_abandoned(folder, prefix)
    try:
        nameless = _open_nameless(folder)
        with nameless or open(path, "xb") as file:
            _lock(file)
            with suppress(OSError):
                os.chmod(file.fileno() if nameless else path, stat.S_IMODE(os.stat(target).st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
            if nameless:  # giving a descriptor makes `link` follow the link in /proc
                os.link(f"/proc/self/fd/{file.fileno()}", path, src_dir_fd=file.fileno())
            if sys.platform == "win32":  # which cannot rename an open file
                file.close()
            os.replace(path, target)
    finally:
        with suppress(OSError):
            os.remove(path)


def _open_nameless(folder: str) -> IO[bytes] | None:
    if sys.platform == "linux" and os.path.isdir("/proc/self/fd"):
        with suppress(OSError, AttributeError):
            return open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return None


def _lock(file: IO[bytes]) -> bool:
    """Whether the file is now locked. Windows needs none, since it cannot remove an open file."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
    return True


def _remove_abandoned(folder: str, prefix: str) -> None:
    with suppress(OSError):
        for name in filter(_DRAFT.fullmatch, os.listdir(folder)):
            path = os.path.join(folder, name)
            with suppress(OSError):
                is_old = time.time() - os.path.getmtime(path) > _ABANDONED_AFTER
                if (is_old or name.startswith(prefix)) and _is_unlocked(path):
                    os.remove(path)


def _is_unlocked(path: str) -> bool:
    with open(path, "r+b") as file:
        return _lock(file)
