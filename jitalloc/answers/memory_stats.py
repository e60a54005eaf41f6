"""A `torch-caching` replay's figures under the names of `torch.cuda.memory_stats()`."""

import numpy as np

from jitalloc.engine.ops import OP_FREE
from jitalloc.errors import ArgumentError
from jitalloc.policies.torch_caching import TorchCaching, stats
from jitalloc.policies.torch_caching.pools import SMALL_SIZE
from jitalloc.replay.inputs import repeatable
from jitalloc.replay.run import Run, Setup
from jitalloc.traces.origin import UNKNOWN
from jitalloc.traces.trace import Stream, Trace


def memory_stats(setup: Setup) -> dict[str, int]:
    if setup.policy.name != TorchCaching.name:
        raise ArgumentError(f"memory_stats needs the policy torch-caching, not {setup.policy.name}")
    trace = repeatable(setup.trace, "memory_stats")
    run = Run(setup)
    run.heap.settings_record["counting"] = True
    delayed = any(["free_requested" in piece.chunk.columns for piece in run.slices()])  # noqa: C419
    figures = stats.named(run.heap)
    # A block is allocated for as long as it is active, unless its free is delayed.
    for name, value in list(figures.items()):
        gauge, _, rest = name.partition(".")
        if gauge in ("active", "active_bytes"):
            figures[f"{'allocation' if gauge == 'active' else 'allocated_bytes'}.{rest}"] = value
    if delayed:
        blocks = np.concatenate([piece.record["block"] for piece in Run(setup).slices(record=True)])
        figures |= _until_let_go(trace.load() if isinstance(trace, Stream) else trace, blocks)
    return dict(sorted(figures.items()))


def _until_let_go(trace: Trace, blocks: np.ndarray) -> dict[str, int]:
    """The gauges that fall when the program lets go of a block, and not when its free completes."""
    by_slot = np.argsort(trace.links.slot, kind="stable")
    frees = trace.op[by_slot[1:]] == OP_FREE
    end = np.full(len(trace), np.inf)
    end[by_slot[:-1][frees]] = by_slot[1:][frees]
    end = np.where(trace["free_requested"] == UNKNOWN, end, trace["free_requested"] - 0.5)
    small = trace.size <= SMALL_SIZE
    figures: dict[str, int] = {}
    for pool, chosen in zip(stats.POOLS, (small | ~small, small, ~small), strict=True):
        born = np.flatnonzero((blocks > 0) & chosen)
        dead = born[np.isfinite(end[born])]
        order = np.argsort(np.concatenate([born, np.maximum(end[dead], dead + 0.5)]))
        for gauge, sizes in (("allocation", np.sign(blocks)), ("allocated_bytes", blocks)):
            rises, falls = int(sizes[born].sum()), int(sizes[dead].sum())
            peak = int(np.concatenate([sizes[born], -sizes[dead]])[order].cumsum().max(initial=0))
            values = zip(stats.FIELDS, (rises - falls, peak, rises, falls), strict=True)
            figures |= {f"{gauge}.{pool}.{key}": value for key, value in values}
    return figures
