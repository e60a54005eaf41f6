"""What a replay found."""

from dataclasses import asdict, dataclass, field, fields
from typing import TYPE_CHECKING, Any

import numpy as np

from jitalloc.policies.policy import Policy
from jitalloc.replay.match import Match
from jitalloc.replay.run import Setup
from jitalloc.support.text import Answer, Section, Table
from jitalloc.units import format_size

if TYPE_CHECKING:
    from jitalloc.answers.explain.explain import Explanation

_ARRAYS = ("timeline", "placements", "_setup")
_DERIVED = ("system_calls", "internal_fragmentation", "external_fragmentation")


@dataclass(frozen=True, eq=False, repr=False)
class Result(Answer):
    """The figures of one replay. Sizes are bytes. Only `placements` grows with the trace."""

    policy: Policy
    capacity: int | None
    start: str
    """`"recorded"` or `"fresh"`."""
    events: int
    peak_requested: int
    peak_allocated: int
    peak_reserved: int
    failure_count: int
    failures: list[int]
    """The indices of the first 100,000 allocations that failed."""
    system_allocations: int
    system_frees: int
    retries: int
    """How often the allocator gave its cache back to try a request again."""
    match: Match | None
    """How well it follows the recording, if the policy is the recorded one."""
    notes: tuple[str, ...]
    timeline: dict[str, np.ndarray]
    """At most 4,096 points: the `event` at which each begins, and the most bytes `requested`,
    `allocated` and `reserved` from then until the next."""
    placements: dict[str, np.ndarray] | None
    """With `record=True`: `segment`, `offset`, `block` and `reserved` after each event. The first
    three are -1 for an event that got no block."""
    _setup: Setup = field(repr=False)

    @property
    def system_calls(self) -> int:
        """How often memory was got from the system or given back."""
        return self.system_allocations + self.system_frees

    @property
    def internal_fragmentation(self) -> float:
        """The share of the peak allocated that the peak requested leaves over."""
        return 1 - self.peak_requested / self.peak_allocated if self.peak_allocated else 0.0

    @property
    def external_fragmentation(self) -> float:
        """The share of the peak reserved that the peak allocated leaves over."""
        return 1 - self.peak_allocated / self.peak_reserved if self.peak_reserved else 0.0

    def to_dict(self) -> dict[str, Any]:
        """The figures as plain values for JSON, without the timeline and the placements."""
        names = [field.name for field in fields(self) if field.name not in _ARRAYS]
        return {name: getattr(self, name) for name in (*names, *_DERIVED)} | {
            "policy": str(self.policy),
            "match": self.match and asdict(self.match) | {"share": self.match.share},
            "notes": list(self.notes),
        }

    def explain(self, event: int | None = None) -> "Explanation":
        """Account for every reserved byte at the first failure, at the peak, or at an event."""
        from jitalloc.answers.explain.explain import explain_result

        return explain_result(self, event)

    def memory_stats(self) -> dict[str, int]:
        """For `torch-caching`: the figures of `torch.cuda.memory_stats()`. It replays again."""
        from jitalloc.answers.memory_stats import memory_stats

        return memory_stats(self._setup)

    def plot(self, ax: Any = None) -> Any:
        """Draw requested, allocated and reserved bytes over time, and return Matplotlib's axes."""
        from jitalloc.answers.pictures.plots import plot_timeline

        return plot_timeline(self, ax)

    def plot_segments(self, event: int | None = None, ax: Any = None) -> Any:
        """Draw a map of the segments after an event: by default, the one that `explain` picks."""
        from jitalloc.answers.pictures.plots import plot_segments

        return plot_segments(self, event, ax)

    def sections(self) -> list[Section]:
        failures = f"{self.failure_count:,}"
        if self.failures:
            failures += f", first at event {self.failures[0]}"
        rows = [
            ("trace", f"{self._setup.trace.origin.source}, {self.events:,} events"),
            ("policy", f"{self.policy}, from a {self.start} start"),
            ("capacity", "no limit" if self.capacity is None else format_size(self.capacity)),
            ("peak requested", format_size(self.peak_requested)),
            ("peak allocated", format_size(self.peak_allocated)),
            ("peak reserved", format_size(self.peak_reserved)),
            (
                "fragmentation",
                f"{self.internal_fragmentation:.1%} internal, "
                f"{self.external_fragmentation:.1%} external",
            ),
            (
                "system calls",
                f"{self.system_allocations:,} to get, {self.system_frees:,} to give back, "
                f"{self.retries:,} retries",
            ),
            ("failures", failures),
        ]
        if self.match and str(self.match):
            rows.append(("match", str(self.match)))
        return [Table(rows + [("note", note) for note in self.notes])]
