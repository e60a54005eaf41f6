"""Takes a run to its end by the quickest way that gives the same figures."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future

from jitalloc.replay.run import Run, length_of
from jitalloc.replay.skipping import finish_skipping
from jitalloc.support.progress import progress
from jitalloc.support.threads import cores, threads
from jitalloc.traces.chunk import Chunk
from jitalloc.traces.cycle import cycle_of
from jitalloc.traces.trace import Stream

_HANDED_OVER = range(1 << 13, 1 << 23)
"""A shorter chunk is not worth another thread, and a longer one should show its progress."""
_READ_AHEAD = 1 << 19
"""The events that may wait for their replay, so that one slow chunk holds up neither thread."""


def finish_for_figures(run: Run) -> Run:
    """Like `Run.finish`, but the heap's segments may end with other numbers and addresses."""
    trace, events = run.setup.trace, length_of(run.setup.trace)
    if not isinstance(trace, Stream) or run.setup.recorded:
        return run.finish()
    cycle = cycle_of(trace) if run.can_skip else None
    with progress("replaying", events) as advance:
        if cycle and events:
            finish_skipping(run, cycle, events, advance)
        elif run.can_change_threads and _has_spare_core():
            _while_reading(run, advance)
        else:
            return run.finish()
    return run.conclude()


def _has_spare_core() -> bool:
    """A run that is not on the main thread is taken to be one of several."""
    return cores() > 1 and threading.current_thread() is threading.main_thread()


def _while_reading(run: Run, advance: Callable[[int], None]) -> None:
    """Replay each chunk on another thread. A user's iterator is still read by the user's thread."""
    pending: deque[Future[int]] = deque()

    def wait(most: int) -> None:
        while len(pending) > most:
            advance(pending.popleft().result())

    def read() -> Iterator[Chunk]:
        try:
            yield from run.setup.trace
        except Exception:
            wait(0)
            if not run.stopped:  # or else one thread would not have read this far
                raise

    with threads(1) as pool:
        for chunk in read():
            if len(chunk) in _HANDED_OVER:
                pending.append(pool.submit(run.consume, chunk))
                wait(max(_READ_AHEAD // len(chunk), 1))
            else:
                wait(0)
                run.consume(chunk, advance)
            if run.stopped:
                break
        wait(0)
