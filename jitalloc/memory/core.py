"""An arena's heap, and every path through it but the quickest. Callers hold `LOCK`."""

import sys
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from jitalloc.engine import step
from jitalloc.engine.blocks import data_offset
from jitalloc.engine.heap import FREE, NONE
from jitalloc.engine.ops import OP_ALLOC, OP_FREE, OP_RELEASE
from jitalloc.errors import OutOfMemory, StateError
from jitalloc.memory import gate
from jitalloc.memory.lock import LOCK
from jitalloc.memory.segments import Segments
from jitalloc.policies.allocator import out_of_memory, stepping_heap
from jitalloc.policies.policy import Policy

Result = TypeVar("Result")

_NOT_RUN = 1 << 63  # no outcome is as large
_STATE = gate.Gate.fields["state"].word
_SHUT = {
    gate.BUSY: "the arena is in the middle of another call, or its policy raised an error in one",
    gate.CLOSED: "the arena is closed",
}


class Lease(weakref.ref):
    """A weak reference to the array that owns a block."""

    __slots__ = ("handle",)
    handle: int


class Core:
    """Runs events, and frees the blocks whose arrays have died."""

    def __init__(
        self, policy: Policy, capacity: int | None, segments: Segments, record: bool
    ) -> None:
        self.segments = segments
        self.heap = stepping_heap(policy, capacity, segments)
        # A traceback can keep the heap, and with it the segments, long after the arena.
        weakref.finalize(self, segments.abandon).atexit = False
        self.gate = gate.Gate(self.heap, record)
        self.run = gate.run.direct(3)
        self.leases: dict[int, Lease] = {}
        self.dead: deque[Any] = deque()
        """Leases whose blocks are to be freed before the next event."""
        self.free_now = _free_now(weakref.ref(self))
        self._refusals_change_nothing = policy.model.refuses_cleanly

    def require_open(self) -> None:
        if self.gate.state != gate.OPEN:
            raise StateError(_SHUT[self.gate.state])

    def alone(self, action: Callable[..., Result], *arguments: Any) -> Result:
        """Run Python code on the heap, while finalizers and signal handlers are turned away."""
        self.require_open()
        words = self.gate.words  # a store through `gate.state` could itself be interrupted
        try:
            words[_STATE] = gate.BUSY
            return action(*arguments)
        finally:
            words[_STATE] = gate.OPEN

    def step(
        self, op: int, value: int = 0, outcome: int = _NOT_RUN, runs: list[int] | None = None
    ) -> int:
        """Run an event, or carry it on from a quick path's outcome, until it is done or refused.

        Outcomes go into `runs` as they arise, where an interrupted caller still finds them.
        """
        runs = [] if runs is None else runs
        try:
            while outcome in (_NOT_RUN, step.NEEDS_ROOM):
                if outcome == step.NEEDS_ROOM:
                    self.alone(self._tidy)
                runs.extend(map(self.run, [self.gate.pointer], [op], [value]))
                outcome = runs[-1]
            if outcome == gate.SHUT:
                self.require_open()
            if outcome <= gate.UNSETTLED or outcome == step.REFUSED:
                self.alone(self._tidy)
                self.segments.raise_pending()
            return gate.settled(outcome)
        except BaseException:
            if op == OP_ALLOC:
                self.discard(runs[-1] if runs else outcome)
            raise

    def finish_allocation(self, size: int, outcome: int, runs: list[int] | None = None) -> int:
        """A handle. A refused request is tried again if anything can first be given back."""
        handle = self.step(OP_ALLOC, size, outcome, runs)
        while handle == step.REFUSED and self._make_way(size):
            self.segments.refusal = ""
            handle = self.step(OP_ALLOC, size, runs=runs)
        reason, self.segments.refusal = self.segments.refusal, ""
        if handle != step.REFUSED:
            return handle
        if not reason and self.heap.reserved + size <= self.heap.capacity:
            reason = "the segment that the policy needs for it would pass its limit"
        message = str(self.alone(out_of_memory, self.heap, size))
        raise OutOfMemory(f"{message}; {reason}" if reason else message)

    def finish_free(self, handle: int, outcome: int) -> None:
        """Free a raw block, later if this call has come in the middle of another."""
        if outcome == gate.SHUT and self.gate.state == gate.BUSY:
            self.require_raw(handle)
            self.discard(handle)
        elif self.step(OP_FREE, handle, outcome) == step.BAD_HANDLE:
            self.require_raw(handle)

    def _make_way(self, size: int) -> bool:
        heap, refusal = self.heap, self.gate.events - 1
        before = heap.allocated, heap.reserved
        self.sweep()
        idle = self.alone(self._idle_bytes)
        if idle and heap.reserved - idle + size <= heap.capacity:
            self.step(OP_RELEASE)
        if (heap.allocated, heap.reserved) == before:
            return False
        if self._refusals_change_nothing:
            self.alone(self._forget_refusal, refusal)
        return True

    def _idle_bytes(self) -> int:
        heap = self.heap
        first = heap.segment_first
        idle = (heap.state[first] == FREE) & (heap.right[first] == NONE)
        return int(heap.segment_held[idle].sum())

    def _forget_refusal(self, event: int) -> None:
        """The user never sees a refusal that is tried again, so neither do stats and replays."""
        self.heap.failure_count -= 1
        log = self.gate.table()
        if len(log) and tuple(log[event, :2]) == (OP_ALLOC, event):
            log[event, 0] = gate.FORGOTTEN

    def _tidy(self) -> None:
        self.heap.paused = True  # so that an interrupt here brings the next call back
        self.segments.mend(self.heap)
        self.gate.make_room()
        self.heap.make_room(slots=1, lanes=1)

    def discard(self, outcome: int) -> None:
        """Have the block of an allocation, if there is one, freed before the next event."""
        handle = gate.settled(outcome)
        if step.SLOT_MASK < handle < _NOT_RUN and handle not in self.leases:
            lease = Lease(Lease)  # with no callback, so it counts as dead
            lease.handle = handle
            self.leases[handle] = lease
            self.dead.append(lease)

    def collect(self) -> None:
        """Free the blocks of the arrays that have died, in that order."""
        dead, pointer = self.dead, self.gate.pointer
        while dead:
            lease = dead.popleft()
            outcome = self.run(pointer, OP_FREE, lease.handle)
            if outcome == gate.SHUT:
                dead.appendleft(lease)
                return
            if outcome:
                self.step(OP_FREE, lease.handle, outcome)
            self.leases.pop(lease.handle, None)

    def sweep(self) -> None:
        """Collect, and also find the leases that an interrupt made `collect` drop. O(arrays)."""
        self.require_open()
        self.collect()
        self.dead.extend([each for each in [*self.leases.values()] if each.__callback__ is None])
        self.collect()

    def require_raw(self, handle: int) -> None:
        if handle in self.leases or not (0 < handle < 2**63 and step.is_live(self.heap, handle)):
            raise StateError(
                f"handle {handle}: the block is already free, or is from another arena"
            )

    def locate(self, handle: int) -> tuple[int, int]:
        """The segment row and offset of a live block."""
        row = self.heap.block_of[handle & step.SLOT_MASK]
        return int(self.heap.segment[row]), int(data_offset(self.heap, row))

    def close(self) -> None:
        self.sweep()
        self.gate.state = gate.CLOSED
        self.leases.clear()
        self.segments.abandon()


def _free_now(reference: "weakref.ref[Core]") -> Callable[[Lease], None]:
    """A lease's callback. It never waits: if the arena is in use, its next call does the work."""

    def free_now(lease: Lease) -> None:
        core = reference()
        if core is None or sys.is_finalizing():
            return
        core.dead.append(lease)
        try:
            if LOCK.acquire(blocking=False):
                core.collect()
        finally:
            try:  # noqa: SIM105 (an interrupt must find no call before the release)
                LOCK.release()
            except RuntimeError:  # another thread has it
                pass

    return free_now
