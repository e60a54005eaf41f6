"""Turns a table's batches into the trace, or the stream of events, of each of its devices."""

import bisect
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

from jitalloc.errors import TraceError
from jitalloc.formats.devices import Activity, Devices, menu_of
from jitalloc.formats.protocol import Batch, RowSource
from jitalloc.traces.chunk import Linker
from jitalloc.traces.columns import OPTIONAL, Places, clean_columns
from jitalloc.traces.origin import Origin
from jitalloc.traces.reshape.loading import MAX_LOADED
from jitalloc.traces.tables.column_names import OWNERS
from jitalloc.traces.tables.owners import Owned, Owner, Sieve, homes_of, owners_of, whole_owners
from jitalloc.traces.tables.rows import Rows, take
from jitalloc.traces.trace import Trace, assemble, join_chunks

MAX_EVENTS = min(1_000_000_000, MAX_LOADED)
"""The most events in a trace that is read into memory."""


def check_length(source: str, events: int) -> None:
    if events > MAX_EVENTS:
        raise TraceError(
            f"{source}: it has more than the limit of {MAX_EVENTS:,} events for a trace in "
            "memory; read it as a stream"
        )


class Division:
    """The devices of a table, from one pass over the owners of its rows."""

    def __init__(self, origin: Origin, batches: Iterable[Owned]) -> None:
        counts: Counter[Owner] = Counter()
        for owned in batches:
            counts.update(owned.counts())
        self._homes = homes_of(counts or [tuple(origin.device.split())])
        found = {owner: Activity(False, counts[owner]) for owner in whole_owners(self._homes)}
        self.menu, self._owners = menu_of(origin.source, found)

    def rows_of(self, name: str, batches: Iterable[tuple[Batch, Owned]]) -> Iterator[Batch]:
        """The rows of one name on the menu, from all the table's batches in order."""
        sieve = Sieve(self._homes, self._owners[name])
        for (columns, places), owned in batches:
            rows = sieve.rows(columns, owned, places)
            yield take(columns, places, rows)


def with_owners(batches: Iterable[Batch]) -> Iterator[tuple[Batch, Owned]]:
    """Each batch without the columns that name owners, and those owners."""
    for columns, places in batches:
        others = {name: column for name, column in columns.items() if name not in OWNERS}
        yield (others, places), owners_of(columns)


def events_of(table: RowSource, batches: Iterable[Batch]) -> tuple[Rows, Iterator[Batch]]:
    """The events in some of a table's rows, and the `Rows` that collects notes on them."""
    rows = Rows(table.id_column)

    def events() -> Iterator[Batch]:
        for columns, places in batches:
            if table.events is None:
                columns, places = rows.events(columns, places)
            if not table.keeps_time:
                columns = {name: columns[name] for name in columns if name != "time"}
            yield columns, places

    return rows, events()


def table_devices(table: RowSource) -> Devices:
    """A table that names owners is parsed once and held; any other is linked as it is parsed."""
    source = table.origin.source
    held = list(with_owners(_within_limit(source, table.batches()))) if table.has_owners else []
    division = Division(table.origin, (owned for _, owned in held))

    def build(name: str) -> Trace:
        batches = partial(division.rows_of, name, held) if table.has_owners else table.batches
        return _read(table, batches, division.menu.origin_of(name, table.origin))

    return Devices(division.menu, build)


def _read(table: RowSource, batches: Callable[[], Iterable[Batch]], origin: Origin) -> Trace:
    """The whole trace. Batches are linked as they come, while the next are being parsed."""
    linker, chunks = Linker(Places(origin.source)), []
    rows, events = events_of(table, batches())
    for columns, places in _within_limit(origin.source, events):
        try:
            chunks.append(linker.link(columns, places))
        except TraceError:  # it takes the whole trace to tell a double free from an unknown id
            clean_columns(columns, places)
            chunks.clear()
            rows, events = events_of(table, batches())
            return _assembled(list(_within_limit(origin.source, events)), rows.noted(origin))
    return join_chunks(chunks, rows.noted(origin))


def _within_limit(source: str, batches: Iterable[Batch]) -> Iterator[Batch]:
    events = 0
    for columns, places in batches:
        events += len(columns["op"])
        check_length(source, events)
        yield columns, places


def _assembled(batches: list[Batch], origin: Origin) -> Trace:
    parts = [clean_columns(columns, places) for columns, places in batches]
    starts = [0, *itertools.accumulate(len(part["op"]) for part in parts)]
    joined = {}
    for name in dict.fromkeys(name for part in parts for name in part):
        joined[name] = np.concatenate(
            [p[name] if name in p else np.full(len(p["op"]), OPTIONAL[name]) for p in parts]
        )

    def of_event(event: int) -> str:
        at = bisect.bisect_right(starts, event) - 1
        return batches[at][1].of_event(event - starts[at])

    return assemble(joined, origin, Places(batches[0][1].source, of_event))
