"""Cuts short a loop that only repeats itself, so that the script goes on past it."""

import math
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sized
from contextlib import nullcontext, suppress
from typing import Any

from jitalloc.recording.dry import hooks
from jitalloc.recording.dry.log import Log, call_site
from jitalloc.recording.dry.pacing import trainers
from jitalloc.recording.dry.pacing.batches import Feed, Shapes, measure
from jitalloc.recording.dry.pacing.budget import Instant, is_growing, now, spent
from jitalloc.recording.dry.pacing.milestones import Milestones

_LEAST_ROUNDS = 3
_WHILE_GROWING = 5
"""The budgets that a loop gets if its live data grows, since it may then come to fail."""


class CutShort(StopIteration):
    """Ends a loop early. It reaches the top of a script that counts on getting more."""


class Loops:
    """What the loops of one script share."""

    def __init__(self, log: Log, may_cut: bool) -> None:
        self.log, self.may_cut = log, may_cut
        self.model_calls = self.backward_passes = 0
        self.has_optimizer = self.shortened = self.cut_while_growing = False
        self.running: weakref.WeakSet[Loop] = weakref.WeakSet()
        """The unfinished loops that have used the GPU."""
        self.feeds: dict[object, Feed] = defaultdict(Feed)
        self.cut_sites: set[object] = set()
        self.milestones = Milestones(log)
        self._news, self._stack_count = now(log), 0

    @property
    def awaits_step(self) -> bool:
        return self.has_optimizer and self.log.step < 2

    def news(self) -> Instant:
        """The last moment at which the script was seen to do something new."""
        if self._stack_count != self.log.stack_count:
            self.renew()
        return self._news

    def renew(self) -> None:
        self._news, self._stack_count = now(self.log), self.log.stack_count

    def wind_up(self) -> bool:
        """Ask a running trainer to evaluate and stop. False if there is none left to ask."""
        if asked := trainers.wind_up():
            self.shortened = True
            self.renew()
        return asked


class Loop:
    """One pass of a `for` loop, or over a data loader. It keeps no item that has run."""

    def __init__(self, loops: Loops, items: Iterable[Any], loader: object = None) -> None:
        self._loops, self._items, self._loader = loops, iter(items), loader
        self._length: int | None = None
        if isinstance(items, Sized):
            with suppress(TypeError, OverflowError, NotImplementedError):
                self._length = len(items)
        self.start, self.rounds = now(loops.log), 0
        self._calls, self._backward_passes = loops.model_calls, loops.backward_passes
        self._last: tuple[Shapes, int] = ((), 0)
        self._feed = loops.feeds[loader] if loader else None
        """For a `for` loop, None until it has used the GPU: most loops never do."""
        self._levels: list[int] = []
        self._chosen: list[Any] | None = None
        self._fetch_uses_gpu = False
        self._least_rounds = _LEAST_ROUNDS

    def __iter__(self) -> "Loop":
        return self

    def __len__(self) -> int:
        return len(self._items)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._items, name)

    def __next__(self) -> Any:
        loops, log = self._loops, self._loops.log
        if self._chosen is not None:
            return self._next_chosen()
        if self.rounds and log.operators > self.start.operators:
            loops.running.add(self)
            if self._feed is None:
                self._feed = loops.feeds[call_site()]
                self._feed.see(*self._last)
        feed, operators = self._feed, log.operators
        if feed:
            feed.feeds_model |= self._has_run_model
            self._levels.append(log.live_bytes)
        try:
            item = next(self._items)
        except StopIteration:
            loops.running.discard(self)
            if feed:
                feed.seen_all = True
            raise
        self._fetch_uses_gpu |= log.operators > operators
        self.rounds += 1
        if self.rounds == 1 or feed:
            self._last = measure(item)
        if feed:
            feed.see(*self._last)
            feed.seen_all |= self._rounds_left == 0
            if self._should_cut(feed):
                self._cut(feed, item)
                return self._next_chosen()
        return item

    @property
    def _has_run_model(self) -> bool:
        loops = self._loops
        return loops.model_calls > self._calls or loops.backward_passes > self._backward_passes

    @property
    def _rounds_left(self) -> int | None:
        return None if self._length is None else max(self._length - self.rounds, 0)

    def _should_cut(self, feed: Feed) -> bool:
        loops, log, left = self._loops, self._loops.log, self._rounds_left
        if not loops.may_cut or log.closed or self.rounds < self._least_rounds or left == 0:
            return False
        if loops.awaits_step and loops.backward_passes > self._backward_passes:
            return False
        if not (feed.was_cut and self._has_run_model):
            used = spent(log, max(self.start, loops.news()), self._has_run_model)
            if used < 1 or self.rounds == _LEAST_ROUNDS:
                return False
            if left is not None and spent(log, self.start) / self.rounds * left < 1:
                return False
            if used < _WHILE_GROWING and is_growing(log, self._levels, left):
                return False
        if self._follows_loader():
            return False
        if loops.milestones.bring_forward(self.start.operators, self._operators_left()):
            self._least_rounds = self.rounds + _LEAST_ROUNDS
            return False
        return True

    def _operators_left(self) -> float:
        """A generous estimate for this loop's later rounds, in all the passes still to come."""
        outer = [
            loop for loop in self._loops.running if loop.start.operators < self.start.operators
        ]
        passes = math.prod(loop._length or math.inf for loop in outer)
        each = (self._loops.log.operators - self.start.operators) / (self.rounds - 1)
        return each * passes * (self._length or math.inf)

    def _follows_loader(self) -> bool:
        """Whether this loop's items come from a data loader, which is then the one to cut."""
        return not self._loader and any(
            other._loader and other.start.operators == self.start.operators
            for other in self._loops.running
        )

    def _cut(self, feed: Feed, item: Any) -> None:
        loops = self._loops
        loops.shortened = True
        loops.cut_while_growing |= is_growing(loops.log, self._levels, self._rounds_left)
        self._chosen = [item]
        if not (self._loader and feed.was_cut):
            is_on_host = self._loader and not self._fetch_uses_gpu
            with hooks.without_dispatch_modes() if is_on_host else nullcontext():
                self._chosen = feed.choose(self._items, item)
        feed.was_cut = True
        if (site := call_site()) not in loops.cut_sites:
            loops.cut_sites.add(site)
            loops.renew()  # what follows the loop gets a budget of its own

    def _next_chosen(self) -> Any:
        if not self._chosen:
            self._loops.running.discard(self)
            raise CutShort
        if len(self._chosen) == 1 and self._loader:
            self._loops.wind_up()
        return self._chosen.pop(0)
