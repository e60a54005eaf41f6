"""Copies of a heap's tables: for users to read, and for another heap to go on from."""

import copy
from typing import Any, NamedTuple

import numpy as np

from jitalloc.compiled.fingerprint import engine_digest
from jitalloc.engine import step
from jitalloc.engine.heap import HUGE, INVALID, NONE, USED, Heap
from jitalloc.errors import StateError

_BLOCK_COLUMNS = ("state", "size", "request", "address", "segment", "left", "right")
_INDEX_COLUMNS = ("previous", "next")
_SEGMENT_COLUMNS = tuple(
    f"segment_{name}" for name in ("first", "number", "pool", "index", "address", "base", "size")
)

_NOT_COPIED = ("settings", "replay", "system", "failures")
"""Addresses in this process, and a list that only a replay reads."""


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


class Contents(NamedTuple):
    """All that a stepping heap holds, without its addresses."""

    engine: str
    """The digest of the code that gives the fields their meaning."""
    fields: dict[str, Any]
    settings: np.ndarray


def contents_of(heap: Heap) -> Contents:
    """A copy. Two fields that share an array share its copy."""
    fields = {name: getattr(heap, name) for name in Heap.fields if name not in _NOT_COPIED}
    return Contents(engine_digest(), copy.deepcopy(fields), heap.settings_record.copy())


def fill(heap: Heap, contents: Contents) -> None:
    """Give a new heap of the same policy a copy of the contents."""
    if (contents.engine, contents.settings.dtype) != (engine_digest(), heap.settings_record.dtype):
        raise StateError("the allocator was pickled by another version of jitalloc")
    own_tickets = heap.tickets
    for name, value in copy.deepcopy(contents.fields).items():  # a pickle may lend its buffers
        setattr(heap, name, value)
    heap.settings_record[:] = contents.settings
    heap.tickets = (heap.tickets + own_tickets) & step.TICKET_MASK  # later handles are its own
