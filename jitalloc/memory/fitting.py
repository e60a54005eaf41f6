"""The settings that an arena adds to its policy, so that it fills its capacity and is aligned."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from jitalloc.errors import ArgumentError
from jitalloc.policies import bfc, paddle_buddy
from jitalloc.policies.model import Policy
from jitalloc.policies.torch_caching import pools as torch_pools
from jitalloc.units import GiB, MiB

_LARGEST_SEGMENT = 4 * GiB
"""By default. A capacity may exceed the machine's memory, but a segment cannot."""

_UNITS: dict[str, Callable[[Mapping[str, Any]], int]] = {
    "paddle-buddy": lambda values: math.gcd(paddle_buddy.HEADER, values["min_chunk_size"] or 0),
    "paddle-auto-growth": lambda values: math.gcd(values["alignment"], MiB),
    "torch-caching": lambda values: 1 if values["roundup_power2_divisions"] else torch_pools.UNIT,
    "bfc": lambda values: bfc.UNIT,
    "tlsf": lambda values: values["alignment"],
    "binary-buddy": lambda values: values["min_block_size"],
}
"""A number that divides every offset that the policy gives."""


def fitted(policy: Policy, capacity: int | None, alignment: int) -> Policy:
    """The policy with defaults that suit an arena. Settings that the user gave are kept."""
    values = policy.settings
    if policy.name == "torch-caching" and values["expandable_segments"]:
        raise ArgumentError("an arena cannot have expandable_segments: its segments never grow")
    sizes = _segment_sizes(policy, capacity) if capacity else {}
    added = {name: value for name, value in sizes.items() if name not in policy._given}
    unit = _UNITS[policy.name](values) if policy.name in _UNITS else 1
    if unit % alignment and (values["align"] or 1) < alignment:
        added["align"] = alignment
    return policy.replace(**added)


def _segment_sizes(policy: Policy, capacity: int) -> dict[str, Any]:
    """As few segments as can be, since no block spans two. Untouched pages cost no RAM."""
    count = -(-capacity // _LARGEST_SEGMENT)
    if policy.name == "paddle-buddy":
        return {"max_chunk_size": capacity // count}
    if policy.name == "tlsf":
        return {"pool_size": capacity // count & -policy.settings["alignment"] or 1}
    if policy.name == "bfc" and count == 1:
        return {"allow_growth": False}
    return policy._model.sized_for(capacity)
