"""Turns sequences and arrays into a trace's columns, refusing values that cannot be right."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitalloc.engine.ops import OP_ALLOC, OP_FREE, OP_NAMES, OP_RELEASE
from jitalloc.errors import ArgumentError, TraceError
from jitalloc.traces.origin import UNKNOWN
from jitalloc.units import MAX_SIZE, format_size, parse_size

OPTIONAL = {
    "stream": 0,
    "pool": 0,
    "time": UNKNOWN,
    "stack": 0,
    "free_requested": UNKNOWN,
    "address": UNKNOWN,
}
"""The columns that a trace may leave out, and the value that stands for "none" in each."""

OP_WORDS = {
    **dict.fromkeys(("alloc", "allocate", "allocation", "malloc", "new", "a"), OP_ALLOC),
    **dict.fromkeys(("free", "dealloc", "deallocate", "delete", "f"), OP_FREE),
    **dict.fromkeys(("release", "empty_cache"), OP_RELEASE),
}


@dataclass(frozen=True)
class Places:
    """Names events and ids in errors, in the terms of the file that they came from."""

    source: str = "trace"
    of_event: Callable[[int], str] = "event {}".format
    of_id: Callable[[int], str] = str

    def error(self, event: int, problem: str) -> TraceError:
        return TraceError(f"{self.source}, {self.of_event(int(event))}: {problem}")


def clean_columns(
    given: Mapping[str, Any], places: Places, text_ids: dict[Any, int]
) -> dict[str, np.ndarray]:
    """Checked copies of the columns. Ids that are not numbers are numbered in `text_ids`."""
    arrays = {
        name: _array(name, given[name], places)
        for name in ("op", "id", "size", *OPTIONAL)
        if given.get(name) is not None
    }
    for name in ("op", "id", "size"):
        if name not in arrays:
            raise TraceError(f"{places.source}: there is no {name} column")
    if len({len(array) for array in arrays.values()}) > 1:
        lengths = ", ".join(f"{name} has {len(array)}" for name, array in arrays.items())
        raise TraceError(f"{places.source}: the columns differ in length: {lengths}")

    op = _ops(arrays.pop("op"), places)
    columns = {
        "op": op,
        "id": _ids(arrays.pop("id"), op, places, text_ids),
        "size": _sizes(arrays.pop("size"), op, places),
    }
    for name, array in arrays.items():
        column = _integers(name, array, places)
        if name in ("pool", "stack"):
            _refuse(column < 0, column, f"{name} {{}} is negative", places)
        if (column != OPTIONAL[name]).any():
            columns[name] = column
    return columns


def _array(name: str, values: Any, places: Places) -> np.ndarray:
    try:
        array = np.asarray(values)
        if array.dtype.kind == "f" and isinstance(values, list | tuple):
            array = np.asarray(values, dtype=object)  # large integers must not pass through floats
    except ValueError:
        array = np.empty(())
    if array.ndim != 1:
        raise TraceError(f"{places.source}: {name} must be a flat sequence, one value an event")
    return array


def _refuse(bad: np.ndarray, values: np.ndarray, problem: str, places: Places) -> None:
    if bad.any():
        event = int(bad.argmax())
        raise places.error(event, problem.format(repr(values[event : event + 1].tolist()[0])))


def _ops(values: np.ndarray, places: Places) -> np.ndarray:
    unknown = len(OP_NAMES)
    if values.dtype.kind in "iu":
        codes = values
    else:
        words = values.astype(str).tolist()
        known = {word: OP_WORDS.get(word.strip().lower(), unknown) for word in set(words)}
        codes = np.fromiter(map(known.__getitem__, words), np.uint8, len(words))
    problem = "unknown op {}; the ops are alloc, free and release"
    _refuse((codes < 0) | (codes >= unknown), values, problem, places)
    return codes.astype(np.uint8)


def _is_whole(value: Any) -> bool:
    whole = isinstance(value, int | np.integer) or (isinstance(value, float) and value.is_integer())
    return whole and -(2**63) <= value < 2**64


def _integers(name: str, values: np.ndarray, places: Places) -> np.ndarray:
    """Whole numbers as int64. Handles and addresses from 2**63 up keep their bits."""
    if values.dtype.kind in "iu":
        return values.astype(np.int64)
    items = values.tolist()
    bad = np.array([not _is_whole(item) for item in items], bool)
    _refuse(bad, values, f"{name} {{}} is not a whole number of 64 bits", places)
    return np.array([int(item) % 2**64 for item in items], np.uint64).view(np.int64)


def _ids(
    values: np.ndarray, op: np.ndarray, places: Places, text_ids: dict[Any, int]
) -> np.ndarray:
    if values.dtype.kind in "iu" and not text_ids:
        return values.astype(np.int64)
    values = np.where(op == OP_RELEASE, 0, values.astype(object))
    items = values.tolist()
    if not text_ids and not any(isinstance(item, str) for item in items):
        return _integers("id", values, places)
    bad = np.array([not (isinstance(item, str) or _is_whole(item)) for item in items], bool)
    _refuse(bad, values, "id {} is neither a whole number nor text", places)
    return np.array([text_ids.setdefault(item, len(text_ids)) for item in items], np.int64)


def _sizes(values: np.ndarray, op: np.ndarray, places: Places) -> np.ndarray:
    """Only an allocation has a size; every other event gets 0."""
    if values.dtype.kind in "iu":
        sizes = values * (op == OP_ALLOC)
        if len(sizes) and not 0 <= int(sizes.min()) <= int(sizes.max()) <= MAX_SIZE:
            _refuse(sizes < 0, sizes, "size {} is negative", places)
            problem = f"size {{}} is more than the limit of {format_size(MAX_SIZE)}"
            _refuse(sizes > MAX_SIZE, sizes, problem, places)
        return sizes.astype(np.int64, copy=False)
    sizes = np.zeros(len(values), np.int64)
    events = np.flatnonzero(op == OP_ALLOC)
    for event, value in zip(events.tolist(), values[events].tolist(), strict=True):
        try:
            sizes[event] = parse_size(value)
        except ArgumentError as error:
            raise places.error(event, str(error)) from None
    return sizes
