"""Follows a script's repetitions, stops it when it shows nothing new, and says what was seen."""

import functools
import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib.machinery import SourceFileLoader
from typing import Any

import torch

from jitalloc.recording.dry import hooks
from jitalloc.recording.dry.log import Log, StopScript, call_site, running_stack
from jitalloc.recording.dry.pacing import budget, rewrite
from jitalloc.recording.dry.pacing.batches import Shapes, measure
from jitalloc.recording.dry.pacing.loops import CutShort, Loop, Loops
from jitalloc.recording.dry.patches import Patches
from jitalloc.traces.origin import Coverage
from jitalloc.traces.stacks import is_own

_USUAL, _PATIENT, _MOST = 1.5, 10, 30
"""The budgets after which a repeating script is stopped: as a rule; in a library's loop, which is
likely to end, or in one that can be cut short; and while an optimizer's step is still to come."""
_LEAST_REPEATS = 3


@dataclass
class _Site:
    """A place that the script comes back to: a call of a model, a backward pass or a step."""

    levels: list[int] = field(default_factory=list)
    shapes: set[Shapes] = field(default_factory=set)


class Pace:
    """With a number of `steps`, it stops the script after those, and cuts nothing short."""

    def __init__(self, log: Log, steps: int | None) -> None:
        self._log, self._steps, self._loops = log, steps, Loops(log, may_cut=steps is None)
        self._thread = threading.get_ident()
        self._sites: dict[object, _Site] = defaultdict(_Site)
        self._loaders: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()
        self._in_model = self._stopped = self._growing = False

    @contextmanager
    def following(self, folder: str) -> Iterator[None]:
        """Run the script in `folder` inside this. Raises `StopScript` if it was stopped."""
        with Patches() as patches:
            patches.wrap(torch.nn.Module, "__call__", self._call_module)
            patches.wrap(*hooks.RUN_BACKWARD, self._run_backward)
            patches.wrap(torch.optim.Optimizer, "__init__", self._make_optimizer)
            patches.wrap(torch.utils.data.DataLoader, "__iter__", self._iterate_loader)
            patches.wrap(
                SourceFileLoader, "get_code", functools.partial(rewrite.module_code, folder)
            )
            patches.set(rewrite, "loop", self._loop)
            patches.wrap(rewrite, "compare", self._compare)
            patches.set(self._log, "on_step", self._after_step)
            patches.set(self._log, "on_work", self._after_operators)
            try:
                yield
            except (Exception, SystemExit) as error:
                ran_dry = isinstance(error, CutShort) or isinstance(error.__cause__, CutShort)
                if not (ran_dry or self._stopped):
                    raise
                self._stopped = True
            if self._stopped:
                raise StopScript

    def completed(self, coverage: Coverage) -> Coverage:
        """The coverage with what following the script has shown."""
        loops = self._loops
        feeds = [feed for feed in loops.feeds.values() if feed.feeds_model]
        batches = {shapes for feed in feeds for shapes in feed.shapes if shapes}
        kinds = max([self._log.most_sizes, *(len(site.shapes) for site in self._sites.values())])
        is_unexplained = kinds > max(len(batches), 1)
        is_partial = self._stopped or loops.shortened
        return replace(
            coverage,
            ended="budget" if self._stopped and self._steps is None else coverage.ended,
            model_calls=loops.model_calls,
            shortened=loops.shortened,
            shapes_varied=kinds > 1 or any(len(feed.shapes) > 1 for feed in feeds),
            larger_may_follow=is_partial
            and (is_unexplained or any(feed.may_have_larger for feed in feeds)),
            still_growing=self._growing or loops.cut_while_growing,
            awaits_step=is_partial and loops.may_cut and loops.awaits_step,
        )

    @property
    def _is_outside_model(self) -> bool:
        is_here = threading.get_ident() == self._thread
        return is_here and not self._in_model and self._log.phase == "forward"

    def _loop(self, items: Iterable[Any]) -> Iterable[Any]:
        return Loop(self._loops, items) if self._is_outside_model else items

    def _compare(self, original: Any, *args: Any) -> Any:
        return (self._loops.milestones.compare if self._is_outside_model else original)(*args)

    def _iterate_loader(self, original: Any, loader: Any) -> Any:
        if not self._is_outside_model:
            return original(loader)
        return Loop(self._loops, original(loader), self._loaders.setdefault(loader, object()))

    def _make_optimizer(self, original: Any, *args: Any, **kwargs: Any) -> None:
        self._loops.has_optimizer = True
        original(*args, **kwargs)

    def _call_module(self, original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_outside_model:
            return original(module, *args, **kwargs)
        site, operators = (id(module), call_site()), self._log.operators
        if site in self._sites:
            self._come_to(self._sites[site], _USUAL if _is_in_own_code() else _PATIENT)
        self._in_model = True
        try:
            return original(module, *args, **kwargs)
        finally:
            self._in_model = False
            if self._log.operators > operators:  # and so not a transform of images on the host
                self._loops.model_calls += 1
                self._sites[site].shapes.add(measure((args, kwargs))[0])

    def _run_backward(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_outside_model:
            self._loops.backward_passes += 1
            self._come_to(self._sites[call_site()], _PATIENT)
        return original(*args, **kwargs)

    def _after_step(self) -> None:
        site = self._sites["step"]
        self._log.round += 1
        self._come_to(site, _USUAL, is_step=True)
        if self._steps is not None and self._log.step >= self._steps:
            self._stop(site)

    def _after_operators(self) -> None:
        """The last resort, for a loop that calls no model."""
        site, loops = self._sites["operators"], self._loops
        site.levels.append(self._log.peak_bytes)
        if not (loops.model_calls or loops.backward_passes):
            self._log.round += 1
        patience = 2 * (_USUAL if _is_in_own_code() and self._is_outside_model else _PATIENT)
        if self._has_had_enough(patience, is_timed=False):
            self._stop(site)

    def _come_to(self, site: _Site, patience: float, is_step: bool = False) -> None:
        log, loops = self._log, self._loops
        site.levels.append(log.live_bytes)
        if not loops.has_optimizer:
            log.round = max(log.round, len(site.levels))
        elif not is_step:
            patience *= 2  # so that a step comes first
        if self._stopped:  # a bare `except` has caught the stop
            raise StopScript
        is_due = len(site.levels) >= _LEAST_REPEATS and self._has_had_enough(patience)
        if is_due and loops.milestones.bring_forward(loops.news().operators, math.inf):
            loops.renew()
        elif is_due and not loops.wind_up():
            self._stop(site)

    def _has_had_enough(self, patience: float, is_timed: bool = True) -> bool:
        loops = self._loops
        news = loops.news()
        if loops.awaits_step:
            patience = max(patience, _MOST)
        elif any(loop.start <= news for loop in loops.running):
            patience = max(patience, _PATIENT)
        return loops.may_cut and budget.spent(self._log, news, is_timed) > patience

    def _stop(self, site: _Site) -> None:
        if not self._stopped:
            self._growing = budget.is_growing(self._log, site.levels)
        self._stopped = self._log.closed = True
        raise StopScript


def _is_in_own_code() -> bool:
    return is_own(running_stack()[0])
