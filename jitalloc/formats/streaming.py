"""Files that are read a batch at a time."""

import bisect
import itertools
import os
from collections.abc import Callable, Iterator
from types import ModuleType

import numpy as np

from jitalloc.errors import ArgumentError, FileError, TraceError
from jitalloc.files.source import Source
from jitalloc.traces.chunk import Chunk, Linker
from jitalloc.traces.columns import OPTIONAL, Places, Unshared, clean_columns
from jitalloc.traces.origin import Origin
from jitalloc.traces.trace import Stream, Trace, assemble, check_stacks, join_chunks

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


def read_batches(
    source: Source, batches: Callable[[Source], Iterator[Batch]], origin: Origin
) -> Trace:
    """The whole trace. Batches are linked as they come, while the next are being parsed."""
    linker, chunks = Linker(Places(source.name)), []
    for columns, places in _within_limit(source, batches):
        try:
            chunks.append(linker.link(columns, places))
        except TraceError:  # only the whole trace tells a stray free from a double one
            clean_columns(columns, places)
            chunks.clear()
            return _assembled(list(_within_limit(source, batches)), origin)
    return join_chunks(chunks, origin)


def _within_limit(source: Source, batches: Callable[[Source], Iterator[Batch]]) -> Iterator[Batch]:
    events = 0
    for columns, places in batches(source):
        events += len(columns["op"])
        check_length(source, events)
        yield columns, places


def _assembled(batches: list[Batch], origin: Origin) -> Trace:
    parts = [clean_columns(columns, places) for columns, places in batches]
    starts = [0, *itertools.accumulate(len(part["op"]) for part in parts)]
    joined = Unshared()
    for name in dict.fromkeys(name for part in parts for name in part):
        joined[name] = np.concatenate(
            [p[name] if name in p else np.full(len(p["op"]), OPTIONAL[name]) for p in parts]
        )

    def of_event(event: int) -> str:
        at = bisect.bisect_right(starts, event) - 1
        return batches[at][1].of_event(event - starts[at])

    return assemble(joined, origin, Places(origin.source, of_event))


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
