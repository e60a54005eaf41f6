"""Checks of the arguments that many calls take."""

import numbers
import os
from collections.abc import Iterable
from typing import Any

from jitalloc.errors import ArgumentError

MAX_COUNT = 1 << 62


def as_number(value: Any) -> int | float | None:
    """The value of a number or of its text. None for anything else, a bool included."""
    if isinstance(value, str):
        for kind in (int, float):
            try:
                return kind(value)
            except ValueError:
                continue
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return None
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def whole_number(value: Any, name: str, least: int = 0, most: int = MAX_COUNT) -> int:
    """`1000`, `1e3` or `"1000"` as an int. Raises `ArgumentError`, which names the argument."""
    number = as_number(value)
    if number is None or not least <= number <= most or number != int(number):
        raise ArgumentError(
            f"{name} must be a whole number from {_bound(least)} to {_bound(most)}, not {value!r}"
        )
    return int(number)


def _bound(number: int) -> str:
    """A limit as text. Large ones are written as `2**62` or `2**63 - 1`."""
    for short, suffix in ((0, ""), (1, " - 1")):
        power = abs(number + short)
        if power > 1 << 30 and power.bit_count() == 1:
            return f"{'-' if number < 0 else ''}2**{power.bit_length() - 1}{suffix}"
    return str(number)


def is_folder(value: Any) -> bool:
    """Whether it is the path of a folder, where `~` is the user's home."""
    return isinstance(value, str | os.PathLike) and os.path.isdir(os.path.expanduser(value))


def listed(values: Any) -> list[Any]:
    """The values as a list. Text, or a value that is not iterable, is a list of one."""
    is_scalar = isinstance(values, str) or getattr(values, "ndim", None) == 0
    if isinstance(values, Iterable) and not is_scalar:
        return list(values)
    return [values]
