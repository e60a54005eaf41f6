"""Makes all the replays that the page needs, and gathers what they show as plain records."""

import base64
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jitalloc.answers.explain.account import Account
from jitalloc.answers.explain.explain import explain_outcome
from jitalloc.answers.explain.explanation import Explanation
from jitalloc.answers.facts import LIVE_DATA
from jitalloc.answers.grouping import maxima_by, sums_by
from jitalloc.answers.pictures.blockmap import block_map, bytes_by_part, limit_of
from jitalloc.answers.pictures.report.history import History, follow
from jitalloc.answers.pictures.report.stack_tree import (
    NO_STACK,
    OLD_WITHOUT_STACK,
    StackTree,
    encoded,
)
from jitalloc.answers.pictures.report.timeline import Timeline, let_go_at
from jitalloc.answers.wording.tables import NOTABLE
from jitalloc.engine.ops import MMAP
from jitalloc.replay.moment import moments_after
from jitalloc.replay.question import Question
from jitalloc.support.text import count_of
from jitalloc.traces.columns import CATEGORIES
from jitalloc.traces.origin import UNKNOWN
from jitalloc.units import format_size

_MOST_BYTES = 8_500_000
"""For the figures and details of all views. The page's words and script take less than 1.5 MB."""
_MOST_VIEWS = 8

# The views of a page share these. With every number at its longest, the cells take 4.5 MB and the
# points 2.5 MB.
_CELLS, _POINTS, _STEPS = 20_000, 1 << 15, 4000

_KEY_FAILURES, _KEY_SAMPLES, _KEY_CELLS = 10, 40, 2000
_MOST_SAMPLED = 300_000
"""The blocks that all the evenly spaced moments may have together."""


class View(NamedTuple):
    """One trace of a page: one device or rank."""

    name: str
    explanation: Explanation
    replay: dict[str, str]
    """The figures of the replay, by their labels."""
    details: str
    """The other moments and the stacked series, as deflated JSON in base64."""


def gather(question: Question) -> tuple[list[View], str, int]:
    """Views of the worst trace, and then of the others that fail or have the most live data.

    With them come the JSON for each view's first picture, and the worst trace's count of events.
    """
    count = min(len(question.ranks) or 1, _MOST_VIEWS)
    stacks = StackTree(count)
    worst = _Replayed(question, stacks, count)
    ranks = worst.explanation.ranks[1:]
    kept = sorted(ranks, key=lambda rank: (rank.fits is not False, -rank.peak_live))
    traces = {next(iter(question.ranks), ""): worst}
    for rank in sorted(kept[: count - 1], key=ranks.index):
        traces[rank.name] = _Replayed(question.ranks[rank.name], stacks, count)
    first_pictures = [each.data() for each in traces.values()]
    figures = encoded({"views": first_pictures, "stacks": stacks.data(), "categories": CATEGORIES})
    room, views = _MOST_BYTES - len(figures), list[View]()
    for name, each in traces.items():
        details = each.details(room // (count - len(views)))
        views.append(View(name, each.explanation, each.summary(), details))
        room -= len(details)
    return views, figures, worst.outcome.events


def pins_matter(explanation: Explanation) -> bool:
    """Whether enough free memory is kept to show what pins it. A malloc has blockers instead."""
    kept = explanation.parts["stranded"] + explanation.parts["other_pool"]
    is_notable = kept > NOTABLE * explanation.reserved or explanation.cause != LIVE_DATA
    return is_notable and not explanation.malloc


def _packed(data: Any) -> str:
    return base64.b64encode(zlib.compress(encoded(data).encode(), 3)).decode()


def _deltas(column: np.ndarray) -> np.ndarray:
    """Each value less the one before it, which packs better for a column that changes slowly."""
    return np.diff(column, prepend=0)


class _Replayed:
    """One of a page's `views` traces. Its stacks go into `stacks`."""

    def __init__(self, question: Question, stacks: StackTree, views: int) -> None:
        self.question = question
        self.outcome = outcome = question.failing_outcome()
        self.explanation = explanation = explain_outcome(question, outcome)
        assert explanation.account is not None
        assert explanation.live_data is not None
        self.views, self._account, self._live = views, explanation.account, explanation.live_data
        self._blocks = blocks = self._live.blocks
        self.old = blocks.old if blocks else question.evidence.old_blocks
        """How many of the first events stand for blocks that are older than the recording."""
        self._stacks = stacks.add(question.trace.origin.stacks, self._wanted_stacks())
        self.timeline: Timeline | None = None
        """None if the trace has no history."""
        if question.evidence.has_history and outcome.events:
            self.timeline = Timeline(outcome, self.old, _POINTS // views)

    def _wanted_stacks(self) -> np.ndarray:
        """The verdict's request, its blocks from the largest down, and then the other blocks."""
        moment = self._account.moment
        by_size = moment.blocks["stack"][np.argsort(-moment.blocks["size"])]
        wanted = [np.array([moment.stack]), by_size]
        if self._blocks:
            count = len(self.question.trace.origin.stacks)
            largest = maxima_by(self._blocks.stack, self._blocks.size, count)
            wanted.append(np.argsort(-largest))
        return np.concatenate(wanted)

    def summary(self) -> dict[str, str]:
        outcome, (kind, limit) = self.outcome, limit_of(self.outcome)
        assumed = " (assumed)" if self.explanation.assumption else ""
        rows = {"device": self.explanation.device, "policy": f"{outcome.policy}{assumed}"}
        rows[kind] = "" if limit is None else format_size(limit)
        if self.timeline:
            events = count_of(outcome.events - self.old, "event")
            old = f"{count_of(self.old, 'older block')} and " if self.old else ""
            match = outcome.match  # a note gives it if the replay departs
            failed = ", with those that failed" if outcome.retries and outcome.failures else ""
            rows |= {
                kind: rows[kind] or "no limit",
                "events": f"{old}{events}, from a {outcome.start} start",
                "system calls": f"{outcome.system_calls:,}",
                "retries": f"{outcome.retries:,}{failed}" if outcome.retries else "",
                "match": str(match) if match and match.first_difference is None else "",
            }
        return {label: words for label, words in rows.items() if words}

    def data(self) -> dict[str, Any]:
        """What the page needs for its first picture."""
        pins = [pin.event for pin in self.explanation.pins if pins_matter(self.explanation)]
        drawn = self._map(self._account, _CELLS // self.views, pins)
        drawn["words"] = self.explanation.when
        return {
            "events": self.outcome.events,
            "old": self.old,
            "hasStacks": len(self._stacks) > 1,
            "map": drawn,
            "timeline": self._timeline_data(),
        }

    def _timeline_data(self) -> dict[str, Any] | None:
        if self.timeline is None:
            return None
        growth = self._live.growth
        steps = growth.steps if growth else np.zeros(0, np.int64)
        every = max(-(-len(steps) * self.views // _STEPS), 1)
        return self.timeline.data() | {
            "explained": self.explanation.event,
            "peak": self._peak(self.timeline),
            "steps": steps[::every],
            "stepsPerMark": every,
            "hasMappings": bool(self._blocks and MMAP in self._blocks.trace["call"]),
        }

    def _peak(self, timeline: Timeline) -> int:
        """The event of the peak of live data: `explain`'s own, unless allocations failed."""
        if self._blocks and not self.outcome.failures:
            return max(self.question.evidence.held_peak.event, self.old - 1, 0)
        return int(timeline.fullest[timeline.levels["requested"].argmax()])

    def details(self, room: int) -> str:
        """The other moments and the stacked series, packed into at most `room` bytes."""
        return next(
            (text for text in map(_packed, self._details()) if len(text) <= room), _packed({})
        )

    def _details(self) -> Iterator[dict[str, Any]]:
        """What `details` could hold, from the most complete to the smallest."""
        timeline, blocks, outcome = self.timeline, self._blocks, self.outcome
        if timeline is None or not timeline.is_refined:
            return
        points: dict[str, Any] = {"fullest": _deltas(timeline.fullest)}
        if blocks and outcome.failure_count == len(outcome.failures):
            points["stacked"] = timeline.stacked(blocks)
        # The script sorts bytes only into the six parts, so a malloc gets key moments.
        if blocks and not self._account.moment.survey and (history := follow(outcome, blocks)):
            yield points | {"history": self._history(history)}
        key, events = self._key_events(timeline)
        moments = [
            self._map(Account(moment), _KEY_CELLS)
            for moment in moments_after(outcome.setup, events)
        ]
        yield points | {"moments": moments}
        moments = [moment for moment in moments if moment["event"] in key]
        yield points | {"moments": moments}
        yield {"moments": moments}

    def _key_events(self, timeline: Timeline) -> tuple[set[int], list[int]]:
        """The start, peak, first failures and end; and those together with evenly spaced events."""
        outcome, fullest = self.outcome, timeline.fullest
        key = {max(self.old - 1, 0), self._peak(timeline), outcome.events - 1}
        key |= set(outcome.failures[:_KEY_FAILURES])
        count = min(_KEY_SAMPLES, _MOST_SAMPLED // (len(self._account.free) + 1))
        samples = fullest[np.linspace(0, len(fullest), count + 2, dtype=np.int64)[1:-1]]
        return key, sorted(key | set(samples.tolist()))

    def _history(self, history: History) -> dict[str, Any]:
        blocks, rows, failed = self._blocks, history.rows, self.outcome.failures
        assert blocks is not None
        born, died = blocks.born[rows], blocks.died[rows]
        return {
            "blocks": history.placed
            | {
                "born": _deltas(born),
                "life": died - born,
                "wait": died - let_go_at(blocks)[rows],
                "rounding": history.placed["size"] - blocks.size[rows],
                "stack": self._stack_numbers(blocks.stack[rows], born),
                "category": blocks.category[rows],
            },
            "stretches": history.stretches,
            "lanes": history.lanes,
            "failures": history.failures
            | {
                "event": failed,
                "size": blocks.trace.size[failed],
                "stack": self._stacks[blocks.trace["stack"][failed]],
            },
        }

    def _stack_numbers(self, stacks: np.ndarray, born: np.ndarray) -> np.ndarray:
        numbers = self._stacks[stacks]
        is_old = (born != UNKNOWN) & (born < self.old)
        return np.where(is_old & (numbers == NO_STACK), OLD_WITHOUT_STACK, numbers)

    def _map(self, account: Account, most: int, pins: Sequence[int] = ()) -> dict[str, Any]:
        moment, drawn = account.moment, block_map(account, most, pins)
        cells: dict[str, Any] = dict(drawn.cells)
        event, is_one = cells["event"], cells["blocks"] == 1
        cells["stack"] = self._stack_numbers(cells["stack"], event) * is_one
        for name in ("stream", "private_pool"):  # a script's numbers would round a large handle
            cells[name] = cells[name].astype(str)
        if self._blocks and len(self._blocks.born):
            rows = np.searchsorted(self._blocks.born, event)
            cells |= {"category": self._blocks.category[rows], "died": self._blocks.died[rows]}
        failure = {"size": moment.request, "stack": int(self._stacks[moment.stack])}
        return {
            "event": moment.event,
            "failure": failure if moment.failed else None,
            "parts": [
                {"colour": name, "name": words, "bytes": column}
                for (name, words), column in zip(drawn.key, drawn.parts.T, strict=True)
            ],
            "cells": cells,
            "holders": self._holders(account),
            "pins": [int((event == pin).argmax()) for pin in pins],
            "rows": drawn.rows,
            "segments": drawn.segments,
        }

    def _holders(self, account: Account) -> list[list[int]]:
        """For each stack that has live data: its number, the bytes and the blocks."""
        size, blocks = bytes_by_part(account)["live"], account.moment.blocks
        live = size > 0
        stacks = self._stack_numbers(blocks["stack"][live], blocks["event"][live])
        numbers, which, counts = np.unique(stacks, return_inverse=True, return_counts=True)
        totals = sums_by(which, size[live], len(numbers))
        return np.column_stack([numbers, totals, counts]).tolist()
