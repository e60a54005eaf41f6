"""Damaged snapshots and profiles give a trace or a `TraceError`, and nothing else.

For a longer run: `python -m tests.formats.test_torch_fuzz KIND SECONDS`.
"""

import contextlib
import copy
import io
import itertools
import json
import pickle
import random
import sys
import time
import warnings

import pytest

from jitalloc.errors import TraceError
from jitalloc.files.unpickle import load_plain
from jitalloc.formats import read_trace
from tests.formats.profiles import memory, paddle_memory, profile, span
from tests.formats.snapshot.writer import (
    BASE,
    Job,
    MiB,
    as_lists,
    contents,
    entry,
    oom,
    page,
    read_bytes,
    segment,
)

ODD = [
    *(None, True, 0, 1, -1, 512, 2 * MiB, 20 * MiB, BASE, BASE + 512, 2**50, 2**62, -(2**62)),
    *(2**63 - 1, -(2**63), 2**64 - 1, 10**30, 10**400, 0.5, 1e308, -1e308, float("nan")),
    *("", "7", "\ud800", "{}", "alloc", "oom", "free_completed", "free_requested", "segment_free"),
    *("segment_alloc", "segment_map", "segment_unmap", "active_pending_free", "[OutOfMemory]"),
    *([], {}, [[]], [{}], [0, 1], (2, 0), {"a": []}, [None], "X", "Place(gpu:0)"),
]


def a_snapshot():
    data = Job(seed=2, calls=25).snapshot(first=12)
    data["device_traces"][0] += [
        entry("segment_unmap", 920 * MiB, 20 * MiB, pool_id=(0, 1)),
        oom(40 * MiB, MiB),
        entry("segment_map", 920 * MiB, 20 * MiB),
        entry("alloc", 920 * MiB, 8, category="input"),
    ]
    history = {"history": [{"addr": 0, "real_size": 8, "frames": []}]}
    live = [(920 * MiB, 512, 8, history)]
    data["segments"] += [
        segment(900 * MiB, 40 * MiB, live, is_expandable=True, segment_pool_id=(0, 1)),
        segment(0, 2 * MiB, device=1),
    ]
    data["allocator_settings"] = {
        "PYTORCH_CUDA_ALLOC_CONF": "large_segment_size_mb:20,per_process_memory_fraction:0.9",
        "max_split_size": -1,
        "garbage_collection_threshold": 0.0,
        "expandable_segments": False,
        "roundup_power2_divisions": {"1": 0, "2": 0},
    }
    return data


SNAPSHOT = a_snapshot()
SPANS = [span("a.py(3): f", 0, 9.5), span("aten::add", 1, 2)]
TORCH = profile(
    *SPANS,
    *(memory(1, 512, 64, 1024, 4096), memory(2, -512, 64, 512, 4096), memory(2, -512, 0, 0, 0)),
    *(memory(3, 8), memory(4, -8), memory(5, 99, name="[OutOfMemory]"), memory(1, 8, device=-1)),
    deviceProperties=[{"id": 0, "totalGlobalMem": 8192}],
    baseTimeNanoseconds=10**18,
)
PADDLE = profile(*SPANS, paddle_memory(1, 8, 64, 16), paddle_memory(2, -8, 64, 8), span_index="0")


def as_json(data, _):
    return json.dumps(data).encode()


KINDS = {
    "pickle": (SNAPSHOT, lambda data, rng: pickle.dumps(data, rng.randint(2, 5))),
    "json": (SNAPSHOT, as_json),
    "page": (SNAPSHOT, lambda data, _: page(data).encode()),
    "torch-profiler": (TORCH, as_json),
    "paddle-profiler": (PADDLE, as_json),
}


def change_a_value(data, rng):
    holder = data
    while holder:
        key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if isinstance(holder[key], dict | list) and rng.random() < 0.9:
            holder = holder[key]
            continue
        if rng.random() < 0.2:
            del holder[key]
        elif isinstance(holder, list) and rng.random() < 0.5:
            holder.insert(rng.randrange(len(holder)), copy.deepcopy(holder[key]))
        else:
            holder[key] = copy.deepcopy(rng.choice(ODD))
        return


def change_bytes(data, rng):
    at, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
    new = rng.choice([b"", rng.randbytes(1), rng.randbytes(4), data[other : other + 9]])
    return data[:at] + new + data[at + rng.choice([0, len(new), len(new), 9]) :]


def read_damaged(kind, seed):
    """Whether it still gave a trace."""
    rng = random.Random(seed)
    sample, dump = KINDS[kind]
    data, values = copy.deepcopy(sample), rng.choice([0, 1, 1, 2, 5])
    for _ in range(values):
        change_a_value(data, rng)
    file = dump(data, rng)
    for _ in range(0 if values else rng.randint(1, 3)):
        file = change_bytes(file, rng)
    with warnings.catch_warnings(), contextlib.suppress(TraceError):
        warnings.simplefilter("error")
        trace = read_bytes(file)
        assert kind != "pickle" or agrees_with_python(file, trace)
        return bool(repr(trace).encode())
    return False


def agrees_with_python(file, trace):
    """It is safe to load a pickle that gave a trace. Text that nothing reads may be damaged."""
    scanned = load_plain(io.BytesIO(file), "fuzzed")
    try:
        loaded = pickle.loads(file)
    except UnicodeDecodeError:
        return True
    with contextlib.suppress(RecursionError):  # a container may now hold itself
        assert repr(as_lists(scanned)) == repr(as_lists(loaded))
    try:
        return contents(trace) == contents(read_trace(loaded))
    except TraceError:
        return False


@pytest.mark.parametrize("kind", KINDS)
def test_damaged_files_give_a_trace_or_a_trace_error(kind):
    assert {read_damaged(kind, seed) for seed in range(300)} == {True, False}


if __name__ == "__main__":
    end = time.monotonic() + float(sys.argv[2])
    for seed in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count()):
        try:
            read_damaged(sys.argv[1], seed)
        except Exception as error:
            print(f"seed {seed}: {error!r}")
    print(f"{sys.argv[1]}: {seed + 1:,} files")
