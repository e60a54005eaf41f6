"""Timing for the peers, which pytest-benchmark's one timer a test cannot cover."""

import time
from collections.abc import Callable


def best_of(function: Callable[[], object], rounds: int = 5) -> float:
    """The least time, in seconds, that a call takes in that many rounds."""
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)
