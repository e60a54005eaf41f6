"""Fits a generator to a trace.

Each pass of the generator makes all of the trace's blocks once, each with its own size and
lifetime, in a random order. A free shuffle would spread the trace's phases out and pile its large
blocks up. So a block moves from its place by at most `reach / size` allocations, and the fit finds
the largest reach that keeps the peak of live data.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from jitalloc.engine.ops import OP_ALLOC
from jitalloc.errors import ArgumentError
from jitalloc.traces.allocations import failed_events
from jitalloc.traces.lifetimes import freed_at
from jitalloc.traces.origin import UNKNOWN
from jitalloc.traces.trace import Trace
from jitalloc.traces.workloads.generators import CHUNK, Batches, from_lifetimes
from jitalloc.units import MAX_SIZE

_TOLERANCE = 0.08
_TRIAL_BLOCKS, _TRIAL_PASSES = 200_000, (2, 100)
_HALVINGS = 6


@dataclass(frozen=True, eq=False)
class Fitted:
    lasting: np.ndarray
    """The sizes of the blocks that are made once, at the start."""
    size: np.ndarray
    lifetime: np.ndarray
    """In allocations: a block of lifetime 1 is freed before the next is made."""
    reach: float = 0.0

    def __call__(self, rng: np.random.Generator) -> Batches:
        return from_lifetimes(self._blocks(rng))

    def _blocks(self, rng: np.random.Generator) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        yield self.lasting, np.full(len(self.lasting), MAX_SIZE)
        while True:
            order = self._shuffled(rng, max(CHUNK // 2 // len(self.size), 1))
            yield self.size[order], self.lifetime[order]

    def _shuffled(self, rng: np.random.Generator, passes: int) -> np.ndarray:
        count = len(self.size)
        most = np.minimum(self.reach / np.maximum(self.size, 1), count / 2)
        place = np.arange(count) + most * rng.uniform(-1, 1, (passes, count))
        return np.argsort((place + 0.5) % count, axis=1).ravel()

    def trial_peak(self) -> float:
        """The peak of live data in as many passes as can be tried quickly."""
        passes = int(np.clip(_TRIAL_BLOCKS // len(self.size), *_TRIAL_PASSES))
        order = self._shuffled(np.random.default_rng(0), passes)
        return float(self.lasting.sum(dtype=float)) + _peak(self.size[order], self.lifetime[order])


def _peak(size: np.ndarray, lifetime: np.ndarray) -> float:
    freed = np.bincount(np.arange(len(size)) + lifetime, size, len(size))[: len(size)]
    return float(np.cumsum(size - freed).max())


def fit(trace: Trace) -> Fitted:
    made = np.setdiff1d(np.flatnonzero(trace.op == OP_ALLOC), failed_events(trace.origin), True)
    size, freed = trace.size[made], freed_at(trace)[made]
    never = freed == UNKNOWN
    if never.all():
        raise ArgumentError(f"{trace.origin.source} frees no block, so it has no lifetimes to fit")
    freed[never] = len(trace)

    def lifetimes(kept: np.ndarray) -> np.ndarray:
        return np.searchsorted(made[kept], freed[kept]) - np.arange(np.count_nonzero(kept))

    def with_lasting(lasting: np.ndarray) -> Fitted:
        """Any other block that the trace never frees lives to the end of its pass."""
        return Fitted(size[lasting], size[~lasting], lifetimes(~lasting))

    peak = _peak(size, lifetimes(np.ones(len(made), bool)))

    def keeps_peak(fitted: Fitted) -> bool:
        return abs(fitted.trial_peak() - peak) <= _TOLERANCE * peak

    age, early = freed - made, made < freed.min()
    fitted = with_lasting(never & (early | (age > age[~never].max())))
    if not keeps_peak(fitted):  # live data grows after the peak
        fitted = with_lasting(never & early)
    low, high = 0.0, float(np.log2(len(size) * max(float(size.max()), 1)))
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (
            (middle, high) if keeps_peak(replace(fitted, reach=2**middle)) else (low, middle)
        )
    return replace(fitted, reach=2**low / 2)  # a margin, since a run may be longer than a trial
