"""What the module of a format must provide."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import IO, NamedTuple, Protocol, runtime_checkable

import numpy as np

from jitalloc.files.source import Source
from jitalloc.formats.devices import Devices
from jitalloc.traces.columns import Places
from jitalloc.traces.origin import Origin
from jitalloc.traces.trace import Trace

Columns = Mapping[str, np.ndarray]
Batch = tuple[dict[str, np.ndarray], Places]
"""Some events as columns, and the place of each in the file. The batch's first event is 0."""


class RowSource(NamedTuple):
    """A table of events that can be read more than once."""

    origin: Origin
    batches: Callable[[], Iterable[Batch]]
    """Reads its rows, in order."""
    id_column: object
    """Its own name for its ids."""
    has_owners: bool
    """Whether a column such as `device` or `rank` may divide it."""
    events: int | None = None
    """The number of events, if jitalloc wrote the table, so that each row is a finished event."""
    keeps_time: bool = True
    """False if its `time` column is only checked for order, and is left out of the trace."""


@runtime_checkable
class Format(Protocol):
    """A format that can be read."""

    def matches(self, source: Source) -> bool:
        """Whether the file's content is in this format. The file's name is never used."""

    def read(self, source: Source) -> Trace | Devices:
        """The trace, or `Devices` if a file of this format may hold several.

        Raises `TraceError`, naming the place, if the file is not valid.
        """


@runtime_checkable
class BatchFormat(Format, Protocol):
    """A format that can also be streamed and written, a batch of events at a time."""

    COLUMNS: Sequence[str]
    """The columns that a file can hold, in their order."""
    ALWAYS_WRITTEN: Sequence[str]
    """The columns that are written even if the trace lacks them."""

    def table(self, source: Source) -> RowSource:
        """The file's rows, which are not read yet."""

    def write(
        self, file: IO[bytes], parts: Iterable[Columns], names: Sequence[str], origin: Origin
    ) -> None:
        """Write a whole file. Each of `parts` has exactly the columns in `names`."""
