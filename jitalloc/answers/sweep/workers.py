"""Runs a sweep's replays on threads, a `concurrent.futures` executor or a Dask cluster."""

import contextlib
import functools
import itertools
import json
import pickle
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from pathlib import Path
from typing import Any
from uuid import uuid4

from numba import cloudpickle

from jitalloc.answers.sweep.identity import Job
from jitalloc.answers.sweep.jobs import Figures, SharedTrace, failure, run_jobs
from jitalloc.errors import ArgumentError, import_extra
from jitalloc.policies.compiling import compile_side_by_side
from jitalloc.replay.reruns import compile_batches
from jitalloc.replay.run import length_of
from jitalloc.support.threads import cores, threads
from jitalloc.traces.trace import Events

_RUN_OVERHEAD = 30_000
"""Setting a run up takes about as long as replaying this many events."""
_MOST_EVENTS = 10_000_000
"""The most events in a batch. They take about a second."""
_BATCHES_A_WORKER = 4
"""With this many batches each, no worker waits long for the others at the end."""
_MOST_TOGETHER = 2_000_000
"""The most events in a thread's batch. Its rows are saved only once it has finished."""
_WORKER_WAIT = 60
"""Seconds to wait for a Dask cluster to have a worker, as after it has lost one."""

Batch = dict[int, Job]
"""One task's jobs by number. Sending a task to another process costs more than a short run does."""
Outcome = tuple[int, Figures]
Report = Callable[[int, Figures], None]
Submit = Callable[[Batch], Any]


def batches(traces: list[Events], jobs: list[Job], workers: int) -> Iterator[Batch]:
    """Each has all the jobs of several traces, or else jobs of one trace.

    The jobs of one trace must be consecutive. A run of unknown length gets a batch to itself.
    """
    lengths = [length_of(trace) for trace in traces]
    costs = [(_MOST_EVENTS if length is None else length) + _RUN_OVERHEAD for length in lengths]
    total = sum(costs[job.trace] for job in jobs)
    budget = min(total // (_BATCHES_A_WORKER * workers), _MOST_EVENTS)
    batch, cost = Batch(), 0
    for trace, group in itertools.groupby(enumerate(jobs), lambda each: each[1].trace):
        own = list(group)
        more = costs[trace] * len(own)
        if batch and cost + more > budget:
            yield batch
            batch, cost = Batch(), 0
        if more <= budget:
            batch, cost = batch | Batch(own), cost + more
            continue
        step = max(budget // costs[trace], 1)
        yield from (Batch(own[at : at + step]) for at in range(0, len(own), step))
    if batch:
        yield batch


def _for_threads(traces: list[SharedTrace], jobs: list[Job], workers: int) -> Iterator[Batch]:
    """Each has plain jobs of one trace and one allocator, or of short traces, or else one job.

    The first trace's jobs are kept apart, so that each can start once its allocator is compiled.
    """

    def kind(each: tuple[int, Job]) -> tuple[int, str, bool]:
        return each[1].trace, each[1].policy.name, each[1].is_plain

    most, short = -(-len(jobs) // (_BATCHES_A_WORKER * workers)), Batch()
    for (trace, _, is_plain), group in itertools.groupby(enumerate(jobs), kind):
        own, shared = list(group), traces[trace]
        events = len(shared.trace) if is_plain and shared.is_held else _MOST_TOGETHER
        if trace != jobs[0].trace and events * len(own) <= _RUN_OVERHEAD:
            short |= own
            if len(short) >= min(most, _MOST_TOGETHER // _RUN_OVERHEAD):
                yield short
                short = Batch()
        else:
            step = max(min(_MOST_TOGETHER // events, most), 1)
            yield from (Batch(own[at : at + step]) for at in range(0, len(own), step))
    if short:
        yield short


def check_workers(executor: Any, workers: int | None) -> None:
    """Raise `ArgumentError` unless `outcomes` can use these."""
    if executor is not None and not hasattr(executor, "submit"):
        raise ArgumentError(f"an executor is a Dask client or has `submit`, unlike {executor!r}")
    with threads(workers):  # it checks the number, and starts no thread until it is given work
        pass


def outcomes(
    traces: list[Events], jobs: list[Job], executor: Any, workers: int | None, early: Report | None
) -> Iterator[Outcome]:
    """The number and figures of each job, as it finishes. A job that fails gives only `error`.

    This thread also compiles and sends the jobs, and a batch comes back only whole. Other threads
    therefore give outcomes to `early` too, as soon as they can be known.
    """
    runs = Counter(job.trace for job in jobs)
    shared = [SharedTrace(trace, runs[number]) for number, trace in enumerate(traces)]
    if executor is None:
        with threads(workers) as pool:
            count = int(workers or cores())
            given = list(_for_threads(shared, jobs, count))
            ordered = _in_order_of_compiling(given, min(count, cores()))
            yield from _on_threads(pool, shared, ordered, early)
    elif isinstance(executor, futures.ThreadPoolExecutor):
        yield from _on_threads(executor, shared, _for_threads(shared, jobs, cores()), early)
    elif hasattr(executor, "scatter"):
        count = sum(executor.nthreads().values()) or cores()
        yield from _on_dask(executor, shared, batches(traces, jobs, count), early)
    else:
        yield from _on_processes(executor, shared, batches(traces, jobs, cores()), early)


def _traces_of(batch: Batch, traces: list[SharedTrace]) -> dict[int, SharedTrace]:
    return {job.trace: traces[job.trace] for job in batch.values()}


def _run_batch(traces: dict[int, SharedTrace], batch: Batch) -> list[Outcome]:
    return list(run_jobs(traces, batch))


def _watched(future: futures.Future[list[Outcome]], early: Report | None) -> Any:
    """The future, which reports its outcomes early."""

    def report(_: object) -> None:
        if early and not future.cancelled() and future.exception() is None:
            for outcome in future.result():
                early(*outcome)

    future.add_done_callback(report)
    return future


def _gather(
    submit: Submit, given: Iterable[Batch], completed: Callable[[Any], Any], again: Submit | None
) -> Iterator[Outcome]:
    """One job can kill a worker that holds others, so each lost job is sent `again` by itself."""
    waiting, lost = {}, list[tuple[Batch, Exception]]()
    try:
        for batch in given:
            try:
                waiting[submit(batch)] = batch
            except (futures.BrokenExecutor, OSError) as error:
                lost.append((batch, error))
        for future in completed(list(waiting)):
            batch = waiting.pop(future)
            try:
                yield from future.result()
            except Exception as error:
                lost.append((batch, error))
    finally:
        for future in waiting:
            future.cancel()
    for batch, cause in lost:
        for number, job in batch.items():
            if again:
                yield from _gather(again, [{number: job}], completed, None)
            else:
                yield number, failure(cause)


def _in_order_of_compiling(given: list[Batch], processes: int) -> Iterator[Batch]:
    """Those of the first trace each come once their own policy is compiled."""
    left = {at: next(iter(batch.values())) for at, batch in enumerate(given)}
    first = {at: job.policy.name for at, job in left.items() if job.trace == left[0].trace}
    for ready in compile_side_by_side([job.policy for job in left.values()], processes):
        for at in (at for at, name in first.items() if name == ready):
            del left[at]
            yield given[at]
    yield from (given[at] for at in left)


def _on_threads(
    pool: Any, traces: list[SharedTrace], given: Iterable[Batch], early: Report | None
) -> Iterator[Outcome]:
    def submit(batch: Batch) -> Any:
        for job in {job.policy.name: job for job in batch.values()}.values():
            with contextlib.suppress(Exception):  # its run will report it
                job.compile()
        if len(batch) > 1:
            compile_batches()
        return _watched(pool.submit(_run_batch, _traces_of(batch, traces), batch), early)

    return _gather(submit, given, futures.as_completed, None)


@functools.lru_cache(maxsize=1)
def _load(path: Path) -> dict[int, SharedTrace]:
    return pickle.loads(path.read_bytes())


def _run_from_file(path: Path, batch: bytes) -> list[Outcome]:
    return _run_batch(_load(path), pickle.loads(batch))


def _on_processes(
    executor: Any, traces: list[SharedTrace], given: Iterable[Batch], early: Report | None
) -> Iterator[Outcome]:
    """Each trace goes once into a private folder, from which each worker loads it once."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="jitalloc-")))
        spares: list[futures.Executor] = []

        def submit(batch: Batch, pool: Any = executor) -> Any:
            own = _traces_of(batch, traces)
            path = folder / f"{min(own)}-{max(own)}"
            if not path.exists():
                path.write_bytes(cloudpickle.dumps(own))
            return _watched(pool.submit(_run_from_file, path, cloudpickle.dumps(batch)), early)

        def again(batch: Batch) -> Any:
            with contextlib.suppress(futures.BrokenExecutor):
                if spares:
                    return submit(batch, spares[-1])
            context = getattr(executor, "_mp_context", None)
            spares.append(stack.enter_context(futures.ProcessPoolExecutor(1, context)))
            return submit(batch, spares[-1])

        yield from _gather(submit, given, futures.as_completed, again)


class _Opaque:
    """Keeps Dask from looking inside traces or jobs, which it would take for collections."""

    def __init__(self, content: Any) -> None:
        self.content = content

    def __reduce__(self) -> Any:
        return _unpack, (cloudpickle.dumps(self.content),)


def _unpack(data: bytes) -> _Opaque:
    return _Opaque(pickle.loads(data))


def _run_opaque(traces: _Opaque, batch: _Opaque, topic: str | None) -> list[Outcome]:
    """With a `topic`, each outcome is also sent to the client at once, as an event."""
    worker, results = import_extra("distributed", "dask").get_worker(), []
    for outcome in run_jobs(traces.content, batch.content):
        results.append(outcome)
        if topic:
            worker.log_event(topic, json.dumps(outcome))
    return results


def _on_dask(
    client: Any, traces: list[SharedTrace], given: Iterable[Batch], early: Report | None
) -> Iterator[Outcome]:
    distributed = import_extra("distributed", "dask")
    sent: dict[tuple[int, ...], Any] = {}
    topic = f"jitalloc-{uuid4().hex}" if early else None

    def submit(batch: Batch) -> Any:
        own = _traces_of(batch, traces)
        if (key := tuple(own)) not in sent or sent[key].status != "finished":
            sent.clear()  # the cluster keeps earlier traces only until their batches have run
            sent[key] = client.scatter(_Opaque(own), hash=False, timeout=_WORKER_WAIT)
        return client.submit(_run_opaque, sent[key], _Opaque(batch), topic, pure=False)

    with contextlib.ExitStack() as stack:
        if early:
            client.subscribe_topic(topic, lambda event: early(*json.loads(event[1])))
            stack.callback(client.unsubscribe_topic, topic)
        completed = functools.partial(distributed.as_completed, loop=client.loop)
        yield from _gather(submit, given, completed, submit)
