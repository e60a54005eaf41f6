"""Reads the numbers in each framework's out-of-memory message, amid other lines of a log."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from jitalloc.traces.origin import Frame, Stack

_SIZE = r"(\d{1,20}(?:\.\d{1,20})?) ?((?:[KMGTPE]i?)?B|bytes?)\b"
_FRAME = re.compile(r'File "([^"\n]{1,500})", line (\d{1,9}), in (\S{1,200})')
_ITEM_BYTES = {"float": 4, "double": 8, "half": 2, "bfloat16": 2, "bool": 1, "int32": 4, "int64": 8}
_LONGEST = 20_000
"""The most characters of a message that are read after its first words, and before them."""


@dataclass(frozen=True)
class Message:
    """What one message states."""

    form: str
    """A key of `FORMS`."""
    figures: dict[str, int] = field(default_factory=dict)
    """Sizes in bytes. Which of `LABELS` it has depends on the form and the version."""
    device: str = ""
    processes: tuple[int, ...] = ()
    """The bytes of each process that PyTorch lists."""
    occupancy: str = ""
    """BFC's picture of its pool, in which `_` is free."""
    stack: Stack = ()
    count: int = 1
    """How many messages of this form the text has."""


LABELS = {
    "request": "requested",
    "total": "the device's size",
    "limit": "the allocator's limit",
    "free": "free on the device",
    "allocated": "allocated",
    "private": "allocated in private pools",
    "cached": "reserved, but not allocated",
    "reserved": "reserved",
    "unreleasable": "free, but not releasable",
    "process": "held by this process",
    "in_use": "in use on the device",
}


def _bytes(number: str, unit: str) -> int:
    """All these frameworks mean powers of 1024, whether they print GB or GiB."""
    return int(Fraction(number) * 1024 ** ("KMGTPE".find(unit[0]) + 1))


def _sizes(text: str, **patterns: str) -> dict[str, int]:
    """The size at the `{}` of each pattern that the text has."""
    found = {name: re.search(p.replace("{}", _SIZE), text) for name, p in patterns.items()}
    return {name: _bytes(match[1], match[2]) for name, match in found.items() if match}


def _gpu(text: str, pattern: str, kind: str = "cuda") -> str:
    number = re.search(pattern, text)
    return f"{kind}:{number[1]}" if number else ""


def _pytorch(text: str, before: str) -> dict[str, Any]:
    text = re.split(r"(?<=.{20})out of memory\. Tried", text, maxsplit=1)[0]
    figures = _sizes(
        text,
        request="Tried to allocate (?:more than )?{}",
        total="(?:total capaci?ty of |; (?=[^;]+ total capacity)){}",
        free="{} (?:is )?free",
        limit="{} allowed",
        allocated="{} (?:already allocated|is allocated by PyTorch)",
        private="{} allocated in private pools",
        cached="{} (?:cached|is reserved by PyTorch but unallocated)",
        reserved="{} reserved in total",
        process="this process has {}",
    )
    if "reserved" in figures and "allocated" in figures:
        figures["cached"] = max(figures.pop("reserved") - figures["allocated"], 0)
    listed = re.findall(rf"Process \d+ has {_SIZE}", text)
    kind = {"XPU": "xpu", "NPU": "npu"}.get(text[:3], "cuda")
    return {
        "figures": figures,
        "device": _gpu(text, r"[GN]PU (\d{1,4})\b", kind),
        "processes": tuple(_bytes(*size) for size in listed),
    }


def _malloc_async(text: str, before: str) -> dict[str, Any]:
    figures = _sizes(
        text,
        request="Requested *: {}",
        total="Device limit *: {}",
        free=r"Free \(according to \w+\): {}",
        allocated="Currently allocated *: {}",
    )
    return {"figures": figures, "device": _gpu(text, r"on device (\d{1,4})")}


def _summary(text: str, before: str) -> dict[str, Any]:
    figures = _sizes(
        text,
        allocated=r"Allocated memory \| {}",
        reserved=r"GPU reserved memory \| {}",
        unreleasable=r"Non-releasable memory \| {}",
    )
    failures = re.search(r"OOMs: (\d{1,9})", text)
    return {
        "figures": figures,
        "device": _gpu(text, r"device ID (\d{1,4})"),
        "count": int(failures[1]) if failures else 0,
    }


def _paddle(text: str, before: str) -> dict[str, Any]:
    figures = _sizes(
        text,
        request="Cannot allocate {}",
        in_use="{} memory has been allocated",
        free="available memory is only {}",
    )
    return {"figures": figures, "device": _gpu(text, r"on GPU (\d{1,4})")}


def _bfc(text: str, before: str) -> dict[str, Any]:
    """A failure logs several lines, so its statistics may be before or after the one found."""
    figures = _sizes(text, request="allocate (?:request for )?{}")
    tensor = re.search(r"shape ?\[([\d, ]{0,200})\] and type (\w+)", text)
    if "request" not in figures and tensor and tensor[2] in _ITEM_BYTES:
        dims = map(int, re.findall(r"\d+", tensor[1]))
        figures["request"] = math.prod(dims) * _ITEM_BYTES[tensor[2]]
    for name, label in (("limit", "Limit"), ("allocated", "InUse")):
        pattern = rf"\b{label}: (?:{_SIZE}|(\d{{1,20}})\b)"
        for number, unit, count in (
            re.findall(pattern, text)[:1] or re.findall(pattern, before)[-1:]
        ):
            figures[name] = int(count) if count else _bytes(number, unit)
    picture = r"(?<![*_x])[*_x]{100}(?![*_x])"
    pictures = re.findall(picture, text)[:1] or re.findall(picture, before)[-1:]
    return {
        "figures": figures,
        "device": _gpu(text, r"GPU_(\d{1,4})_bfc"),
        "occupancy": "".join(pictures),
    }


def _request_only(text: str, before: str) -> dict[str, Any]:
    return {"figures": _sizes(text[:300], request="allocate {}")}


_HARMLESS = r"[^\n]{0,200}?(?:not a failure)"
FORMS: dict[str, tuple[str, Callable[[str, str], dict[str, Any]]]] = {
    "pytorch": (r"(?:CUDA|HIP|XPU|NPU) out of memory\.\s+Tried\s+to\s+allocate", _pytorch),
    "malloc-async": (r"Allocation on device\b", _malloc_async),
    "paddle": (r"Out of memory error on \w+ \d+\.\s+Cannot\s+allocate", _paddle),
    "bfc": (
        rf"(?:Allocator \(\w+\) ran|Ran) out of memory trying to allocate(?!{_HARMLESS})"
        r"|OOM when allocating tensor|Out of memory while trying to allocate"
        r"|Failed to allocate request for",
        _bfc,
    ),
    "summary": (r"PyTorch \w+ memory summary", _summary),
    "host": (r"DefaultCPUAllocator: (?:can't allocate|not enough) memory", _request_only),
    "driver": (r"(?:CUDA|HIP) error: out of memory|CUBLAS_STATUS_ALLOC_FAILED", _request_only),
    "bfc-warning": (rf"ran out of memory trying to allocate(?={_HARMLESS})", _request_only),
    "flushes": (r"pytorch allocator cache flushes since last step", _request_only),
}
"""Each form's first words and its reader, the form with the most useful figures first."""


def find_message(text: str) -> Message | None:
    """The first message of the first of `FORMS` that a text has; None if it has none."""
    for form, (opening, read) in FORMS.items():
        if starts := [match.start() for match in re.finditer(opening, text)]:
            at = starts[0]
            before, after = text[max(at - _LONGEST, 0) : at], text[at : at + _LONGEST]
            stated = read(" ".join(after.split()), " ".join(before.split()))
            if form in ("pytorch", "paddle"):  # the others print several lines for one failure
                stated["count"] = len(starts)
            return Message(form, stack=_traceback(before), **stated)
    return None


def _traceback(before: str) -> Stack:
    """The frames of the traceback that the message ends, innermost first."""
    frames = _FRAME.findall(before.rpartition("Traceback (most recent call last)")[2])
    return tuple(Frame(file, int(line), name) for file, line, name in reversed(frames))
