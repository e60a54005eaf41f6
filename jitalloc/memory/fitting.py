"""The settings that an arena adds to its policy, so that it fills its capacity and is aligned."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from jitalloc.errors import ArgumentError
from jitalloc.policies import bfc, paddle_buddy
from jitalloc.policies.model import Policy
from jitalloc.policies.torch_caching import pools as torch_pools
from jitalloc.units import GiB, MiB

_ROOM = 4 * GiB
"""The largest default segment from a system that does not say what it has room for."""

_UNITS: dict[str, Callable[[Mapping[str, Any]], int]] = {
    "paddle-buddy": lambda values: math.gcd(paddle_buddy.HEADER, values["min_chunk_size"] or 0),
    "paddle-auto-growth": lambda values: math.gcd(values["alignment"], MiB),
    "torch-caching": lambda values: 1 if values["roundup_power2_divisions"] else torch_pools.UNIT,
    "bfc": lambda values: bfc.UNIT,
    "tlsf": lambda values: values["alignment"],
    "binary-buddy": lambda values: values["min_block_size"],
}
"""A number that divides every offset that the policy gives."""

STATELESS_REFUSERS = ("paddle-buddy", "tlsf", "binary-buddy")
"""The policies in which a refused request changes nothing."""


def fitted(policy: Policy, capacity: int | None, alignment: int, system: object) -> Policy:
    """The policy with defaults that suit an arena. Settings that the user gave are kept."""
    values = policy.settings
    if policy.name == "torch-caching" and values["expandable_segments"]:
        raise ArgumentError("an arena cannot have expandable_segments: its segments never grow")
    room = getattr(system, "_room", None) or _ROOM
    sizes = _segment_sizes(policy, capacity, room) if capacity else {}
    added = {name: value for name, value in sizes.items() if policy._given.get(name) is None}
    unit = _UNITS[policy.name](values) if policy.name in _UNITS else 1
    if unit % alignment and (values["align"] or 1) < alignment:
        added["align"] = alignment
    return policy.replace(**added)


def _segment_sizes(policy: Policy, capacity: int, room: int) -> dict[str, Any]:
    """One segment if the system has room for it, since no block can span two."""
    whole: dict[str, dict[str, Any]] = {
        "paddle-buddy": {"max_chunk_size": capacity},
        "tlsf": {"pool_size": capacity & -policy.settings.get("alignment", 1) or 1},
        "bfc": {"allow_growth": False},
    }
    if capacity <= room and policy.name in whole:
        return whole[policy.name]
    return policy._model.sized_for(capacity)
