"""Notes on what costs a job time, and not memory: retries, and needless releases."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from jitalloc.engine.ops import OP_RELEASE
from jitalloc.replay.altered import Muted
from jitalloc.replay.outcome import Outcome
from jitalloc.replay.run import Run, Setup
from jitalloc.traces.chunk import Chunk
from jitalloc.traces.stacks import source_line
from jitalloc.units import format_size

_MANY_CALLS = 20
"""Releases get a note if they add at least this many system calls."""


def _empties_cache(chunk: Chunk) -> np.ndarray:
    """For each event: whether it is a release, and not that of a private pool."""
    return (chunk.op == OP_RELEASE) & (chunk["pool"] == 0)


def cost_notes(outcome: Outcome) -> Iterator[str]:
    """If the trace has releases, this replays it twice more."""
    if (retries := outcome.retries - outcome.failure_count) > 0:
        besides = ", besides those that failed" if outcome.failure_count else ""
        yield (
            f"Retries: {retries:,}{besides}. Each time, the allocator found no room and gave its "
            "cache back before it could serve the request, which on a GPU waits for the device."
        )
    trace, releases = outcome.setup.trace, Counter[int]()
    for chunk in trace:
        releases.update(chunk["stack"][_empties_cache(chunk)].tolist())
    if not releases:
        return
    muted = Muted(trace, lambda chunk, _: _empties_cache(chunk))
    released, cached = (
        Run(Setup(events, outcome.policy, outcome.capacity)).finish().heap
        for events in (trace, muted)
    )
    calls = np.array([heap.system_allocations + heap.system_frees for heap in (released, cached)])
    if calls[0] - calls[1] < _MANY_CALLS or cached.failure_count > released.failure_count:
        return
    lines = Counter[str]()
    for stack, count in releases.items():
        lines[source_line(trace.origin.stacks[stack])] += count
    [(line, count)] = lines.most_common(1)
    place = f", {count:,} of them at {line}," if line else ","
    yield (
        f"Releases such as empty_cache(): {releases.total():,}{place} which cost system calls. "
        f"From a fresh start the trace makes {calls[0]:,} with them and {calls[1]:,} without, "
        f"and reserves {format_size(released.peaks()[2])} and {format_size(cached.peaks()[2])}."
    )
