"""A pickle of plain data, whose lists and dictionaries become Python's objects only on request.

A list of dictionaries gives each of their keys as a column, with no object for any row.
"""

import pickle
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property
from typing import IO, Any

import numpy as np

from jitalloc.compiled.jit import entry
from jitalloc.errors import TraceError
from jitalloc.files.pickle_scan import (
    COUNT,
    DICT,
    INTEGER,
    KIND,
    KIND_BITS,
    LINK,
    LIST,
    MARK,
    TEXT,
    TUPLE,
    WORDS,
    scan,
)

MISSING, NOT_A_DICTIONARY, _WIDE = (number << KIND_BITS | MARK for number in range(3))
"""What a column has in place of a cell."""
_MOST_KEYS = 64
"""A dictionary with more is looked at once, in Python, since a list may have it many times."""


def load_plain(stream: IO[bytes], source: str) -> Any:
    """The data in a pickle. Lists and tuples are `Items`, and dictionaries are `Fields`."""
    words, cell = scan(stream, source)
    return _Tape(words, source)[cell]


class _Tape(dict[int, Any]):
    """The value of each cell, which is made on first use."""

    def __init__(self, words: np.ndarray, source: str) -> None:
        self.words, self._source = words, source

    def __missing__(self, cell: int) -> Any:
        kind, place = cell & KIND, cell >> KIND_BITS
        if kind == INTEGER:
            return place
        if kind in (LIST, TUPLE):
            return self.setdefault(cell, Items(self, run=int(self.words[place])))
        if kind == DICT:
            return self.setdefault(cell, Fields(self, int(self.words[place])))
        data = self.run(place).astype("<i8").tobytes()[: self.words[place + LINK]]
        try:  # an atom that is not text is one opcode, which has been checked
            value = (
                data.decode(errors="surrogatepass") if kind == TEXT else pickle.loads(data + b".")
            )
        except UnicodeDecodeError as error:
            raise TraceError(f"{self._source}: the pickle is damaged ({error})") from None
        return self.setdefault(cell, value)

    def run(self, place: int) -> np.ndarray:
        return self.words[place + WORDS : place + WORDS + self.words[place + COUNT]]

    def runs(self, last: int) -> list[np.ndarray]:
        """A container's, the oldest first."""
        found = []
        while last:
            found.append(self.run(last))
            last = self.words[last + LINK]
        return found[::-1]

    def look_up(self, cells: np.ndarray, key: str) -> np.ndarray:
        found = cells.copy()
        if _look_up(self.words, _run_of(key), found):
            for row in np.flatnonzero(found == _WIDE).tolist():
                found[row] = self[int(cells[row])].cells.get(key, MISSING)
        return found


class Fields(Mapping[Any, Any]):
    """A dictionary."""

    def __init__(self, tape: _Tape, run: int) -> None:
        self._tape, self._run = tape, run

    @cached_property
    def cells(self) -> dict[Any, int]:
        tape, cells = self._tape, dict[Any, int]()
        for keys, *values in map(np.ndarray.tolist, tape.runs(self._run)):
            cells.update(zip(map(tape.__getitem__, tape.run(keys).tolist()), values, strict=True))
        return cells

    def __getitem__(self, key: Any) -> Any:
        return self._tape[self.cells[key]]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.cells)

    def __len__(self) -> int:
        return len(self.cells)


class Items(Sequence[Any]):
    """A list or tuple; or some cells that were taken from such."""

    def __init__(self, tape: _Tape, cells: np.ndarray | None = None, run: int = 0) -> None:
        self._tape, self._cells = tape, cells
        self.run = run
        """Where a whole list has its items. Equal lists mostly have the same."""

    @property
    def cells(self) -> np.ndarray:
        if self._cells is None:
            runs = self._tape.runs(self.run) or [self._tape.run(0)]
            self._cells = runs[0] if len(runs) == 1 else np.concatenate(runs)
        return self._cells

    def __getitem__(self, row: Any) -> Any:
        return self._tape[int(self.cells[row])]

    def __iter__(self) -> Iterator[Any]:
        return map(self._tape.__getitem__, self.cells.tolist())

    def __len__(self) -> int:
        return len(self.cells)

    def of(self, cells: np.ndarray) -> "Items":
        """Other cells of the same pickle."""
        return Items(self._tape, cells)

    def column(self, key: str) -> "Items":
        """What each item has under a key. A cell may be `MISSING` or `NOT_A_DICTIONARY`."""
        return self.of(self._tape.look_up(self.cells, key))

    def values(self, default: Any) -> list[Any]:
        """Those of a column, with `default` for each that is missing."""
        tape = self._tape
        return [default if cell == MISSING else tape[cell] for cell in self.cells.tolist()]

    def integers(self, default: int | None) -> np.ndarray | None:
        """Those of a column; None unless each is a small integer or takes the default."""
        cells = self.cells
        if default is not None:
            cells = np.where(cells == MISSING, default << KIND_BITS | INTEGER, cells)
        return cells >> KIND_BITS if (cells & KIND == INTEGER).all() else None

    def distinct(self) -> tuple["Items", np.ndarray]:
        """Those that differ, in the order of their first rows, and the index of each row's."""
        keys, is_list = self.cells.copy(), np.isin(self.cells & KIND, (LIST, TUPLE))
        keys[is_list] = self._tape.words[keys[is_list] >> KIND_BITS] << KIND_BITS | LIST
        index = np.searchsorted(known := np.unique(keys), keys)
        first = np.empty(len(known), np.int64)
        first[index[::-1]] = np.arange(len(keys))[::-1]
        order = np.argsort(first)
        return self.of(self.cells[first[order]]), np.argsort(order)[index]


@cache
def _run_of(text: str) -> np.ndarray:
    data = text.encode()
    words = np.frombuffer(data + bytes(-len(data) % 8), "<i8")
    return np.append([len(words), len(data)], words)


@entry
def _look_up(tape: np.ndarray, wanted: np.ndarray, cells: np.ndarray) -> int:
    """Replace each cell by its value of the key whose run is `wanted`. Count the wide ones."""
    known_keys = position = wide = 0
    for row in range(len(cells)):
        cell = cells[row]
        found, run, steps = NOT_A_DICTIONARY, 0, 0
        if cell & KIND == DICT:
            found, run = MISSING, tape[cell >> KIND_BITS]
        while run and found == MISSING:
            keys = tape[run + WORDS]
            steps += tape[keys + COUNT]
            if steps > _MOST_KEYS:
                found, wide = _WIDE, wide + 1
                break
            if keys != known_keys:  # rows mostly have the same keys
                known_keys, position = keys, 0
                for at in range(tape[keys + COUNT]):
                    key, same = tape[keys + WORDS + at], 0
                    size = len(wanted) * (key & KIND == TEXT)
                    while same < size and tape[(key >> KIND_BITS) + same] == wanted[same]:
                        same += 1
                    position = at + 1 if same == size > 0 else position
            found, run = tape[run + WORDS + position] if position else MISSING, tape[run + LINK]
        cells[row] = found
    return wide
