"""The table of formats. A format's module is imported only when it is tried."""

import importlib
import re
from typing import NamedTuple, cast

from jitalloc.errors import ArgumentError, TraceError
from jitalloc.files.source import HEAD_BYTES, SEARCH_BYTES, NotATrace, Source
from jitalloc.formats.devices import Devices, undivided
from jitalloc.formats.protocol import BatchFormat, Format
from jitalloc.support.garbage import no_collections
from jitalloc.traces.tables.column_names import EVENT
from jitalloc.traces.trace import Trace
from jitalloc.units import format_size

_FIRST_LINES = 20


class FormatRow(NamedTuple):
    """A row of `FORMATS`."""

    module: str
    """The name, within this package, of a module that is a `Format`."""
    suffixes: tuple[str, ...] = ()
    """For a `BatchFormat`: the endings of the file names that are written in this format."""

    def load(self) -> Format:
        return cast(Format, importlib.import_module(f"{__package__}.{self.module}"))


FORMATS = (
    FormatRow("tables.parquet", (".parquet", ".pq")),
    FormatRow("tables.csv", (".csv", ".csv.gz")),
    FormatRow("snapshot.container"),
    FormatRow("profiler.paddle"),
    FormatRow("profiler.pytorch"),
    FormatRow("malloc.memray"),
    FormatRow("tables.minimalloc"),
    FormatRow("malloc.mtrace"),
    FormatRow("malloc.lab"),
    FormatRow("malloc.valgrind"),
    FormatRow("bfc.log"),
    FormatRow("paddle.auto_growth_log"),
    FormatRow("paddle.buddy_log"),
    FormatRow("paddle.stats_log"),
)
"""In the order in which they are tried. Logs come last, since each may search far into a file."""

_NO_BLOCKS = "which has totals over time but not each block's allocation and free"
_FOR_MALLOC = "record with valgrind --trace-malloc=yes, mtrace or Memray instead"
_UNUSABLE = {
    r"v [0-9a-f]+ [0-9a-f]+\n[xXI] |reading file .{0,999}heaptrack|"
    r'reading file ".{0,999}please wait': (
        f"it is from heaptrack, whose files jitalloc cannot read; {_FOR_MALLOC}"
    ),
    r"\s*\[\s*\[\s*[-\d][-\d.,\s]*(?:\]\s*,\s*\[\s*[-\[\d]|\Z)|"
    r"\s*<.{0,999}GPU Memory Timeline": (
        f"it looks like the output of PyTorch's export_memory_timeline, {_NO_BLOCKS}; save the "
        "same profile with export_chrome_trace instead"
    ),
    r"desc: [^\n]*\ncmd: [^\n]*\ntime_unit: ": f"it is from Massif, {_NO_BLOCKS}; {_FOR_MALLOC}",
    r"heap_v2/\d|heap profile: +\d+: ": (
        f"it is a heap profile of jemalloc or gperftools, which is one moment; {_FOR_MALLOC}"
    ),
}
"""How files about memory that hold no trace begin, and what to tell whoever brings one."""


def devices_in(source: Source) -> Devices:
    """Parse a file once, in whichever format it has."""
    found = format_to_read(source).read(source)
    return found if isinstance(found, Devices) else undivided(found)


def read_source(source: Source, device: int | str | None) -> Trace:
    """The trace of one device of a file."""
    with no_collections():
        return devices_in(source).choose(device)


def format_to_write(path: str) -> BatchFormat:
    """The format that a file's name asks for. Raises `ArgumentError` if there is none."""
    for entry in FORMATS:
        if path.lower().endswith(entry.suffixes):
            return cast(BatchFormat, entry.load())
    raise ArgumentError(f"cannot write {path}: the name must end in .parquet, .csv or .csv.gz")


def format_to_read(source: Source) -> Format:
    """The format of a file's content. Raises `TraceError` if there is none."""
    for start, problem in _UNUSABLE.items():
        if re.match(start, source.head_text, re.DOTALL):
            raise source.not_a_trace(problem)
    for entry in FORMATS:
        if entry.load().matches(source):
            return entry.load()
    if not source.head_text.strip():
        raise source.not_a_trace("the file is empty")
    _refuse_bad_header(source)
    if len(source.head) == HEAD_BYTES and "\0" not in source.head_text:
        raise source.not_a_trace(
            f"no known format begins within the limits: the first {format_size(HEAD_BYTES)} for a "
            "CSV header, the keys of JSON, or an mtrace or .rep file, and the first "
            f"{format_size(SEARCH_BYTES)} for any other log"
        )
    if "out of memory" in source.head_text.lower():
        raise source.not_a_trace("it has an out-of-memory error and no trace; explain reads that")
    raise source.not_a_trace("it is not a trace in any known format")


def _refuse_bad_header(source: Source) -> None:
    """Raise `NotATrace` if the header lacks one column, or if events have no header above them."""
    from jitalloc.formats.tables import csv, delimited, minimalloc

    if delimited.is_pickle_or_json(source):
        return
    try:
        # `id,lower,size` lacks one column of either kind, and is nearer to a file of lifetimes.
        for find_header, required in (
            (minimalloc.find_header, minimalloc.COLUMNS),
            (csv.find_header, EVENT),
        ):
            if header := find_header(source, lacking=1):
                delimited.check_header(source, header, required)
        csv.refuse_events(source, source.head_text.split("\n")[:_FIRST_LINES])
    except TraceError as error:
        raise NotATrace(error) from None
