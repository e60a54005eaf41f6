"""Searches a policy's settings for those that need the least memory."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jitalloc.answers.search.capacity import Search
from jitalloc.answers.search.tuning import Candidate, Tuning
from jitalloc.errors import ArgumentError, OutOfMemory
from jitalloc.formats import TraceLike
from jitalloc.policies.policy import Policy
from jitalloc.policies.registry import PolicyLike
from jitalloc.replay.bound import lower_bound
from jitalloc.replay.question import FAILURE_NEEDS_OLD_LAYOUT, Question, ask
from jitalloc.support.arguments import listed
from jitalloc.support.progress import counted, progress
from jitalloc.support.threads import threads
from jitalloc.traces.trace import Events, Stream, Trace
from jitalloc.units import Size

_LONG_TRACE = 100_000
_TOLERANCE = 1 / 256
"""On a long trace, the capacities of the runners-up are found only to within this share."""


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
    gives values to try instead, in every combination. `capacity` is the device's memory, in which
    each candidate is also run; a recorded failure gives it by default.
    """
    return tune_question(ask(trace, policy, capacity), settings, workers)


def tune_question(
    question: Question,
    settings: Mapping[str, Iterable[Any]] | None = None,
    workers: int | None = None,
) -> Tuning:
    evidence, events = question.evidence, question.repeatable("tune").trace
    base, device = question.what_if(resized=True), question.capacity
    grid = None if settings is None else [base.replace(**c) for c in combinations(settings)]
    notes, had = events.origin.remarks(), None
    if evidence.failures:
        had = evidence.capacity
        device = had if device is None else device
        notes.append("The recording ends at the failure, so the rest of the job may need more.")
        if survived := list(evidence.failures)[:-1]:
            events = _without(events, survived)
            notes.append(
                f"Earlier failures that the program survived are left out: {len(survived)}."
            )

    searches = _explore(events, base, grid, device, workers)
    ranked = sorted(searches, key=lambda policy: _rank(searches[policy], base))
    candidates = {policy: _candidate(searches[policy]) for policy in ranked}
    if evidence.old_blocks and had and base in searches and searches[base].runs_in(had):
        notes.append(FAILURE_NEEDS_OLD_LAYOUT)
    delays = any("free_requested" in chunk.columns for chunk in itertools.islice(events, 1))
    bound = searches[ranked[0]].bound
    return Tuning(
        tuple(candidates.values()), candidates.get(base), bound, device, tuple(notes), delays
    )


def _explore(
    events: Events, base: Policy, grid: list[Policy] | None, device: int | None, workers: int | None
) -> dict[Policy, Search]:
    """The search of each policy tried that can run at all."""
    searches: dict[Policy, Search] = {}
    tried: set[Policy] = set()

    def search(policy: Policy) -> Search | None:
        try:
            found = Search(events, policy, bound)
        except OutOfMemory:
            return None
        found.fits = None if device is None else found.runs_in(device)
        return found.bisect(_TOLERANCE if found.unconstrained.events > _LONG_TRACE else 0)

    def best() -> Policy:
        return min(searches.values(), key=lambda found: _rank(found, base)).policy

    with progress("tuning", None) as advance, threads(workers) as pool:
        base.compile()
        bound = lower_bound(events)
        untried = [base, *(grid or _neighbours(base))]
        while untried := [policy for policy in dict.fromkeys(untried) if policy not in tried]:
            tried.update(untried)
            searches |= {s.policy: s for s in counted(pool.map(search, untried), advance) if s}
            if not searches:
                raise OutOfMemory(f"{base} fails on this trace whatever the capacity")
            untried = [] if grid else list(_neighbours(best()))
        # Both ends of the comparison get the full search of `min_capacity`.
        ends = [searches[policy] for policy in {base, best()} & searches.keys()]
        list(counted(pool.map(lambda found: found.bisect().scan(), ends), advance))
    return searches


def _rank(search: Search, base: Policy) -> tuple[bool, int, int, int]:
    changes = sum(search.policy.settings[name] != value for name, value in base.settings.items())
    return search.fits is False, search.capacity, changes, search.best.system_calls


def _candidate(search: Search) -> Candidate:
    costs = search.unconstrained.peak_reserved, search.best.system_calls, search.best.retries
    return Candidate(search.policy, search.capacity, *costs, search.fits)


def _without(events: Events, allocations: list[int]) -> Trace:
    """The trace with these allocations made requests of no bytes."""
    trace = events.load() if isinstance(events, Stream) else events
    size = trace.size.copy()
    size[allocations] = 0
    return Trace(
        trace.op,
        trace.id,
        size,
        trace.stream,
        pool=trace["pool"],
        free_requested=trace["free_requested"],
    )


def combinations(settings: Mapping[str, Iterable[Any]]) -> list[dict[str, Any]]:
    """Every choice of one value for each setting. A lone value counts as a list of one."""
    if not isinstance(settings, Mapping):
        raise ArgumentError(f"settings must be a dict of the values to try, not {settings!r}")
    lists = [listed(values) for values in settings.values()]
    for name, values in zip(settings, lists, strict=True):
        if not values:
            raise ArgumentError(f"there are no values to try for {name}")
    return [dict(zip(settings, values, strict=True)) for values in itertools.product(*lists)]


def _neighbours(policy: Policy) -> Iterator[Policy]:
    for name, values in policy.model.candidates().items():
        for value in values:
            try:
                yield policy.replace(**{name: value})
            except ArgumentError:  # it does not go with the other settings, or with the version
                continue
