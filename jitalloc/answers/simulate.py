"""Replays a trace through a policy."""

from jitalloc.answers.result import Result
from jitalloc.formats import TraceLike
from jitalloc.policies.registry import PolicyLike
from jitalloc.replay.measures import Measure, Measures
from jitalloc.replay.question import ask
from jitalloc.units import Size


def simulate(
    trace: TraceLike,
    policy: PolicyLike | None = None,
    capacity: Size | None = None,
    *,
    record: bool = False,
    start: str = "auto",
    measure: Measure = None,
    check: bool = False,
) -> Result:
    """Replay a trace, in memory that follows its live blocks and not its events.

    The policy defaults to the allocator that recorded the trace, or else `paddle-buddy`. An
    allocation that fails is counted, and the replay goes on. `start` is `"recorded"` to reproduce
    a recording from its own starting state, `"fresh"` to let the policy place the blocks that
    predate it, or `"auto"` for the first where that is possible. `record` keeps every placement.

    `measure` is `"means"`, `"free_blocks"`, an `Observer`, or a list of them. With `check`, a wrong
    row or pool number raises `BoundsError`, and the first event that breaks an invariant of the
    heap raises `StateError`.
    """
    measures = Measures(measure, check)
    question = ask(trace, policy, capacity, start)
    return Result(**vars(question.outcome(record, measures)), _question=question)
