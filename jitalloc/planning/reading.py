"""The buffers to plan, from a MiniMalloc CSV or from any trace file."""

from typing import Any

from jitalloc.files.source import Source
from jitalloc.formats.registry import format_to_read
from jitalloc.formats.tables import minimalloc
from jitalloc.formats.tables.minimalloc import Lifetimes
from jitalloc.planning.buffers import read_buffers
from jitalloc.traces.trace import Events


def lifetimes_in(file: Any, device: int | str | None = None) -> tuple[Lifetimes, list[str]]:
    """The buffers of a path or an open file, and the reader's remarks. The file is parsed once."""
    with Source(file) as opened:
        found = format_to_read(opened)
        if found is minimalloc:
            return minimalloc.read_lifetimes(opened), []
        return lifetimes_of(found.read(opened, device))


def lifetimes_of(trace: Events) -> tuple[Lifetimes, list[str]]:
    """The same for a trace. A buffer's id is the event that allocates it."""
    lower, upper, size = read_buffers(trace, None, None)
    ids = [str(event) for event in lower.tolist()]
    return Lifetimes(ids, lower, upper, size), trace.origin.remarks()
