"""What live data is made of, whether it grows, and how much less the job could need."""

import functools
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from jitalloc.answers.contents.blocks import Blocks
from jitalloc.answers.contents.growth import Growth, find_growth
from jitalloc.answers.explain.account import Account
from jitalloc.answers.facts import (
    LEAK,
    Contents,
    Fit,
    LargestCategory,
    ModuleRow,
    SourceLine,
    Verdict,
)
from jitalloc.answers.search.capacity import Search
from jitalloc.answers.search.fitting import MOST_SEARCHED
from jitalloc.answers.search.trials import Trials
from jitalloc.errors import OutOfMemory
from jitalloc.formats import read_trace
from jitalloc.replay.altered import Muted
from jitalloc.replay.bound import live_peak
from jitalloc.replay.question import Question
from jitalloc.replay.run import Setup, length_of
from jitalloc.traces.categories import first_recorded
from jitalloc.traces.columns import CATEGORIES
from jitalloc.traces.phases import Mark, techniques
from jitalloc.traces.trace import Trace

MOST_EVENTS = 5_000_000
"""A longer trace is not searched for categories and steps, which needs all of it in memory."""
_SERIOUS_LEAK = 1 / 2000
"""A leak is the verdict if a step adds this share of the peak of live data."""
_MOST_UNKNOWN = 0.1
"""If more of the live data has no category, it may be gradients or optimizer state."""


class LiveData:
    """The blocks of a whole trace, and its steps."""

    def __init__(self, question: Question) -> None:
        self._has_history, trace = question.evidence.has_history, question.trace
        origin, events = trace.origin, length_of(trace)
        self.old = first_recorded(trace, origin) if isinstance(trace, Trace) else origin.old_blocks
        """How many of the first events are older than the recording."""
        self.blocks: Blocks | None = None
        """None if the trace is too long, or a stream of unknown length."""
        if events is not None and 0 < events <= MOST_EVENTS:
            self.blocks = Blocks(read_trace(question.trace))

    @functools.cached_property
    def growth(self) -> Growth | None:
        return find_growth(self.blocks) if self.blocks and self._has_history else None

    def leak_verdict(self, peak: int, failure: int | None) -> Verdict | None:
        """The verdict if growth explains the peak of live data, or the failure at this event."""
        growth = self.growth
        if growth is None or not growth.per_step or growth.per_step < _SERIOUS_LEAK * peak:
            return None
        if failure is not None and failure < growth.steps[2]:
            return None  # it fails before the growth can matter
        return Verdict(LEAK, "leak", {"growth": growth.per_step})

    def in_the_long_run(self, fit: Fit, peak: int) -> Fit:
        """A job that leaks is not shown to fit, whatever its recorded steps do."""
        if fit.fits and fit.available is not None and self.leak_verdict(peak, None):
            return fit._replace(fits=None, doubts=("leak",))
        return fit


def categories_of(live: LiveData, account: Account) -> Contents:
    """The live bytes of a moment by category, and the line that holds the most of each."""
    moment, blocks, held = account.moment, live.blocks, account.bytes["live"]
    codes = np.zeros(len(held), np.int64)
    if blocks and held.any():
        rows = np.searchsorted(blocks.born, moment.blocks["event"][held > 0])
        codes[held > 0] = blocks.category_at(moment.event)[rows]
    chosen = {name: codes == CATEGORIES.index(name) for name in (*CATEGORIES[1:], CATEGORIES[0])}
    sources = {name: account.holders(live.old, among) for name, among in chosen.items()}
    sizes = {name: int(held[among].sum()) for name, among in chosen.items()}
    modules: list[ModuleRow] = []
    if blocks and "tensor_row" in blocks.trace.columns:
        modules = _modules(blocks.trace, moment.blocks["event"][held > 0], held[held > 0])
        for name, among in chosen.items():
            among &= held > 0
            rows_of = _modules(blocks.trace, moment.blocks["event"][among], held[among])
            if rows_of and 2 * sum(row.requested for row in rows_of) > sizes[name]:
                sources[name] = [SourceLine(*rows_of[0][:3])]
    return Contents(sizes, {name: lines[0] for name, lines in sources.items() if lines}, modules)


def _modules(trace: Trace, events: np.ndarray, sizes: np.ndarray) -> list[ModuleRow]:
    """The blocks that these events made, by module. Those of no module are left out."""
    held: dict[str, Counter[str]] = defaultdict(Counter)
    counts = Counter[str]()
    for number, size in zip(trace["tensor_row"][events].tolist(), sizes.tolist(), strict=True):
        if (row := trace.origin.tensors[number]).module:
            held[row.module][row.form] += size
            counts[row.module] += 1
    rows = (
        ModuleRow(forms.total(), counts[module], module, forms.most_common(1)[0][0])
        for module, forms in held.items()
    )
    return sorted(rows, key=lambda row: -row.requested)


def contents_of(question: Question, live: LiveData, account: Account) -> Contents:
    evidence, contents = question.evidence, categories_of(live, account)
    largest = _largest(question, live.blocks) if live.blocks and evidence.has_history else None
    died = evidence.fatal_failure is not None
    not_reached = _not_reached(live, largest.at_peak) if largest and died else ()
    contents = contents._replace(largest=largest, not_reached=not_reached, leaks=[])
    if (growth := live.growth) is None:
        return contents
    capacity = evidence.capacity if question.memory is None else question.memory
    last = (
        None if capacity is None else growth.runs_out_at(capacity, question.what_if(resized=True))
    )
    return contents._replace(
        growth=growth.per_step,
        steps=len(growth.steps),
        leaks=growth.lines,
        runs_out_at=last,
        runs_out_between=None if last is None else growth.margin_around(last),
    )


def _not_reached(live: LiveData, categories: Mapping[str, int]) -> tuple[str, ...]:
    """What a training step still had to allocate, if the trace ends within its first."""
    if live.blocks is None or live.growth is not None:
        return ()
    if categories["unknown"] >= _MOST_UNKNOWN * sum(categories.values()):
        return ()
    made = {CATEGORIES[code] for code in np.unique(live.blocks.category).tolist()}
    if "optimizer" in made:
        return ()
    return ("optimizer",) if "gradient" in made else ("gradient", "optimizer")


def _largest(question: Question, blocks: Blocks) -> LargestCategory | None:
    evidence, trace = question.evidence, blocks.trace
    sizes = blocks.bytes_by_category(evidence.live_peak.event)
    name = max(CATEGORIES, key=sizes.__getitem__)
    if name == "unknown":
        return None
    chosen = np.zeros(len(trace), bool)
    chosen[blocks.born] = blocks.category == CATEGORIES.index(name)
    rest = Muted(evidence.demand, lambda _, events: chosen[events])
    peak, need = live_peak(rest).size, None
    with suppress(OutOfMemory):
        if len(trace) <= MOST_SEARCHED:
            setup = Setup(rest.load(), question.what_if(resized=True), None)
            need = Search(Trials([setup]), peak).bisect().capacity
    rows = blocks.live_at(evidence.live_peak.event)
    rows = rows[chosen[blocks.born[rows]] & (blocks.mark[rows] & Mark.OPTIMIZER != 0)]
    from_update = bool(2 * blocks.size[rows].sum() > sizes[name])
    return LargestCategory(name, sizes, need, peak, techniques(trace.origin), from_update)
