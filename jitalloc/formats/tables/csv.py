"""CSV with the columns `op,id,size[,stream]`.

In a large file, PyArrow parses each block whose lines are all events written in integers. Python's
`csv` parses the other blocks, and small files, which take less time than importing PyArrow.
"""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import IO, Any

import numpy as np

from jitalloc.files.source import Source
from jitalloc.formats.devices import Devices
from jitalloc.formats.protocol import Batch, Columns, RowSource
from jitalloc.formats.tables import delimited
from jitalloc.formats.tables.batches import table_devices
from jitalloc.formats.tables.delimited import Header
from jitalloc.formats.tables.numbers import plain_numbers
from jitalloc.traces.columns import CODED, NO_OP, OPTIONAL, Places, op_code
from jitalloc.traces.origin import Origin
from jitalloc.traces.tables.column_names import (
    EVENT,
    EXACT,
    OF_TABLES,
    OWNERS,
    is_microseconds,
    left_out,
)
from jitalloc.traces.tables.rows import may_free_by_release
from jitalloc.units import KiB

ARROW_FROM = 512 * KiB
MOST_THREADS = 16
COLUMNS = (*EXACT, "call", "alignment")
"""Those that are written."""
ALWAYS_WRITTEN = (*EVENT, "stream")
_OPTIONAL = tuple(name for name in OF_TABLES if name not in (*EVENT, "address"))


def find_header(source: Source, lacking: int = 0) -> Header | None:
    return delimited.find_header(source, EVENT, _OPTIONAL, lacking)


def matches(source: Source) -> bool:
    return find_header(source) is not None


def refuse_events(source: Source, lines: list[str]) -> None:
    """Raise `TraceError` if an event is among these first lines, which have no header above."""
    for number, line in enumerate(lines, 1):
        for _, cells in delimited.splits(line):
            if len(cells) > 2 and op_code(cells[0]) != NO_OP and cells[2].strip().isdigit():
                raise source.error("there is no header, such as op,id,size, above this row", number)


def _places(source: Source, lines: Sequence[int]) -> Places:
    return Places(source.name, lambda event: f"line {lines[event]}")


def table(source: Source) -> RowSource:
    """The rows, some MiB of text at a time."""
    header = find_header(source)
    if header is None:
        raise source.error("there is no header, such as op,id,size")
    delimited.check_header(source, header, EVENT)
    refuse_events(source, source.head_text.split("\n", header.line)[: header.line - 1])
    used = header.positions
    if "time" in used and not is_microseconds(header.cells[used["time"]]):
        del used["time"]
    return RowSource(
        Origin(source=source.name, format="csv", notes=left_out(header.cells, used.values())),
        partial(_batches, source, header),
        id_column=header.cells[header.positions["id"]],
        has_owners=bool(header.found.keys() & OWNERS),
        keeps_time="time" in used,
    )


def _batches(source: Source, header: Header) -> Iterator[Batch]:
    line = header.line + 1
    for block, columns in _parsed_ahead(delimited.body(source, header), header):
        lines: Sequence[int]
        if columns:
            lines = range(line, line + len(columns["op"]))
            line += len(lines)
        else:
            cells, numbers = delimited.cells_of(source, header, block, line)
            lines = np.array(numbers)  # type: ignore[assignment]
            columns = _parse_cells(cells, header, _places(source, lines))
            line += block.count(b"\n")
        yield columns, _places(source, lines)


def _parsed_ahead(
    blocks: Iterator[bytes], header: Header
) -> Iterator[tuple[bytes, dict[str, np.ndarray] | None]]:
    """Each block with `_parse_regular` of it, which threads work out while the next are read."""
    first = list(itertools.islice(blocks, 2))
    if sum(map(len, first)) < ARROW_FROM:
        yield from ((block, None) for block in itertools.chain(first, blocks))
        return
    import pyarrow as pa

    threads = min(pa.cpu_count(), MOST_THREADS)
    waiting: deque[tuple[bytes, Future[dict[str, np.ndarray] | None]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for block in itertools.chain(first, blocks):
            waiting.append((block, pool.submit(_parse_regular, block, header)))
            if len(waiting) > 2 * threads:
                yield waiting[0][0], waiting.popleft()[1].result()
        yield from ((block, future.result()) for block, future in waiting)


def _parse_regular(block: bytes, header: Header) -> dict[str, np.ndarray] | None:
    """The columns, if every line is an event that is written in integers."""
    import pyarrow as pa
    from pyarrow import csv

    from jitalloc.traces.tables.arrow import numpy_columns

    if block.isspace() or (b"#" in block and (block.startswith(b"#") or b"\n#" in block)):
        return None
    names = list(map(str, range(len(header.cells))))
    wanted = {str(at): name for name, at in header.positions.items()}
    types = {at: pa.int64() for at, name in wanted.items() if name in EXACT}
    words = pa.dictionary(pa.int32(), pa.string())
    types |= {at: words for at, name in wanted.items() if name in CODED or name in OWNERS}
    types[str(header.positions["op"])] = pa.binary()
    try:
        parsed = csv.read_csv(
            pa.BufferReader(_own_copy(block)),
            csv.ReadOptions(use_threads=False, block_size=len(block) + 1, column_names=names),
            csv.ParseOptions(delimiter=header.delimiter, ignore_empty_lines=False),
            csv.ConvertOptions(column_types=types, include_columns=[*wanted], null_values=[""]),
        )
    except pa.ArrowInvalid:
        return None
    if b'"' in block and len(parsed) != block.count(b"\n") + (not block.endswith(b"\n")):
        return None
    columns = numpy_columns({name: parsed[str(at)] for name, at in header.positions.items()})
    exact = [name for name in columns if name in EXACT]
    if any(columns[name].dtype == object for name in exact) or may_free_by_release(columns):
        return None
    unused = [n for n in exact if n in OPTIONAL and (columns[n] == OPTIONAL[n]).all()]
    return {name: column for name, column in columns.items() if name not in unused}


def _own_copy(block: bytes) -> Any:
    """Arrow's threads may drop a buffer after Python has shut down, so it must not be Python's."""
    import pyarrow as pa

    buffer = pa.allocate_buffer(len(block))
    np.frombuffer(buffer, np.uint8)[:] = np.frombuffer(block, np.uint8)
    return buffer


def _parse_cells(
    cells: Mapping[str, list[str]], header: Header, places: Places
) -> dict[str, np.ndarray]:
    columns = {}
    for name, texts in cells.items():
        numbers = _integers(name, texts) if name not in ("op", *CODED) else None
        if numbers is None and name in EXACT and name not in ("op", "id"):
            texts = plain_numbers(name, texts, header.delimiter, places)
        columns[name] = np.array(texts, object) if numbers is None else numbers
    return columns


def _integers(name: str, texts: list[str]) -> np.ndarray | None:
    if name == "id" and "_" in "".join(texts):  # `int` reads both 1_11 and 11_1 as 111
        return None
    try:
        return np.fromiter(map(int, texts), np.int64, len(texts))
    except (ValueError, OverflowError):
        return None


def read(source: Source) -> Devices:
    return table_devices(table(source))


def write(file: IO[bytes], parts: Iterable[Columns], names: Sequence[str], origin: Origin) -> None:
    """Plain, unquoted rows. Streams are unsigned, as the handles that they stand for are."""
    import pyarrow as pa
    from pyarrow import csv

    from jitalloc.traces.tables.arrow import arrow_table

    file.write(",".join(names).encode() + b"\n")
    options = csv.WriteOptions(include_header=False, quoting_style="none", batch_size=1 << 16)
    for part in parts:
        table = arrow_table({**part, "stream": part["stream"].view(np.uint64)}, names)
        if "call" in names:
            calls = pa.array(CODED["call"]).take(table["call"])
            table = table.set_column(names.index("call"), "call", calls)
        csv.write_csv(table, file, options)
