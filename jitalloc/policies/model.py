"""A model is an allocator's rules; a policy is a model with its settings chosen."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np
from numba.core.errors import NumbaError

from jitalloc.compiled.jit import Entry, inlined, kernel
from jitalloc.engine.blocks import put_back
from jitalloc.engine.heap import Heap
from jitalloc.engine.replay import loop_for
from jitalloc.engine.segments import release_idle
from jitalloc.errors import ArgumentError, unknown_name
from jitalloc.policies.pairs import format_pairs
from jitalloc.policies.settings import ALIGNMENT, Setting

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
    """One allocator: its kernels, and the Python that turns its settings into their record."""

    name: str
    settings: Mapping[str, Setting]
    allocate: Callable[[Heap, Settings, int, int], int]
    """`(heap, settings, size, lane)` gives a block in use of at least `size` bytes, or NONE."""
    free: Callable[[Heap, Settings, int], None] = staticmethod(free_and_merge)
    release: Callable[[Heap, Settings, int], None] = staticmethod(release_idle_segments)
    start: Callable[[Heap, Settings], None] = staticmethod(no_start)
    refuses_cleanly: ClassVar[bool] = False
    """Whether a request that fails changes nothing."""
    unrecorded: ClassVar[tuple[str, ...]] = ()
    """Settings that describe the program or device, and so do not depart from a recording."""
    prefix: ClassVar[str] = ""
    """What upstream puts in front of a setting's name, which is accepted too."""

    def prepare(self, values: Mapping[str, Any], capacity: int | None) -> dict[str, Any]:
        """The fields of the record that the kernels get: settings, and state of their own."""
        return dict(values)

    def validate(self, values: Mapping[str, Any]) -> None:
        """Raise `ArgumentError` if the settings do not go together."""

    def new_heap(self, values: Mapping[str, Any], capacity: int | None) -> Heap:
        return Heap(capacity)

    def ignores(self, name: str, value: Any) -> bool:
        """Whether this is an upstream setting that changes no placement."""
        return False

    def line(self, given: Mapping[str, Any]) -> str:
        """What a user pastes to get these settings from the real allocator; empty if unknown."""
        return ""

    def candidates(self, values: Mapping[str, Any]) -> dict[str, Iterable[Any]]:
        """The values that `tune` tries for each setting that a user can change."""
        return {}

    def sized_for(self, values: Mapping[str, Any], capacity: int, whole: bool) -> dict[str, Any]:
        """Defaults for segments that suit an arena: with `whole`, one that fills the capacity."""
        return {}

    def unit(self, values: Mapping[str, Any]) -> int:
        """A number that divides the offset of every pointer that it gives."""
        return 1

    def limit(self, values: Mapping[str, Any], capacity: int | None) -> int | None:
        """The most that the allocator lets itself reserve."""
        return capacity

    def capacity_step(self, values: Mapping[str, Any]) -> int:
        """How finely to search capacities if the rules read the capacity; 0 if they do not."""
        return 0

    def pool_for(self, heap: Heap, lane: int, size: int) -> int | None:
        """The one pool that serves such a request; None if any of the lane's may."""
        return None

    def page_size(self, heap: Heap, pool: int) -> int:
        """The unit in which a pool's expandable segments are mapped."""
        raise NotImplementedError

    def guesses(self, values: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Settings that a recording does not state, in the order in which to try them."""
        return [{}]

    def ties_by_address(self, values: Mapping[str, Any]) -> bool:
        """Whether the addresses that the system gives decide between blocks of one size."""
        return True

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "loop"}

    @functools.cached_property
    def loop(self) -> Entry:
        defaults = {name: setting.default for name, setting in self.settings.items()}
        dtype = _record(self.prepare(defaults, None)).dtype
        return loop_for(dtype, self.start, self.allocate, self.free, self.release)


def _record(fields: Mapping[str, Any]) -> np.ndarray:
    """One row with these fields. Everything but a float is stored as int64."""
    formats = [
        (name, "f8" if isinstance(value, float) else "i8", np.shape(value))
        for name, value in fields.items()
    ]
    record = np.zeros(1, formats or [("unused", "i8", ())])
    for name, value in fields.items():
        record[name] = value
    return record


class Policy:
    """An allocator with its settings. It is immutable; `jitalloc.policy` makes one."""

    def __init__(self, model: Model, given: Mapping[str, Any]) -> None:
        known = {**model.settings, "align": ALIGNMENT}
        self._model = model
        self._given: dict[str, Any] = {}
        for spelling, value in given.items():
            name = spelling.removeprefix(model.prefix)
            if model.ignores(name, value):
                continue
            if name not in known:
                raise unknown_name(f"{model.name} setting", spelling, known)
            setting = known[name]
            self._given[name] = setting.default if value is None else setting.parse(name, value)
        self._values = {k: self._given.get(k, v.default) for k, v in model.settings.items()}
        model.validate(self._values)
        self._changed = {k: v for k, v in sorted(self._given.items()) if v != known[k].default}

    @property
    def name(self) -> str:
        return self._model.name

    @property
    def settings(self) -> Mapping[str, Any]:
        """Every setting in force. None stands for off, or for one that follows from others."""
        return MappingProxyType({**self._values, "align": self._given.get("align")})

    @property
    def line(self) -> str:
        """The line to paste to give the real allocator these settings, or else `str(self)`."""
        upstream = {name: value for name, value in self._changed.items() if name != "align"}
        return self._model.line(upstream) or str(self)

    def replace(self, **settings: Any) -> "Policy":
        """The same allocator with some settings changed. None restores a default."""
        return Policy(self._model, self._given | settings)

    def __str__(self) -> str:
        return f"{self.name} {format_pairs(self._changed)}".strip()

    def __repr__(self) -> str:
        changed = "".join(f", {name}={value!r}" for name, value in self._changed.items())
        return f"policy({self.name!r}{changed})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Policy) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def _compile(self) -> Callable[[int], int]:
        """The replay loop. Threads cannot be interrupted while compiling, so call this first."""
        try:
            return self._model.loop.direct(1)
        except (NumbaError, KeyError) as error:  # Numba's answer to a field that `settings` lacks
            lines = [
                line for line in re.sub(r"\x1b\[\d+m", "", str(error)).splitlines() if line.strip()
            ]
            cause = (
                f"settings has no {error}" if isinstance(error, KeyError) else " ".join(lines[:8])
            )
            raise ArgumentError(f"policy {self.name} does not compile: {cause}") from error

    def _new_heap(self, capacity: int | None) -> Heap:
        """An empty heap, ready for `self._model.loop`."""
        heap = self._model.new_heap(self._values, capacity)
        record = _record(self._model.prepare(self._values, capacity))
        heap.settings_record = record
        heap.settings = record.ctypes.data
        heap.alignment = self._given.get("align") or 0
        return heap
