"""A private view of the file system, whose changes all go to a scratch folder.

The *mirror* is a tree in the scratch folder that stands for `/`. Before a folder is changed, the
mirror gets a folder with a *stand-in* for each entry: a marked link to the real one. Deleting or
renaming then moves only stand-ins, and a file is copied when it is first written. The state is all
on disk, so forked processes share it.

This module calls `posix`, since the functions of `os` lead back here.
"""

import errno
import fcntl
import os
import posix
import stat
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from jitalloc.recording.dry.log import refusal
from jitalloc.units import MiB, format_size

MOST_COPIED = 256 * MiB
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

_MARK = "/./././."
"""How a stand-in's target starts. The kernel ignores it."""
_REST = ".jitalloc-rest"
"""In the mirror of a folder that the user may not list or change: one stand-in for all entries."""
_MOST_LINKS = 40


class Place(NamedTuple):
    name: str
    """The absolute path that the program knows, with no links."""
    path: str
    """Where the contents are."""


def is_inside(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + "/")


class Overlay:
    """Its public methods take an absolute path, and return the path to give the system call."""

    def __init__(self, scratch: str, caches: Iterable[str]) -> None:
        self.scratch, self.caches = scratch, tuple(caches)
        self._direct = {scratch, "/proc", *self.caches}
        self._mirror = f"{scratch}/mirror"
        self._lock = posix.open(f"{scratch}/lock", os.O_CREAT | os.O_RDWR, 0o600)
        self.after_fork()
        self._folders: dict[int, tuple[str, os.stat_result]] = {}
        """The name by which each descriptor of a folder was opened."""
        self._current = (posix.getcwd(),) * 2
        """The current folder, as the kernel and as the program know it."""
        posix.symlink(f"{_MARK}/", self._mirror)

    def after_fork(self) -> None:
        self._threads = threading.RLock()

    def close(self) -> None:
        posix.close(self._lock)

    def is_direct(self, path: str) -> bool:
        """Whether changes to this real path are let through."""
        return any(is_inside(path, folder) for folder in self._direct)

    def absolute(self, path: str, descriptor: int | None = None) -> str:
        """`descriptor` is the folder that a relative path starts from."""
        if not path.startswith("/"):
            path = f"{self.current() if descriptor is None else self.name_of(descriptor)}/{path}"
        return path.removeprefix(self._mirror) or "/"

    def current(self) -> str:
        real, (entered, name) = posix.getcwd(), self._current
        return name if real == entered else real.removeprefix(self._mirror) or "/"

    def enter(self, path: str) -> None:
        """Change folder. The real one is preferred, for the programs that are started in it."""
        name, found = self._resolve(path)
        posix.chdir(found)
        with suppress(OSError):
            posix.chdir(name)
        self._current = posix.getcwd(), name

    def opened(self, descriptor: int, path: str) -> None:
        status = posix.fstat(descriptor)
        if stat.S_ISDIR(status.st_mode):
            self._folders[descriptor] = self._resolve(path).name, status

    def name_of(self, descriptor: int) -> str:
        status, known = posix.fstat(descriptor), self._folders.get(descriptor)
        if known and os.path.samestat(status, known[1]):
            return known[0]
        return posix.readlink(f"/proc/self/fd/{descriptor}").removeprefix(self._mirror) or "/"

    def to_read(self, path: str, follow: bool = True) -> str:
        """Until something is changed, the kernel finds the same file, and much sooner."""
        return self.locate(path, follow) if stat.S_ISDIR(_mode(self._mirror)) else path

    def locate(self, path: str, follow: bool = True) -> str:
        """Where the contents are, as a path with no links."""
        return self._resolve(path, follow).path

    def to_list(self, path: str) -> str:
        found = self.to_read(path)
        return _target(f"{found}/{_REST}") or found

    def to_create(self, path: str, follow: bool = False) -> str:
        """For a call that fails if the path exists."""
        with self._locked():
            name, found = self._resolve(path, follow=False)
            return found if _mode(found) else self._entry(name)

    def to_remove(self, path: str, follow: bool = False) -> str:
        """For a call that deletes, renames or replaces the entry itself."""
        with self._locked():
            name, found = self._resolve(path.rstrip("/") or "/", follow=False)
            entry = self._entry(name)
            if stat.S_ISDIR(_mode(found)):
                self._expand(entry)
            return entry

    def to_rename(self, source: str, destination: str) -> tuple[str, str]:
        """A cache is like another disk: nothing is renamed into it or out of it."""
        paths = self.to_remove(source), self.to_remove(destination)
        if len({any(is_inside(path, each) for each in self.caches) for path in paths}) > 1:
            raise _error(errno.EXDEV, source)
        return paths

    def to_change(self, path: str, follow: bool = True, keep: bool = True) -> str:
        """For a call that changes contents or attributes. `keep` is false if it empties a file."""
        with self._locked():
            name, found = self._resolve(path, follow)
            mode = _mode(found)
            if mode and self.is_direct(found):
                return found
            if keep and stat.S_ISREG(mode) and posix.stat(found).st_size > MOST_COPIED:
                raise refusal(
                    f"a dry run changes a copy of a file, and {name} is too large to copy: "
                    f"the most is {format_size(MOST_COPIED)}"
                )
            entry = self._entry(name, adding=not mode)
            if stat.S_ISDIR(mode):
                self._expand(entry)
            elif mode:
                self._copy(found, entry, keep)
            return entry

    def to_open(self, path: str, flags: int) -> str:
        follow = not flags & os.O_NOFOLLOW
        if flags & os.O_CREAT and flags & os.O_EXCL:
            return self.to_create(path)
        if not flags & WRITING:
            return self.to_read(path, follow)
        found = self.locate(path, follow)
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            return self.to_change(path)
        mode = _mode(found)
        if stat.S_ISREG(mode) and not posix.access(found, os.W_OK):
            raise _error(errno.EACCES, path)
        if stat.S_ISREG(mode) or (not mode and flags & os.O_CREAT):
            return self.to_change(path, follow, keep=not flags & os.O_TRUNC)
        return found  # a device, a pipe, or something that cannot be opened

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._threads:
            fcntl.lockf(self._lock, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.lockf(self._lock, fcntl.LOCK_UN)

    def _resolve(self, path: str, follow: bool = True) -> Place:
        with self._locked():
            # A forked process may outlive the scratch folder.
            is_mirrored = stat.S_ISDIR(_mode(self._mirror))
            places = [Place("", self._mirror if is_mirrored else "")]
            parts, links = path.split("/")[::-1], 0
            while parts:
                part = parts.pop()
                if part == ".." and len(places) > 1:
                    places.pop()
                if part in ("", ".", ".."):
                    continue
                place = self._child(places[-1], part)
                is_followed = (follow or parts) and not place.name.startswith("/proc/")
                link = _link(place.path) if is_followed else ""
                if not link:
                    places.append(place)
                    continue
                if (links := links + 1) > _MOST_LINKS:
                    raise _error(errno.ELOOP, path)
                parts += link.split("/")[::-1]
                if link.startswith("/"):
                    del places[1:]
            return Place(places[-1].name or "/", places[-1].path or "/")

    def _child(self, folder: Place, part: str) -> Place:
        name, path = f"{folder.name}/{part}", f"{folder.path}/{part}"
        if name in self._direct:
            return Place(name, name)
        if not is_inside(path, self.scratch):
            return Place(name, path)
        if not _mode(path) and (rest := _target(f"{folder.path}/{_REST}")):
            return Place(name, os.path.join(rest, part))
        return Place(name, _target(path) or path)

    def _entry(self, name: str, adding: bool = True) -> str:
        """Mirror the folders above a name that has no links, and return its entry there."""
        entry, known, rest = self._mirror, "", ""
        for part in name.split("/")[1:]:
            self._expand(entry)
            rest = _target(f"{entry}/{_REST}")
            known = f"{known}/{part}"
            entry = known if known in self._direct else f"{entry}/{part}"
            if rest and not _mode(entry) and _mode(real := os.path.join(rest, part)):
                posix.symlink(_MARK + real, entry)
        if rest and adding and not posix.access(rest, os.W_OK):
            raise _error(errno.EACCES, name)
        return entry

    def _expand(self, entry: str) -> None:
        """Turn the stand-in for a folder into a folder of stand-ins."""
        real = _target(entry)
        if not real:
            return
        if not stat.S_ISDIR(mode := _mode(real)):
            raise _error(errno.ENOTDIR, real)
        if posix.access(real, os.R_OK | os.W_OK):
            targets = {name: os.path.join(real, name) for name in posix.listdir(real)}
        else:
            targets = {_REST: real}
        posix.unlink(entry)
        posix.mkdir(entry)
        posix.chmod(entry, stat.S_IMODE(mode) | stat.S_IRWXU)
        for name, target in targets.items():
            posix.symlink(_MARK + target, f"{entry}/{name}")

    def _copy(self, real: str, entry: str, keep: bool) -> None:
        status, copy = posix.lstat(real), f"{self.scratch}/copy"
        if stat.S_ISLNK(status.st_mode):
            posix.symlink(posix.readlink(real), copy)
        elif stat.S_ISREG(status.st_mode):
            with open(posix.open(copy, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), "wb") as target:
                if keep:
                    with open(posix.open(real, os.O_RDONLY), "rb") as source:
                        target.writelines(iter(lambda: source.read(MiB), b""))
            posix.chmod(copy, stat.S_IMODE(status.st_mode))
            posix.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
        else:
            raise refusal(f"a dry run cannot change {real}, which is not a regular file")
        posix.rename(copy, entry)


def _mode(path: str) -> int:
    """The type and permissions of the entry itself; 0 if there is none."""
    try:
        return posix.lstat(path).st_mode
    except OSError:
        return 0


def _link(path: str) -> str:
    try:
        return posix.readlink(path)
    except OSError:
        return ""


def _target(path: str) -> str:
    """The real path, if this is a stand-in."""
    link = _link(path)
    return link.removeprefix(_MARK) if link.startswith(_MARK) else ""


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)
