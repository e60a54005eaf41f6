"""What is in memory and what is in the file, step by step, for real and in simulation."""

import math
from bisect import bisect_left, bisect_right, insort
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from typing import Protocol

from jitalloc.errors import OutOfMemory
from jitalloc.swap.element import NEVER, Element
from jitalloc.units import format_size

Entry = tuple[int, int, int, int, Element]
"""A resident element's next use, length, pool and id, which are its sort key, and the element."""


class Mover(Protocol):
    """Makes a schedule's moves. `stored` says whether the file has a copy, even an old one."""

    def swap_in(self, element: Element, stored: bool) -> None: ...

    def swap_out(self, element: Element, stored: bool) -> None: ...

    def discard(self, element: Element) -> None: ...


def by_step(elements: Iterable[Element]) -> dict[int, list[Element]]:
    """The elements that each step uses, by ascending step."""
    uses: dict[int, list[Element]] = {}
    for element in sorted(elements, key=lambda element: (element.pool, element.id)):
        for step in element.steps:
            uses.setdefault(step, []).append(element)
    return dict(sorted(uses.items()))


def check_budget(elements: Iterable[Element], budget: int | None) -> None:
    """Raise `OutOfMemory` unless the elements of every step fit together."""
    if budget is not None and (uses := by_step(elements)):
        largest = max(uses, key=lambda step: _total(uses[step]))
        _check_fit(f"step {largest}", uses[largest], budget)


class Schedule:
    """Evicts what is needed furthest in the future, taking the steps to repeat in a cycle.

    A move is recorded only once the mover has made it, so a failed one loses nothing. Decisions
    depend on the calls alone, never on data or timing. A move costs O(log n) and a list insertion.
    """

    def __init__(self, mover: Mover, budget: int | None) -> None:
        self.budget = budget
        self.resident_bytes = self.peak_resident = 0
        self.resident: dict[Element, Entry] = {}
        self.uses: dict[int, list[Element]] = {}
        self._mover = mover
        self._steps: list[int] = []
        self._now = NEVER
        self._queue: list[Entry] = []
        self._stored: set[Element] = set()
        self._file_order: list[Element] = []  # `_stored` in file order; none overlap
        self._pinned: set[Element] = set()  # the elements of the running step
        self._ending: set[Element] = set()  # short-lived, and their last step has begun
        self._ended: set[Element] = set()  # short-lived, and their last step has ended

    def track(self, elements: Collection[Element]) -> None:
        """Schedule these elements, and drop all others. Their steps may have changed."""
        for element in (self.resident.keys() | self._stored).difference(elements):
            self._discard(element)
        self.uses = by_step(elements)
        self._steps = list(self.uses)
        for element in list(self.resident):
            self._requeue(element)

    def enter(self, step: int) -> None:
        """Begin a step, whose elements then stay until `leave`."""
        used = self.uses.get(step, [])
        _check_fit(f"step {step}", used, self.budget)
        self._pinned = set()
        self._retire(step)
        if self.budget is None:
            self._evict_all_but(used)
        self.load(step)
        self._pinned = set(used)

    def leave(self, completed: bool) -> None:
        """End the step. One that did not complete may be run again, and so keeps its data."""
        self._pinned = set()
        if completed:
            self._ended |= self._ending

    def upcoming(self) -> list[Element]:
        """The next step's elements that are not resident; none if this step fills the budget."""
        if self.budget is None or not 0 < _total(self._pinned) < self.budget:
            return []
        return [e for e in self.uses[self._next_step()] if e not in self.resident]

    def look_ahead(self) -> None:
        """Evict what the next step would evict, and read as many of its elements as now fit."""
        if not (missing := self.upcoming()):
            return
        step = self._next_step()
        leaving = [e for e in self._ending if not e.spans(step)]
        self._make_room(_total(missing) - _total(leaving), self.uses[step])
        for element in missing:
            if element in self._stored and element.length <= self._room():
                self._swap_in(element)

    def load(self, step: int) -> None:
        """Bring in the elements of a step."""
        used = self.uses.get(step, [])
        _check_fit(f"step {step}", self._pinned.union(used), self.budget)
        self._move_to(step)
        self._ended = {e for e in self._ended if not e.spans(step)}
        self._bring(used)
        self._ending.update(e for e in used if not e.long_lived and e.steps[-1] == step)

    def validate(self, element: Element) -> None:
        if element not in self.resident:
            what = f"step {self._now} and this tensor" if self._pinned else "this tensor"
            _check_fit(what, self._pinned | {element}, self.budget)
            self._bring([element])

    def invalidate(self, element: Element) -> None:
        if element not in self.resident:
            return
        stored = element in self._stored
        if element in self._ended or not (stored or self._claim_place(element)):
            self._discard(element)
            return
        self._mover.swap_out(element, stored)
        self._dequeue(element)
        if not stored:
            self._stored.add(element)
            insort(self._file_order, element, key=_place)

    def flush_except(self, step: int, pool: int) -> None:
        """Move on to a step, and evict what it does not use of one pool."""
        self._retire(step)
        for element in [*self.resident, *self._file_order]:
            if element.pool == pool and not element.long_lived and element.steps[-1] < step:
                self._discard(element)
        others = [e for e in self.resident if e.pool != pool]
        self._evict_all_but(self.uses.get(step, []) + others)

    def _retire(self, step: int) -> None:
        """Drop what has had its last use, unless the run goes back to within its steps."""
        for element in [e for e in self._ending if not e.spans(step)]:
            self._discard(element)
        self._ending, self._ended = set(), set()
        self._move_to(step)

    def _bring(self, elements: list[Element]) -> None:
        missing = [e for e in elements if e not in self.resident]
        self._make_room(_total(missing), elements)
        for element in missing:
            self._swap_in(element)

    def _make_room(self, length: int, keep: list[Element]) -> None:
        lacking, kept, victims = length - self._room(), self._pinned.union(keep), []
        for element in self._furthest_first():
            if lacking <= 0:
                break
            if element not in kept:
                victims.append(element)
                lacking -= element.length
        for element in victims:
            self.invalidate(element)

    def _furthest_first(self) -> Iterator[Element]:
        unused, turn = self._after(NEVER), self._after(self._now)
        this_cycle, next_cycle = range(turn, len(self._queue)), range(unused, turn)
        order = chain(range(unused), reversed(next_cycle), reversed(this_cycle))
        elements = (self._queue[index][-1] for index in order)
        yield from (element for element in elements if element not in self._ended)
        # Until the next step begins, the user may still want the last one's results.
        yield from sorted(self._ended.intersection(self.resident), key=_place)

    def _evict_all_but(self, keep: list[Element]) -> None:
        kept = set(keep)
        for element in [e for e in self.resident if e not in kept]:
            self.invalidate(element)

    def _claim_place(self, element: Element) -> bool:
        """Free the element's place in the file for it, and return whether that was possible.

        After steps that ran out of order, another element may still be stored there. At most one
        of two overlapping elements spans the present step, and that one keeps the place.
        """
        first = bisect_left(self._file_order, _place(element), key=_end)
        stop = bisect_right(self._file_order, _end(element), key=_place)
        overlapping = self._file_order[first:stop]
        if any(other.spans(self._now) and other not in self._ended for other in overlapping):
            return False
        for other in overlapping:
            if other in self.resident:
                self._unstore(other)
            else:
                self._discard(other)
        return True

    def _swap_in(self, element: Element) -> None:
        self._mover.swap_in(element, element in self._stored)
        self._enqueue(element)
        self.peak_resident = max(self.peak_resident, self.resident_bytes)

    def _discard(self, element: Element) -> None:
        self._mover.discard(element)
        if element in self.resident:
            self._dequeue(element)
        if element in self._stored:
            self._unstore(element)
        self._ending.discard(element)
        self._ended.discard(element)

    def _unstore(self, element: Element) -> None:
        self._stored.remove(element)
        del self._file_order[bisect_left(self._file_order, _place(element), key=_place)]

    def _move_to(self, step: int) -> None:
        """Set the present step, and requeue the elements whose next use it reaches or passes."""
        first, stop = self._after(self._now), self._after(step)
        wraps = step < self._now
        passed = self._queue[first:] + self._queue[:stop] if wraps else self._queue[first:stop]
        self._now = step
        for *_, element in passed:
            self._requeue(element)

    def _enqueue(self, element: Element) -> None:
        entry = element.next_use(self._now), element.length, element.pool, element.id, element
        insort(self._queue, entry)
        self.resident[element] = entry
        self.resident_bytes += element.length

    def _dequeue(self, element: Element) -> None:
        del self._queue[bisect_left(self._queue, self.resident.pop(element)[:-1])]
        self.resident_bytes -= element.length

    def _requeue(self, element: Element) -> None:
        self._dequeue(element)
        self._enqueue(element)

    def _after(self, step: int) -> int:
        return bisect_left(self._queue, (step + 1,))

    def _next_step(self) -> int:
        return self._steps[bisect_right(self._steps, self._now) % len(self._steps)]

    def _room(self) -> float:
        return math.inf if self.budget is None else self.budget - self.resident_bytes


def _total(elements: Iterable[Element]) -> int:
    return sum(element.length for element in elements)


def _place(element: Element) -> tuple[int, int]:
    return element.pool, element.offset


def _end(element: Element) -> tuple[int, int]:
    return element.pool, element.offset + element.length - 1


def _check_fit(what: str, elements: Iterable[Element], budget: int | None) -> None:
    if budget is not None and (need := _total(elements)) > budget:
        raise OutOfMemory(
            f"cannot keep {what} in memory: that takes {format_size(need)} ({need} bytes), "
            f"but the memory budget is {format_size(budget)}"
        )
