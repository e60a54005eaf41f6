"""Real snapshots and profiles give the figures that were worked out for them."""

import csv
import json

import numpy as np
import pytest

from jitalloc.formats import read_trace
from tests.formats.snapshot.writer import ALLOC, FREE, RELEASE


def samples(shared, kind):
    expected = json.loads((shared / "traces/expected.json").read_text())
    found = [
        (f"{name} {device}", read_trace(shared / "traces" / name, device), figures)
        for name, file in expected.items()
        if file["format"] == kind
        for device, figures in file["devices"].items()
    ]
    assert found
    return found


def common_figures(trace):
    recording = trace.origin.recording
    start = len(recording.start_blocks) if recording else 0
    failed = set(recording.failures["event"].tolist()) if recording else set()
    live, older = {}, set(trace.id[:start].tolist())
    total = born = peak = born_peak = 0
    rows = zip(trace.op.tolist(), trace.id.tolist(), trace.size.tolist(), strict=True)
    for event, (op, block, size) in enumerate(rows):
        if op != RELEASE and event not in failed:
            change = live.setdefault(block, size) if op == ALLOC else -live.pop(block)
            total, born = total + change, born + change * (block not in older)
            peak, born_peak = max(peak, total), max(born_peak, born)
    return {
        "allocs": (trace.op == ALLOC).sum() - start - len(failed),
        "frees": (trace.op == FREE).sum(),
        "frees_born_before": len(older - live.keys()),
        "peak_live_bytes_born_in_trace": born_peak,
        "peak_live_requested_bytes": peak,
        "start_live_blocks": start,
        "start_live_requested_bytes": trace.size[:start].sum(),
        "final_live_blocks": len(live),
        "final_live_requested_bytes": total,
        "live_blocks_at_end": len(live.keys() - older),
        "ooms": len(failed),
    }


def test_snapshots_give_their_figures(shared):
    for name, trace, expected in samples(shared, "torch-snapshot"):
        recording = trace.origin.recording
        start, change = recording.start_segments, recording.system_calls["change"]
        found = common_figures(trace) | {
            "peak_reserved_bytes": recording.peak_reserved,
            "start_reserved_bytes": start["size"].sum(),
            "final_reserved_bytes": start["size"].sum() + change.sum(),
            "starts_empty": len(start) == 0,
            "private_pools": trace["pool"].max(),
        }
        shared_keys = found.keys() & expected.keys()
        assert shared_keys == found.keys() - {"live_blocks_at_end"}
        assert {k: found[k] for k in shared_keys} == {k: expected[k] for k in shared_keys}, name
        assert (change > 0).sum() == expected["segment_alloc"] + expected["segment_map"], name
        assert (change < 0).sum() == expected["segment_free"] + expected["segment_unmap"], name
        assert trace.stream.max() == len(expected["streams"]) - 1, name
        assert [(trace.size[event], free) for event, free in recording.failures.tolist()] == [
            (each["size"], each["device_free"]) for each in expected["oom_entries"]
        ], name
        assert recording.settings == ({"expandable_segments": True} if "expandable" in name else {})
        assert (recording.missing, trace.origin.repairs) == ("", {}), name


def test_profiles_give_their_figures(shared):
    for name, trace, expected in samples(shared, "torch-profiler"):
        found, recording = common_figures(trace), trace.origin.recording
        found["peak_total_allocated"] = found["peak_live_requested_bytes"]
        found["peak_running_sum_bytes"] = found["peak_live_bytes_born_in_trace"]
        found["lowest_running_sum_bytes"] = -found["start_live_requested_bytes"]
        found["start_allocated_bytes"] = found["start_live_requested_bytes"]
        found["peak_total_reserved"] = recording.peak_reserved if recording else 0
        found["has_addresses"] = "address" in trace.columns
        found["sizes"] = "block" if recording else "requested"
        wanted = {key: value for key, value in expected.items() if value is not None}
        assert {key: found[key] for key in wanted} == wanted, name
        assert trace.origin.repairs == {}, name
        assert not any("jumps" in note for note in trace.origin.notes), name


@pytest.mark.parametrize(
    ("name", "releases"), [("attention-segment-churn", 28), ("offload-10-streams", 0)]
)
def test_the_program_releases_only_where_it_called_empty_cache(shared, name, releases):
    trace = read_trace(shared / f"traces/torch-snapshot/{name}.pickle.gz")
    assert (trace.op == RELEASE).sum() == releases


def test_of_three_gpus_the_one_that_failed_is_read(shared):
    origin = read_trace(shared / "traces/torch-snapshot/expandable-oom-3gpu.pickle.gz").origin
    assert (origin.device, origin.recording.capacity) == ("cuda:1", 84_202_749_952 + 95_682_560)


def test_paddles_profile_is_its_job_but_for_the_last_frees(shared):
    trace = read_trace(shared / "traces/paddle/mlp-cpu-profile.json.gz")
    with open(shared / "traces/paddle/mlp.csv") as file:
        rows = list(csv.DictReader(file))[:-26]
    number = np.unique(trace.id, return_inverse=True)[1]
    assert list(zip(trace.op, number, trace.size, strict=True)) == [
        (FREE if row["op"] == "free" else ALLOC, int(row["id"]), int(row["size"])) for row in rows
    ]
    assert common_figures(trace)["peak_live_requested_bytes"] == 211_144
