"""glibc's settings, and the environment variables that give them to a program."""

import re
from collections.abc import Mapping
from typing import Any

from jitalloc.errors import ArgumentError
from jitalloc.policies.glibc.layout import MAX_CACHED, MAX_FAST, MAX_MMAP_THRESHOLD, OVERLAP
from jitalloc.policies.settings import Setting, parse_pairs, whole
from jitalloc.units import MAX_SIZE, KiB, parse_size

PREFIX = "glibc.malloc."

FIXED_IF_GIVEN = {
    "mmap_threshold": 128 * KiB,
    "trim_threshold": 128 * KiB,
    "top_pad": 128 * KiB,
    "mmap_max": 65_536,
}
"""Their values when not given. Giving one, even at this value, stops the thresholds from moving."""

_VARIABLES = {
    "MALLOC_MMAP_THRESHOLD_": "mmap_threshold",
    "MALLOC_TRIM_THRESHOLD_": "trim_threshold",
    "MALLOC_TOP_PAD_": "top_pad",
    "MALLOC_MMAP_MAX_": "mmap_max",
    "MALLOC_ARENA_MAX": "arena_max",
}

ENVIRONMENT = re.compile(r"GLIBC_TUNABLES|glibc\.\w+\.\w+=|\bMALLOC_\w+=")
"""Finds out whether a line of text is written for glibc."""

_NO_PLACEMENT = ("perturb", "MALLOC_PERTURB_")
_C_NUMBER = re.compile(r"0[xX]([0-9a-fA-F]+)|0([0-7]+)|-1")


def _bytes(default: int | None, most: int) -> Setting:
    def parse(name: str, value: Any) -> int:
        count = parse_size(value, name)
        if count > most:
            raise ArgumentError(f"{name} must be at most {most:,}: glibc ignores {value!r}")
        return count

    return Setting(default, parse)


SETTINGS = {
    "mmap_threshold": _bytes(None, MAX_MMAP_THRESHOLD),
    "trim_threshold": _bytes(None, MAX_SIZE),
    "top_pad": _bytes(None, MAX_SIZE),
    "mmap_max": whole(None, 0, 2**31 - 1),
    "arena_max": whole(None, 1, 2**31 - 1),
    "tcache_count": whole(7, 0, 65_535),
    "tcache_max": _bytes(MAX_CACHED - OVERLAP, MAX_CACHED - OVERLAP),
    "mxfast": _bytes(128, MAX_FAST),
    "cores": whole(8, 1, 2**20),
}


def parse_line(text: str) -> dict[str, Any]:
    """The settings in `GLIBC_TUNABLES=...`, `MALLOC_*` assignments or `key:value` pairs.

    As in glibc, a tunable wins over its variable. Tunables of other parts of glibc are skipped.
    """
    variables: dict[str, Any] = {}
    tunables: dict[str, Any] = {}
    others = []
    for word in re.sub("[\"';]", " ", text).replace("GLIBC_TUNABLES=", " ").split():
        if word.startswith("glibc."):
            for name, _, value in (item.partition("=") for item in word.split(":") if item):
                if name.startswith(PREFIX) or not name.startswith("glibc."):
                    tunables[name.removeprefix(PREFIX)] = _c_number(name, value)
        elif word.startswith("MALLOC_"):
            name, _, value = word.partition("=")
            variables[_VARIABLES.get(name, name)] = _c_number(name, value)
        elif word not in ("export", "env"):
            others.append(word)
    found = variables | tunables | parse_pairs(" ".join(others))
    return {name: value for name, value in found.items() if name not in _NO_PLACEMENT}


def _c_number(name: str, text: str) -> int:
    """A value as glibc reads it: decimal, octal or hexadecimal, and -1 for the largest."""
    if match := _C_NUMBER.fullmatch(text):
        return int(match[1], 16) if match[1] else int(match[2], 8) if match[2] else MAX_SIZE
    if not (text.isascii() and text.isdigit() and len(text) <= 20):
        raise ArgumentError(f"{name} must be a plain number, as glibc reads it, not {text!r}")
    return min(int(text), MAX_SIZE)


def format_line(given: Mapping[str, Any]) -> str:
    tunables = [f"{PREFIX}{name}={value}" for name, value in given.items() if name != "cores"]
    return f"GLIBC_TUNABLES={':'.join(tunables)}" if tunables else ""
