"""What a trace holds besides its events: where it came from and what the real allocator did."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np

UNKNOWN = -1
"""In the `address`, `time`, `step` and `free_requested` columns: nothing was recorded."""

SEGMENT = np.dtype(
    [
        ("address", "i8"),
        ("size", "i8"),
        ("stream", "i8"),
        ("pool", "i8"),
        ("small", "?"),
        ("expandable", "?"),
    ]
)
"""A segment, or one mapped stretch of an expandable segment."""

SYSTEM_CALL = np.dtype([("event", "i8"), ("address", "i8"), ("change", "i8")])
"""Memory got from the system (`change` > 0) or given back (< 0) during an event."""

FAILURE = np.dtype([("event", "i8"), ("device_free", "i8")])
"""An allocation that failed, and the bytes that the device still had, or `UNKNOWN`."""

USE = np.dtype([("event", "i8"), ("allocation", "i8"), ("written", "?")])
"""After `event` events had happened, the program used the block made by event `allocation`."""

_FRAMEWORKS = {
    **dict.fromkeys(("torch-snapshot", "torch-profiler"), "pytorch"),
    **{
        f"paddle-{kind}": "paddle"
        for kind in ("profiler", "stats-log", "buddy-log", "auto-growth-log")
    },
    **dict.fromkeys(("malloc-lab", "mtrace", "valgrind", "memray"), "malloc"),
}
"""The framework of each format that only one writes."""


class Frame(NamedTuple):
    """One call in a stack."""

    filename: str
    line: int
    name: str


Stack = tuple[Frame, ...]
"""Frames, innermost first."""


def _summary(record: Any, counted: tuple[str, ...]) -> str:
    """Like a dataclass's `repr`, with only the length of each field that may be long."""
    shown = [
        f"{name}=<{len(value):,}>" if name in counted else f"{name}={value!r}"
        for name, value in ((each.name, getattr(record, each.name)) for each in fields(record))
    ]
    return f"{type(record).__name__}({', '.join(shown)})"


@dataclass(frozen=True, eq=False)
class Recording:
    """What the real allocator did. The addresses that it gave are a trace column."""

    allocator: str
    """The name of the policy that models it."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """That policy's settings, as numbers, booleans and text."""
    capacity: int | None = None
    """The memory that the allocator could use, if the file states it."""
    peak_reserved: int | None = None
    start_segments: np.ndarray = field(default_factory=lambda: np.empty(0, SEGMENT))
    """The segments held before the recording began, in address order."""
    start_blocks: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    """The block size of each of the trace's first events: the blocks alive at the start."""
    system_calls: np.ndarray = field(default_factory=lambda: np.empty(0, SYSTEM_CALL))
    failures: np.ndarray = field(default_factory=lambda: np.empty(0, FAILURE))
    missing: str = ""
    """What the file lacks for an exact reproduction, as a phrase; empty if nothing."""

    def __repr__(self) -> str:
        return _summary(self, ("start_segments", "start_blocks", "system_calls", "failures"))


@dataclass(frozen=True, eq=False)
class Origin:
    """Everything about a trace that is not a column."""

    source: str = "trace"
    """The trace's name in messages, such as its file's name."""
    format: str = ""
    device: str = ""
    """`"cpu"`, `"cuda:1"` or the like, if the file states it."""
    stacks: tuple[Stack, ...] = ((),)
    """What the `stack` column points into. In a recording the first is empty."""
    recording: Recording | None = None
    repairs: Mapping[str, int] = field(default_factory=dict)
    """For each kind of repair that the reader made: a phrase that describes it, and a count."""
    notes: tuple[str, ...] = ()
    """Sentences that anyone who reads a result of this trace should see."""
    framework: str = ""
    """What made the allocations, if the file shows it: `"pytorch"`, `"paddle"`, `"tensorflow"`,
    `"jax"` or `"malloc"`."""
    uses: np.ndarray = field(default_factory=lambda: np.empty(0, USE))
    """The uses of blocks between their birth and death, in order. Most traces have none."""

    def __post_init__(self) -> None:
        if not self.framework:  # which also serves Parquet files that were written without one
            object.__setattr__(self, "framework", _FRAMEWORKS.get(self.format, ""))

    def __repr__(self) -> str:
        return _summary(self, ("stacks", "uses"))

    @property
    def old_blocks(self) -> int:
        """How many of the first events stand for blocks that are older than the recording."""
        return len(self.recording.start_blocks) if self.recording else 0

    def remarks(self) -> list[str]:
        """The repairs and notes, one line each."""
        return [f"{what}: {count:,}" for what, count in self.repairs.items()] + list(self.notes)
