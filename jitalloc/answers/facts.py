"""What an explanation knows, as plain data. Sizes are bytes. This module needs no Numba."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass
from typing import Any, Literal, NamedTuple

from jitalloc.traces.origin import Coverage, Stack

LIVE_DATA, LEAK, FRAGMENTATION = "live data", "leak", "fragmentation"
STREAMS, PRIVATE_POOLS = "streams", "private pools"
OUTSIDE, SETTING, IDLE, UNKNOWN_CAUSE = "outside", "setting", "idle", "unknown"

OLDER = "(older than the recording)"
CACHED_CHUNK = "(freed blocks in malloc's caches)"
OWN_CHUNK = "(malloc's own records)"
"""What stands in place of a source line, for blocks that have none."""

When = Literal["failure", "peak", "live peak", "most live", "start", "end", "final state", "event"]
"""The peak of live data is `live peak` if asked for, and `most live` if `explain` chose it."""


def plain(value: Any) -> Any:
    """The value for JSON, with each record in it as a dictionary."""
    if is_dataclass(value) or hasattr(value, "_asdict"):
        named = vars(value) if is_dataclass(value) else value._asdict()
        return {name: plain(each) for name, each in named.items()}
    return list(map(plain, value)) if isinstance(value, list | tuple) else value


class Verdict(NamedTuple):
    """Why a job failed, or where its memory went."""

    cause: str
    finding: str
    """Which case of that cause it is. The wording has a row for each."""
    figures: Mapping[str, Any] = {}


class Fit(NamedTuple):
    """Whether the whole job runs."""

    fits: bool | None
    """None if the input cannot show that."""
    available: int | None = None
    """The capacity that was given, or else the memory that the job had when it failed."""
    need: int | None = None
    """`Capacity.need`: on a GPU the safe size, and else the least. None if it was not searched."""
    peak_live: int = 0
    peak_reserved: int = 0
    doubts: tuple[str, ...] = ()
    """The names of the reasons why the job may need more than its trace does."""
    usable: int | None = None
    """How much of `need` the allocator may use; None unless a setting holds it to less."""
    ran_out: bool = False
    """Whether `available` is what the real run had when it failed."""
    margin: int | None = None
    """For a dry run, the bytes by which the need on a GPU may be higher or lower."""
    least: int | None = None
    """The smallest capacity found in which a replay runs."""
    closeness: str = ""
    """The last of the doubts, if the memory is too near the need for either answer."""

    @property
    def is_close(self) -> bool:
        """Whether that is the only doubt."""
        return self.doubts == (self.closeness,)


class Subject(NamedTuple):
    """What was replayed."""

    source: str
    device: str = ""
    policy: str = ""
    assumption: str = ""
    """Says whose allocator this is, unless the trace or the call shows that."""
    is_foreign: bool = False
    """Whether the program used another allocator, or this one is only a default."""
    capacity_note: str = ""
    coverage: Coverage | None = None
    """For a dry run, the part of the job that ran."""
    card: str = ""
    """For a dry run, the card that it imitated."""
    uncertain: str = ""
    """For a dry run, the kind of operator whose workspace adds the most to the margin, if any."""
    nccl: int = 0
    """For a dry run, the part of the margin that is for NCCL's own memory."""
    asked_card: str = ""
    """The card that the capacity names, if any."""


class Pin(NamedTuple):
    """A live block, and the free bytes beside it that it keeps from going back to the system."""

    pinned: int
    size: int
    id: int
    event: int
    """Its row in the trace. A block that is older than the recording says so in `source`."""
    source: str

    @property
    def place(self) -> str:
        return self.source or f"event {self.event}"


class SourceLine(NamedTuple):
    """A source line, and the live data that was allocated there."""

    requested: int
    blocks: int
    source: str


class ModuleRow(NamedTuple):
    """A module with its equal layers, and the live data that it holds."""

    requested: int
    blocks: int
    module: str
    largest: str
    """The dtype and shape of the tensors that hold the most, as in `bfloat16[4, 512]`."""


class PoolFree(NamedTuple):
    """The free memory of one pool."""

    free: int
    largest: int
    stream: int
    private_pool: int
    """0 for the default one."""
    kind: str
    """Such as `"small"` or `"large"`, if the allocator has such pools."""


class State(NamedTuple):
    """The allocator after the event that is explained."""

    event: int | None = None
    """None if the trace has no events."""
    when: When = "event"
    failed: bool = False
    request: int = 0
    stack: Stack = ()
    """The frames of the request that failed, innermost first."""
    reserved: int = 0
    parts: Mapping[str, int] = {}
    """`live`, `rounding`, `stranded`, `delayed`, `other_pool` and `idle`: all of `reserved`."""
    largest_free: int = 0
    """The largest free block, in the failed request's own pool if there is one."""
    never_used: int = 0
    """The free bytes at the ends of segments that no allocation has used yet."""
    free_by_pool: Sequence[PoolFree] = ()
    pins: Sequence[Pin] = ()
    """The live blocks that keep the most free memory from going back: some of `pin_count`."""
    pin_count: int = 0
    holders: Sequence[SourceLine] = ()
    """The source lines with the most live data: some of `holder_count`."""
    holder_count: int = 0


class LargestCategory(NamedTuple):
    """The largest category at the peak of live data."""

    category: str
    at_peak: Mapping[str, int]
    """The bytes of every category there."""
    need_without: int | None
    """The least capacity found without that category; None if none was searched for."""
    peak_without: int
    """The peak of live data without that category."""
    in_use: tuple[str, ...] = ()
    """The ways to save memory that the job's stacks show, such as `checkpointing`."""
    from_update: bool = False
    """Whether the optimizer's step made most of that category."""


class Contents(NamedTuple):
    """What the live data is, and whether it grows."""

    categories: Mapping[str, int] = {}
    """Live data by each name in `CATEGORIES`."""
    sources: Mapping[str, SourceLine] = {}
    """For each category, the module or else the line that holds the most of it."""
    modules: Sequence[ModuleRow] = ()
    """For a dry run, largest first."""
    largest: LargestCategory | None = None
    not_reached: tuple[str, ...] = ()
    """Which of `gradient` and `optimizer` a job that ended in a failure had yet to allocate."""
    growth: int | None = None
    """The bytes of live data gained each step; 0 if none, None if no steps were found."""
    steps: int = 0
    """How many steps the trace has."""
    leaks: Sequence[tuple[str, int]] = ()
    """The source lines that grow, and their bytes a step."""
    runs_out_at: int | None = None
    """The step, from 0, at which that growth exhausts the capacity."""
    runs_out_between: tuple[int, int] | None = None
    """The earliest and the latest such step that the recorded steps allow."""


class Rank(NamedTuple):
    """One of a job's traces."""

    name: str
    peak_live: int
    peak_reserved: int
    fits: bool | None


class Difference(NamedTuple):
    """A source line on the worst trace, and on the other trace where it holds the least."""

    source: str
    live: int
    """At the trace's own peak of live data."""
    largest: int
    """The line's largest request."""
    other: str
    other_live: int
    other_largest: int


class ArenaRow(NamedTuple):
    """One arena. The main one is number 0."""

    number: int
    threads: int
    held: int
    live: int
    top: int


class Blocker(NamedTuple):
    """A source line whose blocks keep free memory from going back to the system."""

    free: int
    blocks: int
    size: int
    """The bytes of those blocks together."""
    source: str


class Threshold(NamedTuple):
    """The sizes from which malloc maps a block and trims an arena, after a free has raised them."""

    mmap: int
    trim: int
    event: int
    """The allocation of the block that was freed."""
    source: str


@dataclass(frozen=True, kw_only=True)
class Holdings:
    """A malloc's own account. All but `own_mappings` leave out what the program maps itself."""

    parts: dict[str, int]
    """`live`, `headers` and the model's kinds of free memory: all that malloc holds."""
    labels: Mapping[str, str]
    """What the model calls each kind of free memory."""
    own_mappings: int
    arenas: list[ArenaRow]
    """The arena that holds the most comes first."""
    blockers: list[Blocker]
    """Most free memory first. The list may be cut short of `blocker_count`."""
    blocker_count: int
    blocked: int
    """The free bytes that all the blockers keep."""
    threshold: Threshold | None
    """None unless the thresholds have moved."""
    held_without: dict[str, int]
    """For each cause that a setting removes: what a replay with it holds at the same event."""
    trim_call: str
    trim_returns: int
    """What `trim_call` would take off the bytes held."""
    trim_drops: int
    """The whole pages inside free blocks, which it would drop from resident memory besides."""

    @property
    def held(self) -> int:
        return sum(self.parts.values())

    @property
    def with_one_arena(self) -> int | None:
        return self.held_without.get("arenas")

    @property
    def with_fixed_threshold(self) -> int | None:
        return self.held_without.get("moved threshold")

    def to_dict(self) -> dict[str, Any]:
        derived = ("held", "with_one_arena", "with_fixed_threshold")
        return {**plain(self), **{name: getattr(self, name) for name in derived}}


@dataclass(frozen=True, repr=False, kw_only=True)
class Facts:
    """All that the words about a job are made from."""

    judgement: Verdict
    fit: Fit
    subject: Subject
    state: State = field(default_factory=State)
    contents: Contents = field(default_factory=Contents)
    peak: "Facts | None" = None
    """If live data peaks after the failure: the same facts there, from a replay with no limit."""
    malloc: Holdings | None = None
    """Under a model of a malloc: the same moment in that allocator's own terms."""
    ranks: list[Rank] = field(default_factory=list)
    """If a job's several traces were given: each of them, the explained one first."""
    differences: list[Difference] = field(default_factory=list)
    """The lines on which the explained trace holds more than another."""
    caveats: tuple[str, ...] = ()
    """The notes that may change what the reader does, the most important first."""
    background: tuple[str, ...] = ()
    """The other notes, which are printed only with all the rows."""


class Remedy(NamedTuple):
    """A change to a script, or several at once, and what a dry run with it showed."""

    name: str
    fits: bool | None
    need: int | None
    """None if the run has a `problem`."""
    extra_arithmetic: float
    """For each sample, as a share of that in the script's products, convolutions and attention."""
    changes_results: bool
    gpus: int | None
    lines: tuple[tuple[str, str], ...]
    """Each place, `top`, `model`, `loop` or `command`, and the lines to put there."""
    problem: str = ""


@dataclass(frozen=True, repr=False)
class Remedies:
    """The first three fields are of the script as it is."""

    fits: bool | None
    need: int
    margin: int
    available: int
    card: str
    doubt: str
    """Why no dry run of the script can show that it fits; empty if one can."""
    model: str
    """The class of the module that the lines call `model`."""
    has_batch: bool
    dry_runs: int
    remedies: tuple[Remedy, ...]
    notes: tuple[str, ...]
