"""What the tests of the readers share."""

import io
from dataclasses import fields, is_dataclass
from pathlib import Path

import numpy as np
import pytest

import jitalloc as ja
from jitalloc.engine.ops import OP_NAMES
from jitalloc.traces.origin import FAILURE, SEGMENT, SYSTEM_CALL, Frame, Origin, Recording
from jitalloc.traces.trace import assemble

DATA = Path(__file__).parents[1] / "data" / "traces"


def named(data, name="run.csv"):
    file = io.BytesIO(data.encode() if isinstance(data, str) else data)
    file.name = name
    return file


def read(data, name="run.csv", device=None):
    return ja.read_trace(named(data, name), device)


def refusal(data, name="run.csv"):
    with pytest.raises(ja.TraceError) as caught:
        read(data, name)
    return str(caught.value)


def events(trace):
    """`(op, id, size)` for each event."""
    ops = [OP_NAMES[op] for op in trace.op]
    return list(zip(ops, trace.id.tolist(), trace.size.tolist(), strict=True))


def changes(trace):
    """The bytes that each event takes or gives back, which do not depend on how ids are chosen."""
    sizes, result = {}, []
    for op, id, size in events(trace):
        if op == "alloc":
            sizes[id] = size
        result.append(-sizes.pop(id) if op == "free" else size)
    return result


def plain(value):
    """A trace or a part of one, as values that `==` compares."""
    if isinstance(value, ja.Trace):
        columns = {name: value[name].tolist() for name in value.columns}
        return {**columns, "origin": plain(value.origin) | {"source": ""}}
    if is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in fields(value)}
    return (value.dtype, value.tolist()) if isinstance(value, np.ndarray) else value


def everything():
    """A trace with every column and every part of an origin, as `version-1.parquet` holds it."""
    columns = {
        "op": ["alloc", "alloc", "free", "alloc", "release"],
        "id": [7, -3, 7, 2**62, 0],
        "size": [400, 2**21, 0, 2**40, 0],
        "stream": [0, 2**63 + 5, 0, 0, 0],
        "pool": [0, 1, 0, 0, 0],
        "time": [-1, 10, 20, 30, 40],
        "stack": [1, 2, 0, 2, 0],
        "free_requested": [-1, -1, 1, -1, -1],
        "address": [0x7F0000000000, 0x7F0000400000, -1, -1, -1],
    }
    step = Frame("C:\\modèle\\train.py", 12, "<step>")
    recording = Recording(
        "torch-caching",
        {"max_split_size_mb": 128, "expandable_segments": False, "threshold": 0.6, "conf": "a:b"},
        capacity=2**34,
        peak_reserved=22 * 2**20,
        start_segments=np.array([(0x7F0000000000, 2**21, 0, 0, True, False)], SEGMENT),
        start_blocks=np.array([512]),
        system_calls=np.array(
            [(1, 0x7F0000400000, 20 * 2**20), (4, 0x7F0000000000, -(2**21))], SYSTEM_CALL
        ),
        failures=np.array([(3, 12345)], FAILURE),
        missing="the first entries",
    )
    stacks = ((), (step,), (Frame("??", 0, "malloc"), step))
    origin = Origin("run", "torch-snapshot", "cuda:1", stacks, recording, {"mended": 2}, ("Note.",))
    return assemble(columns, origin)


def churn(pairs):
    """CSV rows in which each block is freed ten allocations later."""
    rows = []
    for block in range(pairs + 10):
        rows += [f"alloc,{block},{1000 + block},0"] * (block < pairs)
        rows += [f"free,{block - 10},0,0"] * (block >= 10)
    return rows
