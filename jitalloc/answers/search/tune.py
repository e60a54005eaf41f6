"""Searches a policy's settings for those that serve an objective best."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from jitalloc.answers.malloc.tune import tune_malloc
from jitalloc.answers.search import advice
from jitalloc.answers.search.capacity import Search, bound_of, demands
from jitalloc.answers.search.caveats import about_failures, about_final_state, about_reproduction
from jitalloc.answers.search.choice import OBJECTIVES, Candidate, choose, neighbours, ranked
from jitalloc.answers.search.trials import Trial, Trials
from jitalloc.answers.search.tuning import Tuning
from jitalloc.errors import ArgumentError, OutOfMemory, unknown_name
from jitalloc.formats import TraceLike
from jitalloc.policies.policy import Policy
from jitalloc.policies.registry import PolicyLike
from jitalloc.policies.settings import format_pairs
from jitalloc.replay.bound import largest_request
from jitalloc.replay.evidence import NOTHING_RECORDED
from jitalloc.replay.question import FAILURE_NEEDS_OLD_LAYOUT, Question, ask
from jitalloc.replay.reproduction import is_exact, reproduce
from jitalloc.support.arguments import listed
from jitalloc.support.progress import counted, progress
from jitalloc.support.threads import threads
from jitalloc.units import Size

_LONG_TRACE = 100_000
_TOLERANCE = 1 / 256
"""On a long trace, the capacities of the runners-up are found only to within this share."""

Fixed = Mapping[str, Any] | Iterable[str]


def tune(
    trace: TraceLike,
    policy: PolicyLike | None = None,
    capacity: Size | None = None,
    *,
    settings: Mapping[str, Iterable[Any]] | None = None,
    workers: int | None = None,
    objective: str = "capacity",
    fixed: Fixed = (),
) -> Tuning:
    """Try other settings of a policy, and recommend a change if one matters.

    `objective` is the least `"capacity"`, the least `"reserved"`, or the fewest `"retries"` in the
    device's `capacity`, which a recorded failure gives by default. It changes one setting at a
    time while that helps; `settings` gives values to try instead, in every combination. `fixed`
    names settings to leave as they are, or maps them to the values to hold. It costs up to a
    few hundred replays. Raises `OutOfMemory` if every setting fails in any capacity.

    For `glibc` it ranks by memory held, over several perturbed replays: see docs/malloc.md.
    """
    return tune_question(ask(trace, policy, capacity), settings, workers, objective, fixed)


def tune_question(
    question: Question,
    settings: Mapping[str, Iterable[Any]] | None = None,
    workers: int | None = None,
    objective: str = "capacity",
    fixed: Fixed = (),
) -> Tuning:
    if objective not in OBJECTIVES:
        raise unknown_name("objective", objective, OBJECTIVES)
    evidence = question.repeatable("tune").evidence
    base, held, notes = _baseline(question, fixed)
    device = question.capacity
    if device is None and evidence.failures:
        device = evidence.capacity
    if device is None and objective == "retries":
        raise ArgumentError("the objective retries needs a capacity")
    grid = None if settings is None else [base.replace(**c) for c in combinations(settings)]
    is_blank = not evidence.failures and (not evidence.has_history or evidence.is_empty)
    if base.model.is_malloc and objective != "retries" and not is_blank:
        return tune_malloc(question, base, grid, held, workers, objective)
    explorer = _Explorer(question, base, device, objective, held)
    tried = explorer.explore([] if is_blank else grid, workers)
    baseline = next((each for each in tried if each.policy == base), None)
    best = choose(tried, base, objective)
    found = advice.Findings(question, base, baseline, best, device, objective)

    # In these cases no replay can show that a setting helps, so the present ones come first.
    words, failed_for_real = "", False
    if is_blank:
        words = (
            NOTHING_RECORDED if evidence.is_empty else about_final_state(evidence, best.capacity)
        )
    elif words := advice.unseen_limit(question):
        failed_for_real = True
    elif device is not None and evidence.lower_bound > device:
        words = advice.shortage(question, base, device)
    elif explorer.loses_failure():
        if failed_for_real := device == evidence.capacity or not evidence.has_history:
            words = advice.lost_failure(question)
        notes += [FAILURE_NEEDS_OLD_LAYOUT] if evidence.old_blocks else []
    if failed_for_real:
        tried = [each._replace(fits=False if each == baseline else None) for each in tried]
        baseline = next((each for each in tried if each.policy == base), None)
    if words:
        best = baseline or tried[0]

    is_change = not words and best != baseline and (evidence.has_history or bool(best.fits))
    line = best.policy.real_line if is_change else ""
    if is_change and not line:
        notes.insert(0, f"No environment variable gives these settings: {best.policy}.")
    if question.ranks:
        notes.append("The settings are one choice for all the traces. Each figure is the highest.")
    remarks = [*question.notes(), *question.trace.origin.remarks(), *about_reproduction(evidence)]
    said = f"{question.assumption} {words or advice.recommendation(found)}".strip()
    has_lines = not words and evidence.has_history and bool(base.real_line)
    return Tuning(
        candidates=tuple(ranked(tried, best, base, objective)),
        baseline=baseline,
        lower_bound=bound_of(question),
        capacity=device,
        objective=objective,
        advice=said,
        line=line,
        alternatives=tuple(advice.alternatives(found, tried)) if has_lines else (),
        notes=tuple(n for n in (*remarks, *about_failures(evidence), *notes) if n not in said),
        _shows_needs=evidence.has_history and not is_blank and not failed_for_real,
    )


def _baseline(question: Question, fixed: Fixed) -> tuple[Policy, set[str], list[str]]:
    """The settings to start from, the names of those to leave alone, and notes on both."""
    evidence, base, notes = question.evidence, question.what_if(resized=True), []
    recorded = evidence.is_of(base)
    usual = base.model.usual_settings(evidence.platform, recorded) if question.is_bare else {}
    usual = {name: value for name, value in usual.items() if base.settings[name] != value}
    if usual and recorded:  # they hold only if the recording is as well explained with them
        shown = evidence.reproduction
        if not (shown and is_exact(reproduce(question.trace, shown.policy.replace(**usual), None))):
            usual = {}
    if usual:
        notes.append(f"The present settings are taken to be the usual {format_pairs(usual)}.")
    base = base.replace(**usual | (dict(fixed) if isinstance(fixed, Mapping) else {}))
    held = {str(name).removeprefix(base.model.prefix) for name in listed(fixed)}
    if unknown := held - base.settings.keys():
        raise unknown_name(f"{base.name} setting", min(unknown), base.settings)
    unavailable = base.model.unavailable(evidence.platform)
    return base, held | unavailable.keys(), [*notes, *dict.fromkeys(unavailable.values())]


class _Explorer:
    """Searches the least capacity of each policy that it tries."""

    def __init__(
        self, question: Question, base: Policy, device: int | None, objective: str, held: set[str]
    ) -> None:
        self._evidence, self._base, self._device = question.evidence, base, device
        self._objective, self._held = objective, held
        self._demands, self._bound = demands(question), bound_of(question)
        self._largest = max(map(largest_request, self._demands))
        self._policies: dict[Policy, Policy] = {}
        """Each one tried, in order, and the policy that is run in its place."""
        self._searches: dict[Policy, Search | None] = {}
        self._on_device: dict[Policy, Trial] = {}

    def explore(self, grid: list[Policy] | None, workers: int | None) -> list[Candidate]:
        """The candidates that run in some capacity, in the order in which they were tried."""
        base, policies, searches = self._base, self._policies, self._searches
        with progress("tuning", None) as advance, threads(workers) as pool:
            base.compile()
            untried = [base, *(neighbours(base, self._held) if grid is None else grid)]
            while untried := [policy for policy in untried if policy not in policies]:
                policies |= {policy: self._simplest(policy) for policy in untried}
                new = [each for each in dict.fromkeys(policies.values()) if each not in searches]
                searches |= zip(new, counted(pool.map(self._search, new), advance), strict=True)
                if not any(searches.values()):
                    raise OutOfMemory(f"{base} fails on this trace whatever the capacity")
                untried = list(neighbours(self._best(), self._held)) if grid is None else []
            # The recommendation, like the baseline, gets the full search of `min_capacity`.
            settled = {policies[base]}
            while (best := policies[self._best()]) not in settled:
                settled.add(best)
                searches[best] = self._settled(searches[best])
                advance(1)
        return self._candidates()

    def _simplest(self, policy: Policy) -> Policy:
        """The policy without the settings that change no decision on these traces."""
        largest = self._largest + (policy.settings["align"] or 0)
        return policy.replace(**dict.fromkeys(policy.model.idle_settings(largest)))

    def loses_failure(self) -> bool:
        """Whether, from a fresh start, the recorded settings run where they really failed."""
        evidence, search = self._evidence, self._searches[self._policies[self._base]]
        had = evidence.capacity if evidence.failures and evidence.is_of(self._base) else None
        return bool(had and search and had >= search.bound and search.trial(had).ran)

    def _search(self, policy: Policy) -> Search | None:
        trials = Trials(self._demands, policy)
        try:
            found = Search(trials, self._bound)
        except OutOfMemory:
            return None
        if self._device is not None and self._device >= self._bound:
            self._on_device[policy] = trials(self._device)
        if policy == self._policies[self._base]:
            found.finish()
        elif found.unconstrained.events > _LONG_TRACE:
            found.estimate(_TOLERANCE)
        else:
            found.bisect()
        trials.forget()
        return found

    def _settled(self, earlier: Search | None) -> Search:
        assert earlier is not None
        found = Search(earlier.trial, self._bound).finish()
        earlier.trial.forget()
        return min(found, earlier, key=lambda search: search.capacity)

    def _best(self) -> Policy:
        return choose(self._candidates(), self._base, self._objective).policy

    def _candidates(self) -> list[Candidate]:
        candidates = []
        for policy, simplest in self._policies.items():
            if (search := self._searches[simplest]) is None:
                continue
            trial, need = self._on_device.get(simplest), search.capacity
            fits = None if self._device is None else bool(trial and trial.ran)
            run = trial if trial and fits else search.best
            need = min(need, run.capacity or need)
            reserved = search.unconstrained.peak_reserved
            candidates.append(
                Candidate(policy, need, reserved, run.system_calls, run.retries, fits)
            )
        return candidates


def combinations(settings: Mapping[str, Iterable[Any]]) -> list[dict[str, Any]]:
    """Every choice of one value for each setting. A lone value counts as a list of one."""
    if not isinstance(settings, Mapping):
        raise ArgumentError(f"settings must be a dict of the values to try, not {settings!r}")
    lists = [listed(values) for values in settings.values()]
    for name, values in zip(settings, lists, strict=True):
        if not values:
            raise ArgumentError(f"there are no values to try for {name}")
    return [dict(zip(settings, values, strict=True)) for values in itertools.product(*lists)]
