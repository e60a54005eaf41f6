"""Many replays, in parallel, into one table."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from jitalloc.answers.sweep import MIN_CAPACITY
from jitalloc.answers.sweep.grid import Grid
from jitalloc.answers.sweep.identity import digest_of, job_digest, run_key
from jitalloc.answers.sweep.jobs import DIGEST, Figures, of_each
from jitalloc.answers.sweep.workers import check_workers, outcomes
from jitalloc.errors import ArgumentError
from jitalloc.formats import TraceLike
from jitalloc.policies.registry import PolicyLike
from jitalloc.replay.measures import Measure
from jitalloc.support.progress import progress
from jitalloc.units import Size

if TYPE_CHECKING:
    import pyarrow


def sweep(
    traces: TraceLike | Mapping[str, TraceLike],
    policies: PolicyLike | Iterable[PolicyLike] | None = None,
    capacities: Size | Iterable[Size | None] | None = None,
    *,
    settings: Mapping[str, Iterable[Any]] | None = None,
    parameters: Mapping[str, Iterable[Any]] | None = None,
    seeds: int | Iterable[int] | None = None,
    measure: Measure = None,
    executor: Any = None,
    workers: int | None = None,
    output: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
) -> "pyarrow.Table":
    """Replay traces x seeds x policies x settings x capacities from a fresh start: one row a run.

    `traces` is one trace, a list, or a dict by name. Each workload takes each of the `seeds`; a
    number n means `range(n)`. Each policy takes every combination of the `settings` that it has,
    and each workload of the `parameters` that it has. A capacity such as `"110%"` is a share of
    each trace's peak of live data. `measure` adds columns: it is as for `simulate`, or
    `"min_capacity"`. `policies` may be `"all"`; by default they are those of deep-learning
    frameworks, `tlsf`, `binary-buddy`, the trace's own, and the user's.

    Runs go to `workers` threads, or to a `concurrent.futures` executor on this machine, or to a
    Dask client. A run that raises or kills its worker gets an `error` and costs no other row. Rows
    are saved to `output` (`.parquet` or `.csv`) as they finish. A run that is already there, with
    the same events, policy code, settings and capacity, is not repeated. An `output` that no
    sweep wrote is refused, unless `overwrite` is true.
    """
    from jitalloc.answers.sweep.table import SweepTable  # PyArrow is slow to import

    check_workers(executor, workers)
    axes = settings or {}, parameters or {}, seeds
    grid = Grid(traces, policies, capacities, *axes, measure, workers)
    table = SweepTable(output, overwrite)
    jobs = [job_digest(point.job) for point in grid.points]

    def keys_of(contents: Sequence[str]) -> list[str]:
        return [run_key(contents[p.job.trace], j) for p, j in zip(grid.points, jobs, strict=True)]

    # Only resuming needs the traces' digests beforehand. Otherwise a run of each trace finds its
    # digest, on the worker that has the events. One that cannot be read keeps its random name.
    if output:
        contents = of_each(digest_of, grid.traces, workers)
    else:
        contents = [uuid4().hex for _ in grid.traces]
    keys = keys_of(contents)
    labels = list(map(grid.labels, grid.points))
    waiting: dict[str, list[int]] = defaultdict(list)
    for row, (point, key) in enumerate(zip(grid.points, keys, strict=True)):
        if figures := table.finished(key):
            figures |= {MIN_CAPACITY: figures.get(MIN_CAPACITY)} if point.job.searched else {}
            table.add(labels[row], key, figures)
        else:
            waiting[key].append(row)
    runs = list(waiting.items())
    work = [grid.points[rows[0]].job for _, rows in runs]
    if not output:
        for number in {job.trace: number for number, job in enumerate(work)}.values():
            work[number] = work[number]._replace(identifies=True)

    def add(number: int, figures: Figures) -> None:
        key, rows = runs[number]
        if DIGEST in figures:
            contents[work[number].trace] = figures.pop(DIGEST)
        for row in rows:
            table.add(labels[row], key, figures)

    with table.saving() as check_saves, progress("sweeping", len(work)) as advance:
        for outcome in outcomes(grid.traces, work, executor, workers, add if output else None):
            add(*outcome)
            check_saves()
            advance(1)
    result = table.select(zip(labels, keys, strict=True))
    return result.set_column(result.column_names.index("run"), "run", [keys_of(contents)])


def compare(
    trace: TraceLike,
    policies: PolicyLike | Iterable[PolicyLike] | None = None,
    capacity: Size | None = None,
    **options: Any,
) -> "pyarrow.Table":
    """One trace under several policies. The default ones and the `options` are those of `sweep`."""
    if "capacities" in options:
        raise ArgumentError("compare takes one capacity; sweep takes several")
    return sweep(trace, policies, [capacity], **options)
