"""What the real allocator did in a snapshot, and what the file lacks to reproduce it."""

from typing import Any

import numpy as np

from jitalloc.formats.snapshot.events import EventTable
from jitalloc.formats.snapshot.lifetimes import Lifetimes, start_block_sizes
from jitalloc.formats.snapshot.segments import Rewound, count_outside_segments
from jitalloc.formats.snapshot.settings import Settings
from jitalloc.formats.snapshot.tables import MAP, OOM, SEGMENT_ALLOC, Snapshot
from jitalloc.formats.snapshot.unstated import lacks_freed_blocks
from jitalloc.traces.origin import FAILURE, UNKNOWN, Recording
from jitalloc.units import MAX_SIZE

FILTERED = (
    "The history lacks blocks that were freed during it, as after trace_plot(filter_freed=True), "
    "so the real peak may be much higher. Use the snapshot itself, or a page without the filter."
)


def recording_of(
    snapshot: Snapshot, settings: Settings, rewound: Rewound, lives: Lifetimes, events: EventTable
) -> Recording:
    """Adds a note to `snapshot` if its freed blocks were filtered out."""
    entries = snapshot.entries
    old = Lifetimes(*(column[lives.allocated == UNKNOWN] for column in lives))
    start_blocks, misplaced = start_block_sizes(snapshot, old, rewound.start, settings)
    calls = events.system_calls()

    ooms = np.flatnonzero(entries.action == OOM)
    failures = np.zeros(len(ooms), FAILURE)
    failures["event"] = events.before(ooms)
    failures["device_free"] = np.maximum(
        entries.records.some(ooms).integers("device_free", UNKNOWN), UNKNOWN
    )
    capacity = None
    if len(ooms) and 0 <= failures["device_free"][0] <= MAX_SIZE:
        reserved = np.append(rewound.reserved_before, snapshot.segments["size"].sum())
        at_failure = reserved[np.searchsorted(rewound.calls, ooms[0])]
        capacity = min(int(at_failure + failures["device_free"][0]), MAX_SIZE)

    changed, switched = _with_expandable(snapshot, settings, rewound)
    if snapshot.invented or not snapshot.has_layout:
        missing = "the allocator's segments, which profile_plot only invents"
        missing = missing if snapshot.invented else "the allocator's final state"
        return Recording(
            "torch-caching", changed, start_blocks=start_blocks, failures=failures, missing=missing
        )
    lacks = {
        "some entries of blocks (was recording paused, or skip_actions set?)": snapshot.repairs,
        "some entries of segments (was recording paused, or skip_actions set?)": (
            rewound.contradictions or count_outside_segments(snapshot, rewound)
        ),
        "a starting state whose blocks fit into its segments": misplaced,
        "the allocation that its last segment was for": len(calls) < len(rewound.calls),
        "the moment at which expandable_segments was changed": switched,
    }
    if lacks_freed_blocks(snapshot):
        lacks = {"the blocks that were freed (was filter_freed or skip_actions set?)": True}
        snapshot.notes.append(FILTERED)
    return Recording(
        "torch-caching",
        changed,
        capacity,
        rewound.peak_reserved,
        rewound.start,
        start_blocks,
        calls,
        failures,
        missing="; ".join(what for what, lacking in lacks.items() if lacking),
    )


def _with_expandable(
    snapshot: Snapshot, settings: Settings, rewound: Rewound
) -> tuple[dict[str, Any], bool]:
    """The settings, with `expandable_segments` as the allocator behaved, and whether it changed.

    Old snapshots record no settings, and a platform without expandable segments ignores that one.
    """
    action = snapshot.entries.action[rewound.calls[rewound.pool == 0]]
    maps, mallocs = MAP in action, SEGMENT_ALLOC in action
    changed = dict(settings.changed)
    expandable = changed.pop("expandable_segments", False)
    ordinary_pools = snapshot.segments[snapshot.segments["pool"] == 0]
    if maps != mallocs:
        expandable = maps
    elif len(ordinary_pools) and (snapshot.settings is None or expandable):
        expandable = ordinary_pools["expandable"].any()
    return changed | ({"expandable_segments": True} if expandable else {}), maps and mallocs
