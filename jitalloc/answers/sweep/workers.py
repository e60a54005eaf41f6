"""Runs a sweep's replays on threads, a `concurrent.futures` executor or a Dask cluster."""

import contextlib
import functools
import pickle
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from pathlib import Path
from typing import Any, NamedTuple

from numba import cloudpickle

from jitalloc.answers.sweep.batches import Batch, batches
from jitalloc.answers.sweep.jobs import Figures, Job, SharedTrace, failure, run_job
from jitalloc.errors import ArgumentError, import_extra
from jitalloc.policies.compiling import compile_side_by_side
from jitalloc.support.threads import cores, threads
from jitalloc.traces.trace import Events

_WORKER_WAIT = 60
"""Seconds to wait for a Dask cluster to have a worker, as after it has lost one."""

Outcomes = Iterator[tuple[int, Figures]]
Results = Iterator[tuple[Batch, list[Figures] | BaseException]]
"""Each batch, with its jobs' figures or with the exception by which it was lost."""


class _Work(NamedTuple):
    traces: list[SharedTrace]
    jobs: list[Job]

    def traces_of(self, batch: Batch) -> dict[int, SharedTrace]:
        return {number: self.traces[number] for number in batch.traces}

    def jobs_of(self, batch: Batch) -> list[Job]:
        return [self.jobs[number] for number in batch.jobs]

    def alone(self, number: int) -> Batch:
        return Batch((self.jobs[number].trace,), (number,))

    def batches(self, workers: int) -> Iterator[Batch]:
        return batches([shared.trace for shared in self.traces], self.jobs, workers)


def check_workers(executor: Any, workers: int | None) -> None:
    """Raise `ArgumentError` unless `outcomes` can use these."""
    if executor is not None and not hasattr(executor, "submit"):
        raise ArgumentError(f"an executor is a Dask client or has `submit`, unlike {executor!r}")
    with threads(workers):  # it checks the number, and starts no thread until it is given work
        pass


def outcomes(traces: list[Events], jobs: list[Job], executor: Any, workers: int | None) -> Outcomes:
    """The number and figures of each job, as it finishes. A job that fails gives only `error`."""
    runs = Counter(job.trace for job in jobs)
    work = _Work([SharedTrace(trace, runs[number]) for number, trace in enumerate(traces)], jobs)
    if executor is None:
        with threads(workers) as pool:
            processes = min(int(workers or cores()), cores())
            compile_side_by_side((job.policy for job in jobs), processes)
            yield from _on_threads(pool, work)
    elif isinstance(executor, futures.ThreadPoolExecutor):
        yield from _on_threads(executor, work)
    elif hasattr(executor, "scatter"):
        yield from _on_dask(executor, work)
    else:
        yield from _on_processes(executor, work)


def _run_batch(traces: dict[int, SharedTrace], jobs: list[Job]) -> list[Figures]:
    return [run_job(traces[job.trace], job) for job in jobs]


def _gather(
    submit: Callable[[Batch], Any], given: Iterable[Batch], completed: Callable[[Any], Any]
) -> Results:
    waiting = {}
    try:
        for batch in given:
            try:
                waiting[submit(batch)] = batch
            except (futures.BrokenExecutor, OSError) as error:
                yield batch, error
        for future in completed(list(waiting)):
            try:
                result = future.result()
            except Exception as error:
                result = error
            yield waiting.pop(future), result
    finally:
        for future in waiting:
            future.cancel()


def _final(results: Results) -> Outcomes:
    """The outcomes of batches of one job, which are not tried again."""
    for batch, result in results:
        yield batch.jobs[0], failure(result) if isinstance(result, BaseException) else result[0]


def _with_retries(work: _Work, first: Results, again: Callable[[Batch], Results]) -> Outcomes:
    """One job can kill a worker that holds others, so each lost job is run again by itself."""
    lost: list[int] = []
    for batch, result in first:
        if isinstance(result, BaseException):
            lost += batch.jobs
        else:
            yield from zip(batch.jobs, result, strict=True)
    for number in sorted(lost):
        yield from _final(again(work.alone(number)))


def _on_threads(pool: futures.Executor, work: _Work) -> Outcomes:
    def submit(batch: Batch) -> Any:
        with contextlib.suppress(Exception):  # its run will report it
            work.jobs_of(batch)[0].compile()
        return pool.submit(_run_batch, work.traces_of(batch), work.jobs_of(batch))

    return _final(_gather(submit, map(work.alone, range(len(work.jobs))), futures.as_completed))


@functools.lru_cache(maxsize=1)
def _load(path: Path) -> dict[int, SharedTrace]:
    return pickle.loads(path.read_bytes())


def _run_from_file(path: Path, jobs: bytes) -> list[Figures]:
    return _run_batch(_load(path), pickle.loads(jobs))


def _on_processes(executor: Any, work: _Work) -> Outcomes:
    """Each trace goes once into a private folder, from which each worker loads it once."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="jitalloc-")))
        spare: list[futures.Executor] = []

        def submit(pool: Any, batch: Batch) -> Any:
            path = folder / f"{batch.traces[0]}-{batch.traces[-1]}"
            if not path.exists():
                path.write_bytes(cloudpickle.dumps(work.traces_of(batch)))
            return pool.submit(_run_from_file, path, cloudpickle.dumps(work.jobs_of(batch)))

        def run(pool: Any, given: Iterable[Batch]) -> Results:
            return _gather(functools.partial(submit, pool), given, futures.as_completed)

        def again(batch: Batch) -> Results:
            if not spare:
                context = getattr(executor, "_mp_context", None)
                spare.append(stack.enter_context(futures.ProcessPoolExecutor(1, context)))
            for _, result in run(spare[0], [batch]):
                if isinstance(result, futures.BrokenExecutor):
                    spare.clear()
                yield batch, result

        yield from _with_retries(work, run(executor, work.batches(cores())), again)


class _Opaque:
    """Keeps Dask from looking inside traces or jobs, which it would take for collections."""

    def __init__(self, content: Any) -> None:
        self.content = content

    def __reduce__(self) -> Any:
        return _unpack, (cloudpickle.dumps(self.content),)


def _unpack(data: bytes) -> _Opaque:
    return _Opaque(pickle.loads(data))


def _run_opaque(traces: _Opaque, jobs: _Opaque) -> list[Figures]:
    return _run_batch(traces.content, jobs.content)


def _on_dask(client: Any, work: _Work) -> Outcomes:
    distributed = import_extra("distributed", "dask")
    sent: dict[tuple[int, ...], Any] = {}

    def submit(batch: Batch) -> Any:
        if batch.traces not in sent or sent[batch.traces].status != "finished":
            sent.clear()  # the cluster keeps earlier traces only until their batches have run
            traces = _Opaque(work.traces_of(batch))
            sent[batch.traces] = client.scatter(traces, hash=False, timeout=_WORKER_WAIT)
        jobs = _Opaque(work.jobs_of(batch))
        return client.submit(_run_opaque, sent[batch.traces], jobs, pure=False)

    def run(given: Iterable[Batch]) -> Results:
        return _gather(submit, given, lambda f: distributed.as_completed(f, loop=client.loop))

    workers = sum(client.nthreads().values()) or cores()
    return _with_retries(work, run(work.batches(workers)), lambda batch: run([batch]))
