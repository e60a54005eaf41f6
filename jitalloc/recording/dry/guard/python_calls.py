"""Sends Python's own file calls to the overlay."""

import functools
import importlib.machinery
import os
import posix
import stat
import sys
import urllib.parse
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from typing import Any

from jitalloc.recording.dry.guard.overlay import MOST_COPIED, WRITING, Overlay
from jitalloc.recording.dry.log import refusal

_ONE_PATH = {
    Overlay.to_read: ("stat", "access", "getxattr", "listxattr", "statvfs", "pathconf"),
    Overlay.to_create: ("mkdir", "mkfifo", "mknod"),
    Overlay.to_remove: ("remove", "unlink", "rmdir"),
    Overlay.to_change: ("chmod", "chown", "utime", "truncate", "setxattr", "removexattr"),
}
_SHARED_MEMORY = ("/dev/shm/", "/memfd:")
_SQL_WRITES = (9, 18, 23)
"""SQLite's codes for delete, insert and update."""
_ON_LINKS = {"lstat": Overlay.to_read, "readlink": Overlay.to_read, "lchown": Overlay.to_change}
CHANGED_ARGUMENTS = {
    **dict.fromkeys(("open", "os.mkdir", "os.remove", "os.rmdir", "os.truncate"), (0,)),
    **dict.fromkeys(("os.chmod", "os.chown", "os.utime", "os.setxattr", "os.removexattr"), (0,)),
    **dict.fromkeys(("os.rename", "os.link"), (0, 1)),
    "os.symlink": (1,),
}
"""For each audit event, where the paths that it changes are."""


class PythonCalls:
    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay

    def wrappers(self) -> dict[str, Callable[..., Any]]:
        overlay, one_path = self._overlay, self._one_path
        wrappers: dict[str, Any] = {
            "io:open": self._open_file,
            "os:open": self._open,
            "os:listdir": self._listdir,
            "os:scandir": self._scandir,
            "os:rename": self._rename,
            "os:replace": self._rename,
            "os:link": self._link,
            "os:symlink": self._symlink,
            "os:chdir": lambda _, path: overlay.enter(self._absolute(path)),
            "os:getcwd": lambda _: overlay.current(),
            "os:getcwdb": lambda _: os.fsencode(overlay.current()),
            "_sqlite3:connect": self._connect,
        }
        for locate, names in _ONE_PATH.items():
            wrappers |= {f"os:{name}": functools.partial(one_path, locate, True) for name in names}
        for name, locate in _ON_LINKS.items():
            wrappers[f"os:{name}"] = functools.partial(one_path, locate, False)
        return wrappers

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Refuse a change that has come by a way that is not wrapped, such as `io.FileIO`."""
        if event == "open" and (isinstance(arguments[0], int) or not arguments[2] & WRITING):
            return
        if sys._getframe(2).f_globals.get("__package__") == __package__:
            return
        for path in (arguments[position] for position in CHANGED_ARGUMENTS[event]):
            name = self._absolute(path)
            found = self._overlay.locate(name)
            if isinstance(path, int):
                name = found = posix.readlink(f"/proc/self/fd/{path}")
                if name.startswith(_SHARED_MEMORY):
                    continue
            if found != name or not (self._overlay.is_direct(found) or found == os.devnull):
                raise refusal(f"a dry run cannot redirect this change to {name}")

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """As the last finder of modules, it finds those that the program has written."""
        folders = [self._overlay.to_list(self._absolute(each or ".")) for each in path or sys.path]
        ours = [each for each in folders if each.startswith(self._overlay.scratch)]
        for folder in ours:
            sys.path_importer_cache.pop(folder, None)
        return importlib.machinery.PathFinder.find_spec(name, ours)

    def _absolute(self, path: Any, descriptor: int | None = None) -> str:
        if isinstance(path, int):
            return self._overlay.name_of(path)
        if not (name := os.fsdecode(path)):
            posix.stat(name)  # which raises the usual error
        return self._overlay.absolute(name, descriptor)

    def _one_path(
        self, locate: Any, follow: bool, original: Any, /, path: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if isinstance(path, int) and (locate is Overlay.to_read or not posix.fstat(path).st_nlink):
            return original(path, *args, **kwargs)
        with _Naming(path):
            name = self._absolute(path, kwargs.pop("dir_fd", None))
            found = locate(self._overlay, name, kwargs.get("follow_symlinks", follow))
            return original(_like(path, found), *args, **kwargs)

    def _open(
        self, original: Any, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> int:
        with _Naming(path):
            name = self._absolute(os.fspath(path), dir_fd)
            descriptor = original(self._overlay.to_open(name, flags), flags, mode)
        self._overlay.opened(descriptor, name)
        return descriptor

    def _open_file(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """With an opener, the file keeps the name that the program gave."""
        if kwargs.get("opener") is None:
            kwargs["opener"] = functools.partial(self._open, posix.open, mode=0o666)
        return original(*args, **kwargs)

    def _listdir(self, original: Any, path: Any = None) -> Any:
        path = "." if path is None else path
        with _Naming(path):
            return original(_like(path, self._overlay.to_list(self._absolute(path))))

    def _scandir(self, original: Any, path: Any = None) -> Any:
        path = "." if path is None else path
        with _Naming(path):
            folder = self._absolute(path)
            found = self._overlay.to_list(folder)
            with suppress(OSError):
                is_same = os.path.samestat(posix.stat(path), posix.stat(found))
                if is_same and not found.startswith(self._overlay.scratch):
                    return original(path)
            names: list[Any] = posix.listdir(_like(path, found))
        start = "" if isinstance(path, int) else path
        return _Entries(_Entry(folder, name, os.path.join(start, name)) for name in names)

    def _rename(
        self, original: Any, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None
    ) -> None:
        with _Naming(src, dst):
            names = self._absolute(src, src_dir_fd), self._absolute(dst, dst_dir_fd)
            original(*self._overlay.to_rename(*names))

    def _link(self, original: Any, src: Any, dst: Any, **options: Any) -> None:
        with _Naming(src, dst):
            source = self._absolute(src, options.get("src_dir_fd"))
            link = self._absolute(dst, options.get("dst_dir_fd"))
            original(self._overlay.to_change(source), self._overlay.to_create(link))

    def _symlink(self, original: Any, src: Any, dst: Any, *_: Any, **options: Any) -> None:
        with _Naming(src, dst):
            original(src, self._overlay.to_create(self._absolute(dst, options.get("dir_fd"))))

    def _connect(self, original: Any, database: Any, *args: Any, **kwargs: Any) -> Any:
        """SQLite gets the copy's own path, or after the run it would put a journal by the file."""
        path, query = os.fsdecode(database), None
        if kwargs.get("uri") and path.startswith("file:"):
            address = urllib.parse.urlsplit(path)
            path, query = urllib.parse.unquote(address.path), address.query
        if path in ("", ":memory:") or "mode=memory" in (query or ""):
            return original(database, *args, **kwargs)
        flags = os.O_RDONLY if "mode=ro" in (query or "") else os.O_RDWR | os.O_CREAT
        name = self._absolute(path)
        path = self._overlay.locate(name)
        is_large = os.path.isfile(name) and os.path.getsize(name) > MOST_COPIED
        if is_large and not self._overlay.is_direct(path):  # such as a data set, which is only read
            read_only = f"file:{urllib.parse.quote(path)}?mode=ro"
            connection = original(read_only, *args, **{**kwargs, "uri": True})
            connection.set_authorizer(functools.partial(_refuse_sql_writes, name))
            return connection
        with suppress(PermissionError):  # SQLite then opens it for reading
            path = self._overlay.to_open(name, flags)
        database = path if query is None else f"file:{urllib.parse.quote(path)}?{query}"
        return original(database, *args, **kwargs)


def _refuse_sql_writes(name: str, action: int, *details: str | None) -> int:
    """SQLite's authorizer, which must return 0 to allow a statement. Raising denies it."""
    if action in _SQL_WRITES and details[2] == "main" and details[0] != "sqlite_master":
        raise refusal(f"a dry run changes a copy of a database, and {name} is too large to copy")
    return 0


class _Naming(AbstractContextManager[None]):
    """An error names the paths that the program gave."""

    def __init__(self, *paths: Any) -> None:
        self._paths = paths

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if isinstance(error, OSError) and error.filename is not None:
            for field, path in zip(("filename", "filename2"), self._paths, strict=False):
                setattr(error, field, path if isinstance(path, int) else os.fspath(path))


def _like(given: Any, path: str) -> str | bytes:
    return os.fsencode(path) if isinstance(given, bytes) else path


class _Entry:
    """An `os.DirEntry` of a folder that has changed."""

    def __init__(self, folder: str, name: Any, path: Any) -> None:
        self.name, self.path, self._full = name, path, f"{folder}/{os.fsdecode(name)}"

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._full, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self._full).st_ino

    def is_symlink(self) -> bool:
        return os.path.islink(self._full)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISREG, follow_symlinks)

    def _is(self, test: Callable[[int], bool], follow: bool) -> bool:
        try:
            return test(self.stat(follow_symlinks=follow).st_mode)
        except OSError:
            return False


class _Entries(Iterator[_Entry], AbstractContextManager[Any]):
    """What `os.scandir` returns."""

    def __init__(self, entries: Iterator[_Entry]) -> None:
        self._entries = entries

    def __next__(self) -> _Entry:
        return next(self._entries)

    def close(self, *exception: Any) -> None:
        self._entries = iter(())

    __exit__ = close
