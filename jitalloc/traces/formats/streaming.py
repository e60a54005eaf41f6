"""Files that are read a batch at a time."""

import os
from collections.abc import Callable, Iterator
from types import ModuleType

import numpy as np

from jitalloc.errors import ArgumentError, FileError
from jitalloc.traces.chunk import Chunk, Linker
from jitalloc.traces.columns import Places
from jitalloc.traces.formats.names import EVENT
from jitalloc.traces.formats.source import Source
from jitalloc.traces.trace import Stream, check_stacks

MAX_EVENTS = 1_000_000_000
"""The most events in a trace that is read into memory."""

Batch = tuple[dict[str, np.ndarray], Places]
"""Some events, and their places in the file, counted from the first of them."""


def check_length(source: Source, events: int) -> None:
    if events > MAX_EVENTS:
        raise source.error(
            f"it has more than the limit of {MAX_EVENTS:,} events for a trace in memory; "
            "read it as a stream"
        )


def joined(parts: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """The batches as one. It empties them as it goes, so that no column is held twice."""
    if not parts:
        return {name: np.empty(0, np.int64) for name in EVENT}
    columns = {}
    for name in list(parts[0]):
        arrays = [part.pop(name) for part in parts if name in part]
        if len(arrays) == len(parts):
            mixed = len({array.dtype for array in arrays}) > 1
            columns[name] = np.concatenate(arrays, dtype=object if mixed else None)
    return columns


class FileStream(Stream):
    """The events of a file, which is opened anew for each replay."""

    def __init__(
        self, path: str | os.PathLike[str], format_of: Callable[[Source], ModuleType]
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ArgumentError(f"a stream is read from a path, not {type(path).__name__}")
        self._path = os.path.abspath(os.path.expanduser(path))
        if os.path.exists(self._path) and not os.path.isfile(self._path):
            raise FileError(f"cannot stream {path}: it is not a regular file")
        with Source(path, limit=None) as source:
            module = format_of(source)
            if not hasattr(module, "batches"):
                raise source.error("only Parquet and CSV can be read as a stream; convert it first")
            origin, events = module.describe(source)
        super().__init__((), events)
        self.origin, self._batches = origin, module.batches

    def __iter__(self) -> Iterator[Chunk]:
        linker, events = Linker(Places(self.origin.source)), 0
        with Source(self._path, limit=None) as source:
            for columns, places in self._batches(source):
                chunk = linker.link(columns, places)
                check_stacks(chunk, self.origin, events)
                events += len(chunk)
                if events > len(self):
                    break
                yield chunk
            if events != len(self):
                raise source.error(f"it no longer has {len(self):,} events, as it did when opened")
