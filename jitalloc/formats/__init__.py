"""Reads a trace in any format, told by its content, and writes Parquet and CSV.

A format is a module here with `matches(source)` and `read(source, device)`, and a line in
`FORMATS`. One that can be read a batch at a time also has `describe(source)` and `batches(source)`.
"""

import importlib
import os
import re
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

from jitalloc.errors import ArgumentError, TraceError
from jitalloc.files.source import Source
from jitalloc.traces.columns import Places
from jitalloc.traces.origin import Origin
from jitalloc.traces.table import columns_of, is_table
from jitalloc.traces.trace import Events, Stream, Trace, assemble

TraceLike = Events | str | os.PathLike[str] | Iterable[Any]
"""A trace, a stream, an iterable of chunks, or anything that `read_trace` takes."""

FORMATS = (
    "tables.parquet",
    "tables.csv",
    "snapshot",
    "profiler.paddle_profiler",
    "profiler.torch_profiler",
    "malloc.memray",
    "tables.minimalloc",
    "malloc.mtrace",
    "malloc.malloc_lab",
    "malloc.valgrind",
    "bfc.bfc_log",
    "paddle.paddle_auto_growth_log",
    "paddle.paddle_buddy_log",
    "paddle.paddle_stats_log",
)
"""In the order in which they are tried. Logs come last, since they may be searched at length."""
_DELIMITED = ("tables.minimalloc", "tables.csv")


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")


def _is_pickle_or_json(source: Source) -> bool:
    return bool(
        re.match(rb"\x80[\x02-\x05]", source.head)
        or re.match(r'\s*(?:\[\s*)?\{\s*"', source.head_text)
    )


def _format_of(source: Source) -> ModuleType:
    passed_over = _DELIMITED if _is_pickle_or_json(source) else ()  # slow to search for a header
    for name in FORMATS:
        if name not in passed_over and _module(name).matches(source):
            return _module(name)
    if not source.head_text.strip():
        raise source.error("the file is empty")
    for name in _DELIMITED:
        if name not in passed_over:
            _module(name).explain_mismatch(source)
    raise source.error("it is not a trace in any known format")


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

    The format is told by content, and nothing in a file is run. `device` (`1`, `"cuda:1"`,
    `"cpu"`) chooses among several. Raises `FileError` if the file cannot be opened, and
    `TraceError`, naming the place, if it is not a valid trace. What had to be repaired or dropped
    is in `origin.repairs`.
    """
    if isinstance(source, Trace):
        return source
    if isinstance(source, Stream):
        return source.load()
    if _is_snapshot(source):
        return _module("snapshot").from_object(source, "snapshot", device)
    if is_table(source):
        origin = Origin(source="table", format="table")
        return assemble(columns_of(source, "table"), origin, Places("table", "row {}".format))
    with Source(source) as opened:
        try:
            return _format_of(opened).read(opened, device)
        except MemoryError:
            raise TraceError(f"{opened.name}: there is not enough memory to read it") from None


def stream_trace(path: str | os.PathLike[str]) -> Stream:
    """A Parquet or CSV file as a stream, whose memory follows live blocks and not events.

    It can be replayed again, and pickled for a worker that sees the same file.
    """
    return _module("streaming").FileStream(path, _format_of)


def write_trace(trace: Trace | Stream, path: str | os.PathLike[str]) -> None:
    """Save as `.parquet`, `.csv` or `.csv.gz`, a chunk at a time.

    The file appears whole or not at all: after an error, what was at `path` is still there.
    """
    importlib.import_module("jitalloc.files.output").write(trace, path)
