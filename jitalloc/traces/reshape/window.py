"""A range of a trace's events, after the blocks that were live when it began."""

from collections.abc import Iterator

import numpy as np

from jitalloc.errors import ArgumentError
from jitalloc.support.arguments import MAX_COUNT, as_number, whole_number
from jitalloc.traces.allocations import failed_events
from jitalloc.traces.lifetimes import still_live
from jitalloc.traces.reshape.recipe import Part, Readable, Recipe, known_length, read
from jitalloc.traces.reshape.rows import changed, joined, take


class Window(Recipe):
    def __init__(self, source: Readable, events: slice) -> None:
        super().__init__(source)
        if not isinstance(events, slice):
            raise ArgumentError(f"a window is a slice of events, such as [10:20], not [{events!r}]")
        if events.step is not None and as_number(events.step) != 1:
            raise ArgumentError(f"a window takes every event, so its step cannot be {events.step}")
        start, stop = (
            default if end is None else whole_number(end, "an end of a window", -MAX_COUNT)
            for end, default in ((events.start, 0), (events.stop, MAX_COUNT))
        )
        length = known_length(source)
        if length is not None:
            # The stop is not cut to the length, since a user's stream may be longer than stated.
            start = slice(start, None).indices(length)[0]
            stop = max(stop + length, 0) if stop < 0 else stop
        elif min(start, stop) < 0:
            raise ArgumentError("this stream's length is not known, so count from its start")
        self._start, self._stop = start, max(start, stop)
        self._to_end = self._stop >= (MAX_COUNT if length is None else length)

    def note(self) -> str:
        stop = "its end" if self._to_end else f"event {self._stop:,}"
        carried = ", after the blocks that were live there" if self._start else ""
        return f"This is the trace from event {self._start:,}{carried}, up to {stop}."

    def start_blocks(self) -> np.ndarray:
        return self.sizes_before(max(self._start, self.sources[0].origin.old_blocks))

    def source_uses(self) -> list[np.ndarray]:
        uses = self.sources[0].origin.uses
        events = uses["event"]
        return [uses[(events >= self._start) & (self._to_end | (events < self._stop))]]

    def parts(self) -> Iterator[Part]:
        first, live = 0, None
        for chunk in read(self.sources[0]):
            start, stop = (
                min(max(end - first, 0), len(chunk)) for end in (self._start, self._stop)
            )
            if start:
                live = live_after(live, Part(take(chunk, slice(start)), first + np.arange(start)))
            if start < stop:
                yield from self._carried(live)
                yield Part(take(chunk, slice(start, stop)), first + np.arange(start, stop))
                live = None
            first += len(chunk)
            if first >= self._stop:
                break
        yield from self._carried(live)

    def _carried(self, live: Part | None) -> Iterator[Part]:
        """The blocks live at the window's start, without failed requests and without steps."""
        if live is not None:
            failed = np.isin(live.event, failed_events(self.sources[0].origin))
            yield Part(changed(take(live.chunk, ~failed), {"step": None}), live.event[~failed])


def live_after(live: Part | None, more: Part) -> Part:
    """The allocations that are live after `more`, given those that were live before it."""
    if live is not None:
        more = Part(joined([live.chunk, more.chunk]), np.concatenate([live.event, more.event]))
    rows = still_live(more.chunk)
    return Part(take(more.chunk, rows), more.event[rows])
