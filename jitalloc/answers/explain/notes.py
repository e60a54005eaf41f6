"""Chooses the notes of an explanation."""

from collections import Counter

import numpy as np

from jitalloc.answers.facts import LEAK, LIVE_DATA, Facts
from jitalloc.answers.wording import notes
from jitalloc.answers.wording.templates import say
from jitalloc.answers.wording.verdicts import about_growth
from jitalloc.engine.ops import OP_RELEASE
from jitalloc.replay.altered import Muted
from jitalloc.replay.bound import without_repetitions
from jitalloc.replay.outcome import Outcome
from jitalloc.replay.question import Question
from jitalloc.replay.run import Run, Setup
from jitalloc.traces.chunk import Chunk
from jitalloc.traces.stacks import source_line

_SAME_PEAK = 0.01
"""A replay that departs from its recording is as good if their peaks are within this share."""
_MANY_CALLS = 20
"""Releases get a note if they add at least this many system calls."""


def notes_on(
    question: Question, outcome: Outcome, facts: Facts
) -> tuple[list[str], tuple[str, ...]]:
    """The notes that may change what the reader does, the most important first; and the rest."""
    match, origin, cause = outcome.match, question.trace.origin, facts.judgement.cause
    caveats = [question.other_card, *question.model_caveats(), *outcome.caveats]
    background = origin.repair_notes()
    if match and question.memory is None:  # in other memory, a replay is meant to differ
        figures = {"reserved": outcome.peak_reserved, "recorded": match.recorded_peak_reserved}
        if match.first_difference is not None:
            error = abs(outcome.peak_reserved / (match.recorded_peak_reserved or 1) - 1)
            matters = error > _SAME_PEAK or facts.state.failed
            (caveats if matters else background).append(say({"match": str(match)}, notes.DEPARTS))
        elif match.recorded_peak_reserved not in (None, outcome.peak_reserved):
            background.append(say(figures, notes.RECORDED_PEAK))
    refused = {*outcome.failures, *question.evidence.refused_workspaces}
    if count := len(refused & question.evidence.workspaces):
        caveats.append(say({"count": count}, notes.WORKSPACES))
    caveats += [about_growth(facts) if cause != LEAK else "", *origin.notes]
    if not outcome.failure_count:
        caveats += [
            say({"retries": outcome.retries or None}, notes.RETRIES),
            _about_releases(outcome),
        ]
    if cause == LIVE_DATA and facts.fit.ran_out and question.capacity is None:
        background.append(notes.MEMORY_INFERRED)
    return caveats, tuple(background)


def _empties_cache(chunk: Chunk) -> np.ndarray:
    """For each event: whether it is a release, and not that of a private pool."""
    return (chunk.op == OP_RELEASE) & (chunk["pool"] == 0)


def _about_releases(outcome: Outcome) -> str:
    """A note, if they cost many. If the trace has releases, this replays it twice more."""
    trace, releases = outcome.setup.trace, Counter[int]()
    if not any(OP_RELEASE in chunk.op for chunk in without_repetitions(trace)):
        return ""
    for chunk in trace:
        releases.update(chunk["stack"][_empties_cache(chunk)].tolist())
    if releases.total() < 2:  # the note is about a habit
        return ""
    muted = Muted(trace, lambda chunk, _: _empties_cache(chunk))
    released, cached = (
        Run(Setup(events, outcome.policy, outcome.capacity)).finish().heap
        for events in (trace, muted)
    )
    calls = np.array([heap.system_calls() for heap in (released, cached)])
    if calls[0] - calls[1] < _MANY_CALLS or cached.failure_count > released.failure_count:
        return ""
    lines = Counter[str]()
    for stack, count in releases.items():
        lines[source_line(trace.origin.stacks[stack])] += count
    [(line, count)] = lines.most_common(1)
    figures = {"releases": releases.total(), "count": count, "line": line}
    figures |= {"calls": calls[0], "calls_without": calls[1]}
    figures |= {"reserved": released.peaks()[2], "reserved_without": cached.peaks()[2]}
    return say(figures, *notes.RELEASES)
