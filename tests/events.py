"""Short ways to write a trace."""

import jitalloc as ja

MiB = 1 << 20


def trace_of(script, unit=1, **columns):
    """`"a=600 -a b=16@2 release"` allocates, frees, allocates on stream 2 and releases."""
    rows = []
    for word in script.split():
        if word == "release":
            rows.append(("release", "", 0, 0))
        elif word.startswith("-"):
            rows.append(("free", word[1:], 0, 0))
        else:
            name, _, rest = word.partition("=")
            size, _, stream = rest.partition("@")
            rows.append(("alloc", name, int(float(size) * unit), int(stream or 0)))
    return ja.Trace(*zip(*rows, strict=True), **columns)


def placed(trace, policy, capacity=None):
    """The (segment, offset, block) of each allocation."""
    placements = ja.simulate(trace, policy, capacity, record=True).placements
    columns = (placements[name][trace.op == 0].tolist() for name in ("segment", "offset", "block"))
    return list(zip(*columns, strict=True))
