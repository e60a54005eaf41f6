"""The size to which PyTorch rounds a request before it looks for a block."""

from collections.abc import Sequence

import numpy as np

from jitalloc.compiled.jit import entry, inlined, kernel
from jitalloc.kit import highest_bit, rarely, round_up
from jitalloc.policies.torch_caching.pools import UNIT

DIVISION_SLOTS = 16
"""`roundup_power2_divisions` has a count for each power of two from 1 MiB to 32 GiB."""
LEAST_DIVISIONS = 2
"""From 2.2 on, a count below this leaves the ordinary rounding in force."""


@inlined
def rounded(request: int, divides: int, divisions: np.ndarray, least_divisions: int) -> int:
    """`divides` says whether any count in `divisions` is set."""
    if rarely(divides != 0):
        return _divided(request, divisions, least_divisions)
    return round_up(request, UNIT)


@kernel
def _divided(request: int, divisions: np.ndarray, least_divisions: int) -> int:
    power = highest_bit(request)
    count = divisions[min(max(power - 20, 0), DIVISION_SLOTS - 1)]
    if count >= least_divisions and request > UNIT * count:
        return round_up(request, (1 << power) // count) if count > 1 else request
    return round_up(request, UNIT)


def least_blocks(requests: np.ndarray, divisions: Sequence[int]) -> np.ndarray:
    """The least block that each request can get, given the count of each slot of `divisions`."""
    sizes = np.maximum(requests, 1).astype(np.int64)
    _round_all(sizes, any(divisions), np.array(divisions, np.int64))
    return sizes


@entry
def _round_all(sizes: np.ndarray, divides: bool, divisions: np.ndarray) -> None:
    for at in range(len(sizes)):
        sizes[at] = rounded(sizes[at], divides, divisions, LEAST_DIVISIONS)
