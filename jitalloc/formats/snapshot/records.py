"""Takes checked columns from an untrusted list of dictionaries."""

from array import array
from collections.abc import Callable, Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np

from jitalloc.errors import TraceError
from jitalloc.files.unpickle import NOT_A_DICTIONARY, Items
from jitalloc.traces.columns import as_int64
from jitalloc.units import MAX_SIZE, format_size

LISTS = list | tuple | Items
MAX_ADDRESS = 2**63 - 2 * MAX_SIZE
"""So that adding a size cannot overflow. Addresses from 2**63 up, as on XPU, become negative."""


class Records:
    """Dictionaries of one kind. Each method raises `TraceError` at the first bad value."""

    def __init__(self, rows: Sequence[Any], place: Callable[[int], str]) -> None:
        self.rows, self.place = rows, place

    def __len__(self) -> int:
        return len(self.rows)

    def some(self, rows: np.ndarray) -> "Records":
        """The chosen rows. Errors still name each by its place in the whole list."""
        return Records([self.rows[row] for row in rows.tolist()], lambda i: self.place(rows[i]))

    def error(self, row: int, problem: str) -> TraceError:
        return TraceError(f"{self.place(int(row))}: {problem}")

    def refuse(self, bad: Any, problem: str) -> None:
        if np.count_nonzero(bad):
            raise self.error(int(np.argmax(bad)), problem)

    def values(self, key: str, default: Any = None) -> list[Any]:
        try:
            return list(map(dict.get, self.rows, repeat(key), repeat(default)))
        except TypeError:
            row = next(i for i, row in enumerate(self.rows) if not isinstance(row, dict))
            raise self.error(row, "it is not a dictionary") from None

    def distinct(self, key: str) -> tuple[list[Any], np.ndarray]:
        """A column's values in order, less any that are known to repeat, and each row's index."""
        return self.values(key), np.arange(len(self))

    def integers(self, key: str, default: int | None = None) -> np.ndarray:
        """A column that is required unless it has a default. Unsigned values keep their bits."""
        values = self.values(key, default)
        try:
            return np.frombuffer(array("q", values), np.int64)
        except (TypeError, OverflowError):
            numbers = [as_int64(default if value is None else value) for value in values]
        if None in numbers:
            row = numbers.index(None)
            problem = "is missing" if values[row] is None else "is not a whole number of 64 bits"
            raise self.error(row, f"{key} {problem}")
        return np.array(numbers, np.int64)

    def sizes(self, key: str, default: int | None = None) -> np.ndarray:
        sizes = self.integers(key, default)
        limit = format_size(MAX_SIZE)
        self.refuse((sizes < 0) | (sizes > MAX_SIZE), f"{key} is not from 0 to {limit}")
        return sizes

    def addresses(self, key: str, default: int | None = None) -> np.ndarray:
        addresses = self.integers(key, default)
        self.refuse(addresses > MAX_ADDRESS, f"{key} is not a valid address")
        return addresses

    def codes(self, key: str, known: dict[str, int], other: int) -> np.ndarray:
        """A column of text as numbers."""
        values, index = self.distinct(key)
        if set(map(type, values)) - {str}:
            is_text = np.array([isinstance(value, str) for value in values])
            self.refuse(~is_text[index], f"{key} is not text")
        return np.frombuffer(bytearray(map(known.get, values, repeat(other))), np.uint8)[index]


class _PickledRecords(Records):
    """Its columns come straight from a pickle's cells."""

    rows: Items

    def some(self, rows: np.ndarray) -> Records:
        return records_of(self.rows.of(self.rows.cells[rows]), lambda i: self.place(rows[i]))

    def values(self, key: str, default: Any = None) -> list[Any]:
        return self._column(key).values(default)

    def distinct(self, key: str) -> tuple[list[Any], np.ndarray]:
        values, index = self._column(key).distinct()
        return values.values(None), index

    def integers(self, key: str, default: int | None = None) -> np.ndarray:
        numbers = self._column(key).integers(default)
        return super().integers(key, default) if numbers is None else numbers

    def _column(self, key: str) -> Items:
        column = self.rows.column(key)
        self.refuse(column.cells == NOT_A_DICTIONARY, "it is not a dictionary")
        return column


def records_of(rows: Sequence[Any], place: Callable[[int], str]) -> Records:
    return (_PickledRecords if isinstance(rows, Items) else Records)(rows, place)


def joined(lists: Sequence[Sequence[Any]]) -> Sequence[Any]:
    filled = [each for each in lists if isinstance(each, Items)]
    if not filled:
        return list(chain.from_iterable(lists))
    return filled[0].of(np.concatenate([each.cells for each in filled]))
