"""Finds where a job's steps start: from its annotations, its passes or its repetition."""

from typing import NamedTuple

import numpy as np

from jitalloc.answers.contents.blocks import Blocks
from jitalloc.compiled.jit import entry
from jitalloc.traces.origin import UNKNOWN, Stack
from jitalloc.traces.phases import Mark, backward_passes, passes_of

_SHORTEST_STEP = 16
"""Fewer events than this repeat two or three times by chance."""
_LONGEST_LAYER = 200
"""The most allocations that one layer of a model is taken to make."""
_PROBES = (1, 7 / 8, 5 / 8)
"""A repetition is found if it has had two periods by one of these shares of the sequence."""


def find_steps(blocks: Blocks) -> np.ndarray | None:
    """The event at which each step starts; None if the trace shows fewer than two steps.

    The last step may be unfinished. Takes O(n log n) time.
    """
    if blocks.old < len(blocks.born):
        for find in (_annotated, _by_passes, _by_repetition):
            if len(starts := find(blocks)) > 1:
                return starts
    return None


def _annotated(blocks: Blocks) -> np.ndarray:
    """The starts that the `step` column gives, without steps that allocate nothing."""
    step = np.maximum.accumulate(blocks.trace["step"])
    starts = np.flatnonzero(np.diff(step, prepend=UNKNOWN))
    return starts[np.diff(np.searchsorted(blocks.born, starts), append=len(blocks.born)) > 0]


def _by_passes(blocks: Blocks) -> np.ndarray:
    """A step ends with an update; if the optimizer allocates nothing, with a backward pass."""
    born, died, stack, mark = (
        column[blocks.old :] for column in (blocks.born, blocks.died, blocks.stack, blocks.mark)
    )
    length = len(blocks.trace)
    backward, in_backward = backward_passes(mark, born, died, length)
    in_optimizer = (mark & Mark.OPTIMIZER != 0) & ~in_backward
    updates = passes_of(in_optimizer, born, length, np.zeros(len(born), bool))
    number = backward.begun(updates.start)
    ends = updates.end[(np.diff(number, append=length) > 0) & (number > 0)]
    ends = np.searchsorted(born, ends if len(ends) > 1 else backward.end)
    if len(ends) < 2:
        return ends[:0]

    # A step starts with the stack that most often follows an end. Other allocations may come
    # first, as for logging.
    following = stack[ends[ends < len(born)]]
    opening = following[np.bincount(following)[following].argmax()]
    rows = np.flatnonzero(stack == opening)
    if len(np.unique(np.searchsorted(ends, rows, "right"))) == 1:  # each step has its own stacks
        return born[np.append(0, ends[ends < len(born)])]
    after = np.unique(np.searchsorted(rows, ends))
    after = after[after < len(rows)]
    each = after[1] - after[0] if len(after) > 1 else len(rows) - after[0]
    first = [max(after[0] - each, 0)] if after[0] else []
    return born[rows[[*first, *after]]]


def _by_repetition(blocks: Blocks) -> np.ndarray:
    """Sizes are ignored, since they change with the length of a batch."""
    born = blocks.born
    starts, last = (
        _by_stacks(blocks) if np.ptp(blocks.stack[blocks.old :]) else _by_lifetimes(blocks)
    )
    if len(starts) < 2 or (len(starts) < 4 and starts[1] - starts[0] < _SHORTEST_STEP):
        return starts[:0]
    frees = blocks.died[blocks.died < born[-1]]
    is_most_of_the_work = 2 * ((frees >= starts[0]) & (frees <= last)).sum() > len(frees)
    return starts if is_most_of_the_work and not _are_layers(blocks, starts, last) else starts[:0]


def _by_stacks(blocks: Blocks) -> tuple[np.ndarray, int]:
    """The starts of the periods in which the stacks repeat, and the last event of the last."""
    born, stack = blocks.born[blocks.old :], blocks.stack[blocks.old :]
    run = longest_repetition(stack)
    if run is None or run.period == 1:
        return born[:0], 0
    counts = np.bincount(stack[run.start : run.start + run.period], minlength=stack.max() + 1)
    once = np.flatnonzero(counts[stack] == 1)
    if not len(once):
        return born[run.start : run.stop : run.period], born[run.stop - 1]
    # A stack that comes once in a period also marks the steps that differ a little from it.
    rows = np.flatnonzero(stack == stack[once[0]])
    gaps = np.diff(rows)
    if 2 * gaps[(gaps <= 2 * run.period) & (2 * gaps >= run.period)].sum() < gaps.sum():
        return born[:0], 0
    lead = int(np.append(counts[stack[: rows[0]]][::-1] > 0, False).argmin())
    last = np.flatnonzero(counts[stack])[-1]
    return born[rows - min(lead, run.period - 1)], born[last]


def _by_lifetimes(blocks: Blocks) -> tuple[np.ndarray, int]:
    """`_by_stacks` for a trace with none. Frees are compared by the age of their blocks."""
    distance = np.zeros(len(blocks.trace) + 1, np.int64)
    distance[blocks.died] = blocks.died - blocks.born
    run = longest_repetition(distance[blocks.old : blocks.born[-1] + 1])
    if run is None:
        return blocks.born[:0], 0
    events = np.arange(run.start, run.stop) + blocks.old
    # A step starts at the allocation that finds the least live data.
    period = events[: run.period]
    before = np.where(distance[period], np.inf, blocks.level[period] - blocks.trace.size[period])
    return events[before.argmin() :: run.period], events[-1]


def _are_layers(blocks: Blocks, starts: np.ndarray, last: int) -> bool:
    """Whether a repetition that ends at event `last` may be the layers of a single pass."""
    period = slice(*np.searchsorted(blocks.born, starts[-2:]))
    if (blocks.mark[period] & Mark.BACKWARD).any() or (blocks.mark[period] & Mark.OPTIMIZER).all():
        return True  # several passes would have been found as such
    forward = blocks.mark & Mark.FORWARD != 0
    if forward[period].all():
        first, after = np.searchsorted(blocks.born, [starts[0], last + 1])
        beside = [row for row in (first - 1, after) if blocks.old <= row < len(forward)]
        inside = _places_in_model(blocks, blocks.stack[period])
        outside = _places_in_model(blocks, blocks.stack[beside][forward[beside]])
        # A step runs the whole model, and a loop over layers only a part of it.
        return len(inside) == 1 or not outside <= inside
    if forward[period].any():
        return False

    # The stacks show no phase. Layers keep their activations as a leak would, but those are
    # freed at the end, or the allocations of the model's head follow.
    kept = (blocks.born >= starts[0]) & (blocks.born < starts[-1]) & (blocks.died > last)
    if 2 * kept.sum() < len(starts):
        return False
    origin, final = blocks.trace.origin, blocks.born[-1]
    is_model_without_frames = (
        origin.framework == "pytorch" and not (blocks.mark & Mark.PYTHON).any()
    )
    if is_model_without_frames and period.stop - period.start <= _LONGEST_LAYER:
        return True
    if blocks.failed[-1]:
        return False
    released = (
        (blocks.born < starts[-1]) & (blocks.died > final) & (blocks.died < len(blocks.trace))
    )
    if (
        2 * blocks.size[released].sum() > blocks.size[kept].sum()
        and 2 * released.sum() > kept.sum()
    ):
        return True
    return last < final or _ends_with_another_size(blocks, period)


def _places_in_model(blocks: Blocks, stacks: np.ndarray) -> set[Stack]:
    """Each stack's line in the outermost `forward`; for a profile, which has none, the stack."""
    origin = blocks.trace.origin
    found = {origin.stacks[stack] for stack in np.unique(stacks).tolist()}
    if origin.format == "torch-profiler":
        return found
    return {tuple(frame for frame in stack if frame.name == "forward")[-1:] for stack in found}


def _ends_with_another_size(blocks: Blocks, period: slice) -> bool:
    """Whether equal periods are followed by a part of one that differs, as a model's head does."""
    size, count = blocks.size, period.stop - period.start
    tail = size[period.stop :]
    equal = np.array_equal(size[period], size[max(period.start - count, 0) : period.start])
    return equal and len(tail) < count and not np.array_equal(tail, size[period][: len(tail)])


class PeriodicRun(NamedTuple):
    start: int
    stop: int
    period: int


def longest_repetition(tokens: np.ndarray) -> PeriodicRun | None:
    """The longest run of two periods or more, with its shortest period. Takes linear time."""
    found = (_run_through(tokens, round(share * len(tokens))) for share in _PROBES)
    return max(filter(None, found), key=lambda run: run.stop - run.start, default=None)


def _run_through(tokens: np.ndarray, probe: int) -> PeriodicRun | None:
    matched = np.zeros(probe, np.int64)
    _match_prefixes(tokens[:probe][::-1].copy(), matched)
    periods = np.flatnonzero(matched >= np.arange(probe))[1:]
    if not len(periods):
        return None
    period = int(periods[(matched[periods] + periods).argmax()])
    goes_on = np.append(tokens[probe:] == tokens[probe - period : -period], False)
    return PeriodicRun(probe - period - int(matched[period]), probe + int(goes_on.argmin()), period)


@entry
def _match_prefixes(tokens: np.ndarray, matched: np.ndarray) -> None:
    """The Z algorithm: how many tokens from each position on equal the first ones."""
    left = right = 0
    for at in range(1, len(tokens)):
        count = min(right - at, matched[at - left]) if at < right else 0
        while at + count < len(tokens) and tokens[count] == tokens[at + count]:
            count += 1
        matched[at] = count
        if at + count > right:
            left, right = at, at + count
