"""Sizes in bytes, to and from the way people write them."""

import numbers
import re
from fractions import Fraction

from jitalloc.errors import ArgumentError

KiB, MiB, GiB, TiB, PiB = (1 << shift for shift in (10, 20, 30, 40, 50))

MAX_SIZE = PiB
"""The largest request, setting or capacity. Sums of such sizes stay far inside 64 bits."""

Size = int | str

_SIZE = re.compile(r"((?:\d{1,30}\.?\d{0,30}|\.\d{1,30})(?:e[+-]?\d{1,2})?) ?([a-z]*)")
_UNITS = {"": 1, "b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", start=1)
    for suffix, base in (("ib", 1024), ("i", 1024), ("", 1024), ("b", 1000))
}


def parse_size(size: object, what: str = "size") -> int:
    """Bytes from a whole number or from text such as `"512MiB"` or `"1.5 GB"`.

    `KB`, `MB` and `GB` are powers of 1000; `KiB` and a bare `K` are powers of 1024. A fraction
    of a larger unit is rounded down to a byte. `what` names the value in the error.
    """
    count = _bytes_in(size)
    if count is None:
        raise ArgumentError(
            f"{what} must be a whole number of bytes or text such as '512MiB', not {size!r}"
        )
    if not 0 <= count <= MAX_SIZE:
        raise ArgumentError(f"{what} must be from 0 to {format_size(MAX_SIZE)}, not {size}")
    return count


def _bytes_in(size: object) -> int | None:
    if isinstance(size, bool):
        return None
    if isinstance(size, numbers.Integral):
        return int(size)
    if isinstance(size, numbers.Real):
        return int(float(size)) if float(size).is_integer() else None
    if not isinstance(size, str):
        return None
    text = " ".join(size.lower().replace("_", "").split())
    match = _SIZE.fullmatch(text.removeprefix("-"))
    if not match or match[2] not in _UNITS:
        return None
    number, unit = Fraction(match[1]), _UNITS[match[2]]
    if unit == 1 and number.denominator != 1:
        return None
    return int(number * unit) * (-1 if text.startswith("-") else 1)


def format_size(size: int) -> str:
    """A size in the largest binary unit that it fills, such as `1.3 GiB`."""
    for name, unit in (("PiB", PiB), ("TiB", TiB), ("GiB", GiB), ("MiB", MiB), ("KiB", KiB)):
        if abs(size) >= unit:
            return f"{size / unit:.2f}".rstrip("0").rstrip(".") + f" {name}"
    return f"{size} B"
