"""Reads a trace in any format, and writes Parquet and CSV.

`protocol.py` says what a format must provide, and `registry.py` lists the formats.
"""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from jitalloc.errors import ArgumentError
from jitalloc.files.source import Source
from jitalloc.formats.devices import Devices, undivided
from jitalloc.formats.protocol import RowSource
from jitalloc.formats.registry import devices_in, read_source
from jitalloc.formats.several import read_paths
from jitalloc.formats.streaming import FileStream
from jitalloc.formats.tables.batches import table_devices
from jitalloc.support.arguments import is_folder, listed
from jitalloc.traces.columns import Places
from jitalloc.traces.origin import Origin
from jitalloc.traces.tables.column_names import OWNERS
from jitalloc.traces.tables.table import is_table, named_columns
from jitalloc.traces.trace import Events, Stream, Trace

TraceLike = Events | str | os.PathLike[str] | Iterable[Any]
"""A trace, a stream, an iterable of chunks, or anything that `read_trace` takes."""


def _is_snapshot(data: Any) -> bool:
    if isinstance(data, Mapping):
        return "segments" in data or "device_traces" in data
    return isinstance(data, list) and all(isinstance(s, Mapping) and "blocks" in s for s in data)


def _is_read_whole(data: Any) -> bool:
    """Whether this is a path, an open file, a table or a snapshot, and not a series of chunks."""
    if is_table(data):
        return not hasattr(data, "read_next_batch")  # an Arrow reader yields its batches
    if isinstance(data, list):
        return bool(data) and _is_snapshot(data)
    return isinstance(data, str | bytes | os.PathLike) or hasattr(data, "read")


def is_one_trace(data: Any) -> bool:
    """False for a list or tuple of traces and paths, and for a dict of traces by name."""
    if isinstance(data, Mapping):
        return "op" in data or _is_snapshot(data)
    if isinstance(data, list | tuple):
        return not all(isinstance(item, Trace | Stream | str | os.PathLike) for item in data)
    return True


def as_events(trace: TraceLike) -> Events:
    """A trace or a stream as it is, an iterable of chunks as a stream, or else `read_trace`."""
    if isinstance(trace, Events):
        return trace
    if _is_read_whole(trace):
        return read_trace(trace)
    if not isinstance(trace, Iterable):
        raise ArgumentError(f"a trace is a Trace, a path or an iterable of chunks, not {trace!r}")
    return Stream(trace)


def read_trace(source: Any, device: int | str | None = None) -> Trace:
    """The trace in a path, an open file, a table or a loaded PyTorch snapshot.

    The file's content decides the format. Nothing in a file is run. `device` (`1`, `"cuda:1"`,
    `"cpu"`, `"rank:1"`) chooses among several devices or processes. Raises `FileError` if the file
    cannot be opened, and `TraceError`, naming the place, if it is not a valid trace or lacks that
    device. `origin.repairs` counts what the reader had to repair or drop.
    """
    if devices := _in_memory(source):
        return devices.choose(device)
    with Source(source) as opened:
        return read_source(opened, device)


def _in_memory(source: Any) -> Devices | None:
    """The devices of a trace, a stream, a loaded snapshot or a table; None for anything else."""
    if isinstance(source, Events):
        return undivided(source)
    if _is_snapshot(source):
        from jitalloc.formats.snapshot.build import devices_of

        return devices_of(source, "snapshot")
    if not is_table(source):
        return None
    if isinstance(source, Mapping) and any(isinstance(each, Events) for each in source.values()):
        first = next(iter(source))
        raise ArgumentError(
            f"this takes one trace, not a dict of traces: choose one, as in traces[{first!r}]"
        )
    columns, id_column, notes = named_columns(source, "table")
    batch = columns, Places("table", "row {}".format)
    origin = Origin(source="table", format="table", notes=notes)
    return table_devices(
        RowSource(origin, lambda: [batch], id_column, bool(columns.keys() & OWNERS))
    )


def read_traces(source: Any, device: int | str | None = None) -> dict[str, Trace]:
    """All the traces of a job by name, in the order of ranks. Each file is parsed once.

    For one file, table or snapshot, the names are its devices, such as `"cuda:1"`. For a folder or
    several paths they are the files' names, followed by the device where a file has several GPUs.
    `device` reads only that device of each file. A file in a folder that is not a trace is named
    in every trace's `origin.notes`. Any other problem raises, as in `read_trace`.
    """
    if (not isinstance(source, list) or source) and (devices := _in_memory(source)):
        return devices.each(device)
    if _is_read_whole(source) and not is_folder(source):
        with Source(source) as opened:
            return devices_in(opened).each(device)
    paths = listed(source)
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise ArgumentError(f"traces are read from paths, not from a {type(path).__name__}")
    return read_paths(paths, device)


def stream_trace(path: str | os.PathLike[str], device: int | str | None = None) -> Stream:
    """A Parquet or CSV file as a `Stream`, which is never held in memory whole.

    The stream can be replayed many times, and pickled for a worker that sees the same file.
    `device` is as in `read_trace`.
    """
    return FileStream(path, device)
