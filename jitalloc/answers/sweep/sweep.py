"""Many replays, in parallel, into one table."""

import hashlib
import itertools
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from jitalloc.answers.search.tune import combinations
from jitalloc.answers.sweep.workers import Job, outcomes
from jitalloc.errors import ArgumentError, unknown_name
from jitalloc.formats import TraceLike, is_one_trace
from jitalloc.policies.policy import Policy
from jitalloc.policies.registry import BUILT_IN, MODELS, PolicyLike
from jitalloc.replay.question import Question, as_capacity, ask
from jitalloc.replay.run import length_of
from jitalloc.support.arguments import listed
from jitalloc.support.progress import progress
from jitalloc.traces.trace import Events
from jitalloc.units import Size

if TYPE_CHECKING:
    import pyarrow


def sweep(
    traces: TraceLike | Mapping[str, TraceLike],
    policies: PolicyLike | Iterable[PolicyLike] | None = None,
    capacities: Size | Iterable[Size | None] | None = None,
    *,
    settings: Mapping[str, Iterable[Any]] | None = None,
    executor: Any = None,
    workers: int | None = None,
    output: str | os.PathLike[str] | None = None,
) -> "pyarrow.Table":
    """Replay traces x policies x settings x capacities, each from a fresh start: one row a run.

    `traces` is one trace, a list, or a dict by name. Each policy takes every combination of the
    `settings` that it has. Runs go to `workers` threads, or to a `concurrent.futures` executor on
    this machine, or to a Dask client. A run that raises or kills its worker gets an `error` and
    costs no other row. Rows are saved to `output` (`.parquet` or `.csv`) as they finish, and those
    already there are not run again.
    """
    from jitalloc.answers.sweep.table import SweepTable  # PyArrow is slow to import

    named = _named(traces)
    chosen = listed(MODELS if policies is None else policies)
    limits = [as_capacity(capacity) for capacity in listed(capacities)]
    table = SweepTable(output)
    jobs, keys = [], []
    for number, (name, question) in enumerate(named.items()):
        digest = _digest(question.trace) if output else name
        varied = _varied(question, chosen, settings or {}, resized=any(limits))
        for policy, capacity in itertools.product(varied, limits):
            code = "" if type(policy.model) in BUILT_IN else policy.model.loop().digest
            key = hashlib.sha256(repr((digest, policy, code, capacity)).encode()).hexdigest()[:20]
            keys.append((name, policy, capacity, key))
            if not table.has(key):
                jobs.append((keys[-1], Job(number, policy, capacity)))

    with progress("sweeping", len(jobs)) as advance, table.saving():
        work = [job for _, job in jobs]
        for at, figures in outcomes([q.evidence for q in named.values()], work, executor, workers):
            table.add(*jobs[at][0], figures)
            advance(1)
    return table.select([(name, key) for name, *_, key in keys])


def compare(
    trace: TraceLike,
    policies: PolicyLike | Iterable[PolicyLike] | None = None,
    capacity: Size | None = None,
    **options: Any,
) -> "pyarrow.Table":
    """One trace under several policies, by default all of them. `options` are those of `sweep`."""
    if "capacities" in options:
        raise ArgumentError("compare takes one capacity; sweep takes several")
    return sweep(trace, policies, [capacity], **options)


def _named(traces: Any) -> dict[str, Question]:
    traces = [traces] if is_one_trace(traces) else traces
    if isinstance(traces, Mapping):
        return {str(name): ask(trace).repeatable("sweep") for name, trace in traces.items()}
    named: dict[str, Question] = {}
    for trace in traces:
        question = ask(trace).repeatable("sweep")
        name = question.trace.origin.source
        named[f"{name} ({len(named) + 1})" if name in named else name] = question
    return named


def _varied(
    question: Question,
    policies: list[PolicyLike],
    settings: Mapping[str, Iterable[Any]],
    resized: bool,
) -> list[Policy]:
    bases = [question.about(policy).what_if(resized) for policy in policies]
    changes = combinations(settings)
    for name in settings:
        if not any(name.removeprefix(base.model.prefix) in base.settings for base in bases):
            raise unknown_name("setting", name, {key for base in bases for key in base.settings})
    if not bases:
        raise ArgumentError("a sweep needs at least one policy")
    varied: list[Policy] = []
    for base in bases:
        own = [name for name in settings if name.removeprefix(base.model.prefix) in base.settings]
        varied += dict.fromkeys(base.replace(**{k: change[k] for k in own}) for change in changes)
    return varied


def _digest(trace: Events) -> str:
    """Tells traces apart when a sweep resumes. It costs one pass, and less than a replay."""
    digest = hashlib.sha256()
    with progress("reading", length_of(trace)) as advance:
        for chunk in trace:
            for name in ("op", "id", "size", "stream", "pool"):
                if name in chunk.columns:
                    digest.update(name.encode() + chunk[name].tobytes())
            advance(len(chunk))
    return digest.hexdigest()
