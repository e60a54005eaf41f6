"""A trace whose replay can be looked at after chosen events."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from jitalloc.replay.run import length_of
from jitalloc.traces.chunk import Chunk
from jitalloc.traces.trace import Events, Stream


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
