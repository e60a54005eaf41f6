"""What the analyses accept as a trace, a policy and a capacity."""

import os
from collections.abc import Iterable
from typing import Any

from jitalloc.errors import ArgumentError
from jitalloc.formats import read_trace
from jitalloc.policies.policy import Policy
from jitalloc.policies.registry import DEFAULT, MODELS, PolicyLike
from jitalloc.policies.registry import policy as named_policy
from jitalloc.traces.trace import Stream, Trace
from jitalloc.units import Size, parse_size

Events = Trace | Stream
TraceLike = Events | str | os.PathLike[str] | Iterable[Any]
"""A trace, a stream, an iterable of chunks, or anything that `read_trace` takes."""


def as_events(trace: TraceLike) -> Events:
    if isinstance(trace, Events):
        return trace
    is_whole = any(hasattr(trace, name) for name in ("read", "columns", "keys"))
    if isinstance(trace, list) and trace and isinstance(trace[0], dict):
        is_whole = "blocks" in trace[0]  # a snapshot's segments, and not chunks
    if is_whole or isinstance(trace, str | bytes | os.PathLike):
        return read_trace(trace)
    if not isinstance(trace, Iterable):
        raise ArgumentError(f"a trace is a Trace, a path or an iterable of chunks, not {trace!r}")
    return Stream(trace)


def repeatable(trace: TraceLike, purpose: str) -> Events:
    """The trace, if it can be replayed more than once."""
    events = as_events(trace)
    if isinstance(events, Stream) and not events.repeatable:
        raise ArgumentError(
            f"{purpose} needs a stream that can be read again: give Stream a function or a list"
        )
    return events


def length_of(trace: Events) -> int | None:
    return trace.events if isinstance(trace, Stream) else len(trace)


def as_capacity(capacity: Size | None) -> int | None:
    return None if capacity is None else parse_size(capacity, "capacity")


def listed(values: Any) -> list[Any]:
    """The values as a list. Text, or anything else that stands alone, is a list of one."""
    return (
        list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    )


def default_name(trace: Events) -> str:
    recording = trace.origin.recording
    return recording.allocator if recording and recording.allocator in MODELS else DEFAULT


def recorded_capacity(trace: Events) -> int | None:
    """The memory that the recorded job had, where the trace tells."""
    recording = trace.origin.recording
    if recording is None:
        return None
    policy = policy_for(trace, None)
    return recording.capacity or policy.model.limit(None)


def policy_for(trace: Events, policy: PolicyLike | None, resized: bool = False) -> Policy:
    """The policy to replay with. The recorded allocator, given no settings, takes the recorded.

    On a device that is `resized`, a recorded `total_memory` follows the capacity instead.
    """
    recording = trace.origin.recording
    chosen = named_policy(default_name(trace) if policy is None else policy)
    is_bare = set(chosen.given) <= set(chosen.model.unrecorded)
    if recording and chosen.name == recording.allocator and is_bare:
        kept = {k: v for k, v in recording.settings.items() if not resized or k != "total_memory"}
        return Policy(type(chosen.model), kept | chosen.given)
    return chosen


def is_as_recorded(trace: Events, policy: Policy) -> bool:
    """Whether this is the allocator that made the trace, with the same settings."""
    recording = trace.origin.recording
    if recording is None or policy.name != recording.allocator:
        return False
    unstated = dict.fromkeys(policy.model.unrecorded)
    recorded = Policy(type(policy.model), {**recording.settings, **unstated})
    return recorded == policy.replace(**unstated)
