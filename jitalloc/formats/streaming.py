"""A file as a stream."""

import os
from collections.abc import Iterator
from dataclasses import replace

from jitalloc.errors import ArgumentError, FileError
from jitalloc.files.source import Source
from jitalloc.formats.protocol import Batch, BatchFormat, RowSource
from jitalloc.formats.registry import format_to_read
from jitalloc.formats.tables.batches import Division, events_of, with_owners
from jitalloc.traces.chunk import Chunk, Linker
from jitalloc.traces.columns import Places
from jitalloc.traces.tables.rows import Rows
from jitalloc.traces.trace import Stream, check_stacks


class FileStream(Stream):
    """The events of one device of a file, which is opened anew for each replay."""

    def __init__(self, path: str | os.PathLike[str], device: int | str | None) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ArgumentError(f"a stream is read from a path, not {type(path).__name__}")
        self._path = os.path.abspath(os.path.expanduser(path))
        if os.path.exists(self._path) and not os.path.isfile(self._path):
            raise FileError(f"cannot stream {path}: it is not a regular file")
        with Source(path, limit=None) as source:
            format = format_to_read(source)
            if not isinstance(format, BatchFormat):
                raise source.error("only Parquet and CSV can be read as a stream; convert it first")
            self._table = format.table
            table = self._table(source)
            batches = with_owners(table.batches()) if table.has_owners else ()
            self._division = Division(table.origin, (owned for _, owned in batches))
            self._name, notes = self._division.menu.pick(device)
            origin, events = self._division.menu.origin_of(self._name, table.origin), table.events
            if events is None:
                rows, parts = self._events(table)
                events = sum(len(columns["op"]) for columns, _ in parts)
                origin = rows.noted(origin)
        super().__init__((), events)
        self.origin = replace(origin, notes=(*notes, *origin.notes))

    def _events(self, table: RowSource) -> tuple[Rows, Iterator[Batch]]:
        if not table.has_owners:
            return events_of(table, table.batches())
        return events_of(table, self._division.rows_of(self._name, with_owners(table.batches())))

    def __iter__(self) -> Iterator[Chunk]:
        linker, events = Linker(Places(self.origin.source)), 0
        with Source(self._path, limit=None) as source:
            for columns, places in self._events(self._table(source))[1]:
                chunk = linker.link(columns, places)
                check_stacks(chunk, self.origin, events)
                events += len(chunk)
                if events > len(self):
                    break
                yield chunk
            if events != len(self):
                raise source.error(f"it no longer has {len(self):,} events, as it did when opened")
