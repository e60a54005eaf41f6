"""Searches a policy's settings for those that need the least memory."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jitalloc.analysis.bound import lower_bound
from jitalloc.analysis.capacity import Search
from jitalloc.analysis.inputs import (
    TraceLike,
    as_capacity,
    policy_for,
    recorded_capacity,
    repeatable,
)
from jitalloc.analysis.progress import counted, progress, threads
from jitalloc.analysis.simulate import DAMAGE_DONE
from jitalloc.analysis.tables import Answer, Code, Section, Table
from jitalloc.errors import ArgumentError, OutOfMemory
from jitalloc.policies.model import Policy
from jitalloc.policies.registry import PolicyLike
from jitalloc.units import Size, format_size

_PRINTED = 8
_LONG_TRACE = 100_000
_TOLERANCE = 1 / 256
"""On a long trace, the capacities of the runners-up are found only to within this share."""


class Candidate(NamedTuple):
    """One choice of settings. The calls and retries are those of its run in `capacity`."""

    policy: Policy
    capacity: int
    """The least capacity in which it was seen to run."""
    peak_reserved: int
    """What it reserves when it has room to spare."""
    system_calls: int
    retries: int

    @property
    def line(self) -> str:
        """The line to paste."""
        return self.policy.line

    def to_dict(self) -> dict[str, Any]:
        return self._asdict() | {"policy": str(self.policy), "line": self.line}


@dataclass(frozen=True, repr=False)
class Tuning(Answer, Sequence[Candidate]):
    """Candidates, from the least capacity needed to the most. All ran from a fresh start."""

    candidates: tuple[Candidate, ...]
    baseline: Candidate | None
    """The settings that the search began with; None if they fail in any capacity."""
    lower_bound: int
    """The peak of live data, which no setting can go below."""
    capacity: int | None
    """The device's memory, as given or recorded."""
    notes: tuple[str, ...]

    def __getitem__(self, rank: Any) -> Any:
        return self.candidates[rank]

    def __len__(self) -> int:
        return len(self.candidates)

    @property
    def advice(self) -> str:
        """What to do, in plain words."""
        best, needed = self[0], format_size(self[0].capacity)
        live = f"Live data alone peaks at {format_size(self.lower_bound)}"
        if self.capacity is not None and self.lower_bound > self.capacity:
            short = format_size(self.lower_bound - self.capacity)
            return f"No setting can help. {live}, which is {short} more than the capacity."
        words = f"No setting tried needs less than the present ones: {needed}."
        if self.baseline is None:
            words = f"The present settings fail in any capacity. The best ones need {needed}."
        elif saving := self.baseline.capacity - best.capacity:
            words = (
                f"The best settings need {needed} instead of {format_size(self.baseline.capacity)}"
                f", which saves {format_size(saving)} ({saving / self.baseline.capacity:.1%})."
            )
        if self.capacity is not None:
            fits = "fits in" if best.capacity <= self.capacity else "is still more than"
            words += f" That {fits} the capacity of {format_size(self.capacity)}."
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

    def _sections(self) -> list[Section]:
        rows = [
            (
                format_size(candidate.capacity),
                format_size(candidate.peak_reserved),
                f"{candidate.system_calls:,}",
                f"{candidate.retries:,}",
                (str(candidate.policy).partition(" ")[2] or "defaults")
                + " (present)" * (candidate == self.baseline),
            )
            for rank, candidate in enumerate(self)
            if rank < _PRINTED or candidate == self.baseline
        ]
        header = ("needs", "peak reserved", "system calls", "retries", "settings")
        hopeless = self.capacity is not None and self.lower_bound > self.capacity
        paste = [] if hopeless or self[0] == self.baseline else [Code(self[0].line)]
        return [self.advice, *paste, Table(rows, header, range(4)), *self.notes]


def tune(
    trace: TraceLike,
    policy: PolicyLike | None = None,
    capacity: Size | None = None,
    *,
    settings: Mapping[str, Iterable[Any]] | None = None,
    workers: int | None = None,
) -> Tuning:
    """Rank settings of a policy by the capacity that they need, starting from the given ones.

    It changes one setting at a time, keeps the best, and goes on while that helps. `settings`
    gives values to try instead, in every combination. `capacity` is the device's memory, against
    which the advice is worded.
    """
    events = repeatable(trace, "tune")
    base, device = policy_for(events, policy, resized=True), as_capacity(capacity)
    grid = [base.replace(**change) for change in combinations(settings)] if settings else None
    searches: dict[Policy, Search] = {}
    tried: set[Policy] = set()

    def rank(policy: Policy) -> tuple[int, int, int]:
        search = searches[policy]
        changes = sum(policy.settings[name] != value for name, value in base.settings.items())
        return search.capacity, changes, search.best.system_calls

    with progress("tuning", None) as advance, threads(workers) as pool:
        base._compile()
        bound = lower_bound(events)

        def search(policy: Policy) -> Search | None:
            try:
                found = Search(events, policy, bound)
            except OutOfMemory:
                return None
            return found.bisect(_TOLERANCE if found.roomy.events > _LONG_TRACE else 0)

        def run(function: Any, items: list[Any]) -> list[Any]:
            return list(counted(pool.map(function, items), advance))

        untried = list(dict.fromkeys([base, *(grid or _neighbours(base))]))
        while untried:
            tried.update(untried)
            searches |= {p: s for p, s in zip(untried, run(search, untried), strict=True) if s}
            if not searches:
                raise OutOfMemory(f"{base} fails on this trace whatever the capacity")
            nearby = () if grid else _neighbours(min(searches, key=rank))
            untried = [policy for policy in dict.fromkeys(nearby) if policy not in tried]
        # Both ends of the comparison get the full search of `min_capacity`.
        thorough = {base, min(searches, key=rank)} & searches.keys()
        run(lambda found: found.bisect().scan(), [searches[p] for p in thorough])

    candidates = {
        policy: _candidate(policy, searches[policy]) for policy in sorted(searches, key=rank)
    }
    notes, recording = events.origin.remarks(), events.origin.recording
    if recording and len(recording.failures):
        notes.append("The job may need more than this after the failure, where no recording goes.")
        had = recorded_capacity(events)
        device = had if device is None else device
        if (
            had
            and len(recording.start_blocks)
            and base in searches
            and searches[base].capacity <= had
        ):
            notes.append(DAMAGE_DONE)
    return Tuning(tuple(candidates.values()), candidates.get(base), bound, device, tuple(notes))


def combinations(settings: Mapping[str, Iterable[Any]]) -> list[dict[str, Any]]:
    """Every choice of one value for each setting. A lone value counts as a list of one."""
    lists = [
        list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
        for values in settings.values()
    ]
    for name, values in zip(settings, lists, strict=True):
        if not values:
            raise ArgumentError(f"there are no values to try for {name}")
    return [dict(zip(settings, values, strict=True)) for values in itertools.product(*lists)]


def _neighbours(policy: Policy) -> Iterator[Policy]:
    for name, values in policy._model.candidates(policy._values).items():
        for value in values:
            try:
                yield policy.replace(**{name: value})
            except ArgumentError:  # it does not go with the other settings, or with the version
                continue


def _candidate(policy: Policy, search: Search) -> Candidate:
    best = search.best
    return Candidate(
        policy, search.capacity, search.roomy.peak_reserved, best.system_calls, best.retries
    )
