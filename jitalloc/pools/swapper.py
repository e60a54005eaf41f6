"""Runs the schedule on real memory, for one cache pool or for several that share a budget."""

import contextlib
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType

import numpy as np

from jitalloc.errors import JitallocError, StateError
from jitalloc.pools.buffers import Buffers
from jitalloc.pools.swap_device import SwapDevice, refuse_child
from jitalloc.swap.element import Element
from jitalloc.swap.schedule import Schedule
from jitalloc.swap.simulation import SwapStats


class Swapper:
    """Loading ahead is a chore that whoever next takes the lock does first.

    That is nearly always the background thread, and the outcome is the same when it is not.
    """

    def __init__(self, budget: int | None, prefetch: bool, alignment: int) -> None:
        self.budget, self.prefetch = budget, prefetch
        self._buffers = Buffers(alignment)
        self._schedule = Schedule(self._buffers, budget)
        self._elements: dict[int, list[Element]] = {}
        self._chores: deque[Callable[[], None]] = deque()
        self._lock = threading.Lock()
        self._pid: int | None = None  # the process that owns the files, once there are any
        self._running: int | None = None

    def attach(self, pool: int, device: SwapDevice, elements: list[Element]) -> None:
        """Take on a pool, or take note that its elements' steps have changed."""
        with self.idle() as schedule:
            self._pid = os.getpid()
            self._buffers.devices[pool], self._elements[pool] = device, elements
            self._track(schedule)

    def detach(self, pool: int) -> None:
        """Forget a pool and its data. A forked child, whose state may be torn, leaves it be."""
        if self._pid == os.getpid():
            with self.idle() as schedule:
                del self._elements[pool], self._buffers.devices[pool]
                self._track(schedule)
                self._pid = self._pid if self._elements else None

    @contextlib.contextmanager
    def settled(self) -> Iterator[Schedule]:
        """The schedule, to one thread, with no move under way."""
        if self._pid is not None:
            refuse_child(self._pid)
        with _uninterrupted(), self._lock:
            self._do_chores()
            yield self._schedule

    @contextlib.contextmanager
    def idle(self) -> Iterator[Schedule]:
        """The same, for what cannot be done inside a step."""
        with self.settled() as schedule:
            if self._running is not None:
                raise StateError(f"step {self._running} is still running: leave its block first")
            yield schedule

    @contextlib.contextmanager
    def moving(self, *, in_step: bool = True) -> Iterator[Schedule]:
        """The same, for moves. What they vacate and do not use again is freed."""
        with self.settled() if in_step else self.idle() as schedule:
            try:
                self._buffers.collect()
                yield schedule
            finally:
                self._buffers.free_spares()

    @contextlib.contextmanager
    def step(self, step: int) -> Iterator[None]:
        completed = entered = False
        try:
            with self.moving(in_step=False) as schedule:
                schedule.enter(step)
                entered, self._running = True, step
                self._buffers.pinned = {
                    e: self._buffers.lend(e) for e in schedule.uses.get(step, ())
                }
                if ahead := self.prefetch and bool(schedule.upcoming()):
                    self._chores.append(self._look_ahead)
            if ahead:
                with contextlib.suppress(RuntimeError):  # no thread is to be had
                    threading.Thread(target=self._work, name="jitalloc-swap").start()
            yield
            completed = True
        finally:
            if entered:
                self._buffers.pinned = {}
                try:
                    self._chores.append(partial(self._schedule.leave, completed))
                finally:
                    self._running = None

    def get(self, element: Element) -> np.ndarray:
        """The element's bytes, swapped in if need be."""
        if (array := self._buffers.pinned.get(element)) is None:
            with self.moving() as schedule:
                schedule.validate(element)
                array = self._buffers.lend(element)
        return array[:]

    def stats(self) -> SwapStats:
        with self.settled() as schedule:
            buffers = self._buffers
            return SwapStats(buffers.bytes_read, buffers.bytes_written, schedule.peak_resident)

    def _track(self, schedule: Schedule) -> None:
        schedule.track([element for pool in self._elements.values() for element in pool])
        self._buffers.free_spares()

    def _work(self) -> None:
        with self._lock:
            self._do_chores()

    def _do_chores(self) -> None:
        while self._chores:
            self._chores.popleft()()

    def _look_ahead(self) -> None:
        # The step that needs a failed move makes it again, and raises in the user's thread.
        with contextlib.suppress(JitallocError):
            self._schedule.look_ahead()


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Put Ctrl-C off until the block ends, so that the user can still save the weights."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[tuple[int, FrameType | None]] = []
    signal.signal(signal.SIGINT, lambda number, frame: caught.append((number, frame)))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])
