"""Makes the runs of a sweep, alone or in batches, on the trace that they share."""

import contextlib
import itertools
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from jitalloc.answers.search.capacity import Search
from jitalloc.answers.search.trials import Trials
from jitalloc.answers.sweep import COUNTS, MIN_CAPACITY, SHARES
from jitalloc.answers.sweep.identity import Job, digest_of
from jitalloc.errors import OutOfMemory
from jitalloc.policies.policy import Policy
from jitalloc.replay.evidence import Evidence
from jitalloc.replay.outcome import replay, unused_share
from jitalloc.replay.reruns import Reruns, compile_batches
from jitalloc.replay.run import Setup
from jitalloc.support.progress import counted, progress
from jitalloc.support.threads import threads
from jitalloc.traces.chunk import Cyclic
from jitalloc.traces.trace import Events, Trace
from jitalloc.traces.workloads import Workload

MAX_HELD_EVENTS = 10_000_000
"""A longer workload is not held in memory, so each run generates it again."""

T = TypeVar("T")
Figures = dict[str, Any]
DIGEST = "digest"
"""Among the figures of a job that `identifies` its trace. It is no column."""


class SharedTrace:
    """The first of its runs generates a workload, and the last lets go of the events."""

    def __init__(self, trace: Events, runs: int) -> None:
        self.trace, self._runs_left = trace, runs
        self._evidence: Evidence | None = None
        self._lock = threading.Lock()
        self._searches: dict[Policy, threading.Lock] = {}
        self._least: dict[Policy, int | None] = {}

    def __reduce__(self) -> Any:
        return SharedTrace, (self.trace, self._runs_left)

    @property
    def is_held(self) -> bool:
        """Whether there are events, and they are in memory while it is borrowed."""
        most = MAX_HELD_EVENTS if isinstance(self.trace, Workload) else math.inf
        return isinstance(self.trace, Trace | Workload) and 0 < len(self.trace) <= most

    @contextlib.contextmanager
    def borrowed(self, runs: int = 1) -> Iterator[Evidence]:
        try:
            with self._lock:
                if self._evidence is None:
                    trace = self.trace
                    if isinstance(trace, Workload) and self.is_held:
                        trace = trace.load()
                    self._evidence = Evidence(trace)
                evidence = self._evidence
            yield evidence
        finally:
            with self._lock:
                self._runs_left -= runs
                if self._runs_left <= 0:
                    self._evidence = None

    def least_capacity(self, evidence: Evidence, policy: Policy) -> int | None:
        """None if no capacity is enough. Runs that differ only in capacity share one search."""
        with self._searches.setdefault(policy, threading.Lock()):
            if policy not in self._least:
                trials = Trials([Setup(evidence.demand, policy, None)])
                try:
                    self._least[policy] = Search(trials, evidence.lower_bound).finish().capacity
                except OutOfMemory:
                    self._least[policy] = None
            return self._least[policy]


def run_job(shared: SharedTrace, job: Job) -> Figures:
    """A job that raises gives `error` in place of the replay's figures."""
    found: Figures = {}
    try:
        with shared.borrowed() as evidence:
            found = _identity(shared, evidence, job)
            job.compile()
            policy, began = evidence.placed(job.policy), time.thread_time()
            outcome = replay(Setup(evidence.trace, policy, job.capacity), measures=job.measures)
            figures = found | {"seconds": time.thread_time() - began}
            figures |= job.measures.columns(outcome.measured)
            if job.searched:
                figures[MIN_CAPACITY] = shared.least_capacity(evidence, job.searched)
            failed = outcome.failure_count
            figures["lower_bound"] = evidence.lower_bound if failed else outcome.peak_requested
    except Exception as error:
        return found | failure(error)
    figures["bytes_moved"] = outcome.bytes_moved
    figures["first_failure"] = min(outcome.failures, default=None)
    return figures | {k: getattr(outcome, k) for k in (*COUNTS, *SHARES) if k not in figures}


def run_jobs(
    traces: Mapping[int, SharedTrace], jobs: Mapping[int, Job]
) -> Iterator[tuple[int, Figures]]:
    """The number and figures of each. Plain jobs take turns on one heap of each kind."""
    heaps: dict[object, Reruns] = {}
    for trace, group in itertools.groupby(jobs.items(), lambda each: each[1].trace):
        shared, own = traces[trace], dict(group)
        done = _run_plain(shared, own, heaps) if len(jobs) > 1 and shared.is_held else {}
        yield from done.items()
        yield from ((at, run_job(shared, job)) for at, job in own.items() if at not in done)


def _run_plain(
    shared: SharedTrace, jobs: Mapping[int, Job], heaps: dict[object, Reruns]
) -> dict[int, Figures]:
    """After an error it leaves jobs out. Made one by one, they give the error to the right one."""
    done: dict[int, Figures] = {}
    with contextlib.suppress(Exception), shared.borrowed(runs=0) as evidence:
        alike: dict[object, dict[int, Job]] = defaultdict(dict)
        for number, job in jobs.items():
            if job.is_plain:
                policy, model = job.policy, job.policy.model
                heap = type(model), model.layout(), policy.given.get("align")
                alike[heap, evidence.orders(policy)][number] = job
        for kind, batch in alike.items():
            runs = _reruns_for(evidence, next(iter(batch.values())), heaps.pop(kind, None))
            done |= zip(batch, _run_batch(shared, [*batch.values()], runs), strict=True)
            heaps[kind] = runs
    return done


def _reruns_for(evidence: Evidence, job: Job, earlier: Reruns | None) -> Reruns:
    if earlier is None:
        return Reruns(Setup(evidence.trace, evidence.placed(job.policy), job.capacity))
    assert isinstance(evidence.trace, Trace)
    earlier.switch(evidence.trace)
    return earlier


def _run_batch(shared: SharedTrace, jobs: list[Job], runs: Reruns) -> list[Figures]:
    with shared.borrowed(len(jobs)) as evidence:
        compile_batches()
        began, record_type = time.thread_time(), runs.heap.settings_record.dtype
        records = np.frombuffer(bytearray().join(job.record for job in jobs), record_type)
        totals = runs.batch([job.capacity for job in jobs], records)
        common = {"seconds": (time.thread_time() - began) / len(jobs), "events": runs.length}
        return [
            {
                **_identity(shared, evidence, job),
                **common,
                **each._asdict(),
                "first_failure": each.first_failure if each.failure_count else None,
                "lower_bound": evidence.lower_bound if each.failure_count else each.peak_requested,
                "internal_fragmentation": unused_share(each.peak_requested, each.peak_allocated),
                "external_fragmentation": unused_share(each.peak_allocated, each.peak_reserved),
            }
            for job, each in zip(jobs, totals, strict=True)
        ]


def _identity(shared: SharedTrace, evidence: Evidence, job: Job) -> Figures:
    trace = shared.trace if isinstance(shared.trace, Cyclic) else evidence.trace
    return {DIGEST: digest_of(trace)} if job.identifies else {}


def failure(error: BaseException) -> Figures:
    return {"error": f"{type(error).__name__}: {error}".strip()}


def of_each(find: Callable[[Events], T], traces: list[Events], workers: int | None) -> list[T]:
    """What one pass over each trace finds. The passes run side by side."""
    with threads(workers) as pool, progress("reading", len(traces)) as advance:
        return list(counted(pool.map(find, traces), advance))
