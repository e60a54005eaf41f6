"""Streams that alter a trace for one replay. Every event keeps its index."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np

from jitalloc.engine.ops import OP_FREE, OP_RELEASE
from jitalloc.replay.run import length_of
from jitalloc.traces.chunk import Chunk
from jitalloc.traces.trace import Events, Stream

Choice = Callable[[Chunk, np.ndarray], np.ndarray]
"""Given a chunk and its events' indices in the trace, a mask of its allocations and releases."""


class Muted(Stream):
    """A chosen allocation asks for no bytes, and a chosen release frees no block."""

    def __init__(self, trace: Events, chosen: Choice) -> None:
        super().__init__((), length_of(trace))
        self.origin, self._trace, self._chosen = trace.origin, trace, chosen

    def __iter__(self) -> Iterator[Chunk]:
        first = 0
        for chunk in self._trace:
            muted = self._chosen(chunk, np.arange(first, first + len(chunk)))
            op = np.where(muted & (chunk.op == OP_RELEASE), np.uint8(OP_FREE), chunk.op)
            columns = {name: chunk[name] for name in chunk.columns}
            yield Chunk(columns | {"op": op, "size": np.where(muted, 0, chunk.size)}, chunk.links)
            first += len(chunk)


class Cut(Stream):
    """The same events. A chunk, and so a slice of a replay, ends with each of the sorted `last`."""

    def __init__(self, trace: Events, last: np.ndarray) -> None:
        super().__init__((), length_of(trace))
        self.origin, self._trace, self._ends = trace.origin, trace, last + 1

    def __iter__(self) -> Iterator[Chunk]:
        first = 0
        for chunk in self._trace:
            ends, links = self._ends - first, chunk.links
            bounds = [0, *ends[(ends > 0) & (ends < len(chunk))].tolist(), len(chunk)]
            for start, stop in pairwise(bounds):
                lane = None if links.lane is None else links.lane[start:stop]
                columns = {name: chunk[name][start:stop] for name in chunk.columns}
                yield Chunk(columns, links._replace(slot=links.slot[start:stop], lane=lane))
            first += len(chunk)
