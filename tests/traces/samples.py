"""Random traces with every column, and a plain reading of them to compare transforms with."""

import numpy as np

import jitalloc as ja
from jitalloc.traces.origin import USE, Frame, Origin, Recording
from jitalloc.traces.reshape.rows import take
from jitalloc.traces.trace import assemble

STACKS = (
    (),
    (Frame("/job/optimizer.py", 74, "step"),),
    (Frame("/job/optimizer.py", 740, "step"),),
    (Frame("/job/my_optimizer.py", 74, "step"),),
    (Frame("/lib/site-packages/torch/a.py", 1, "f"), Frame("/job/model.py", 9, "forward")),
)
OLD = 5


def sample(seed, events=200):
    """Ids are used again. Each event has its own time, which tells where it went."""
    rng = np.random.default_rng(seed)
    rows, live, uses = [], {}, []
    for event in range(events):
        row = dict.fromkeys(("size", "stream", "stack", "category", "call", "alignment"), 0)
        row |= {"time": 1000 * seed + event, "step": event // 50, "free_requested": -1}
        id = event if event < OLD else int(rng.integers(25))
        if event >= OLD:
            uses.append((event, rng.choice(list(live.values())), event % 2))
        if event >= OLD and (rng.random() < 0.03 or list(live) == [id]):
            row |= {"op": 2, "id": 0}
        elif id in live:
            born = live.pop(id)
            row |= {"op": 1, "id": id}
            if rng.random() < 0.3:
                rows[born]["free_requested"] = int(rng.integers(born + 1, event + 1))
        else:
            live[id] = event
            names = ("size", "stream", "stack", "category", "call", "alignment")
            row |= dict(
                zip(names, rng.integers([1, 0, 0, 0, 0, 0], [9, 3, 5, 6, 2, 3]), strict=True)
            )
            row |= {"op": 0, "id": id, "size": 1000 * row["size"]}
        rows.append(row | {"address": event << 20})
    sizes = np.array([row["size"] for row in rows[:OLD]])
    recording = Recording("torch-caching", {"max_split_size_mb": 64}, 1 << 30, start_blocks=sizes)
    origin = Origin(
        "sample", "", "cuda:0", STACKS, recording, {}, (), "pytorch", np.array(uses, USE)
    )
    return assemble({name: [row[name] for row in rows] for name in rows[0]}, origin)


def in_chunks(trace, length):
    """The trace as a stream with the same origin."""

    class Chunked(ja.Stream):
        def __iter__(self):
            for first in range(0, len(trace), length):
                yield take(trace, slice(first, first + length))

    stream = Chunked((), len(trace))
    stream.origin = trace.origin
    return stream


def rows_of(trace, names=("op", "size", "stream", "time", "category", "call", "alignment")):
    stacks = [trace.origin.stacks[stack] for stack in trace["stack"]]
    return list(zip(*(trace[name].tolist() for name in names), stacks, strict=True))


def births(trace):
    """For each event, the allocation of its block; None for a release."""
    live, found = {}, []
    for event, (op, id) in enumerate(zip(trace.op.tolist(), trace.id.tolist(), strict=True)):
        if op == 0:
            assert id not in live
            live[id] = event
        found.append(None if op == 2 else live[id] if op == 0 else live.pop(id))
    return found


def levels(trace):
    """The live bytes after each event."""
    sign = np.array([1, -1, 0])[trace.op]
    return np.cumsum(sign * trace.size[[born or 0 for born in births(trace)]]).tolist()


def uses_of(trace):
    """Each use as the time of its block's allocation, and whether it wrote."""
    uses, born = trace.origin.uses, births(trace)
    freed = {born[event]: event for event in np.flatnonzero(trace.op == 1)}
    assert (np.diff(uses["event"]) >= 0).all()
    assert all(made < event <= freed.get(made, len(trace)) for event, made, _ in uses.tolist())
    return list(zip(trace["time"][uses["allocation"]], uses["written"], strict=True))
