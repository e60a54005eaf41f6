"""A copy of all that a heap holds, for this heap or another of the same policy to go on from.

The copy is an *image*: the counters, and then the rows in use of each column, in one array of
bytes. To make or load one takes microseconds.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jitalloc.compiled.fingerprint import engine_digest
from jitalloc.compiled.jit import clear_bytes, copy_bytes, entry, kernel, out_of_line, word_at
from jitalloc.compiled.struct import Column, address_of, pointer_as
from jitalloc.engine.heap import BIN_BITS, HEAP, MAX_HEIGHT, Heap, Layout, Rows
from jitalloc.errors import StateError

_MEASURE, _SAVE, _CLEAR, _LOAD = range(4)
_COUNTERS_START, _COUNTERS_END = 8 * Heap.fields["blocks"].word, 8 * len(Heap.fields)
_FIRST, _ROOT = (8 * Heap.fields[name].word for name in ("first", "root"))
_STRIPE = 64 * 4
"""The bytes of `first` or `root` that one word of the bitmap stands for."""


class HeapContents(NamedTuple):
    """It has no address in this process, and not the list of the failures."""

    engine: str
    """The digest of the code that gives the image its meaning."""
    rows: Rows
    image: np.ndarray
    settings: np.ndarray


def compile_copies() -> Callable[[int, int, int], int]:
    """Threads cannot be interrupted while compiling, so call this first."""
    return _visit_heap.direct(3)


def contents_of(heap: Heap) -> HeapContents:
    visit = compile_copies()
    heap.spans = _spans(heap.layout)
    image = np.empty(visit(heap.pointer, 0, _MEASURE), np.uint8)
    visit(heap.pointer, image.ctypes.data, _SAVE)
    return HeapContents(engine_digest(), dict(heap.rows), image, heap.settings_record.copy())


def fill(heap: Heap, contents: HeapContents) -> None:
    """Replace all that a heap holds with a copy of the contents."""
    if (contents.engine, contents.settings.dtype) != (engine_digest(), heap.settings_record.dtype):
        raise StateError("the allocator was pickled by another version of jitalloc")
    short = [table for table, rows in contents.rows.items() if rows > heap.rows.get(table, 1)]
    for table in short:
        heap.grow(table, contents.rows[table])
    heap.spans = _spans(heap.layout)
    compile_copies()(heap.pointer, contents.image.ctypes.data, _LOAD)
    heap.settings_record.view(np.uint8)[:] = contents.settings.view(np.uint8)
    if short:
        heap.make_room()


@functools.lru_cache(maxsize=64)
def _spans(layout: Layout) -> np.ndarray:
    """Four numbers for each column, and then four zeros. The last column is the bitmap of the bins.

    They are where the header has the column's address, where it has a counter, and the column's
    bytes in use: so many for each that the counter counts, and so many more.
    """
    of_lane, fixed = (layout.pools, 0) if layout.per_lane else (0, layout.pools)
    in_use: dict[str, tuple[str, int, int]] = {
        "block": ("blocks", 1, 0),
        "block word": ("blocks", layout.block_words, 0),
        "segment": ("segments", 1, 0),
        "gap": ("gaps", 1, 0),
        "cell": ("cells", 1, 0),
        "level": ("cells", 0, MAX_HEIGHT),
        "lane": ("lanes", 1, 0),
        "lane word": ("lanes", layout.lane_words, 0),
        "slot": ("slots", 1, 0),
        "table": ("tables", 1, 0),
        "table word": ("table_words", 1, 0),
        "point": ("point", 3, 3),
        "refusal": ("refusals", 1, 0),
        "pool": ("lanes", of_lane, fixed),
        "word": ("lanes", of_lane << (BIN_BITS - 6), fixed << (BIN_BITS - 6)),
    }
    spans = [
        (8 * field.word, 8 * Heap.fields[counter].word, each * size, more * size)
        for table, (counter, each, more) in in_use.items()
        for name, field in Heap.fields.items()
        if isinstance(field, Column) and field.table == table and (name != "tie" or layout.own_ties)
        for size in [field.dtype.itemsize]
    ]
    return np.append(spans, [0] * 4)


@entry
def _visit_heap(pointer: int, image: int, how: int) -> int:
    heap = pointer_as(pointer, HEAP)
    return load(heap, image) if how == _LOAD else _visit(heap, image, how)


@kernel
def load(heap: Heap, image: int) -> int:
    """`fill` without the policy's record, for an image that `contents_of` made of this heap."""
    _visit(heap, 0, _CLEAR)  # a row that is not in use must hold zeros
    return _visit(heap, image, _LOAD)


@kernel
def _visit(heap: Heap, image: int, how: int) -> int:
    """Measure, save, clear or load all that is in use, and return where its image ends."""
    out_of_line()
    header, at, size = address_of(heap), 0, 0
    if how != _CLEAR:
        image = _move(header + _COUNTERS_START, image, _COUNTERS_END - _COUNTERS_START, how)
    while heap.spans[at + 1]:
        size = word_at(header + heap.spans[at + 1]) * heap.spans[at + 2] + heap.spans[at + 3]
        if how != _CLEAR or heap.spans[at + 5]:
            image = _move(word_at(header + heap.spans[at]), image, size, how)
        at += 4
    for word in range(size // 8):  # the bins are mostly empty, so only the others are visited
        if heap.bin_bits[word]:
            image = _move(word_at(header + _FIRST) + word * _STRIPE, image, _STRIPE, how)
            image = _move(word_at(header + _ROOT) + word * _STRIPE, image, _STRIPE, how)
            heap.bin_bits[word] *= how != _CLEAR
    return image


@kernel
def _move(address: int, image: int, size: int, how: int) -> int:
    if how == _SAVE:
        copy_bytes(image, address, size)
    elif how == _LOAD:
        copy_bytes(address, image, size)
    elif how == _CLEAR:
        clear_bytes(address, size)
    return image + size
