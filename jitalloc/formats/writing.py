"""Writes a trace or a stream, a part at a time."""

import os
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np
import pyarrow as pa

from jitalloc.files.output import Kind, compressed_by_name, path_of, refuse_other_kind, replacing
from jitalloc.formats.protocol import BatchFormat, Columns
from jitalloc.formats.registry import format_to_write
from jitalloc.traces.columns import OPTIONAL
from jitalloc.traces.trace import Events, Trace

PART_EVENTS = 1 << 20


def write_trace(trace: Events, path: str | os.PathLike[str], overwrite: bool) -> None:
    """See `Trace.write`. After an error, what was at `path` is still there."""
    name = path_of(path)
    format = _format_for(path, overwrite)
    folder = os.path.dirname(os.path.realpath(name))
    with replacing(path) as file, _columns_and_parts(trace, folder) as (present, parts):
        names = [n for n in format.COLUMNS if n in present or n in format.ALWAYS_WRITTEN]
        with compressed_by_name(name, file) as output:
            format.write(output, (_filled(part, names) for part in parts), names, trace.origin)


def check_trace_path(path: str | os.PathLike[str], overwrite: bool) -> None:
    """Raise what writing a trace there would, and write nothing."""
    _format_for(path, overwrite)
    with suppress(StopIteration), replacing(path):
        raise StopIteration  # so that the draft is dropped


def _format_for(path: str | os.PathLike[str], overwrite: bool) -> BatchFormat:
    format = format_to_write(path_of(path))
    refuse_other_kind(path, Kind("a trace in that format", format.matches), overwrite)
    return format


@contextmanager
def _columns_and_parts(trace: Events, folder: str) -> Iterator[tuple[set[str], Iterator[Columns]]]:
    """The names of all the trace's columns, and its events.

    A header must name every column, but a stream may gain one in its last chunk, and may not be
    readable twice. So a stream is first saved to a temporary file in `folder`.
    """
    if isinstance(trace, Trace):
        yield set(trace.columns), _parts(trace)
        return
    names: set[str] = set()
    count = 0
    with tempfile.TemporaryFile(dir=folder) as spool:
        with (
            open(spool.fileno(), "wb", closefd=False) as view,  # Arrow closes what it writes to
            pa.CompressedOutputStream(view, "lz4") as packed,
        ):
            for part in _parts(trace):
                names.update(part)
                count += 1
                pickle.dump(part, packed)
        spool.seek(0)
        with pa.CompressedInputStream(spool, "lz4") as saved:
            yield names, (pickle.load(saved) for _ in range(count))


def _parts(trace: Events) -> Iterator[Columns]:
    for chunk in trace:
        for start in range(0, len(chunk), PART_EVENTS):
            yield {name: chunk[name][start : start + PART_EVENTS] for name in chunk.columns}


def _filled(part: Columns, names: Sequence[str]) -> Columns:
    """Exactly the named columns. One that the part lacks holds its value for "none"."""
    length = len(part["op"])
    columns = {n: part[n] if n in part else np.full(length, OPTIONAL[n], np.int64) for n in names}
    return columns | {"id": part["id"].astype(np.int64, copy=False)}
