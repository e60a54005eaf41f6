"""Turns a sweep's arguments into its runs. A run does not depend on which others there are."""

import functools
import itertools
import math
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from jitalloc.answers.search.choice import combinations
from jitalloc.answers.sweep import MIN_CAPACITY, PERCENT, TYPES, setting_column
from jitalloc.answers.sweep.identity import Job, record_of
from jitalloc.answers.sweep.jobs import of_each
from jitalloc.errors import ArgumentError, unknown_name
from jitalloc.formats import is_one_trace, read_traces
from jitalloc.policies.policy import Policy
from jitalloc.policies.registry import BUILT_IN, MODELS
from jitalloc.policies.registry import policy as as_policy
from jitalloc.replay.evidence import Evidence
from jitalloc.replay.measures import Measure, Measures
from jitalloc.replay.question import Question, as_capacity, ask
from jitalloc.support.arguments import is_folder, listed, whole_number
from jitalloc.traces.trace import Events
from jitalloc.traces.workloads import Workload
from jitalloc.units import parse_size

MAX_SEEDS = 1_000_000
USUAL = ("paddle-buddy", "paddle-auto-growth", "torch-caching", "bfc", "tlsf", "binary-buddy")
"""The built-ins that a sweep takes by default. The list is fixed, so that its cost is too."""
_LONGEST_CELL = 200
_PERCENTAGE = re.compile(r"(\d{1,9}(?:\.\d{1,20})?) ?%")

Limit = int | Fraction | None
"""A capacity in bytes, or as a percentage of a trace's peak of live data."""


class Point(NamedTuple):
    """One row of the result."""

    name: str
    seed: int | None
    percent: float | None
    job: Job


class Grid:
    """Raises `ArgumentError` for any argument that is wrong, before a trace is replayed."""

    def __init__(
        self,
        traces: Any,
        policies: Any,
        capacities: Any,
        settings: Mapping[str, Iterable[Any]],
        parameters: Mapping[str, Iterable[Any]],
        seeds: Any,
        measure: Measure,
        workers: int | None,
    ) -> None:
        questions = dict(_varied(_named(traces), parameters))
        names = None if policies is None else listed(policies)
        chosen = {name: _policies(names, question) for name, question in questions.items()}
        limits = list(map(_limit, listed(capacities)))
        changes = combinations(settings)
        wanted = [] if measure is None else listed(measure)
        measures = Measures(wanted, others=[MIN_CAPACITY])
        self._seeds = None if seeds is None else _seeds(seeds, questions.values())
        self._has_shares = any(isinstance(limit, Fraction) for limit in limits)
        shown = dict.fromkeys(_known_settings([*itertools.chain(*chosen.values())], settings))
        cases = {
            name: [case for each in chosen[name] for case in _cases(asked, each, changes, limits)]
            for name, asked in questions.items()
        }
        shown |= {key: None for own in cases.values() for case in own for key in case[0].changed}
        self._shown = {setting_column(name): name for name in shown}
        seeded = [(name, *each) for name, q in questions.items() for each in self._seeded(q.trace)]
        self.traces: list[Events] = [trace for _, _, trace in seeded]
        self._parameters = {
            f"workload_{name}" if name in (*TYPES, *self._shown) else name: name
            for name in (*parameters, *_differing(q.trace for q in questions.values()))
        }
        measured = self.traces if self._has_shares else []
        peaks = of_each(lambda trace: Evidence(trace).lower_bound, measured, workers)
        self.points: list[Point] = []
        record = functools.cache(record_of)
        for number, (name, seed, _) in enumerate(seeded):
            for policy, resized, limit in cases[name]:
                percent = None
                if isinstance(limit, Fraction):
                    percent, limit = float(limit), _percent_of(peaks[number], limit, name)
                searched = resized if MIN_CAPACITY in wanted else None
                job = Job(number, policy, limit, measures, searched, record=record(policy, limit))
                self.points.append(Point(name, seed, percent, job))

    def labels(self, point: Point) -> dict[str, Any]:
        """The cells that say which run a row is."""
        policy, values = point.job.policy, point.job.policy.settings
        given = _parameters_of(self.traces[point.job.trace])
        return {
            "trace": point.name,
            "policy": policy.name,
            "settings": policy.conf,
            "capacity": point.job.capacity,
            **({PERCENT: point.percent} if self._has_shares else {}),
            **({} if self._seeds is None else {"seed": point.seed}),
            **{column: _cell(values.get(name)) for column, name in self._shown.items()},
            **{column: _cell(given.get(name)) for column, name in self._parameters.items()},
        }

    def _seeded(self, trace: Events) -> list[tuple[int | None, Events]]:
        if self._seeds is None or not isinstance(trace, Workload):
            return [(None, trace)]
        return [(seed, trace.with_seed(seed)) for seed in self._seeds]


def _limit(capacity: Any) -> Limit:
    if not isinstance(capacity, str) or "%" not in capacity:
        return as_capacity(capacity)
    if not (match := _PERCENTAGE.fullmatch(capacity.strip())):
        raise ArgumentError(f"a percentage of the peak is written like '110%', not {capacity!r}")
    return Fraction(match[1])


def _percent_of(peak: int, percent: Fraction, name: str) -> int:
    return parse_size(math.ceil(peak * percent / 100), f"{float(percent):g}% of the peak of {name}")


def _parameters_of(trace: Events) -> Mapping[str, Any]:
    return trace.parameters if isinstance(trace, Workload) else {}


def _varied(
    questions: dict[str, Question], parameters: Mapping[str, Iterable[Any]]
) -> Iterator[tuple[str, Question]]:
    """Each workload with each combination of the parameters that it has, under a name for that."""
    if not isinstance(parameters, Mapping):
        raise ArgumentError(f"parameters must be a dict of the values to try, not {parameters!r}")
    lists = {key: listed(values) for key, values in parameters.items()}
    known = {key for question in questions.values() for key in _parameters_of(question.trace)}
    for key in parameters:
        if not known:
            raise ArgumentError("only a workload has parameters, and none of these traces is one")
        if key not in known:
            raise unknown_name("parameter", key, known)
    for name, question in questions.items():
        trace = question.trace
        if not isinstance(trace, Workload) or trace.parameters.keys().isdisjoint(parameters):
            yield name, question
            continue
        seen = Counter[str]()
        for change in combinations({k: v for k, v in lists.items() if k in trace.parameters}):
            label = ", ".join([name, *(f"{key}={_cell(value)}" for key, value in change.items())])
            seen[label] += 1  # two functions may have one name
            label += f" ({seen[label]})" if seen[label] > 1 else ""
            yield label, ask(trace.with_parameters(**change))


def _differing(traces: Iterable[Events]) -> list[str]:
    """The parameters that have several values among these workloads."""
    values = defaultdict(set)
    for trace in traces:
        for name, value in _parameters_of(trace).items():
            values[name].add(_cell(value))
    return [name for name, cells in values.items() if len(cells) > 1]


def _named(traces: Any) -> dict[str, Question]:
    """A folder stands for each of its traces."""
    traces = [traces] if is_one_trace(traces) else traces
    pairs = traces.items() if isinstance(traces, Mapping) else ((None, each) for each in traces)
    named: dict[str, Question] = {}
    for key, given in pairs:
        for inner, trace in read_traces(given).items() if is_folder(given) else [(None, given)]:
            question = ask(trace).repeatable("sweep")
            parts = [str(part) for part in (key, inner) if part is not None]
            name = "/".join(parts) if parts else question.trace.origin.source
            named[f"{name} ({len(named) + 1})" if name in named else name] = question
    return named


def _policies(given: list[Any] | None, question: Question) -> list[Policy]:
    if given is None:
        own = question.named.name
        given = [k for k, model in MODELS.items() if k in (*USUAL, own) or model not in BUILT_IN]
    elif given == ["all"] and "all" not in MODELS:
        given = list(MODELS)
    if not given:
        raise ArgumentError("a sweep needs at least one policy")
    return [as_policy(name) for name in given]


def _seeds(seeds: Any, questions: Iterable[Question]) -> list[int]:
    if not any(isinstance(question.trace, Workload) for question in questions):
        raise ArgumentError("only a workload takes seeds, and none of these traces is one")
    if isinstance(seeds, str) or not isinstance(seeds, Iterable):
        return list(range(whole_number(seeds, "the number of seeds", 1, MAX_SEEDS)))
    chosen = list(itertools.islice(seeds, MAX_SEEDS + 1))
    if not 1 <= len(chosen) <= MAX_SEEDS:
        raise ArgumentError(f"a sweep takes from 1 to {MAX_SEEDS:,} seeds")
    return [whole_number(seed, "seed") for seed in chosen]


def _own_name(policy: Policy, spelling: str) -> str | None:
    name = spelling.removeprefix(policy.model.prefix)
    return name if name in policy.settings else None


def _known_settings(policies: list[Policy], spellings: Iterable[str]) -> Iterator[str]:
    """Their names without upstream's prefix. Each must belong to one of the policies."""
    for spelling in spellings:
        names = [name for policy in policies if (name := _own_name(policy, spelling))]
        if not names:
            raise unknown_name("setting", spelling, {k for each in policies for k in each.settings})
        yield from names


def _cases(
    question: Question, policy: Policy, changes: list[dict[str, Any]], limits: list[Limit]
) -> Iterator[tuple[Policy, Policy, Limit]]:
    """The policy with each distinct change, at each capacity; and the same for any device's size.

    A capacity affects only its own policy.
    """
    asked = question.about(policy)
    bases = [asked.what_if(resized=limit is not None) for limit in (0, *limits)]
    own, seen = [key for key in changes[0] if _own_name(policy, key)], set()
    distinct = dict.fromkeys(bases)
    for change in changes:
        made = {base: base.replace(**{key: change[key] for key in own}) for base in distinct}
        resized, *varied = policies = tuple(made[base] for base in bases)
        if policies not in seen:
            seen.add(policies)
            yield from ((each, resized, limit) for each, limit in zip(varied, limits, strict=True))


def _cell(value: Any) -> Any:
    """A number, or text that is the same in every process."""
    value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    if isinstance(value, int | float | None):
        return value
    if callable(value) or hasattr(value, "rvs"):
        return getattr(value, "__name__", type(value).__name__)
    text = str(value)
    if len(text) > _LONGEST_CELL:  # a long sequence to draw from
        return f"{text[:_LONGEST_CELL]}... {zlib.crc32(text.encode()):08x}"
    return text
