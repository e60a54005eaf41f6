"""The buffers to plan, from three sequences, a MiniMalloc CSV or any trace."""

import contextlib
import numbers
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitalloc.engine.ops import OP_ALLOC
from jitalloc.errors import ArgumentError
from jitalloc.files.source import Source
from jitalloc.formats import as_events
from jitalloc.formats.registry import format_to_read, read_source
from jitalloc.formats.tables import minimalloc
from jitalloc.formats.tables.minimalloc import Intervals
from jitalloc.traces.lifetimes import freed_at
from jitalloc.traces.origin import UNKNOWN, Origin
from jitalloc.traces.trace import Events, in_memory
from jitalloc.units import MAX_SIZE, parse_size

Buffers = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Lower, upper and size."""


def buffers_of(lower: Any, upper: Any, size: Any) -> Buffers:
    """The checked columns of `plan`'s first three arguments."""
    is_file = isinstance(lower, str | os.PathLike) or hasattr(lower, "read")
    if upper is not None or size is not None or _is_numbers(lower):
        if is_file or isinstance(lower, Events):
            raise ArgumentError("a trace holds its own lifetimes and sizes: give no upper or size")
        if upper is None or size is None:
            raise ArgumentError("plan needs a trace, or three sequences: lower, upper and size")
        return checked_buffers(lower, upper, size)
    if is_file:
        found, _ = lifetimes_in(lower)
        return checked_buffers(found.lower, found.upper, found.size)
    return allocations(as_events(lower))


def _is_numbers(values: Any) -> bool:
    if isinstance(values, np.ndarray):
        return values.dtype.names is None
    is_list = isinstance(values, Sequence) and not isinstance(values, str | bytes)
    return is_list and all(isinstance(value, numbers.Number) for value in values[:1])


def lifetimes_in(file: Any, device: int | str | None = None) -> tuple[Intervals, Origin]:
    """The buffers of a path or an open file, and its origin. The file is parsed once."""
    with Source(file) as opened:
        if format_to_read(opened) is minimalloc:
            lifetimes, notes = minimalloc.read_lifetimes(opened, device)
            return lifetimes, Origin(notes=tuple(notes))
        return lifetimes_of(read_source(opened, device))


def lifetimes_of(trace: Events) -> tuple[Intervals, Origin]:
    """The buffers and the origin of a trace. A buffer's id is the event that allocates it."""
    lower, upper, size = allocations(trace)
    ids = [str(event) for event in lower.tolist()]
    return Intervals(ids, lower, upper, size), trace.origin


def checked_buffers(lower: Any, upper: Any, size: Any) -> Buffers:
    """The int64 columns of three sequences. An error names the first bad buffer."""
    lower, upper, size = _flat("lower", lower), _flat("upper", upper), _flat("size", size)
    if not len(lower) == len(upper) == len(size):
        raise ArgumentError(
            "the columns differ in length: "
            f"lower has {len(lower)}, upper has {len(upper)}, size has {len(size)}"
        )
    lower, upper = _times("lower", lower), _times("upper", upper)
    if (lower >= upper).any():
        row = int(np.argmax(lower >= upper))
        raise ArgumentError(
            f"buffer {row}: the lifetime [{lower[row]}, {upper[row]}) is empty; "
            "upper must be more than lower"
        )
    return lower, upper, _sizes(size)


def allocations(events: Events) -> Buffers:
    """Each allocation lives from its own event to that of its free, or to the end."""
    trace = in_memory(events, "a plan")
    lower = np.flatnonzero(trace.op == OP_ALLOC)
    upper = freed_at(trace)[lower]
    upper[upper == UNKNOWN] = len(trace)
    return lower, upper, trace.size[lower]


def _flat(name: str, values: Any) -> np.ndarray:
    if isinstance(values, Sequence) and not isinstance(values, str | bytes):
        if set(map(type, values)) <= {int, np.int64}:
            with contextlib.suppress(OverflowError):
                return np.array(values, np.int64)
        return np.fromiter(values, object)  # a common type would round large integers
    array = np.asarray(values)
    if array.ndim != 1:
        raise ArgumentError(f"{name} must be a flat sequence, one value a buffer")
    return array


def _times(name: str, values: np.ndarray) -> np.ndarray:
    if values.dtype.kind not in "iu" or values.max(initial=0).item() >= 2**63:
        for row, time in enumerate(values.tolist()):
            real = isinstance(time, numbers.Real) and not isinstance(time, bool)
            if not (real and -(2**63) <= time < 2**63 and time == int(time)):
                raise ArgumentError(
                    f"buffer {row}: {name} must be a whole number from -2**63 to 2**63 - 1, "
                    f"not {time!r}"
                )
    return values.astype(np.int64)


def _sizes(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind in "iu" and ((values >= 0) & (values <= np.int64(MAX_SIZE))).all():
        return values.astype(np.int64)
    sizes = [parse_size(size, f"buffer {row}: size") for row, size in enumerate(values.tolist())]
    return np.array(sizes, np.int64)
