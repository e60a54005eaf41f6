"""The work that a script may spend on repeating itself, and whether its memory still grows."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from jitalloc.recording.dry.log import Log
from jitalloc.units import MiB

OPERATORS = 40_000
"""One budget: a few seconds of a dry run, or four steps of a 7B language model."""
_SECONDS = 30
"""One budget for a loop whose time goes on the host."""
_HARMLESS_BYTES, _HARMLESS_SHARE = 16 * MiB, 0.01
_USUAL_ROUNDS = 1000


class Instant(NamedTuple):
    """A moment of a dry run."""

    operators: int
    seconds: float


def now(log: Log) -> Instant:
    return Instant(log.operators, time.monotonic())


def spent(log: Log, since: Instant, is_timed: bool = True) -> float:
    """The budgets used since that moment."""
    seconds = time.monotonic() - since.seconds if is_timed else 0
    return max((log.operators - since.operators) / OPERATORS, seconds / _SECONDS)


def is_growing(log: Log, levels: Sequence[int], rounds_left: int | None = None) -> bool:
    """Whether the live bytes after each round rise, by enough to matter in the rounds left."""
    third = len(levels) // 3
    if not third:
        return False
    ends = [len(levels) - part * third for part in (2, 1, 0)]
    first, second, last = (min(levels[end - third : end]) for end in ends)
    gain = (last - second) / third * (_USUAL_ROUNDS if rounds_left is None else rounds_left)
    return first < second and gain > max(_HARMLESS_BYTES, _HARMLESS_SHARE * log.peak_bytes)
