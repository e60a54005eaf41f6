"""An arena's log as a Trace."""

import numpy as np

from jitalloc.engine.ops import OP_NAMES
from jitalloc.memory.gate import FORGOTTEN
from jitalloc.policies.policy import Policy
from jitalloc.traces.origin import Origin, Recording
from jitalloc.traces.trace import Trace, assemble


def trace_of(
    log: np.ndarray, policy: Policy, capacity: int | None, device: int | None, refusals: int
) -> Trace:
    """`refusals` counts the segments that the capacity allowed but the system did not give."""
    events = log[log["op"] != FORGOTTEN]
    id = np.unique(events["id"], return_inverse=True)[1]
    note = f"The system allocator refused {refusals:,} segments, which a replay may be given."
    origin = Origin(
        source="arena",
        device="cpu" if device is None else f"cuda:{device}",
        recording=Recording(policy.name, dict(policy.changed), capacity, missing="addresses"),
        notes=(note,) if refusals else (),
    )
    op = np.array(OP_NAMES)[events["op"]]
    return assemble({"op": op, "id": id, "size": events["size"]}, origin)
