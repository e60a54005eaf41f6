"""One HTML file that says where the memory went, and which settings would help."""

import os
import time

from jitalloc.answers.explain.explain import explain_outcome
from jitalloc.answers.explain.explanation import Explanation
from jitalloc.answers.pictures.report.page import page
from jitalloc.answers.search.tune import tune_question
from jitalloc.errors import ArgumentError, OutOfMemory
from jitalloc.files.output import Kind, path_of, refuse_other_kind, replacing
from jitalloc.formats import TraceLike
from jitalloc.policies.registry import PolicyLike
from jitalloc.replay.outcome import Outcome
from jitalloc.replay.question import Question, ask
from jitalloc.replay.run import Run
from jitalloc.support.text import Section
from jitalloc.units import Size

_MOST_TUNED, _SLOWEST_TUNED = 10_000_000, 0.5
"""In events, and in seconds for one replay. The search makes hundreds, and would take minutes."""
_REPORT = Kind("a report", lambda source: b"jitalloc report</title>" in source.head)


def report(
    trace: TraceLike,
    path: str | os.PathLike[str],
    policy: PolicyLike | None = None,
    capacity: Size | None = None,
    *,
    start: str = "auto",
    overwrite: bool = False,
) -> Explanation:
    """Write the verdict, timeline, block map and best settings as one page that works offline.

    It replays as `explain` does, and returns that answer. The file is under 10 MB for any trace,
    and is written whole or not at all. Most of the time goes to `tune`, which is left out for a
    trace of more than ten million events, or one whose replay takes more than half a second.
    A file at `path` that is not a report raises `FileError`, unless `overwrite`.
    """
    target = os.path.realpath(path_of(path))
    if isinstance(trace, str | os.PathLike) and os.path.realpath(path_of(trace)) == target:
        raise ArgumentError(f"{path} is the trace: choose another name for the report")
    refuse_other_kind(path, _REPORT, overwrite)
    with replacing(path) as file:
        question = ask(trace, policy, capacity, start).repeatable("report")
        outcome = question.failing_outcome()
        explanation = explain_outcome(question, outcome)
        file.write(page(outcome, explanation, _settings(question, outcome)).encode())
    return explanation


def _settings(question: Question, result: Outcome) -> list[Section]:
    if result.events > _MOST_TUNED or _seconds_to_replay(result) > _SLOWEST_TUNED:
        return [
            f"No settings were tried: hundreds of replays of these {result.events:,} events would "
            "take minutes or more. To search anyway, run jitalloc tune."
        ]
    try:
        return tune_question(question).sections()
    except OutOfMemory as error:
        return [f"The settings cannot be ranked: {error}."]


def _seconds_to_replay(result: Outcome) -> float:
    began = time.perf_counter()
    Run(result.setup).finish()
    return time.perf_counter() - began
