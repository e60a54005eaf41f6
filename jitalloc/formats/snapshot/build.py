"""Makes the trace of one device of a snapshot, with what the real allocator did in it."""

from typing import Any

import numpy as np

from jitalloc.formats.devices import Devices, Menu
from jitalloc.formats.snapshot.events import EventTable
from jitalloc.formats.snapshot.lifetimes import Lifetimes, find_lifetimes, start_block_sizes
from jitalloc.formats.snapshot.releases import program_releases
from jitalloc.formats.snapshot.segments import Rewound, count_outside_segments, rewind_segments
from jitalloc.formats.snapshot.settings import Settings, read_settings
from jitalloc.formats.snapshot.tables import MAP, OOM, OTHER, SEGMENT_ALLOC, Snapshot, WholeSnapshot
from jitalloc.formats.snapshot.unstated import lacks_freed_blocks, with_unstated
from jitalloc.traces.origin import FAILURE, UNKNOWN, Origin, Recording
from jitalloc.traces.trace import Trace, assemble
from jitalloc.units import MAX_SIZE

NO_HISTORY = (
    "The snapshot holds {}, so this is its final state. To record history, call "
    "torch.cuda.memory._record_memory_history(max_entries=1_000_000) before the work."
)
UNKNOWN_ACTIONS = "skipped entries of an unknown kind"
FILTERED = (
    "The history lacks blocks that were freed during it, as after trace_plot(filter_freed=True), "
    "so the real peak may be much higher. Use the snapshot itself, or a page without the filter."
)


def devices_of(data: Any, name: str) -> Devices:
    """The devices of a snapshot that is already loaded. `data` is left as it is."""
    contents = WholeSnapshot(data, name)
    return Devices(Menu(name, contents.present()), lambda device: _trace(contents.tabulate(device)))


def _trace(snapshot: Snapshot) -> Trace:
    """The blocks alive at the start, in address order, and then the recorded events."""
    settings = with_unstated(snapshot, read_settings(snapshot.settings, snapshot.source))
    rewound = rewind_segments(snapshot, settings)
    lives = find_lifetimes(snapshot)
    releases = program_releases(snapshot, rewound, settings)
    events = EventTable(snapshot, rewound, lives, releases)
    recording = _recording(snapshot, settings, rewound, lives, events)

    action = snapshot.entries.action
    if OTHER in action:
        snapshot.repairs[UNKNOWN_ACTIONS] = int(np.sum(action == OTHER))
    if len(action) <= 1:
        snapshot.notes.append(NO_HISTORY.format("only one entry" if len(action) else "no history"))
    origin = Origin(
        snapshot.source,
        "torch-snapshot",
        snapshot.device,
        tuple(snapshot.stacks.stacks),
        recording,
        dict(snapshot.repairs),
        tuple(snapshot.notes),
    )
    return assemble(events.columns, origin)


def _recording(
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
