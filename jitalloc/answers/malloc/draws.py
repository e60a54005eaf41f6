"""Variants of a malloc trace, which stand for other runs of the same program.

Where a small block lands decides which free memory can be trimmed, and that differs from run to
run. So a what-if is replayed on a few variants, and every policy gets the same ones.
"""

import numpy as np

from jitalloc.engine.ops import OP_ALLOC
from jitalloc.formats.malloc.threads import hand_on
from jitalloc.traces.columns import CALLS
from jitalloc.traces.origin import Origin
from jitalloc.traces.trace import Trace, assemble

_SHARES = (0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7)
"""For each variant, the share of the requests under `_SMALL` bytes that are made larger."""
_SMALL, _MOST_ADDED = 1024, 16
DRAWS = 1 + len(_SHARES)
_COLUMNS = ("op", "id", "size", "stream", "call", "alignment")


def is_own_mapping(trace: Trace) -> np.ndarray:
    """For each allocation: whether the program mapped it without malloc."""
    return trace["call"][trace.op == OP_ALLOC] == CALLS.index("mmap")


def draws_of(trace: Trace) -> list[Trace]:
    """The calls to malloc as recorded, and then the variants. The same trace gives the same ones.

    In every second variant, a thread ends after its last call and hands on its arena.
    """
    calls = trace.without(is_own_mapping(trace)) if is_own_mapping(trace).any() else trace
    columns = {name: calls[name] for name in _COLUMNS if name in calls.columns}
    small = np.flatnonzero((calls.op == OP_ALLOC) & (calls.size < _SMALL))
    ended = {"stream": hand_on(calls.stream)} if "stream" in columns else {}
    draws = [calls]
    for seed, share in enumerate(_SHARES, 1):
        rng, size = np.random.default_rng(seed), calls.size.copy()
        grown = small[rng.random(len(small)) < share]
        size[grown] += rng.integers(1, _MOST_ADDED, len(grown), endpoint=True)
        draws.append(assemble(columns | {"size": size} | (ended if seed % 2 else {}), Origin()))
    return draws
