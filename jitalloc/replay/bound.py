"""The least memory that any allocator could run a trace in."""

import numpy as np

from jitalloc.compiled.jit import entry
from jitalloc.support.progress import progress
from jitalloc.traces.trace import Events


def lower_bound(trace: Events) -> int:
    """The peak of the requested bytes if no allocation fails."""
    held, level, peak = np.zeros(0, np.int64), 0.0, 0.0
    with progress("adding up", None) as advance:
        for chunk in trace:
            if len(held) < chunk.links.slots:
                held = np.pad(held, (0, 2 * chunk.links.slots - len(held)))
            level, peak = _add_up(chunk.links.slot, chunk.size, held, level, peak)
            advance(len(chunk))
    return int(peak)


@entry
def _add_up(
    slots: np.ndarray, sizes: np.ndarray, held: np.ndarray, level: float, peak: float
) -> tuple[float, float]:
    """Doubles are exact well past the largest capacity, and cannot overflow beyond it."""
    for event in range(len(slots)):
        level += sizes[event] - held[slots[event]]
        held[slots[event]] = sizes[event]
        peak = max(peak, level)
    return level, peak
