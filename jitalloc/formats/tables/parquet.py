"""Parquet: jitalloc's own files, which keep everything, and plain tables from elsewhere."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import IO, Any

from jitalloc.errors import JitallocError
from jitalloc.files.source import ANY_RATIO_UP_TO, MAX_RATIO, Source
from jitalloc.formats.devices import Devices
from jitalloc.formats.protocol import Batch, Columns, RowSource
from jitalloc.formats.tables.batches import check_length, table_devices
from jitalloc.support.threads import cores
from jitalloc.traces.columns import OPTIONAL, Places
from jitalloc.traces.origin import Origin
from jitalloc.traces.tables.column_names import EVENT, OWNERS, find_columns, left_out, problem_with
from jitalloc.traces.tables.table import choose_columns, named_columns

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


def table(source: Source, use_threads: bool | None = None) -> RowSource:
    """By default it is for a stream, whose reader and replay each keep a core busy."""
    from jitalloc.formats.tables.origin_json import decode_origin

    with _opened(source) as file:
        header, metadata, events = file.schema_arrow.names, file.metadata, file.metadata.num_rows
        _check_row_groups(source, metadata)
        origin = None
        if _is_ours(source, file):
            origin = decode_origin(metadata.metadata[ORIGIN_KEY], source.name, events)
    positions = choose_columns(header, source.name)
    has_owners = bool(positions.keys() & OWNERS)
    is_ours = origin is not None and not has_owners
    if is_ours:
        names = [name for name in COLUMNS if name in header]
    else:
        names = [header[at] for at in sorted({*positions.values()})]
    notes = left_out(header, map(header.index, names))
    if origin is None or not is_ours:
        origin = Origin(source=source.name, format="parquet")
    use_threads = cores() > 2 if use_threads is None else use_threads
    return RowSource(
        replace(origin, notes=(*origin.notes, *notes)),
        partial(_batches, source, names, is_ours, use_threads),
        id_column=header[positions["id"]],
        has_owners=has_owners,
        events=events if is_ours else None,
    )


def _check_row_groups(source: Source, metadata: Any) -> None:
    groups = [*map(metadata.row_group, range(metadata.num_row_groups))]
    rows = [group.num_rows for group in groups]
    if metadata.num_rows != sum(rows) or min(rows, default=0) < 0:
        raise ValueError("its counts of rows disagree")
    # A row group may be unpacked whole, so it has the limit of a compressed file.
    most = ANY_RATIO_UP_TO + MAX_RATIO * source.packed_size
    for group in groups:
        if sum(group.column(at).total_uncompressed_size for at in range(group.num_columns)) > most:
            raise source.error(
                f"a row group unpacks to more than the limit of {MAX_RATIO} times the file's size; "
                "if you trust it, write it again with smaller row groups or no compression"
            )


def _batches(source: Source, names: list[str], is_ours: bool, use_threads: bool) -> Iterator[Batch]:
    from jitalloc.traces.tables.arrow import numpy_columns

    with _opened(source) as file:
        first = 0
        for batch in file.iter_batches(BATCH_EVENTS, columns=names, use_threads=use_threads):
            batch.validate(full=True)
            places = _places(source, first)
            if is_ours:
                columns = dict(zip(batch.schema.names, batch.columns, strict=True))
                yield numpy_columns(columns), places
            else:
                yield named_columns(batch, source.name)[0], places
            first += len(batch)
        if first != file.metadata.num_rows:
            raise ValueError("its footer counts another number of rows than it has")


def _places(source: Source, first: int) -> Places:
    return Places(source.name, lambda event: f"row {first + event}")


def read(source: Source) -> Devices:
    with _opened(source) as file:
        events = file.metadata.num_rows
    rows = table(source, use_threads=True)
    check_length(source.name, events)
    if events > ANY_DENSITY_UP_TO + MAX_DENSITY * source.packed_size:
        raise source.error(
            f"its {events:,} events pass the limit of {ANY_DENSITY_UP_TO:,} plus {MAX_DENSITY:,} "
            "for each byte of the file; read it as a stream, which needs little memory"
        )
    return table_devices(rows)


def write(file: IO[bytes], parts: Iterable[Columns], names: Sequence[str], origin: Origin) -> None:
    """One row group for each part, and the origin in the footer."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    from jitalloc.formats.tables.origin_json import encode_origin
    from jitalloc.traces.tables.arrow import OP_TYPE, arrow_table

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
