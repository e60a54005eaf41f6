"""What a trace shows about the real run, and what it cannot show."""

import contextlib
import functools
import itertools
import re
from dataclasses import replace

import numpy as np

from jitalloc.engine.heap import DRIVER, RISING
from jitalloc.engine.ops import OP_ALLOC
from jitalloc.policies.policy import Policy
from jitalloc.policies.registry import BUILT_IN, DEFAULT, MODELS
from jitalloc.policies.traits import Platform
from jitalloc.replay.altered import Muted, numbered
from jitalloc.replay.bound import Peak, held_peak, live_peak
from jitalloc.replay.measures import Measures
from jitalloc.replay.outcome import Departure, Outcome, replay
from jitalloc.replay.reproduction import is_exact, reproduce
from jitalloc.replay.run import length_of
from jitalloc.replay.start import Inconsistent
from jitalloc.replay.workspaces import workspaces
from jitalloc.traces.chunk import cycle_of
from jitalloc.traces.origin import SYSTEM_CALL, UNKNOWN
from jitalloc.traces.trace import Events, Stream, in_memory
from jitalloc.units import format_size

NO_HISTORY = (
    "The file has no history, only a final state, so it shows no peak and not what the job needs."
)
NOTHING_RECORDED = "Nothing was recorded: the trace has no events and no segments."

_WINDOWS_PATH = re.compile(r"[A-Za-z]:[/\\]")


class Evidence:
    """Each fact is worked out on first use. A trace with no recording gives few."""

    def __init__(self, trace: Events) -> None:
        self.trace = trace
        self.recording = recording = trace.origin.recording
        self.old_blocks = trace.origin.old_blocks
        self._refused = dict(recording.failures.tolist() if recording else ())
        self._known_orders: dict[tuple[type, str], tuple[int, ...]] = {}

    @functools.cached_property
    def workspaces(self) -> frozenset[int]:
        """The allocations that the job can do without."""
        return workspaces(self.trace, list(self._refused)) if self.is_repeatable else frozenset()

    @functools.cached_property
    def refused_workspaces(self) -> list[int]:
        return [event for event in self._refused if event in self.workspaces]

    @functools.cached_property
    def failures(self) -> dict[int, int | None]:
        """Each event at which the real job failed, and the bytes that the device still had."""
        return {
            event: None if free == UNKNOWN else free
            for event, free in self._refused.items()
            if event not in self.workspaces
        }

    @property
    def survived(self) -> list[int]:
        """The refused workspaces, and the failures before the last: the program went on."""
        return [*self.refused_workspaces, *list(self.failures)[:-1]]

    def of_the_job(self, failures: list[int]) -> list[int]:
        """A replay's failures, without those of workspaces."""
        return [event for event in failures if event not in self.workspaces]

    @property
    def is_repeatable(self) -> bool:
        return not isinstance(self.trace, Stream) or self.trace.repeatable

    @property
    def is_empty(self) -> bool:
        recording = self.recording
        return length_of(self.trace) == 0 and not (recording and len(recording.start_segments))

    @property
    def has_history(self) -> bool:
        """False for a state with at most one event after it, such as a dump at a failure."""
        recording, events = self.recording, length_of(self.trace)
        has_state = self.old_blocks or (recording and len(recording.start_segments))
        return not has_state or events is None or events > self.old_blocks + 1

    @property
    def blind_spot(self) -> str:
        """A sentence on what a recording made with its settings cannot show; or empty."""
        return self.policy.model.recorded().blind_spot if self.recording else ""

    @functools.cached_property
    def platform(self) -> Platform:
        origin = self.trace.origin
        files = {frame.filename for stack in origin.stacks[:100] for frame in stack}
        windows = any(map(_WINDOWS_PATH.match, files))
        on_gpu = origin.device.startswith("cuda")
        return Platform(origin.framework, origin.device == "cpu", windows, on_gpu)

    def has_column(self, name: str) -> bool:
        """Whether the first events have it. One that can be read only once is taken to."""
        if not self.is_repeatable:
            return True
        return any(name in chunk.columns for chunk in itertools.islice(self.trace, 1))

    def placed(self, policy: Policy) -> Policy:
        """The policy for a fresh start, with the orders of addresses that this platform gives."""
        orders = self.orders(policy)
        platform = policy.platform._replace(on_gpu=self.platform.on_gpu, addresses=orders)
        return policy if platform == policy.platform else policy.on(platform)

    def orders(self, policy: Policy) -> tuple[int, ...]:
        """An allocator that goes by the age of its segments acts as if their addresses rose."""
        if not self.platform.on_gpu or self.platform.windows or self._addresses_rise:
            return (RISING,)
        recorded = policy.model.recorded()
        kind = type(policy.model), f"{recorded.guesses} {recorded.ties_by_address}"
        if kind not in self._known_orders:  # a sweep has many policies of each kind
            self._known_orders[kind] = self._orders(policy)
        return self._known_orders[kind]

    def _orders(self, policy: Policy) -> tuple[int, ...]:
        guesses = policy.model.recorded().guesses
        ties = {policy.replace(**guess).model.recorded().ties_by_address for guess in guesses}
        if len(ties) > 1 and self.is_of(policy) and self.is_repeatable:
            ties = self._ties_shown or ties
        return (DRIVER,) * (True in ties) + (RISING,) * (False in ties)

    @functools.cached_property
    def _addresses_rise(self) -> bool:
        """Whether most of the recorded segments lie above all the earlier ones, unlike CUDA's."""
        calls = self.recording.system_calls if self.recording else np.empty(0, SYSTEM_CALL)
        got = calls["address"][calls["change"] > 0]
        if self.policy.model.pools().paging(self.policy.new_heap(None), 0):  # pages always rise
            return False
        return 2 * int((got[1:] > np.maximum.accumulate(got)[:-1]).sum()) > max(len(got) - 1, 0)

    @functools.cached_property
    def _ties_shown(self) -> set[bool]:
        """The values of `ties_by_address` with which the recording reproduces."""
        shown = self.reproduction
        if shown is None or not is_exact(shown):
            return set()
        found = {shown.policy.model.recorded().ties_by_address}
        for guess in shown.policy.model.recorded().guesses:
            other = replace(shown.setup, policy=shown.policy.replace(**guess), oldest_first=True)
            if (ties := other.policy.model.recorded().ties_by_address) not in found:
                with contextlib.suppress(Departure):
                    replay(other, self.recording, exactly=True)
                    found.add(ties)
        return found

    @functools.cached_property
    def policy(self) -> Policy:
        """The recorded allocator with its settings; else the framework's; else the default one."""
        for model in BUILT_IN:
            if self.recording and self.recording.allocator == model.name:
                return Policy(model, self.recording.settings)
        framework = self.trace.origin.framework
        usual = (model for model in BUILT_IN if framework and model.framework == framework)
        return Policy(next(usual, MODELS[DEFAULT]), {})

    @functools.cached_property
    def capacity(self) -> int | None:
        """The memory that the recorded job had, where the trace tells."""
        if self.recording is None:
            return None
        return self.recording.capacity or self.policy.model.limit(None)

    @functools.cached_property
    def demand(self) -> Events:
        """The events that must be served: all but the failed requests that the program survived."""
        if not (survived := self.survived):
            return self.trace
        return Muted(self.trace, lambda _, events: np.isin(events, survived))

    @functools.cached_property
    def live_peak(self) -> Peak:
        """The peak of live data in `demand`, with what waits on delayed frees."""
        return live_peak(self.demand)

    @property
    def lower_bound(self) -> int:
        """No allocator can run the trace in less."""
        return self.live_peak.size

    @functools.cached_property
    def held_peak(self) -> Peak:
        """The peak of what the program itself holds, without what waits on delayed frees."""
        demand = self.demand
        chunks = itertools.islice(demand, 1 if cycle_of(demand) else None)  # the rest are alike
        if not any("free_requested" in chunk.columns for chunk in chunks):
            return self.live_peak
        return held_peak(in_memory(demand, "accounting for delayed frees"))

    @functools.cached_property
    def room_at_refusal(self) -> int | None:
        """The device's free bytes at the last failure, if they were enough for the request.

        The limit was then not the device's, nor one that the recorded settings state.
        """
        if not self.failures or self.policy.model.recorded().lacks_device_size:
            return None
        event, free = list(self.failures.items())[-1]
        size = next(c.size[event - at] for at, c in numbered(self.trace) if event < at + len(c))
        enough = int(size) + self.policy.model.pools().segment_excess
        return free if free is not None and free >= enough else None

    @property
    def refused_below(self) -> int | None:
        """The allocator's own limit, if the system refused it at less than that."""
        own, had = self.policy.model.limit(None), self.recording and self.recording.capacity
        return own if self.failures and own and had and had < own else None

    @functools.cached_property
    def fatal_failure(self) -> int | None:
        """The recorded failure after which nothing more was allocated."""
        if not self.failures:
            return None
        last = UNKNOWN
        for first, chunk in numbered(self.trace):
            last = int((first + np.flatnonzero(chunk.op == OP_ALLOC)).max(initial=last))
        return last if last in self.failures else None

    @functools.cached_property
    def reproduction(self) -> Outcome | None:
        """The replay that follows the recording best; None if none can start as recorded."""
        if self.obstacle(self.policy, None):
            return None
        try:
            return reproduce(self.trace, self.policy, None)
        except Inconsistent:
            return None

    def reproduce(
        self, policy: Policy, capacity: int | None, record: bool, measures: Measures
    ) -> Outcome:
        """A replay from the recorded start. The plain one then serves as `reproduction` too."""
        outcome = reproduce(self.trace, policy, capacity, record, measures)
        if policy == self.policy and capacity is None and not record:
            vars(self).setdefault("reproduction", outcome)
        return outcome

    def is_of(self, policy: Policy) -> bool:
        """Whether this is the allocator that made the trace, whatever its settings."""
        is_named = self.recording is not None and policy.name == self.recording.allocator
        return is_named and policy.model.is_built_in

    def is_as_recorded(self, policy: Policy) -> bool:
        """Whether this is the allocator that made the trace, with the same settings."""
        if not self.is_of(policy):
            return False
        unstated = dict.fromkeys(self.policy.model.recorded().unstated)
        return self.policy.replace(**unstated) == policy.replace(**unstated)

    def obstacle(self, policy: Policy, capacity: int | None) -> str:
        """Why a replay with these cannot start as recorded; empty if it can."""
        recording = self.recording
        if recording is None:
            return "it does not record what an allocator did"
        if not self.is_as_recorded(policy):
            return f"it was recorded with {self.policy}, not {policy}"
        if not len(recording.start_segments) and not len(recording.system_calls):
            return "it records no segments"
        reserved = int(recording.start_segments["size"].sum())
        if capacity is not None and reserved > capacity:
            held = format_size(reserved)
            return f"it starts with {held} reserved, which is more than the capacity"
        return ""
