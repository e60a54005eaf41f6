"""The parts into which reserved bytes are sorted, and the rows of an explanation's tables."""

from typing import NamedTuple

PARTS = {
    "live": "live data",
    "rounding": "rounding and headers",
    "stranded": "free, but stranded between live blocks",
    "delayed": "waiting on a delayed free",
    "other_pool": "cached in another pool or stream",
    "idle": "idle, and could be given back",
}
OLDER = "(older than the recording)"


class Pin(NamedTuple):
    """A live block, and the free bytes beside it that it keeps from going back to the system."""

    pinned: int
    size: int
    id: int
    event: int
    """Its row in the trace. A block that is older than the recording says so in `source`."""
    source: str


def place_of(pin: Pin) -> str:
    return pin.source or f"event {pin.event}"


class SourceLine(NamedTuple):
    """A source line, and the live data that was allocated there."""

    requested: int
    blocks: int
    source: str


class PoolFree(NamedTuple):
    """The free memory of one pool."""

    free: int
    largest: int
    stream: int
    private_pool: int
    """0 for the default one."""
    kind: str
    """Such as `"small"` or `"large"`, if the allocator has such pools."""


class Rank(NamedTuple):
    """One of a job's traces."""

    name: str
    peak_live: int
    peak_reserved: int
    fits: bool | None


class Difference(NamedTuple):
    """A source line on the worst trace, and on the other trace where it holds the least."""

    source: str
    live: int
    """At the trace's own peak of live data."""
    largest: int
    """The line's largest request."""
    other: str
    other_live: int
    other_largest: int
