"""Replays a trace through a policy."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from jitalloc.answers.result import Result
from jitalloc.errors import ArgumentError, unknown_name
from jitalloc.policies.policy import Policy
from jitalloc.policies.registry import PolicyLike
from jitalloc.replay.inputs import (
    Events,
    TraceLike,
    as_capacity,
    as_events,
    is_as_recorded,
    policy_for,
    recorded_capacity,
)
from jitalloc.replay.match import Matcher
from jitalloc.replay.recorded import Inconsistent
from jitalloc.replay.run import Run, Setup
from jitalloc.units import Size, format_size

STARTS = ("auto", "recorded", "fresh")

DAMAGE_DONE = (
    "From a fresh start the recorded failure does not occur: the damage was done before the "
    "recording began."
)

_SHOWN: "WeakKeyDictionary[Events, dict[str, Any]]" = WeakKeyDictionary()
"""The settings with which each recording is reproduced exactly."""

_PLACEMENTS = ("segment", "offset", "block", "reserved")
_LEVELS = ("requested", "allocated", "reserved")


def simulate(
    trace: TraceLike,
    policy: PolicyLike | None = None,
    capacity: Size | None = None,
    *,
    record: bool = False,
    start: str = "auto",
) -> Result:
    """Replay a trace, in memory that follows its live blocks and not its events.

    The policy defaults to the allocator that recorded the trace, or else `paddle-buddy`. An
    allocation that fails is counted, and the replay goes on. `start` is `"recorded"` to reproduce
    a recording from its own starting state, `"fresh"` to let the policy place the blocks that
    predate it, or `"auto"` for the first where that is possible. `record` keeps every placement.
    """
    if start not in STARTS:
        raise unknown_name("start", start, STARTS)
    events = as_events(trace)
    setup = Setup(
        events, policy_for(events, policy, resized=capacity is not None), as_capacity(capacity)
    )
    obstacle = "" if start == "fresh" else _obstacle(setup)
    if start != "fresh" and not obstacle:
        try:
            return _reproduce(replace(setup, recorded=True), record)
        except Inconsistent as error:
            obstacle = str(error)
    if start == "recorded":
        raise ArgumentError(f"{events.origin.source} cannot start as recorded: {obstacle}")
    chosen = what_if_policy(events, policy, resized=capacity is not None)
    result = replay(replace(setup, policy=chosen), record)
    return replace(result, notes=(*result.notes, *_caveats(result, obstacle)))


def what_if_policy(trace: Events, policy: PolicyLike | None, resized: bool) -> Policy:
    """The policy for a fresh start, with a rule for ties that the recording has shown to hold."""
    chosen, recording = policy_for(trace, policy, resized), trace.origin.recording
    unsaid = chosen.model.guesses()[1:]
    if not (unsaid and recording and recording.allocator == chosen.name):
        return chosen
    if trace not in _SHOWN:
        setup, _SHOWN[trace] = Setup(trace, policy_for(trace, None), None, recorded=True), {}
        with contextlib.suppress(Inconsistent):
            result = None if _obstacle(setup) else _reproduce(setup, record=False)
            if result and result.match and result.match.first_difference is None:
                _SHOWN[trace] = result.policy.changed
    for guess in unsaid:
        # Fresh segments get rising addresses, so ties by address change nothing.
        if (
            guess.items() <= _SHOWN[trace].items()
            and not chosen.replace(**guess).model.ties_by_address()
        ):
            return chosen.replace(**guess)
    return chosen


def _caveats(result: Result, obstacle: str) -> Iterator[str]:
    """What a fresh start does not say for itself."""
    trace = result._setup.trace
    recording = trace.origin.recording
    if recording is None:
        return
    recorded = policy_for(trace, None)
    if obstacle and result.match and not result.match.missing:
        yield f"It cannot start as recorded: {obstacle}."
    if not result.match and recorded.changed and recorded.name == result.policy.name:
        yield f"These settings replace the recorded ones: {recorded}."
    had = recorded_capacity(trace) if len(recording.failures) else None
    if had is None or result.failure_count:
        return
    if result.capacity is None and result.peak_reserved > had:
        yield f"The recorded job had only {format_size(had)}: give that capacity to test this."
    elif result.match and (result.capacity or 0) <= had and len(recording.start_blocks):
        yield DAMAGE_DONE


def _obstacle(setup: Setup) -> str:
    """Why the replay cannot be a reproduction; empty if it can."""
    recording = setup.trace.origin.recording
    if recording is None:
        return "it does not record what an allocator did"
    if not is_as_recorded(setup.trace, setup.policy):
        return f"it was recorded with {policy_for(setup.trace, None)}, not {setup.policy}"
    if not len(recording.start_segments) and not len(recording.system_calls):
        return "it records no segments"
    reserved = int(recording.start_segments["size"].sum())
    if setup.capacity is not None and reserved > setup.capacity:
        return f"it starts with {format_size(reserved)} reserved, which is more than the capacity"
    return ""


def _reproduce(setup: Setup, record: bool) -> Result:
    """Try what the recording leaves unsaid, and keep the replay that follows it best."""
    policy, recording = setup.policy, setup.trace.origin.recording
    assert recording is not None
    best, best_score = None, -1
    for oldest_first in (True, False)[: 1 + (len(recording.start_segments) > 1)]:
        for guess in policy.model.guesses():
            tried = replace(setup, policy=policy.replace(**guess), oldest_first=oldest_first)
            if not oldest_first and tried.policy.model.ties_by_address():
                continue
            result = replay(tried, record)
            assert result.match is not None
            if result.match.first_difference is None:
                return result
            if result.match.matched > best_score:
                best, best_score = result, result.match.matched
    assert best is not None
    return best


def replay(setup: Setup, record: bool = False) -> Result:
    run, origin = Run(setup), setup.trace.origin
    recording = origin.recording if is_as_recorded(setup.trace, setup.policy) else None
    matcher = recording and Matcher(recording)
    parts = defaultdict(list)
    for piece in run.slices(record or setup.recorded):
        if matcher and setup.recorded:
            matcher.add(piece)
        for name in _PLACEMENTS if record else ():
            parts[name].append(piece.record[name].copy())

    heap, capacity = run.heap, setup.capacity
    if recording and setup.recorded and capacity is None and len(recording.failures):
        capacity = recording.capacity
    points = -(-run.events // heap.stride)
    levels = heap.timeline.reshape(-1, len(_LEVELS))[:points].T.copy()
    placements = {
        name: np.concatenate([*parts[name], np.empty(0, np.int64)]) for name in _PLACEMENTS
    }
    peak_requested, peak_allocated, peak_reserved = heap.peaks()
    return Result(
        policy=setup.policy,
        capacity=capacity,
        start="recorded" if setup.recorded else "fresh",
        events=run.events,
        peak_requested=peak_requested,
        peak_allocated=peak_allocated,
        peak_reserved=peak_reserved,
        failure_count=heap.failure_count,
        failures=heap.failures[: heap.failure_count].tolist(),
        system_allocations=heap.system_allocations,
        system_frees=heap.system_frees,
        retries=heap.retries,
        match=matcher.match(peak_reserved) if matcher else None,
        notes=tuple(origin.remarks()),
        timeline={
            "event": np.arange(points) * heap.stride,
            **dict(zip(_LEVELS, levels, strict=True)),
        },
        placements=placements if record else None,
        _setup=setup,
    )
