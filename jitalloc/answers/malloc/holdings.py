"""What malloc holds at one moment, as plain data. This module needs no Numba."""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

ARENAS, MOVED_THRESHOLD = "arenas", "moved threshold"
"""The causes that only malloc has."""

CACHED_CHUNK = "(freed chunks in thread caches or fast bins)"
OWN_CHUNK = "(malloc's own records)"


class ArenaRow(NamedTuple):
    """One arena. The main one is number 0."""

    number: int
    threads: int
    held: int
    live: int
    top: int


class Blocker(NamedTuple):
    """A source line whose blocks lie just above free memory, which therefore cannot be trimmed."""

    free: int
    blocks: int
    size: int
    """The bytes of those blocks together."""
    source: str


class Threshold(NamedTuple):
    """`mmap_threshold` and `trim_threshold`, after the free of a mapped block has raised them."""

    mmap: int
    trim: int
    event: int
    """The allocation of that block."""
    source: str


@dataclass(frozen=True, kw_only=True)
class Holdings:
    """Sizes are bytes. All but `own_mappings` leave out what the program maps without malloc."""

    parts: dict[str, int]
    """`live`, `headers`, `cached`, `below` and `tops`: all that malloc holds."""
    own_mappings: int
    arenas: list[ArenaRow]
    """The arena that holds the most comes first."""
    blockers: list[Blocker]
    """Most free memory first. The list may be cut short of `blocker_count`."""
    blocker_count: int
    threshold: Threshold | None
    """None unless the thresholds have moved."""
    with_one_arena: int | None
    """What a replay with `arena_max=1` holds at the same event; None if there is one arena."""
    with_fixed_threshold: int | None
    """The same with `mmap_threshold` held at its first value; None unless it has moved."""
    trim_returns: int
    """What `malloc_trim(0)` would take off the bytes held."""
    trim_drops: int
    """The whole pages inside free chunks, which it would drop from resident memory besides."""

    @property
    def held(self) -> int:
        return sum(self.parts.values())

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {
            "held": self.held,
            "arenas": [row._asdict() for row in self.arenas],
            "blockers": [row._asdict() for row in self.blockers],
            "threshold": self.threshold and self.threshold._asdict(),
        }
