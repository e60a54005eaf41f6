"""Finds the longest stretch of a sequence that repeats itself."""

from typing import NamedTuple

import numpy as np

from jitalloc.compiled.jit import entry

_PROBES = (1, 7 / 8, 5 / 8)
"""A repetition is found if it has had two periods by one of these shares of the sequence."""


class Repetition(NamedTuple):
    start: int
    stop: int
    period: int


def longest_repetition(tokens: np.ndarray) -> Repetition | None:
    """The longest run of two periods or more, with its shortest period. Takes linear time."""
    found = (_run_through(tokens, round(share * len(tokens))) for share in _PROBES)
    return max(filter(None, found), key=lambda run: run.stop - run.start, default=None)


def _run_through(tokens: np.ndarray, probe: int) -> Repetition | None:
    matched = np.zeros(probe, np.int64)
    _match_prefixes(tokens[:probe][::-1].copy(), matched)
    periods = np.flatnonzero(matched >= np.arange(probe))[1:]
    if not len(periods):
        return None
    period = int(periods[(matched[periods] + periods).argmax()])
    goes_on = np.append(tokens[probe:] == tokens[probe - period : -period], False)
    return Repetition(probe - period - int(matched[period]), probe + int(goes_on.argmin()), period)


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
