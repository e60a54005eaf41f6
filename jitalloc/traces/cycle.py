"""What a stream that repeats itself tells a replay, so that it can skip repetitions."""

from typing import NamedTuple

from jitalloc.traces.chunk import Chunk


class Cycle(NamedTuple):
    """A stream's events are `head`, and then `body` again and again until its length is reached.

    Ops, sizes and links hold for every repetition; ids, times and the other columns may not. The
    same slots are live after `head` and after each `body`.
    """

    head: Chunk
    body: Chunk


class Cyclic:
    """A stream that may repeat itself."""

    def _cycle(self) -> Cycle | None:
        raise NotImplementedError


def cycle_of(trace: object) -> Cycle | None:
    return trace._cycle() if isinstance(trace, Cyclic) else None
