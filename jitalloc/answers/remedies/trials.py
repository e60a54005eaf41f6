"""Dry runs of one script under many sets of edits, several at a time."""

import importlib
import re
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jitalloc.answers.contents.blocks import Blocks
from jitalloc.answers.explain.explain import explain
from jitalloc.answers.search.capacity import min_capacity
from jitalloc.errors import ArgumentError, JitallocError
from jitalloc.recording.dry.guard.child import Child
from jitalloc.recording.dry.remedies.edits import Edit, ScriptSurvey, batch_of, gpus_of
from jitalloc.traces.trace import Trace
from jitalloc.units import Size

T = TypeVar("T")
Edits = tuple[Edit, ...]

_STEPS = 3
_MARKED = re.compile(r"(.*)\{(\d+)\}(.*)")
_NAMED = re.compile(r"--(?!.*(?:eval|val|test))[\w-]*batch(?:[-_]?size)?[= ](\d+)")


class ScriptTrial(NamedTuple):
    edits: Edits
    fits: bool | None = None
    need: int = 0
    margin: int = 0
    live: int = 0
    flops: int = 0
    events: int = 0
    problem: str = ""
    """Why the run shows nothing, if it does not."""


Search = Generator[Edits, ScriptTrial, T]
"""Yields the edits to try, is sent each trial, and returns what it has found."""


class Arguments:
    """A script's arguments, one of which may be its batch: `{16}`, or as in `--batch-size 16`."""

    def __init__(self, given: Iterable[object]) -> None:
        self._words = words = list(map(str, given))
        if any("{}" in word for word in words):
            raise ArgumentError("put the present batch between the braces, as in --batch {16}")
        pairs = [f"{before} {word}" for before, word in zip(["", *words], words, strict=False)]
        marked = [at for at, word in enumerate(words) if _MARKED.fullmatch(word)]
        named = [
            at
            for at, pair in enumerate(pairs)
            if _NAMED.fullmatch(pair) or _NAMED.fullmatch(words[at])
        ]
        if len(marked) > 1:
            raise ArgumentError("only one argument can be marked as the batch")
        if not marked and len(named) == 1:
            words[named[0]], marked = re.sub(r"\d+$", r"{\g<0>}", words[named[0]]), named
        self._batch = _MARKED.fullmatch(words[marked[0]]) if marked else None
        self.batch = int(self._batch[2]) if self._batch else None

    def with_batch(self, batch: int | None) -> list[str]:
        marked = self._batch
        return [
            f"{marked[1]}{batch or self.batch}{marked[3]}" if marked and word == marked[0] else word
            for word in self._words
        ]


class ScriptTrials:
    def __init__(
        self,
        script: str,
        arguments: Arguments,
        capacity: Size,
        options: dict[str, Any],
        workers: int,
        advance: Callable[[int], None],
    ) -> None:
        """Runs the script as it is. `options` are those of a dry run."""
        self._script, self._arguments, self._capacity = script, arguments, capacity
        self._workers, self._advance = workers, advance
        self._options, self.survey = options | {"steps": None}, ScriptSurvey()
        with self._start(()) as child:
            self.trace, self.survey = child.outcome()
        self.explanation = explain(self.trace, None, capacity)
        self.baseline = self._trial((), self.trace, self.survey)
        self._done = {self.baseline.edits: self.baseline}
        if _peaks_early(self.trace):
            self._options["steps"] = _STEPS

    def __len__(self) -> int:
        return len(self._done)

    def preload(self) -> None:
        """Import the script's libraries, so that each forked trial has them."""
        for name in self.survey.libraries:
            with suppress(Exception):
                importlib.import_module(name)

    def finish(self, searches: Sequence[Search[T]]) -> list[T]:
        """What each search finds. They run side by side, and no edits are tried twice."""
        found: dict[int, T] = {}
        wanted: dict[int, Edits] = {}
        running: dict[Edits, Child] = {}

        def resume(number: int, trial: Any) -> None:
            try:
                wanted[number] = searches[number].send(trial)
            except StopIteration as end:
                found[number] = end.value

        for number in range(len(searches)):
            resume(number, None)
        with ExitStack() as children:
            while wanted:
                for number, edits in list(wanted.items()):
                    if edits in self._done:
                        resume(number, self._done[wanted.pop(number)])
                    elif edits not in running and len(running) < self._workers:
                        running[edits] = children.enter_context(self._start(edits))
                for edits in [edits for edits, child in running.items() if child.has_ended()]:
                    self._done[edits] = self._judge(edits, running.pop(edits))
                    self._advance(1)
                time.sleep(0.01)
        return [found[number] for number in range(len(searches))]

    def _start(self, edits: Edits) -> Child:
        arguments = self._arguments.with_batch(batch_of(edits))
        options = self._options | {"gpus": gpus_of(edits) or self._options["gpus"]}
        return Child(self._script, arguments, options, (edits, self.survey))

    def _judge(self, edits: Edits, child: Child) -> ScriptTrial:
        try:
            return self._trial(edits, *child.outcome())
        except JitallocError as error:
            return ScriptTrial(edits, problem=str(error))

    def _trial(self, edits: Edits, trace: Trace, survey: ScriptSurvey) -> ScriptTrial:
        if edits and trace.origin.doubt:
            return ScriptTrial(edits, problem=trace.origin.doubt)
        found = explain(trace, None, self._capacity) if edits else self.explanation
        fit = found.fit
        need = fit.need or min_capacity(trace, None).need
        return ScriptTrial(
            edits, fit.fits, need, fit.margin or 0, fit.peak_live, survey.flops, len(trace)
        )


def _peaks_early(trace: Trace) -> bool:
    """Whether the first steps show the whole job's need, so that a trial can stop after them."""
    coverage, level = trace.origin.coverage, Blocks(trace).level
    if coverage is None or coverage.steps < _STEPS or coverage.shapes_varied:
        return False
    late = trace["step"] >= _STEPS
    # A remedy for training does nothing for an evaluation, which may then be the peak.
    is_new = ~np.isin(trace["stack"], trace["stack"][~late]) & (trace.size > level.max() / 1000)
    return not is_new.any() and level[~late].max() >= level.max()
