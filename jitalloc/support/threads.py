"""Pools of threads whose work stops when the caller does."""

import contextlib
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from jitalloc.support.arguments import whole_number
from jitalloc.support.progress import stop_when


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def threads(workers: int | None) -> Iterator[ThreadPoolExecutor]:
    """A pool of threads. Once the block is left, each stops at its next `check_cancelled`."""
    count = cores() if workers is None else whole_number(workers, "workers", 1, 4096)
    cancelled = threading.Event()
    pool = ThreadPoolExecutor(count, "jitalloc", stop_when, (cancelled,))
    try:
        yield pool
    finally:
        cancelled.set()
        pool.shutdown(wait=False, cancel_futures=True)
