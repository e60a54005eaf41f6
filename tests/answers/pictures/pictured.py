"""Traces that the tests of the plots and of the report both draw."""

import numpy as np

import jitalloc as ja
from jitalloc.units import MiB

POLICIES = ["bfc", "binary-buddy", "paddle-auto-growth", "paddle-buddy", "tlsf", "torch-caching"]
EMPTY = ja.Trace(op=[], id=[], size=[])


def pinned(file="train.py", function="step"):
    """600 MiB is freed, 16 MiB lands in its segment, and 600 MiB more fails in 1000 MiB."""
    return ja.Trace(
        op=["alloc", "free", "alloc", "alloc"],
        id=[0, 0, 1, 2],
        size=[600 * MiB, 0, 16 * MiB, 600 * MiB],
        stack=[0, 0, 1, 0],
        stacks=[(), [(file, 7, function)]],
    )


def combed(sizes, **columns):
    """Allocates these sizes, and then frees every second block."""
    count = len(sizes)
    freed = np.arange(1, count, 2)
    padded = {
        name: column if name == "stacks" else np.append(column, np.zeros_like(freed))
        for name, column in (columns | {"size": sizes}).items()
    }
    ops = np.repeat(["alloc", "free"], [count, len(freed)])
    return ja.Trace(op=ops, id=np.append(np.arange(count), freed), **padded)
