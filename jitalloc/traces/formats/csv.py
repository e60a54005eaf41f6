"""CSV with the columns `op,id,size[,stream]`.

PyArrow parses each block of a large file that is regular. Python's `csv` takes the other blocks,
and small files, which are read before PyArrow could be imported.
"""

import bisect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np

from jitalloc.traces.columns import NO_OP, Places, op_code, op_codes
from jitalloc.traces.formats import delimited
from jitalloc.traces.formats.delimited import Header
from jitalloc.traces.formats.names import EVENT, REPLAYED
from jitalloc.traces.formats.numbers import plain_numbers
from jitalloc.traces.formats.source import Source
from jitalloc.traces.formats.streaming import Batch, check_length, joined
from jitalloc.traces.origin import Origin
from jitalloc.traces.trace import Trace, assemble
from jitalloc.units import KiB

ARROW_FROM = 512 * KiB
ALWAYS_WRITTEN, WRITTEN = (*EVENT, "stream"), REPLAYED


def _header(source: Source, lacking: int = 0) -> Header | None:
    return delimited.find_header(source, EVENT, REPLAYED[len(EVENT) :], lacking)


def matches(source: Source) -> bool:
    return _header(source) is not None


def explain_mismatch(source: Source) -> None:
    """Raise the error for a file that is nearly a CSV trace, if this is one."""
    if header := _header(source, lacking=1):
        delimited.check_header(source, header, EVENT)
    _refuse_events(source, source.head_text.split("\n")[:20])


def _refuse_events(source: Source, lines: list[str]) -> None:
    for number, line in enumerate(lines, 1):
        for _, cells in delimited.splits(line):
            if len(cells) > 2 and op_code(cells[0]) != NO_OP and cells[2].strip().isdigit():
                raise source.error("there is no header, such as op,id,size, above this row", number)


def _places(source: Source, lines: Sequence[int]) -> Places:
    return Places(source.name, lambda event: f"line {lines[event]}")


def batches(source: Source) -> Iterator[Batch]:
    """The rows, some MiB of text at a time."""
    header = _header(source)
    if header is None:
        raise source.error("there is no header, such as op,id,size")
    delimited.check_header(source, header, EVENT)
    _refuse_events(source, source.head_text.split("\n", header.line)[: header.line - 1])
    line = header.line + 1
    for block in delimited.body(source, header):
        lines: Sequence[int]
        columns = _parse_regular(block, header) if len(block) >= ARROW_FROM else None
        if columns:
            lines = range(line, line + len(columns["op"]))
            line += len(lines)
        else:
            cells, numbers = delimited.cells_of(source, header, block, line)
            lines = np.array(numbers)  # type: ignore[assignment]
            columns = _parse_cells(cells, header, _places(source, lines))
            line += block.count(b"\n")
        yield columns, _places(source, lines)


def _parse_regular(block: bytes, header: Header) -> dict[str, np.ndarray] | None:
    """The columns, if every line is an event that is written in integers."""
    import pyarrow as pa
    from pyarrow import csv

    from jitalloc.traces.formats.arrow import numpy_columns

    types = {str(at): pa.int64() for at in header.positions.values()}
    types[str(header.positions["op"])] = pa.dictionary(pa.int32(), pa.string())
    try:
        table = csv.read_csv(
            pa.BufferReader(_own_copy(block)),
            csv.ReadOptions(column_names=list(map(str, range(len(header.cells))))),
            csv.ParseOptions(delimiter=header.delimiter, ignore_empty_lines=False),
            csv.ConvertOptions(column_types=types, include_columns=list(types), null_values=[""]),
        )
    except pa.ArrowInvalid:
        return None
    if b'"' in block and len(table) != block.count(b"\n") + (not block.endswith(b"\n")):
        return None
    columns = numpy_columns({name: table[str(at)] for name, at in header.positions.items()})
    return None if any(column.dtype == object for column in columns.values()) else columns


def _own_copy(block: bytes) -> Any:
    """Arrow's threads may drop a buffer after Python has shut down, so it must not be Python's."""
    import pyarrow as pa

    buffer = pa.allocate_buffer(len(block))
    memoryview(buffer).cast("B")[:] = block
    return buffer


def _parse_cells(
    cells: Mapping[str, list[str]], header: Header, places: Places
) -> dict[str, np.ndarray]:
    columns = {"op": op_codes(np.array(cells["op"], object), places)}
    for name in list(cells)[1:]:
        texts = cells[name]
        try:
            columns[name] = np.fromiter(map(int, texts), np.int64, len(texts))
        except (ValueError, OverflowError):
            if name != "id":
                texts = plain_numbers(name, texts, header.delimiter, places)
            columns[name] = np.array(texts, object)
    return columns


def describe(source: Source) -> tuple[Origin, int]:
    """The origin and the number of events, which takes one pass over the file."""
    return _origin(source), sum(len(columns["op"]) for columns, _ in batches(source))


def _origin(source: Source) -> Origin:
    return Origin(source=source.name, format="csv")


def read(source: Source, device: int | str | None = None) -> Trace:
    parts, places, starts = [], [], [0]
    for columns, where in batches(source):
        parts.append(columns)
        places.append(where)
        starts.append(starts[-1] + len(columns["op"]))
        check_length(source, starts[-1])

    def of_event(event: int) -> str:
        part = bisect.bisect_right(starts, event) - 1
        return places[part].of_event(event - starts[part])

    return assemble(joined(parts), _origin(source), Places(source.name, of_event))


def write(
    file: IO[bytes], parts: Iterable[Mapping[str, np.ndarray]], names: Sequence[str], origin: Origin
) -> None:
    """Plain, unquoted rows. Streams are unsigned, as the handles that they stand for are."""
    from pyarrow import csv

    from jitalloc.traces.formats.arrow import arrow_table

    file.write(",".join(names).encode() + b"\n")
    options = csv.WriteOptions(include_header=False, quoting_style="none", batch_size=1 << 16)
    for part in parts:
        table = arrow_table({**part, "stream": part["stream"].view(np.uint64)}, names)
        csv.write_csv(table, file, options)
