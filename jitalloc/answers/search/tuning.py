"""What `tune` found, and the advice that follows from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jitalloc.policies.policy import Policy
from jitalloc.support.text import Answer, Code, Section, Table
from jitalloc.units import format_size

_PRINTED = 8


class Candidate(NamedTuple):
    """One choice of settings. The calls and retries are those of its run in `capacity`."""

    policy: Policy
    capacity: int
    """The least capacity in which it was seen to run."""
    peak_reserved: int
    """What it reserves when it has room to spare."""
    system_calls: int
    retries: int
    fits: bool | None
    """Whether it ran in the device's capacity, if that is known. Needing less is no proof."""

    @property
    def line(self) -> str:
        """The line to paste."""
        return self.policy.line

    def to_dict(self) -> dict[str, Any]:
        return self._asdict() | {"policy": str(self.policy), "line": self.line}


@dataclass(frozen=True, repr=False)
class Tuning(Answer, Sequence[Candidate]):
    """Candidates by the capacity that they need, those that fit first. All started fresh."""

    candidates: tuple[Candidate, ...]
    baseline: Candidate | None
    """The settings that the search began with; None if they fail in any capacity."""
    lower_bound: int
    """The peak of live data, which no setting can go below."""
    capacity: int | None
    """The device's memory, as given or recorded."""
    notes: tuple[str, ...]
    _delays: bool

    def __getitem__(self, rank: Any) -> Any:
        return self.candidates[rank]

    def __len__(self) -> int:
        return len(self.candidates)

    @property
    def _shortfall(self) -> int:
        """By how much live data alone exceeds the capacity; 0 if it does not."""
        return 0 if self.capacity is None else max(self.lower_bound - self.capacity, 0)

    @property
    def advice(self) -> str:
        """What to do, in plain words."""
        best, base, needed = self[0], self.baseline, format_size(self[0].capacity)
        what = "Live data, with what waits on delayed frees," if self._delays else "Live data alone"
        live = f"{what} peaks at {format_size(self.lower_bound)}"
        if self._shortfall:
            short = format_size(self._shortfall)
            return f"No setting can help. {live}, which is {short} more than the capacity."
        if base is None:
            words = f"The present settings fail in any capacity. The best ones need {needed}."
        elif best == base:
            words = f"No setting tried does better than the present ones, which need {needed}."
        elif (saving := base.capacity - best.capacity) > 0:
            words = (
                f"The best settings need {needed} instead of {format_size(base.capacity)}, "
                f"which saves {format_size(saving)} ({saving / base.capacity:.1%})."
            )
        else:
            words = f"The present settings fail in this capacity. The best ones need {needed}."
        if self.capacity is not None:
            outcome = "They run" if best.fits else "None tried runs"
            words += f" {outcome} in the capacity of {format_size(self.capacity)}."
        return f"{words} {live}."

    def to_dict(self) -> dict[str, Any]:
        """The same as plain values for JSON."""
        return {
            "advice": self.advice,
            "line": self[0].line,
            "lower_bound": self.lower_bound,
            "capacity": self.capacity,
            "baseline": self.baseline and self.baseline.to_dict(),
            "candidates": [candidate.to_dict() for candidate in self],
            "notes": list(self.notes),
        }

    def sections(self) -> list[Section]:
        rows = [
            (
                format_size(candidate.capacity),
                format_size(candidate.peak_reserved),
                f"{candidate.system_calls:,}",
                f"{candidate.retries:,}",
                (candidate.policy.conf or "defaults")
                + " (present)" * (candidate == self.baseline)
                + ", fails" * (candidate.fits is False and bool(self[0].fits)),
            )
            for rank, candidate in enumerate(self)
            if rank < _PRINTED or candidate == self.baseline
        ]
        header = ("needs", "peak reserved", "system calls", "retries", "settings")
        paste = [] if self._shortfall or self[0] == self.baseline else [Code(self[0].line)]
        return [self.advice, *paste, Table(rows, header, range(4)), *self.notes]
