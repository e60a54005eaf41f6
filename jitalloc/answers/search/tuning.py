"""What `tune` found, and how it prints."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jitalloc.answers.search.choice import Candidate
from jitalloc.support.text import Answer, Code, Section, Table
from jitalloc.units import format_size

_PRINTED = 6


@dataclass(frozen=True, repr=False, kw_only=True)
class Tuning(Answer, Sequence[Candidate]):
    """The recommended candidate, and then the others by the objective. All started fresh."""

    candidates: tuple[Candidate, ...]
    baseline: Candidate | None
    """The settings that the search began with; None if they fail in any capacity."""
    lower_bound: int
    """The peak of live data, which no setting can go below."""
    capacity: int | None
    """The device's memory, as given or recorded."""
    objective: str
    advice: str
    """What to do, in plain words."""
    line: str
    """The line to paste; empty if no change is recommended, or no variable makes it."""
    alternatives: tuple[tuple[str, Candidate], ...] = ()
    """Other candidates worth knowing, each after a sentence that says why."""
    notes: tuple[str, ...]
    _shows_needs: bool = True

    def __getitem__(self, rank: Any) -> Any:
        return self.candidates[rank]

    def __len__(self) -> int:
        return len(self.candidates)

    def to_dict(self) -> dict[str, Any]:
        """The same as plain values for JSON. Its `line` is that of the first candidate."""
        return {
            "advice": self.advice,
            "line": self[0].line,
            "change": bool(self.line),
            "objective": self.objective,
            "lower_bound": self.lower_bound,
            "capacity": self.capacity,
            "baseline": self.baseline and self.baseline.to_dict(),
            "candidates": [candidate.to_dict() for candidate in self],
            "alternatives": [each.to_dict() | {"why": why} for why, each in self.alternatives],
            "notes": list(self.notes),
        }

    def sections(self) -> list[Section]:
        sections: list[Section] = [self.advice, *([Code(self.line)] if self.line else [])]
        for why, candidate in self.alternatives:
            sections += [why] if candidate == self.baseline else [why, Code(candidate.line)]
        if self._shows_needs:
            sections.append(self._table())
        return [*sections, *self.notes]

    def _table(self) -> Table:
        """One row for all the candidates that behave alike."""
        alike: dict[tuple[Any, ...], list[Candidate]] = {}
        for candidate in self:
            alike.setdefault(candidate[1:], []).append(candidate)
        named = {self.baseline, *(candidate for _, candidate in self.alternatives)}
        rows = []
        for rank, group in enumerate(alike.values()):
            shown = next((each for each in group if each in named), group[0])
            if rank < _PRINTED or shown in named:
                rows.append(self._row(shown, len(group) - 1))
        if left_out := len(alike) - len(rows):
            rows.append(("", "", "", "", f"... {left_out} more; --json has all"))
        return Table(
            rows, ("needs", "peak reserved", "system calls", "retries", "settings"), range(4)
        )

    def _row(self, candidate: Candidate, others: int) -> tuple[str, ...]:
        remarks = ["present"] if candidate == self.baseline else []
        remarks += ["fails"] if candidate.fits is False and self[0].fits else []
        remarks += [f"{others} more alike"] if others else []
        settings = candidate.policy.conf or "defaults"
        return (
            format_size(candidate.capacity),
            format_size(candidate.peak_reserved),
            f"{candidate.system_calls:,}",
            f"{candidate.retries:,}",
            f"{settings} ({', '.join(remarks)})" if remarks else settings,
        )
