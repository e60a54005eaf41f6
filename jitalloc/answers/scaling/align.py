"""Pairs the blocks of two recordings of one program."""

from typing import NamedTuple

import numpy as np

from jitalloc.answers.scaling.diff import counterparts
from jitalloc.engine.ops import OP_ALLOC, OP_FREE, OP_NAMES
from jitalloc.errors import TraceError
from jitalloc.traces.lifetimes import born_at, pair_equals, still_live
from jitalloc.traces.origin import UNKNOWN
from jitalloc.traces.reshape.recipe import old_blocks
from jitalloc.traces.trace import Trace

_LEAST_ALIGNED = 0.95
_MOST_MISMATCHED = 0.02
_OLD = 0
"""The caller of a block that is older than its recording."""


class Callers:
    """Numbers stacks by their functions' names alone, since scripts get edited between runs."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[str, ...], int] = {}

    def of(self, trace: Trace) -> np.ndarray:
        """The number of each event's own stack."""
        names = [tuple(frame.name for frame in stack) for stack in trace.origin.stacks]
        numbers = [self._numbers.setdefault(key, len(self._numbers) + 1) for key in names]
        callers = np.array(numbers, np.int64)[trace["stack"]]
        callers[: old_blocks(trace.origin)] = _OLD
        return callers


class Alignment(NamedTuple):
    sizes: np.ndarray
    """For each of the template's events, the size of the same block in the other recording; or
    `UNKNOWN`, if the event is no allocation or the other has no such block."""
    share: float
    """The share of the longer recording's events that have a counterpart."""


def align(template: Trace, other: Trace, names: str) -> Alignment:
    """Raises `TraceError`, which starts with `names`, if the two differ in more than size."""
    callers, traces = Callers(), (template, other)
    olds, borns = [old_blocks(trace.origin) for trace in traces], [born_at(t) for t in traces]
    orders = [_in_order(*each) for each in zip(traces, borns, olds, strict=True)]
    tokens = [
        (callers.of(trace)[born] * len(OP_NAMES) + trace.op)[order]
        for trace, born, order in zip(traces, borns, orders, strict=True)
    ]
    lengths = [len(each) for each in tokens]
    found = counterparts(
        tokens[0], tokens[1], int(sum(lengths) - 2 * _LEAST_ALIGNED * max(lengths))
    )
    if found is None:
        raise TraceError(
            f"{names} differ in more than size: of their {lengths[1]:,} and {lengths[0]:,} events, "
            f"fewer than {_LEAST_ALIGNED:.0%} are the same calls in the same order. Record the "
            "same code for the same number of steps, with the same precision and options."
        )
    aligned = np.flatnonzero(found != UNKNOWN)
    ours, theirs = orders[0][aligned], orders[1][found[aligned]]
    block = np.full(len(template), UNKNOWN)
    made, freed = (template.op[ours] == op for op in (OP_ALLOC, OP_FREE))
    block[ours[made]] = theirs[made]

    our_blocks, their_blocks = borns[0][ours[freed]], borns[1][theirs[freed]]
    is_old = our_blocks < olds[0]
    block[our_blocks[is_old]] = their_blocks[is_old]
    mismatched = block[our_blocks] != their_blocks
    edits = sum(lengths) - 2 * len(aligned)  # next to each, equal calls may be paired wrongly
    if mismatched.sum() > edits + _MOST_MISMATCHED * len(mismatched):
        raise TraceError(
            f"{names} differ in more than size: they make the same calls, but "
            f"{mismatched.mean():.0%} of their frees free different blocks, as when only one of "
            "them keeps gradients."
        )
    block[our_blocks[mismatched]] = UNKNOWN

    lasting = [live[live < old] for live, old in zip(map(still_live, traces), olds, strict=True)]
    left, right = _pair_lasting(template.size[lasting[0]], other.size[lasting[1]])
    block[lasting[0][left]] = lasting[1][right]
    sizes = np.where(block == UNKNOWN, UNKNOWN, other.size[block])
    return Alignment(sizes, len(aligned) / max(lengths))


def _in_order(trace: Trace, born: np.ndarray, old: int) -> np.ndarray:
    """The events after the old blocks, with each run of frees in order of allocation.

    A program may free a group in the order of a hash table, as autocast does with its casts.
    """
    is_free = trace.op[old:] == OP_FREE
    run = 2 * np.cumsum(~is_free) + is_free
    return old + np.argsort(run * len(trace) + np.where(born < old, 0, born)[old:], kind="stable")


def _pair_lasting(ours: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Starting blocks are in address order, which differs between runs, and these are never freed.
    So pair equal sizes, and then the remaining groups of equal count in order of size."""
    same_ours, same_theirs = pair_equals(ours, theirs)
    rests, counts = [], []
    for sizes, paired in ((ours, same_ours), (theirs, same_theirs)):
        rest = np.delete(np.arange(len(sizes)), paired)
        rests.append(rest[np.argsort(sizes[rest], kind="stable")])
        _, group_sizes = np.unique(sizes[rest], return_counts=True)
        counts.append(np.repeat(group_sizes, group_sizes))
    left, right = pair_equals(counts[0], counts[1])
    return np.append(same_ours, rests[0][left]), np.append(same_theirs, rests[1][right])
