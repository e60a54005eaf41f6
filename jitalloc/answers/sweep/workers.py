"""Runs a sweep's replays on threads, a `concurrent.futures` executor or a Dask cluster."""

import contextlib
import functools
import itertools
import pickle
import tempfile
from collections.abc import Callable, Iterator
from concurrent import futures
from pathlib import Path
from typing import Any, NamedTuple

from numba import cloudpickle

from jitalloc.errors import ArgumentError, import_extra
from jitalloc.policies.policy import Policy
from jitalloc.replay.evidence import Evidence
from jitalloc.replay.outcome import replay
from jitalloc.replay.run import Setup
from jitalloc.support.threads import threads

_WORKER_WAIT = 60
"""Seconds to wait for a Dask cluster to have a worker, as after it has lost one."""

Figures = dict[str, Any]
Outcomes = Iterator[tuple[int, Figures]]


class Job(NamedTuple):
    trace: int
    policy: Policy
    capacity: int | None


def outcomes(
    traces: list[Evidence], jobs: list[Job], executor: Any, workers: int | None
) -> Outcomes:
    """The number and figures of each job, as it finishes. A job that fails gives only `error`."""
    if executor is None:
        with threads(workers) as pool:
            yield from _on_threads(pool, traces, jobs)
    elif isinstance(executor, futures.ThreadPoolExecutor):
        yield from _on_threads(executor, traces, jobs)
    elif hasattr(executor, "scatter"):
        yield from _on_dask(executor, traces, jobs)
    elif hasattr(executor, "submit"):
        yield from _on_processes(executor, traces, jobs)
    else:
        raise ArgumentError(f"an executor is a Dask client or has `submit`, unlike {executor!r}")


_FIGURES = (
    *("peak_requested", "peak_allocated", "peak_reserved", "failure_count", "system_calls"),
    *("retries", "events", "internal_fragmentation", "external_fragmentation"),
)


def _run(evidence: Evidence, job: Job) -> Figures:
    try:
        outcome = replay(Setup(evidence.trace, job.policy, job.capacity))
        bound = evidence.lower_bound if outcome.failure_count else outcome.peak_requested
    except Exception as error:
        return _failure(error)
    return {name: getattr(outcome, name) for name in _FIGURES} | {
        "lower_bound": bound,
        "first_failure": min(outcome.failures, default=None),
    }


def _failure(error: BaseException) -> Figures:
    return {"error": f"{type(error).__name__}: {error}".strip()}


def _gather(
    submit: Callable[[int], Any], numbers: list[int], completed: Callable[[Any], Any]
) -> Iterator[tuple[int, Figures | BaseException]]:
    """Submit the jobs, and give each one's figures, or the exception with which it was lost."""
    waiting = {}
    try:
        for number in numbers:
            try:
                waiting[submit(number)] = number
            except (futures.BrokenExecutor, OSError) as error:
                yield number, error
        for future in completed(list(waiting)):
            try:
                outcome = future.result()
            except Exception as error:
                outcome = error
            yield waiting.pop(future), outcome
    finally:
        for future in waiting:
            future.cancel()


def _with_retries(
    first: Iterator[tuple[int, Any]], alone: Callable[[int], Iterator[tuple[int, Any]]]
) -> Outcomes:
    """A lost worker takes innocent jobs with it, so each of those is run again by itself."""
    lost = []
    for number, outcome in first:
        if isinstance(outcome, BaseException):
            lost.append(number)
        else:
            yield number, outcome
    for number, outcome in itertools.chain.from_iterable(map(alone, lost)):
        yield number, _failure(outcome) if isinstance(outcome, BaseException) else outcome


def _on_threads(pool: futures.Executor, traces: list[Evidence], jobs: list[Job]) -> Outcomes:
    def submit(number: int) -> Any:
        with contextlib.suppress(Exception):  # its run will report it
            jobs[number].policy.compile()
        return pool.submit(_run, traces[jobs[number].trace], jobs[number])

    for number, outcome in _gather(submit, list(range(len(jobs))), futures.as_completed):
        yield number, _failure(outcome) if isinstance(outcome, BaseException) else outcome


@functools.lru_cache(maxsize=1)
def _load(path: str) -> Evidence:
    return pickle.loads(Path(path).read_bytes())


def _run_spooled(path: str, job: bytes) -> Figures:
    return _run(_load(path), pickle.loads(job))


def _on_processes(executor: Any, traces: list[Evidence], jobs: list[Job]) -> Outcomes:
    """Each trace goes once into a private folder, from which each worker loads it once."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="jitalloc-")))
        for number in {job.trace for job in jobs}:
            (folder / str(number)).write_bytes(cloudpickle.dumps(traces[number]))
        spare: list[futures.Executor] = []

        def run(pool: Any, numbers: list[int]) -> Iterator[tuple[int, Any]]:
            def submit(number: int) -> Any:
                job = jobs[number]
                return pool.submit(
                    _run_spooled, str(folder / str(job.trace)), cloudpickle.dumps(job)
                )

            return _gather(submit, numbers, futures.as_completed)

        def alone(number: int) -> Iterator[tuple[int, Any]]:
            if not spare:
                context = getattr(executor, "_mp_context", None)
                spare.append(stack.enter_context(futures.ProcessPoolExecutor(1, context)))
            for _, outcome in run(spare[0], [number]):
                if isinstance(outcome, futures.BrokenExecutor):
                    spare.clear()
                yield number, outcome

        yield from _with_retries(run(executor, list(range(len(jobs)))), alone)


class _Parcel:
    """Keeps Dask from looking inside a trace or a job, which it would take for a collection."""

    def __init__(self, content: Any) -> None:
        self.content = content

    def __reduce__(self) -> Any:
        return _unpack, (cloudpickle.dumps(self.content),)


def _unpack(data: bytes) -> _Parcel:
    return _Parcel(pickle.loads(data))


def _run_parcels(trace: _Parcel, job: _Parcel) -> Figures:
    return _run(trace.content, job.content)


def _on_dask(client: Any, traces: list[Evidence], jobs: list[Job]) -> Outcomes:
    distributed = import_extra("distributed", "dask")
    sent: dict[int, Any] = {}

    def submit(number: int) -> Any:
        trace = jobs[number].trace
        if trace not in sent or sent[trace].status != "finished":
            sent[trace] = client.scatter(_Parcel(traces[trace]), hash=False, timeout=_WORKER_WAIT)
        return client.submit(_run_parcels, sent[trace], _Parcel(jobs[number]), pure=False)

    def run(numbers: list[int]) -> Iterator[tuple[int, Any]]:
        return _gather(submit, numbers, lambda f: distributed.as_completed(f, loop=client.loop))

    def alone(number: int) -> Iterator[tuple[int, Any]]:
        return run([number])

    return _with_retries(run(list(range(len(jobs)))), alone)
