"""The settings that an arena adds to its policy, so that it fills its capacity and is aligned."""

from jitalloc.memory.system import SystemAllocator, largest_segment
from jitalloc.policies.policy import Policy


def fitted(policy: Policy, capacity: int | None, alignment: int, system: SystemAllocator) -> Policy:
    """The policy with defaults that suit an arena. Settings that the user gave are kept."""
    model, values = policy.model, policy.settings
    model.check_arena()
    # No block can span two segments, so take one if the system has room for it.
    room = largest_segment(system)
    sizes = model.arena_defaults(capacity, one_segment=capacity <= room) if capacity else {}
    added = {name: value for name, value in sizes.items() if policy.given.get(name) is None}
    if model.unit() % alignment and (values["align"] or 1) < alignment:
        added["align"] = alignment
    return policy.replace(**added)
