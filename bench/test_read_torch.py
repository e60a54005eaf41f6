"""Reading snapshots and profiler traces, beside the standard library's own loaders."""

import gzip
import json
import pickle
import shutil
import tracemalloc

import pytest

from bench.timing import best_of
from jitalloc.engine.ops import OP_ALLOC
from jitalloc.formats import read_trace
from tests.formats.profiles import memory, profile, span
from tests.formats.snapshot.writer import Job


def write_snapshot(path, calls):
    """With 60 frames a stack, which is usual where C++ frames are recorded."""
    path.write_bytes(pickle.dumps(Job(seed=0, calls=calls, depth=60, keep_states=False).snapshot()))


def write_profile(path, calls):
    """With two operators for each memory event, as in a profile of the CPU."""
    events = []
    for call in range(calls):
        ts, change, address = 10.0 * call + 0.125, 4096 * (-1) ** call, 2**40 + call // 2 % 999 * 64
        args = {"args": {"External id": call, "Record function id": 0, "Ev Idx": call}}
        events += [
            span(f"aten::op{call % 50}", ts, 9) | args,
            span("aten::empty", ts + 1, 5) | args,
        ]
        events.append(memory(ts + 2, change, address, max(change, 0), 2**21))
    path.write_text(json.dumps(profile(*events), indent=1))


def load_pickle(path):
    with open(path, "rb") as file:
        return pickle.load(file)


def load_json(path):
    with open(path, "rb") as file:
        return json.load(file)


def allocations_in_snapshot(data):
    return [entry["size"] for entry in data["device_traces"][0] if entry["action"] == "alloc"]


def allocations_in_profile(data):
    """Those of the GPU, if there are any."""
    events = sorted(
        (event["ts"], number, event["args"])
        for number, event in enumerate(data["traceEvents"])
        if event.get("name") == "[memory]" and event["args"]["Bytes"] > 0
    )
    device = max(args["Device Type"] for *_, args in events)
    return [args["Bytes"] for *_, args in events if args["Device Type"] == device]


FORMATS = {
    "snapshot": (write_snapshot, 30_000, load_pickle, "pickle.load"),
    "profile": (write_profile, 15_000, load_json, "json.load"),
}
ALLOCATIONS = {load_pickle: allocations_in_snapshot, load_json: allocations_in_profile}


def read_beside(benchmark, path, load):
    """The trace, and the least times of our reader and of the peer's."""
    trace = benchmark.pedantic(read_trace, (path,), rounds=5, warmup_rounds=1)
    return trace, benchmark.stats["min"], best_of(lambda: load(path))


def ends_with_the_files_allocations(trace, path, load):
    """Blocks that were live when the recording began come before them."""
    sizes = ALLOCATIONS[load](load(path))
    return trace.size[trace.op == OP_ALLOC][-len(sizes) :].tolist() == sizes


def peak_memory(path, read=read_trace):
    tracemalloc.start()
    try:
        read(path)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", FORMATS)
def test_a_large_file(kind, benchmark, report, tmp_path):
    write, calls, load, peer_name = FORMATS[kind]
    small, large = tmp_path / "small", tmp_path / "large"
    write(small, calls)
    write(large, 10 * calls)
    trace, ours, peer = read_beside(benchmark, large, load)
    assert ends_with_the_files_allocations(trace, large, load)
    what = f"read a generated {kind} of {large.stat().st_size / 1e6:.0f} MB"
    report(what, ours=ours, peer=peer, peer_name=peer_name)
    # Ten reads a round, since the best of short rounds would escape noise that long ones cannot.
    growth = ours / best_of(lambda: [read_trace(small) for _ in range(10)]) * 10
    report(f"time to read a {kind} ten times as large", value=growth, unit="x")
    most, of_peer = peak_memory(large), peak_memory(large, load)
    report(f"memory to {what}", value=most / of_peer, unit=f"times that of {peer_name}")
    growth = most / peak_memory(small)
    report(f"memory to read a {kind} ten times as large", value=growth, unit="x")


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("snapshot", "torch-snapshot/lm-train-midrun.pickle.gz"),
        ("profile", "torch-profiler/cuda-ddp-rank1-unsorted.json.gz"),
        ("profile", "torch-profiler/cpu-distilgpt2-adam.json.gz"),
    ],
)
def test_a_real_file(kind, name, benchmark, report, shared, tmp_path):
    path = tmp_path / "unpacked"
    with gzip.open(shared / "traces" / name) as packed, open(path, "wb") as unpacked:
        shutil.copyfileobj(packed, unpacked)
    *_, load, peer_name = FORMATS[kind]
    trace, ours, peer = read_beside(benchmark, path, load)
    assert ends_with_the_files_allocations(trace, path, load)
    report(f"read {name}, unpacked", ours=ours, peer=peer, peer_name=peer_name)
