"""An allocator with its settings chosen, as users hold it."""

import copy
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from jitalloc.compiled.jit import compile_for_user
from jitalloc.engine.heap import Heap, Rows
from jitalloc.errors import unknown_name
from jitalloc.policies.model import Model
from jitalloc.policies.settings import ALIGNMENT, format_pairs
from jitalloc.policies.traits import Platform

_ANYWHERE = Platform()


class Policy:
    """An allocator with its settings. It is immutable; `jitalloc.policy` makes one."""

    def __init__(
        self, kind: type[Model], given: Mapping[str, Any], platform: Platform = _ANYWHERE
    ) -> None:
        known = {**kind.settings, "align": ALIGNMENT}
        self.given: dict[str, Any] = {}
        """The settings that were named, parsed."""
        self.ignored: dict[str, Any] = {}
        """The named settings that change no placement."""
        self.platform = platform
        """Where the line to paste must work. It is no part of the policy's identity."""
        for spelling, value in given.items():
            name = spelling.removeprefix(kind.prefix)
            if kind.ignores(name, value):
                self.ignored[name] = value
                continue
            if name not in known:
                raise unknown_name(f"{kind.name} setting", spelling, known)
            setting = known[name]
            self.given[name] = setting.default if value is None else setting.parse(name, value)
        self.model = kind(self.given)
        self.changed = {k: v for k, v in sorted(self.given.items()) if v != known[k].default}
        """The settings that differ from their defaults."""
        changed = "".join(f", {name}={value!r}" for name, value in self.changed.items())
        self._identity = f"policy({kind.name!r}{changed})"

    @property
    def name(self) -> str:
        return self.model.name

    @property
    def settings(self) -> Mapping[str, Any]:
        """Every setting in force. None stands for off, or for one that follows from others."""
        return MappingProxyType({**self.model.values, "align": self.given.get("align")})

    @property
    def line(self) -> str:
        """The line to paste to give the real allocator these settings, or else `str(self)`."""
        return self.real_line or str(self)

    @property
    def real_line(self) -> str:
        """The line to paste; empty if no environment variable gives these settings."""
        upstream = {name: value for name, value in self.changed.items() if name != "align"}
        return self.model.line(upstream | dict(self.platform.other_settings), self.platform)

    @property
    def conf(self) -> str:
        """The changed settings as `key:value,key:value`."""
        return format_pairs(self.changed)

    def replace(self, **settings: Any) -> "Policy":
        """The same allocator with some settings changed. None restores a default."""
        return Policy(type(self.model), self.given | self.ignored | settings, self.platform)

    def on(self, platform: Platform) -> "Policy":
        """The same allocator on another platform."""
        twin = copy.copy(self)
        twin.platform = platform
        return twin

    def __str__(self) -> str:
        return f"{self.name} {self.conf}".strip()

    def __repr__(self) -> str:
        return self._identity

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Policy) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def compile(self, guarded: bool = False) -> Callable[[int], int]:
        """The replay loop. Threads cannot be interrupted while compiling, so call this first."""
        return compile_for_user(self.model.loop(guarded), f"policy {self.name}", "settings")

    def record(self, capacity: int | None) -> np.ndarray:
        """What the kernels get as `settings`, before the first event."""
        return np.array(
            [tuple(self.model.prepare(capacity).values()) or (0,)], self.model.record_type()
        )

    def new_heap(self, capacity: int | None, rows: Rows | None = None) -> Heap:
        """An empty heap, ready for the loop that `compile` gives."""
        heap = Heap(capacity, *self.model.layout(), rows=rows)
        heap.check_policy = self.model.check
        heap.settings_record = record = self.record(capacity)
        heap.settings = record.ctypes.data
        heap.alignment = self.given.get("align") or 0
        return heap
