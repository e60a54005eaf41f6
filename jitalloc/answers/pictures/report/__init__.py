"""One HTML file that says where the memory went, and which settings would help."""

import os
import time

from jitalloc.answers.explain.explain import Explanation, result_to_explain
from jitalloc.answers.result import Result
from jitalloc.answers.search.tune import tune
from jitalloc.answers.simulate import simulate
from jitalloc.errors import ArgumentError, OutOfMemory
from jitalloc.policies.registry import PolicyLike
from jitalloc.replay.inputs import TraceLike, repeatable
from jitalloc.replay.run import Run
from jitalloc.support.text import Section
from jitalloc.units import Size

_MOST_TUNED, _SLOWEST_TUNED = 10_000_000, 0.5
"""In events, and in seconds for one replay. The search makes hundreds, and would take minutes."""


def report(
    trace: TraceLike,
    path: str | os.PathLike[str],
    policy: PolicyLike | None = None,
    capacity: Size | None = None,
    *,
    start: str = "auto",
) -> Explanation:
    """Write the verdict, timeline, block map and best settings as one page that works offline.

    It replays as `explain` does, and returns that answer. The file is under 10 MB for any trace,
    and is written whole or not at all. Most of the time goes to `tune`, which is left out for a
    trace of more than ten million events, or one whose replay takes more than half a second.
    """
    from jitalloc.answers.pictures.report.page import page
    from jitalloc.files.output import path_of, replacing

    target = os.path.realpath(path_of(path))
    if isinstance(trace, str | os.PathLike) and os.path.realpath(path_of(trace)) == target:
        raise ArgumentError(f"{path} is the trace: choose another name for the report")
    with replacing(path) as file:
        result = simulate(repeatable(trace, "report"), policy, capacity, start=start)
        explanation, settings = result.explain(), _settings(result, policy, capacity)
        file.write(page(result_to_explain(result, None), explanation, settings).encode())
    return explanation


def _settings(result: Result, policy: PolicyLike | None, capacity: Size | None) -> list[Section]:
    if result.events > _MOST_TUNED or _seconds_to_replay(result) > _SLOWEST_TUNED:
        return [
            f"No settings were tried: hundreds of replays of these {result.events:,} events would "
            "take minutes or more. To search anyway, run jitalloc tune."
        ]
    try:
        return tune(result._setup.trace, policy, capacity).sections()
    except OutOfMemory as error:
        return [f"The settings cannot be ranked: {error}."]


def _seconds_to_replay(result: Result) -> float:
    began = time.perf_counter()
    Run(result._setup).finish()
    return time.perf_counter() - began
