"""A trace that is held in memory, and one that arrives in chunks."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jitalloc.errors import ArgumentError, TraceError
from jitalloc.traces.chunk import Chunk, Linker, Links
from jitalloc.traces.columns import Places
from jitalloc.traces.origin import Frame, Origin
from jitalloc.traces.table import columns_of, is_table

STRAY_FREES = "dropped frees of blocks that the trace never saw allocated"


class Trace(Chunk):
    """Allocations, frees and releases, in order.

    `op` holds `"alloc"`, `"free"` or `"release"`. An id pairs a free with its allocation, and may
    be used again once freed. `stack` points into `stacks`, whose frames are `(filename, line,
    name)`, innermost first. Raises `TraceError`, naming the event, if the columns are inconsistent.
    """

    origin: Origin

    def __init__(
        self,
        op: ArrayLike,
        id: ArrayLike,
        size: ArrayLike,
        stream: ArrayLike | None = None,
        *,
        pool: ArrayLike | None = None,
        time: ArrayLike | None = None,
        free_requested: ArrayLike | None = None,
        stack: ArrayLike | None = None,
        stacks: Sequence[Sequence[tuple[str, int, str]]] = ((),),
    ) -> None:
        columns = {"op": op, "id": id, "size": size, "stream": stream, "pool": pool}
        columns |= {"time": time, "free_requested": free_requested, "stack": stack}
        try:
            frames = tuple(
                tuple(Frame(str(file), int(line), str(name)) for file, line, name in calls)
                for calls in stacks
            )
        except (TypeError, ValueError):
            raise TraceError("trace: a stack is a sequence of (filename, line, name)") from None
        self._fill(Linker(Places()).link(columns), Origin(stacks=frames))

    def _fill(self, chunk: Chunk, origin: Origin) -> "Trace":
        check_stacks(chunk, origin)
        vars(self).update(vars(chunk), origin=origin)
        return self

    def __iter__(self) -> Iterator[Chunk]:
        """A trace in memory is one chunk."""
        yield self

    def __repr__(self) -> str:
        heading = f"<Trace of {len(self):,} events from {self.origin.source}>"
        return "\n".join([heading, *self.origin.remarks()])

    def write(self, path: str | os.PathLike[str]) -> None:
        """Save as `.parquet`, which keeps everything, or as `.csv` or `.csv.gz`."""
        _write(self, path)


class Stream:
    """A trace that arrives in chunks. Its memory grows with the live blocks, not with its length.

    `chunks` is an iterable of tables (dicts of columns, Arrow batches, pandas or Polars frames),
    or a function that returns one. An iterator can be replayed only once; a function or a list
    can be replayed again, as `explain`, `tune` and the other searches need.
    """

    def __init__(
        self, chunks: Iterable[Any] | Callable[[], Iterable[Any]], events: int | None = None
    ) -> None:
        if not callable(chunks) and not isinstance(chunks, Iterable):
            raise ArgumentError(f"a Stream needs an iterable of chunks, not {chunks!r}")
        self._chunks = chunks
        self._read = self._had_chunks = False
        self.events = events
        """The number of events, if it is known beforehand."""
        self.origin = Origin(source="stream")

    @property
    def repeatable(self) -> bool:
        """Whether it can be replayed more than once."""
        return not isinstance(self._chunks, Iterator)

    def __iter__(self) -> Iterator[Chunk]:
        if self._read and not self.repeatable:
            raise ArgumentError("this stream has been read; give Stream a function to read again")
        self._read = True
        linker = Linker(Places(self.origin.source))
        empty = True
        for table in self._chunks() if callable(self._chunks) else self._chunks:
            empty, self._had_chunks = False, True
            yield linker.link(_columns_of(table))
        if empty and self._had_chunks:
            raise ArgumentError(
                "this stream is empty when read again: its function must return a new iterator"
            )

    def __len__(self) -> int:
        if self.events is None:
            raise TypeError("the length of this stream is not known until it is read")
        return self.events

    def __repr__(self) -> str:
        length = "" if self.events is None else f" of {self.events:,} events"
        return f"<Stream{length} from {self.origin.source}>"

    def load(self) -> Trace:
        """All the events as one `Trace` in memory."""
        return join_chunks(self, self.origin)

    def write(self, path: str | os.PathLike[str]) -> None:
        """Save as `Trace.write` does, a chunk at a time."""
        _write(self, path)


Events = Trace | Stream
"""What a replay reads: iterating either one gives its chunks."""


def check_stacks(chunk: Chunk, origin: Origin, first: int = 0) -> None:
    """Refuse a chunk, whose first event is `first`, if it points to stacks that do not exist."""
    if "stack" in chunk.columns and chunk["stack"].max(initial=0) >= len(origin.stacks):
        event = int(np.argmax(chunk["stack"] >= len(origin.stacks)))
        problem = f"there is no stack {chunk['stack'][event]}"
        raise Places(origin.source).error(first + event, problem)


def _write(trace: Events, path: str | os.PathLike[str]) -> None:
    from jitalloc.formats import write_trace  # the formats are built on this module

    write_trace(trace, path)


def _columns_of(table: Any) -> dict[str, Any]:
    if isinstance(table, Mapping):
        return dict(table)
    if isinstance(table, Chunk):
        return {name: table[name] for name in table.columns}
    if not is_table(table):
        raise TraceError(f"a chunk must be a table of columns, not a {type(table).__name__}")
    return columns_of(table, "stream")


def join_chunks(chunks: Iterable[Chunk], origin: Origin) -> Trace:
    """All the chunks of one `Linker` as one trace."""
    parts = list(chunks) or [Linker(Places()).link(dict.fromkeys(("op", "id", "size"), ()))]
    names = dict.fromkeys(name for part in parts for name in part.columns)
    columns = {name: np.concatenate([part[name] for part in parts]) for name in names}
    columns["id"] = columns["id"].astype(np.int64, copy=False)
    slot, lane = np.concatenate([part.links.slot for part in parts]), None
    if any(part.links.lane is not None for part in parts):
        lanes = [
            np.zeros(len(p), np.uint32) if p.links.lane is None else p.links.lane for p in parts
        ]
        lane = np.concatenate(lanes)
    slots = max(part.links.slots for part in parts)
    whole = Chunk(columns, Links(slot, slots, lane, parts[-1].links.lanes))
    return Trace.__new__(Trace)._fill(whole, origin)


def assemble(columns: Mapping[str, Any], origin: Origin, places: Places | None = None) -> Trace:
    """The trace that a reader found. Frees of ids that it never saw are dropped and counted."""
    chunk, dropped = Linker(places or Places(origin.source)).link_dropping(columns)
    if len(dropped):
        repairs = {**origin.repairs, STRAY_FREES: origin.repairs.get(STRAY_FREES, 0) + len(dropped)}
        recording = origin.recording
        if recording:
            calls, failures = recording.system_calls.copy(), recording.failures.copy()
            for table in (calls, failures):
                table["event"] -= np.searchsorted(dropped, table["event"])
            recording = replace(recording, system_calls=calls, failures=failures)
        origin = replace(origin, repairs=repairs, recording=recording)
    return Trace.__new__(Trace)._fill(chunk, origin)
