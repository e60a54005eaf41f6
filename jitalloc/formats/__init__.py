"""Reads a trace in any format, told by its content, and writes Parquet and CSV.

A format is a module here with `matches(source)` and `read(source, device)`, and a line in
`FORMATS`. One that can be read a batch at a time also has `describe(source)` and `batches(source)`.
"""

import importlib
import os
import re
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from jitalloc.errors import TraceError
from jitalloc.files.source import Source
from jitalloc.traces.trace import Stream, Trace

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
    if not isinstance(source, str | os.PathLike) and _module("tables.table").is_table(source):
        return _module("tables.table").read(source)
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
