"""What one run of a sweep is, and the key by which a later sweep knows it again."""

import functools
import hashlib
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jitalloc.policies.policy import Policy
from jitalloc.replay.measures import NO_MEASURES, Measures
from jitalloc.replay.run import length_of
from jitalloc.support.progress import progress
from jitalloc.traces.chunk import cycle_of
from jitalloc.traces.trace import Events

_KEY_LENGTH = 20


class Job(NamedTuple):
    trace: int
    """Its number among the sweep's traces."""
    policy: Policy
    capacity: int | None
    measures: Measures = NO_MEASURES
    searched: Policy | None = None
    """If the least capacity is measured: the policy, without a recorded size of the device."""
    identifies: bool = False
    """Whether it also finds its trace's digest."""
    record: bytes = b""
    """That of the policy in this capacity; empty if the policy refuses to make one."""

    @property
    def is_plain(self) -> bool:
        """Whether it is only a replay, and so can be made in a batch."""
        return bool(self.record) and not (self.searched or self.measures.digest)

    def compile(self) -> None:
        self.policy.compile()
        self.measures.compile()


def record_of(policy: Policy, capacity: int | None) -> bytes:
    try:
        return policy.record(capacity).tobytes()
    except Exception:  # the run will raise it too, and report it
        return b""


def digest_of(trace: Events) -> str:
    """A digest of the events. It takes one pass, or only the first rounds of a repeating stream."""
    cycle, events = cycle_of(trace), 0
    enough = len(cycle.head) + 2 * len(cycle.body) if cycle else None
    columns: dict[str, Any] = defaultdict(hashlib.sha256)
    ends: dict[str, int] = {}
    with progress("reading", length_of(trace)) as advance:
        for chunk in trace:
            for name in chunk.columns:
                if ends.get(name, 0) != events:  # a chunk leaves out a column that holds nothing
                    columns["gaps"].update(f"{name} {ends.get(name)} {events};".encode())
                kind = np.uint8 if name == "op" else np.int64
                columns[name].update(np.ascontiguousarray(chunk[name], kind))
                ends[name] = events + len(chunk)
            events += len(chunk)
            advance(len(chunk))
            if enough is not None and events >= enough:
                break
    facts = length_of(trace) or events, sorted((k, v.hexdigest()) for k, v in columns.items())
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def job_digest(job: Job) -> str:
    """A digest of everything that decides a run's figures, apart from its trace."""
    facts = job.capacity, _rules(job.policy), job.measures.digest, _figures_code()
    search = job.searched and (_rules(job.searched), record_of(job.searched, None))
    return hashlib.sha256(repr((facts, search)).encode() + job.record).hexdigest()


def run_key(trace: str, job: str) -> str:
    """The `run` column, from the digests of the trace and of the job."""
    return hashlib.sha256(f"{trace} {job}".encode()).hexdigest()[:_KEY_LENGTH]


def _rules(policy: Policy) -> tuple[object, ...]:
    """With the policy's record, which has its defaults and first state, this is all of it."""
    return policy, *policy.model.layout(), policy.model.loop().digest


@functools.cache
def _figures_code() -> str:
    """A digest of the Python code that drives a replay and works out its figures."""
    package = Path(__file__).parents[2]
    paths = sorted([*package.glob("replay/*.py"), *package.glob("answers/search/*.py")])
    paths.append(Path(__file__).with_name("jobs.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()
