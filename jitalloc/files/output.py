"""Writes files whole or not at all, and traces a chunk at a time."""

import gzip
import itertools
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from types import ModuleType, SimpleNamespace
from typing import IO, Any

import numpy as np

from jitalloc.errors import ArgumentError, FileError, JitallocError
from jitalloc.files.source import Source
from jitalloc.formats.tables import csv, parquet
from jitalloc.traces.columns import OPTIONAL, clean_columns
from jitalloc.traces.trace import Stream, Trace

PART_EVENTS = 1 << 20

_FORMATS = {".parquet": parquet, ".pq": parquet, ".csv": csv, ".csv.gz": csv}

Part = Mapping[str, np.ndarray]


def path_of(path: str | os.PathLike[str]) -> str:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise ArgumentError(f"a file is written to a path, not {path!r}")
    return os.path.expanduser(path)


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A new file, which takes the place of `path` if the block ends well, and otherwise goes."""
    target = os.path.realpath(path_of(path))
    draft = os.path.join(os.path.dirname(target), f".jitalloc-{secrets.token_hex(8)}.part")
    try:
        if os.path.exists(target) and not os.path.isfile(target):
            raise FileError(f"cannot write {path}: it is not a regular file")
        if os.path.exists(target) and not os.access(target, os.W_OK):
            raise FileError(f"cannot write {path}: it is read-only")
        with open(draft, "x+b") as file:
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
def packed_as(path: str, file: IO[bytes]) -> Iterator[Any]:
    """The file, behind gzip if the path asks for it."""
    if path.lower().endswith(".gz"):
        with gzip.GzipFile("", "wb", 4, file, mtime=0) as packed:
            yield packed
    else:
        yield file


def write(trace: Trace | Stream, path: str | os.PathLike[str]) -> None:
    name = path_of(path)
    module = next((m for end, m in _FORMATS.items() if name.lower().endswith(end)), None)
    if module is None:
        raise ArgumentError(f"cannot write {path}: the name must end in .parquet, .csv or .csv.gz")
    if not isinstance(trace, Trace | Stream):
        raise ArgumentError(f"only a trace or a stream can be written, not {type(trace).__name__}")
    with replacing(path) as file:
        parts, names = _parts(trace), set(module.ALWAYS_WRITTEN)
        while True:
            run = _Run(parts, names, module)
            with packed_as(name, file) as output:
                module.write(output, run, run.names, trace.origin)
            if run.wider is None:
                return
            names = {*run.names, *run.wider}
            parts = itertools.chain(_taken_back(file, module), [run.wider], parts)


def _parts(trace: Trace | Stream) -> Iterator[Part]:
    for chunk in trace:
        for start in range(0, len(chunk), PART_EVENTS):
            part = {name: chunk[name][start : start + PART_EVENTS] for name in chunk.columns}
            yield part | {"id": part["id"].astype(np.int64, copy=False)}


class _Run:
    """The parts up to the first that has a new column, for which the file must be begun again."""

    def __init__(self, parts: Iterator[Part], names: set[str], module: ModuleType) -> None:
        first = list(itertools.islice(parts, 1))
        self._parts, self._kept = itertools.chain(first, parts), module.WRITTEN
        self.names = [name for name in self._kept if name in names.union(*first)]
        self.wider: Part | None = None

    def __iter__(self) -> Iterator[Part]:
        for part in self._parts:
            if any(name in self._kept and name not in self.names for name in part):
                self.wider = part
                return
            yield {
                name: part[name] if name in part else np.full(len(part["op"]), OPTIONAL[name], "i8")
                for name in self.names
            }


def _taken_back(file: IO[bytes], module: ModuleType) -> Iterator[Part]:
    """Empty the file, and give back what it held."""
    file.seek(0)
    copy = Source(SimpleNamespace(read=file.read), limit=None)  # what cannot seek is copied
    file.seek(0)
    file.truncate()

    def parts() -> Iterator[Part]:
        with copy:
            for columns, places in module.batches(copy):
                yield clean_columns(columns, places)

    return parts()
