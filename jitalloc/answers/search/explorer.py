"""Tries a policy's settings, and measures each choice as the objective needs."""

from collections.abc import Iterable, Mapping, Set
from dataclasses import replace
from typing import Any

from jitalloc.answers.candidates import Candidate, Spread
from jitalloc.answers.search.capacity import Search, bound_of, demands
from jitalloc.answers.search.choice import choose, neighbours, runners_up
from jitalloc.answers.search.perturbed import perturbed, without_own_mappings
from jitalloc.answers.search.safe import Runs
from jitalloc.answers.search.trials import Trial, Trials
from jitalloc.engine.contents import compile_copies
from jitalloc.errors import OutOfMemory
from jitalloc.policies.policy import Policy
from jitalloc.policies.registry import policy as as_policy
from jitalloc.replay.bound import largest_request
from jitalloc.replay.question import Question
from jitalloc.replay.run import Run, Setup
from jitalloc.support.progress import counted, progress
from jitalloc.support.threads import threads
from jitalloc.traces.trace import in_memory

_LONG_TRACE = 100_000
_TOLERANCE = 1 / 256
"""On a long trace, the other candidates' capacities are found only to within this share."""
_MOST_SETTLED = 8
"""A safe size takes hundreds of replays, so the search stops asking for more after this many."""


class Explorer:
    """Starts from `base`, and leaves the settings named in `fixed` as they are."""

    def __init__(
        self,
        question: Question,
        base: Policy,
        device: int | None,
        objective: str,
        fixed: Set[str],
    ) -> None:
        self._evidence, self._base, self._device = question.evidence, base, device
        self._objective, self._fixed, self._margin = objective, fixed, question.margin
        self._demands, self._bound = demands(question, base), bound_of(question)
        self._largest = max(largest_request(setup.trace) for setup in self._demands)
        self._controls = base.model.controls(base.platform)
        self._variants: list[Setup] = []
        """The perturbed replays, if the objective needs them."""
        if objective == "held":
            calls = without_own_mappings(in_memory(self._evidence.demand, "the objective held"))
            perturbations = base.model.perturbations(base.platform)
            self._variants = perturbed(Setup(calls, base, None), perturbations)
        self._spreads: dict[Policy, Spread] = {}
        self.remedies: dict[str, int] = {}
        """What each of the model's remedies gives back from the baseline, at the least."""
        self._policies: dict[Policy, Policy] = {}
        """Each one tried, in order, and the policy that is run in its place."""
        self._searches: dict[Policy, Search | None] = {}
        self._on_device: dict[Policy, Trial] = {}
        self._on_gpu = base.platform.on_gpu and not self._variants
        self._settled: dict[Policy, tuple[int | None, bool]] = {}
        """For each that was searched fully: on a GPU, its safe size and whether it is close."""

    def explore(self, grid: list[Policy] | None, workers: int | None) -> list[Candidate]:
        """The candidates that run in some capacity, in the order in which they were tried."""
        base, policies, searches = self._base, self._policies, self._searches
        with progress("tuning", None) as advance, threads(workers) as pool:
            base.compile()
            compile_copies()
            fitted = self._fitted() if grid is None else {}
            untried = [base, *(neighbours(base, self._fixed, fitted) if grid is None else grid)]
            for rival in self._rivals() if grid is None else ():
                rival.compile()
                untried += [rival, *neighbours(rival, (), {})]
            while untried := [policy for policy in untried if policy not in policies]:
                policies |= {policy: self._simplest(policy) for policy in untried}
                new = [each for each in dict.fromkeys(policies.values()) if each not in searches]
                searches |= zip(new, counted(pool.map(self._search, new), advance), strict=True)
                if not any(searches.values()):
                    raise OutOfMemory(f"{base} fails on this trace whatever the capacity")
                if grid is None:
                    untried = list(neighbours(self._best(), self._fixed, fitted))
            while not self._variants and (named := self._named_and_unsettled()):
                list(counted(pool.map(self._settle, named), advance))
        return list(map(self._if_shown, self._candidates()))

    def _rivals(self) -> list[Policy]:
        """Other allocators. One is judged by all its perturbed replays, or it is not offered."""
        base, controls = self._base, self._controls
        on_one_stream = not any(map(self._evidence.has_column, ("stream", "pool")))
        is_sized = self._on_gpu and on_one_stream and self._objective == "capacity"
        # Another allocator would keep neither to a fixed setting nor to a limit.
        is_free = self._fixed <= controls.unavailable.keys() and base.model.limit(None) is None
        if not (is_free and (is_sized or self._variants)):
            return []
        platform = base.platform._replace(other_settings=())
        rivals = [as_policy(name).on(platform) for name in controls.rivals]
        if is_sized and rivals:  # one that fails in all that the present one reserves cannot win
            roomy = Trials(self._demands)(None).peak_reserved
            rivals = [rival for rival in rivals if Trials(self._setups(rival))(roomy).ran]
        return rivals

    def _named_and_unsettled(self) -> list[Policy]:
        """The candidates that the answer would name, and that need the full search."""
        candidates, base = self._candidates(), self._base
        best = choose(candidates, base, self._objective)
        others = runners_up(candidates, best, base, self._objective) if self._on_gpu else {}
        named = [self._policies[p] for p in (base, *(c.policy for c in (best, *others.values())))]
        wanted = [p for p in dict.fromkeys(named) if self._searches[p] and p not in self._settled]
        return wanted[: _MOST_SETTLED - len(self._settled)] if self._on_gpu else wanted

    def _settle(self, policy: Policy) -> None:
        """Search as `min_capacity` does."""
        search = self._searches[policy]
        assert search is not None
        if policy != self._policies[self._base]:
            again = Search(search.trial, self._bound).finish()
            search.trial.forget()
            self._searches[policy] = search = min(again, search, key=lambda each: each.capacity)
        runs, device = Runs(self._setups(policy)), self._device
        safe, is_close = search.safe(runs) if self._on_gpu else None, False
        if safe and device is not None:
            ran = policy in self._on_device and self._on_device[policy].ran
            is_open = ran or not self._evidence.failures
            is_close = is_open and runs.is_close(device, ran, search.capacity, safe, self._margin)
        self._settled[policy] = safe, is_close

    def _if_shown(self, candidate: Candidate) -> Candidate:
        """On a GPU, one run on the device is not enough to say that a candidate fits."""
        if not (self._on_gpu and self._device and candidate.fits) or candidate.safe:
            return candidate
        runs = Runs(self._setups(self._policies[candidate.policy]))
        room = self._device - self._margin
        is_roomy = room >= candidate.peak_reserved and runs.have_room(room)
        return candidate._replace(fits=is_roomy or None)

    def _setups(self, policy: Policy) -> list[Setup]:
        return [replace(setup, policy=policy) for setup in self._demands]

    def _fitted(self) -> Mapping[str, Iterable[Any]]:
        if not self._controls.fitted:
            return {}
        trace = in_memory(self._evidence.demand, "tuning this policy")
        return self._controls.fitted(trace.size, len(trace.links.lanes))

    def _simplest(self, policy: Policy) -> Policy:
        """The policy without the settings that change no decision on these traces."""
        largest = self._largest + (policy.settings["align"] or 0)
        return policy.replace(**dict.fromkeys(policy.model.shortcuts().idle_settings(largest)))

    def loses_failure(self) -> bool:
        """Whether, from a fresh start, the recorded settings run where they really failed."""
        evidence, search = self._evidence, self._searches[self._policies[self._base]]
        had = evidence.capacity if evidence.failures and evidence.is_of(self._base) else None
        return bool(had and search and had >= search.bound and search.trial(had).ran)

    def _search(self, policy: Policy) -> Search | None:
        trials = Trials(self._setups(policy))
        try:
            found = Search(trials, self._bound)
        except OutOfMemory:
            return None
        if self._device is not None and self._device >= self._bound:
            self._on_device[policy] = trials(self._device)
        if self._variants:
            self._spreads[policy] = self._spread(policy)
        elif policy == self._policies[self._base]:
            found.finish()
        elif found.unconstrained.events > _LONG_TRACE:
            found.estimate(_TOLERANCE)
        else:
            found.bisect()
        trials.forget()
        return found

    def _spread(self, policy: Policy) -> Spread:
        remedies = self._controls.remedies if policy == self._policies[self._base] else {}
        figures = []
        for setup in self._variants:
            heap = Run(replace(setup, policy=policy)).finish().heap
            calls = heap.system_calls()
            figures.append((heap.peaks()[2], heap.reserved, calls))
            for name, gives_back in remedies.items():
                self.remedies[name] = min(gives_back(heap), self.remedies.get(name, heap.reserved))
        return Spread(*zip(*figures, strict=True))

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
            reserved, spread = search.unconstrained.peak_reserved, self._spreads.get(simplest)
            safe, is_close = self._settled.get(simplest, (None, False))
            fits = None if is_close else fits
            candidates.append(
                Candidate(policy, need, reserved, run.system_calls, run.retries, fits, spread, safe)
            )
        return candidates
