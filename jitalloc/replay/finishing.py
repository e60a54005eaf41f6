"""Takes a run to its end by the quickest way that gives the same figures."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

from jitalloc.replay.run import Run, length_of
from jitalloc.replay.skipping import finish_skipping
from jitalloc.support.progress import progress
from jitalloc.support.threads import cores, threads
from jitalloc.traces.cycle import cycle_of
from jitalloc.traces.trace import Stream

_HANDED_OVER = range(1 << 13, 1 << 23)
"""A shorter chunk is not worth another thread, and a longer one should show its progress."""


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
    with threads(1) as pool:
        pending: Future[int] | None = None
        for chunk in run.setup.trace:
            if pending:
                advance(pending.result())
                pending = None
            if run.stopped:
                return
            if len(chunk) in _HANDED_OVER:
                pending = pool.submit(run.consume, chunk)
            else:
                run.consume(chunk, advance)
        if pending:
            advance(pending.result())
