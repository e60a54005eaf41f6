"""Parquet: jitalloc's own files, which keep everything, and plain tables from elsewhere."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any

from jitalloc.errors import JitallocError
from jitalloc.files.source import ANY_RATIO_UP_TO, MAX_RATIO, Source
from jitalloc.formats.protocol import Batch, Columns
from jitalloc.formats.tables.batches import check_length, describe_batches, read_batches
from jitalloc.support.threads import cores
from jitalloc.traces.column_names import EVENT, find_columns, problem_with
from jitalloc.traces.columns import OPTIONAL, Places
from jitalloc.traces.origin import Origin
from jitalloc.traces.rows import Rows
from jitalloc.traces.table import choose_columns, named_columns
from jitalloc.traces.trace import Trace

VERSION = 1
VERSION_KEY, ORIGIN_KEY = b"jitalloc.version", b"jitalloc.origin"
BATCH_EVENTS = 1 << 18
MAX_DENSITY, ANY_DENSITY_UP_TO = 1_000, 4_000_000
"""Past its first four million, a file that is read into memory may hold 1,000 events a byte."""
COLUMNS = (*EVENT, *OPTIONAL)
ALWAYS_WRITTEN = EVENT


def matches(source: Source) -> bool:
    """Raises `NotATrace` for a Parquet file that has other columns than a trace's."""
    if not source.head.startswith(b"PAR1"):
        return False
    with _opened(source) as file:
        _is_ours(source, file)  # refuses a newer version, whose columns may differ
        if problem := problem_with(find_columns(file.schema_arrow.names, EVENT), EVENT):
            raise source.not_a_trace(problem)
    return True


@contextmanager
def _opened(source: Source) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    path = source.unpacked_path()
    try:
        with pa.OSFile(os.fsencode(path)) as file:
            options = {"thrift_string_size_limit": min(file.size(), 2**31 - 1)}
            options |= {"pre_buffer": False, "page_checksum_verification": True}
            first = pq.ParquetFile(file, **options)
            text = [c.path for c in first.schema if c.physical_type == "BYTE_ARRAY"]
            yield pq.ParquetFile(file, metadata=first.metadata, read_dictionary=text, **options)
    except (JitallocError, MemoryError):
        raise
    except (pa.ArrowException, OSError, ValueError, LookupError) as error:
        reason = " ".join(str(error).split())[:200]
        raise source.error(f"the Parquet file is cut short or damaged ({reason})") from None


def _is_ours(source: Source, file: Any) -> bool:
    version = (file.metadata.metadata or {}).get(VERSION_KEY)
    if version is not None and not 1 <= int(version) <= VERSION:
        raise source.error(
            f"its format is version {int(version)}, and this jitalloc reads up to version "
            f"{VERSION}; upgrade jitalloc"
        )
    return version is not None


def describe(source: Source) -> tuple[Origin, int]:
    """The origin and the number of events. A file from elsewhere takes one pass to tell."""
    origin, events = _footer(source)
    if origin:
        return origin, events
    return describe_batches(source, _begin, _foreign(source))


def _foreign(source: Source) -> Origin:
    return Origin(source=source.name, format="parquet")


def _footer(source: Source) -> tuple[Origin | None, int]:
    """The origin, if jitalloc wrote the file, and the number of rows."""
    from jitalloc.formats.tables.origin_json import decode_origin

    with _opened(source) as file:
        metadata = file.metadata
        events = metadata.num_rows
        groups = [metadata.row_group(at).num_rows for at in range(metadata.num_row_groups)]
        if events != sum(groups) or min(groups, default=0) < 0:
            raise ValueError("its counts of rows disagree")
        _check_unpacked_size(source, metadata)
        if _is_ours(source, file):
            return decode_origin(metadata.metadata[ORIGIN_KEY], source.name, events), events
        return None, events


def _check_unpacked_size(source: Source, metadata: Any) -> None:
    """A row group may be unpacked whole, so it has the limit of a compressed file."""
    most = ANY_RATIO_UP_TO + MAX_RATIO * source.packed_size
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        if sum(group.column(at).total_uncompressed_size for at in range(group.num_columns)) > most:
            raise source.error(
                f"a row group unpacks to more than the limit of {MAX_RATIO} times the file's size; "
                "if you trust it, write it again with smaller row groups or no compression"
            )


def batches(source: Source) -> Iterator[Batch]:
    """For a stream, whose reader and replay each keep a core busy."""
    return _begin(source, use_threads=cores() > 2)[1]


def _begin(source: Source, use_threads: bool = True) -> tuple[Rows, Iterator[Batch]]:
    with _opened(source) as file:
        header = file.schema_arrow.names
    positions = choose_columns(header, source.name)
    rows = Rows(header[positions["id"]])
    names = [header[at] for at in sorted({*positions.values()})]
    return rows, _batches(source, names, rows, use_threads)


def _batches(source: Source, names: list[str], rows: Rows, use_threads: bool) -> Iterator[Batch]:
    """`names` are the columns to read from a file that jitalloc did not write."""
    from jitalloc.traces.arrow import numpy_columns

    with _opened(source) as file:
        if ours := _is_ours(source, file):
            names = [name for name in COLUMNS if name in file.schema_arrow.names]
        first = 0
        for batch in file.iter_batches(BATCH_EVENTS, columns=names, use_threads=use_threads):
            batch.validate(full=True)
            places = _places(source, first)
            if ours:
                columns = dict(zip(batch.schema.names, batch.columns, strict=True))
                yield numpy_columns(columns), places
            else:
                yield rows.events(named_columns(batch, source.name)[0], places)
            first += len(batch)
        if first != file.metadata.num_rows:
            raise ValueError("its footer counts another number of rows than it has")


def _places(source: Source, first: int) -> Places:
    return Places(source.name, lambda event: f"row {first + event}")


def read(source: Source, device: int | str | None = None) -> Trace:
    origin, events = _footer(source)
    check_length(source, events)
    if events > ANY_DENSITY_UP_TO + MAX_DENSITY * source.packed_size:
        raise source.error(
            f"its {events:,} events pass the limit of {ANY_DENSITY_UP_TO:,} plus {MAX_DENSITY:,} "
            "for each byte of the file; read it as a stream, which needs little memory"
        )
    return read_batches(source, _begin, origin or _foreign(source))


def write(file: IO[bytes], parts: Iterable[Columns], names: Sequence[str], origin: Origin) -> None:
    """One row group for each part, and the origin in the footer."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    from jitalloc.formats.tables.origin_json import encode_origin
    from jitalloc.traces.arrow import OP_TYPE, arrow_table

    schema = pa.schema([(name, OP_TYPE if name == "op" else pa.int64()) for name in names])
    rising = [name for name in names if name in ("id", "time", "free_requested")]
    with pq.ParquetWriter(
        file,
        schema,
        compression="zstd",
        use_dictionary=[name for name in names if name not in rising],
        column_encoding=dict.fromkeys(rising, "DELTA_BINARY_PACKED"),
        store_schema=False,
        write_page_checksum=True,
    ) as writer:
        events = 0
        for part in parts:
            writer.write_table(arrow_table(part, names))
            events += len(part["op"])
        footer = {VERSION_KEY: str(VERSION), ORIGIN_KEY: encode_origin(origin, events)}
        writer.add_key_value_metadata(footer)
