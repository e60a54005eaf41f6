"""A file as a stream."""

import os
from collections.abc import Iterator

from jitalloc.errors import ArgumentError, FileError
from jitalloc.files.source import Source
from jitalloc.formats.registry import format_to_stream
from jitalloc.traces.chunk import Chunk, Linker
from jitalloc.traces.columns import Places
from jitalloc.traces.trace import Stream, check_stacks


class FileStream(Stream):
    """The events of a file, which is opened anew for each replay."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ArgumentError(f"a stream is read from a path, not {type(path).__name__}")
        self._path = os.path.abspath(os.path.expanduser(path))
        if os.path.exists(self._path) and not os.path.isfile(self._path):
            raise FileError(f"cannot stream {path}: it is not a regular file")
        with Source(path, limit=None) as source:
            format = format_to_stream(source)
            origin, events = format.describe(source)
        super().__init__((), events)
        self.origin, self._batches = origin, format.batches

    def __iter__(self) -> Iterator[Chunk]:
        linker, events = Linker(Places(self.origin.source)), 0
        with Source(self._path, limit=None) as source:
            for columns, places in self._batches(source):
                chunk = linker.link(columns, places)
                check_stacks(chunk, self.origin, events)
                events += len(chunk)
                if events > len(self):
                    break
                yield chunk
            if events != len(self):
                raise source.error(f"it no longer has {len(self):,} events, as it did when opened")
