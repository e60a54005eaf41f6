"""Makes the trace of one device of a snapshot."""

import numpy as np

from jitalloc.formats.snapshot.events import EventTable
from jitalloc.formats.snapshot.lifetimes import find_lifetimes
from jitalloc.formats.snapshot.recording import recording_of
from jitalloc.formats.snapshot.releases import program_releases
from jitalloc.formats.snapshot.segments import rewind_segments
from jitalloc.formats.snapshot.settings import read_settings
from jitalloc.formats.snapshot.tables import OTHER, Snapshot
from jitalloc.formats.snapshot.unstated import with_unstated
from jitalloc.traces.origin import Origin
from jitalloc.traces.trace import Trace, assemble

NO_HISTORY = (
    "The snapshot holds {}, so this is its final state. To record history, call "
    "torch.cuda.memory._record_memory_history(max_entries=1_000_000) before the work."
)
UNKNOWN_ACTIONS = "skipped entries of an unknown kind"


def build_trace(snapshot: Snapshot) -> Trace:
    """The blocks alive at the start, in address order, and then the recorded events."""
    settings = with_unstated(snapshot, read_settings(snapshot.settings, snapshot.source))
    rewound = rewind_segments(snapshot, settings)
    lives = find_lifetimes(snapshot)
    releases = program_releases(snapshot, rewound, settings)
    events = EventTable(snapshot, rewound, lives, releases)
    recording = recording_of(snapshot, settings, rewound, lives, events)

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
