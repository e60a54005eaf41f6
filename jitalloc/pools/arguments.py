"""Checks of the arguments that all pools take."""

import numbers
import os
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np

from jitalloc.errors import ArgumentError
from jitalloc.units import Size, parse_size

MAX_STEP = 2**62
MAX_USES = 10**6
"""The most steps that may use one request."""

Folder = str | os.PathLike[str] | None


def whole(value: Any, what: str, least: int = 0) -> int:
    """A step, count or index as an int."""
    integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not integer or not least <= int(value) <= MAX_STEP:
        raise ArgumentError(f"{what} must be a whole number from {least} to 2**62, not {value!r}")
    return int(value)


def read_order(steps: Any, what: str) -> list[int]:
    """Steps, in the order given."""
    if not np.iterable(steps) or isinstance(steps, str | bytes):
        raise ArgumentError(f"{what} must be a sequence of steps, not {steps!r}")
    listed = list(islice(steps, MAX_USES + 1))
    if len(listed) > MAX_USES:
        raise ArgumentError(f"{what} has more than the limit of {MAX_USES:,} steps")
    return [whole(step, f"each step of {what}") for step in listed]


def read_steps(steps: Any, what: str = "exec_order") -> tuple[int, ...]:
    """Steps, ascending and each once."""
    return tuple(sorted(set(read_order(steps, what))))


def read_writes(writes: Any) -> dict[Any, set[int]]:
    """For each tensor named, the steps that change it."""
    if not isinstance(writes, Mapping | None):
        raise ArgumentError(
            f"writes must map tensors to the steps that change them, not {writes!r}"
        )
    return {key: set(read_order(at, f"writes[{key!r}]")) for key, at in (writes or {}).items()}


def read_range(start: Any, end: Any) -> range:
    """The steps [start, end), of which there must be one."""
    steps = range(whole(start, "start"), whole(end, "end"))
    if not steps:
        raise ArgumentError(f"the steps [{start}, {end}) are none: end must be more than start")
    return steps


def positive_size(size: Size, what: str) -> int:
    """Bytes, at least one."""
    count = parse_size(size, what)
    if not count:
        raise ArgumentError(f"{what} must be at least 1 byte")
    return count


def read_budget(budget: Size | None) -> int | None:
    return None if budget is None else positive_size(budget, "memory_budget")


def read_name(name: Any, what: str) -> str:
    if not isinstance(name, str) or not name:
        raise ArgumentError(f"the name of {what} must be text that is not empty, not {name!r}")
    return name


def read_folder(folder: Any) -> str:
    """The path as text; empty for the current folder."""
    if not isinstance(folder, str | bytes | os.PathLike | None) or "\0" in os.fsdecode(
        folder or ""
    ):
        raise ArgumentError(f"swap_path must be the path of a folder, not {folder!r}")
    return os.path.expanduser(os.fsdecode(folder or ""))
