"""What every allocator provides: its kernels, its settings and its traits."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np

from jitalloc.compiled.jit import Entry, inlined, kernel, recompiled
from jitalloc.engine.blocks import put_back
from jitalloc.engine.heap import Heap
from jitalloc.engine.heap import Layout as Layout
from jitalloc.engine.replay import loop_for
from jitalloc.engine.segments import release_idle
from jitalloc.errors import ArgumentError
from jitalloc.policies.settings import Setting, parse_pairs
from jitalloc.policies.traits import (
    Controls,
    InArena,
    Perturbation,
    Platform,
    Pools,
    Recorded,
    Shortcuts,
    Statistics,
    Survey,
    other_orders,
)

Settings = Any
"""In a kernel: the record that `Model.prepare` describes, with a field for each key."""


@kernel
def no_start(heap: Heap, settings: Settings) -> None:
    pass


@inlined
def free_and_merge(heap: Heap, settings: Settings, block: int) -> None:
    put_back(heap, block)


@kernel
def release_idle_segments(heap: Heap, settings: Settings, lane: int) -> None:
    release_idle(heap)


class Model:
    """One allocator. The class has its kernels; an instance also has a value for each setting.

    Only `name`, `settings` and `allocate` are required.
    """

    name: ClassVar[str]
    settings: ClassVar[Mapping[str, Setting]]
    allocate: Callable[[Heap, Settings, int, int], int]
    """`(heap, settings, size, lane)` gives a block in use of at least `size` bytes, or NONE."""
    free: Callable[..., None] = staticmethod(free_and_merge)
    """`(heap, settings, block)`, or `(heap, settings, block, lane)` with the lane of the free."""
    resize: Callable[[Heap, Settings, int, int, int], int] | None = None
    """`(heap, settings, block, size, lane)` serves a realloc: it gives the block, resized, or frees
    it and gives another. After NONE the loop calls `allocate` and then `free`."""
    release: Callable[[Heap, Settings, int], None] = staticmethod(release_idle_segments)
    start: Callable[[Heap, Settings], None] = staticmethod(no_start)
    serves_empty: ClassVar[bool] = False
    """Whether a request of 0 bytes reaches `allocate`."""
    prefix: ClassVar[str] = ""
    """What upstream puts in front of a setting's name, which is accepted too."""
    environment: ClassVar[str] = ""
    """A pattern that finds its environment variables, so that a pasted line needs no name."""
    framework: ClassVar[str] = ""
    """The `Origin.framework` whose traces get this allocator by default."""
    state: ClassVar[tuple[str, ...]] = ()
    """The fields of the kernels' record that `Result.state` shows."""
    is_built_in: ClassVar[bool] = True
    """A user's policy may return too small a block, and may need the thread that called it."""
    draws: ClassVar[bool] = False
    """Whether it uses `np.random` or `random`. Its setting `seed` then starts both."""
    _loops: ClassVar[dict[bool, Entry]]
    _record_type: ClassVar[np.dtype | None]

    def __init_subclass__(cls) -> None:
        cls._loops, cls._record_type = {}, None

    def __init__(self, given: Mapping[str, Any] = MappingProxyType({})) -> None:
        """`given` has parsed values. Raises `ArgumentError` if they do not go together."""
        self.values = {name: given.get(name, kind.default) for name, kind in self.settings.items()}
        self.validate()

    @classmethod
    def record_type(cls) -> np.dtype:
        """That of the kernels' record. All settings share it."""
        if cls._record_type is None:
            cls._record_type = as_record(cls().prepare(None)).dtype
        return cls._record_type

    @classmethod
    def loop(cls, guarded: bool = False) -> Entry:
        """The replay loop with this allocator's kernels in it. All settings share it."""
        if guarded not in cls._loops:
            kernels: Any = cls.start, cls.allocate, cls.free, cls.release, cls.resize
            if guarded:  # the arrays in the record need their indices checked too
                kernels = [recompiled(function, boundscheck=True) for function in kernels]
            start, allocate, free, release, resize = kernels
            cls._loops[guarded] = loop_for(
                cls.record_type(),
                start,
                allocate,
                free,
                release,
                resize,
                cls.serves_empty,
                cls.is_built_in,
                guarded,
                cls.draws,
            )
        return cls._loops[guarded]

    @classmethod
    def moves(cls) -> bool:
        """Whether its kernels may move a block that is in use."""
        return "bytes_moved" in cls.loop().names

    # Settings, and the heap that they ask for.

    @classmethod
    def parse(cls, text: str) -> dict[str, Any]:
        """The settings in a line of text, by name and not yet checked."""
        return parse_pairs(text)

    @classmethod
    def ignores(cls, name: str, value: Any) -> bool:
        """Whether this is an upstream setting that changes no placement."""
        return False

    def validate(self) -> None:
        """Raise `ArgumentError` if the settings do not go together."""

    def layout(self) -> Layout:
        return Layout()

    def prepare(self, capacity: int | None) -> dict[str, Any]:
        """The fields of the record that the kernels get: settings, and state of their own."""
        return dict(self.values)

    def check(self, heap: Heap) -> None:
        """Raise `StateError` if the policy's own lists are corrupt. The tables are sound."""

    def limit(self, capacity: int | None) -> int | None:
        """The most that the allocator lets itself reserve."""
        return capacity

    def line(self, given: Mapping[str, Any], platform: Platform) -> str:
        """What a user pastes to get these settings from the real allocator; empty if unknown."""
        return ""

    def caveats(self, has_column: Callable[[str], bool], is_limited: bool) -> Sequence[str]:
        """Sentences on what a replay cannot show of a trace."""
        return ()

    # The groups of `traits.py`. A model supplies those of which it has something to say.

    def pools(self) -> Pools:
        return Pools()

    def survey(self, heap: Heap) -> Survey | None:
        """A malloc gives its own account of the heap, and `explain` then speaks in those terms."""
        return None

    def shortcuts(self) -> Shortcuts:
        return Shortcuts()

    def controls(self, platform: Platform) -> Controls:
        return Controls()

    def perturbations(self, platform: Platform) -> Sequence[Perturbation]:
        return other_orders(platform)

    def recorded(self) -> Recorded:
        return Recorded()

    def in_arena(self) -> InArena:
        return InArena()

    def statistics(self) -> Statistics | None:
        return None


def as_record(fields: Mapping[str, Any]) -> np.ndarray:
    """One row with these fields. Everything but floats is stored as int64."""
    fields = fields or {"unused": 0}
    formats = [(name, *_format_of(np.asarray(value))) for name, value in fields.items()]
    return np.array([tuple(fields.values())], formats)


def check_state(state: Mapping[str, Any], owner: str) -> None:
    """Raise `ArgumentError` unless `as_record` can hold each of a user's fields."""
    for name, value in state.items():
        try:
            as_record({name: value})
            is_numeric = np.asarray(value).dtype.kind in "biuf"
        except (TypeError, ValueError, OverflowError):
            is_numeric = False
        if not is_numeric:
            raise ArgumentError(
                f"a field of {owner} state must be a number of 64 bits or an array of such "
                f"numbers, unlike {name!r}: {value!r}"
            )


def _format_of(value: np.ndarray) -> tuple[str, tuple[int, ...]]:
    return "f8" if value.dtype.kind == "f" else "i8", value.shape


def from_record(record: np.ndarray, names: Iterable[str]) -> dict[str, Any]:
    """A copy of some fields of such a row, as numbers and arrays."""
    fields = {name: record[name][0] for name in names}
    return {name: value.copy() if value.ndim else value.item() for name, value in fields.items()}
