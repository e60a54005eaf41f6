"""Copies of a heap's tables for users to read."""

import numpy as np

from jitalloc.engine.heap import HUGE, INVALID, NONE, USED, Heap

_BLOCK_COLUMNS = ("state", "size", "request", "address", "segment", "left", "right")
_INDEX_COLUMNS = ("previous", "next")
_SEGMENT_COLUMNS = tuple(
    f"segment_{name}" for name in ("first", "number", "pool", "index", "address", "base", "size")
)


def tables_of(heap: Heap) -> dict[str, np.ndarray]:
    """Read-only copies of the rows that were ever used. A link that means nothing is NONE."""
    tables = {name: getattr(heap, name)[: heap.blocks].copy() for name in _BLOCK_COLUMNS}
    unused = tables["state"] == INVALID
    for name in _BLOCK_COLUMNS[1:]:
        tables[name][unused] = NONE
    tables["request"][~np.isin(tables["state"], (USED, HUGE))] = 0
    for name in _INDEX_COLUMNS:
        tables[name] = getattr(heap, name)[: heap.blocks] * (heap.bin[: heap.blocks] != 0)
    tables |= {name: getattr(heap, name)[: heap.segments].copy() for name in _SEGMENT_COLUMNS}
    for column in tables.values():
        column.flags.writeable = False
    return tables
