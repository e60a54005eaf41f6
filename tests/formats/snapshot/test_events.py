import pickle

import pytest

from jitalloc.engine.ops import OP_RELEASE
from jitalloc.errors import ArgumentError, TraceError
from jitalloc.formats import read_trace
from jitalloc.formats.snapshot import lifetimes
from jitalloc.traces.origin import UNKNOWN, Frame
from tests.formats.snapshot.writer import (
    ALLOC,
    BASE,
    FREE,
    Job,
    MiB,
    contents,
    entry,
    frames,
    frees,
    oom,
    read_bytes,
    segment,
    snapshot,
)
from tests.traces.pytorch import import_torch

EMPTY = segment(0, 2 * MiB)


def test_each_entry_becomes_its_event():
    job = Job(seed=3)
    trace = read_trace(job.snapshot())
    wanted = [each for each in job.entries if each["action"] in ("alloc", "free_completed")]
    events = [event for event in range(len(trace)) if trace.op[event] in (ALLOC, FREE)]
    address_of = {}
    for event, each in zip(events, wanted, strict=True):
        assert trace["time"][event] == each["time_us"]
        if each["action"] == "alloc":
            address_of[trace.id[event]] = trace["address"][event]
            assert trace.size[event] == each["size"]
            stack = trace.origin.stacks[trace["stack"][event]]
            assert stack == tuple(Frame(**frame) for frame in each["frames"])
        assert address_of[trace.id[event]] == each["addr"]
    assert len(set(trace.origin.stacks)) == len(trace.origin.stacks)
    assert "free_requested" not in trace.columns


def test_a_new_segment_belongs_to_the_allocation_that_follows_it():
    trace = read_trace(Job(seed=3).snapshot())
    calls = trace.origin.recording.system_calls
    got = calls[calls["change"] > 0]
    assert len(got) > 5
    assert trace["address"][got["event"]].tolist() == got["address"].tolist()


def test_a_delayed_free_happens_when_it_completes_and_notes_when_it_was_requested():
    asked, completed = frees(0, 8)
    entries = [entry("alloc", 0, 8), asked, entry("alloc", 512, 8), completed, *frees(512, 8)]
    trace = read_trace(snapshot([EMPTY], entries))
    assert trace.op.tolist() == [ALLOC, ALLOC, FREE, FREE]
    assert trace["free_requested"].tolist() == [1, UNKNOWN, UNKNOWN, UNKNOWN]


@pytest.mark.parametrize("state", ["active_pending_free", "active_awaiting_free"])
def test_pending_blocks_stay_live(state):
    final = segment(0, 2 * MiB, [(at, 512, 8, {"state": state}) for at in (0, 1024)])
    entries = [entry("alloc", 1024, 8), frees(1024, 8)[0], frees(512, 8)[1]]
    trace = read_trace(snapshot([final], entries))
    assert trace.op.tolist() == [ALLOC, ALLOC, ALLOC, FREE]
    assert trace["free_requested"].tolist() == [2, 2, 3, UNKNOWN]


def test_a_failure_is_an_allocation_with_no_address_and_no_free():
    entries = [entry("alloc", 0, 8), oom(9 * MiB, MiB, frames=frames("big")), *frees(0, 8)]
    trace = read_trace(snapshot([EMPTY], entries))
    assert (trace.op.tolist(), trace.size.tolist()) == ([ALLOC, ALLOC, FREE], [8, 9 * MiB, 0])
    assert trace["address"].tolist() == [BASE, UNKNOWN, UNKNOWN]
    assert trace.origin.stacks[trace["stack"][1]][0].name == "big"
    assert trace.origin.recording.capacity == 3 * MiB


def test_streams_are_numbered_in_the_order_of_their_handles():
    handles = [2**63 + 5, 94_000_000_000_000, 77]
    final = [
        segment(2 * MiB * n, 2 * MiB, [(2 * MiB * n, 512, 8)], stream=handle)
        for n, handle in enumerate(handles)
    ]
    trace = read_bytes(pickle.dumps(snapshot(final)))
    assert trace.stream.tolist() == [3, 2, 1]
    assert trace.origin.recording.start_segments["stream"].tolist() == [3, 2, 1]


def test_addresses_above_two_to_the_63_keep_their_bits():
    high = 0xFF00_0000_0000_0000 - BASE
    trace = read_trace(snapshot([segment(high, 2 * MiB, [(high, 512, 8)])], frees(high + 512, 8)))
    assert (trace["address"][:2].view("u8") - 0xFF00_0000_0000_0000).tolist() == [0, 512]
    assert trace.origin.recording.missing == ""


def test_an_allocation_is_in_the_pool_of_the_segment_that_held_it_at_the_time():
    entries = [
        entry("alloc", 0, 8),
        *frees(0, 8),
        entry("segment_free", 0, 2 * MiB, frames=frames("empty_cache")),
        entry("segment_alloc", 0, 2 * MiB),
        entry("alloc", 0, 8),
    ]
    trace = read_trace(
        snapshot([segment(0, 2 * MiB, [(0, 512, 8)], segment_pool_id=(3, 0))], entries)
    )
    assert trace["pool"][trace.op == ALLOC].tolist() == [0, 1]


def test_a_release_has_the_stack_of_its_call():
    entries = [entry("segment_free", 0, 2 * MiB, frames=frames("empty_cache", "evaluate"))]
    trace = read_trace(snapshot([], entries))
    (number,) = trace["stack"][trace.op == OP_RELEASE]
    assert {frame.name for frame in trace.origin.stacks[number]} == {"empty_cache", "evaluate"}


@pytest.mark.parametrize("entries", [[], frees(0, 8)[1:]])
def test_a_snapshot_without_history_says_how_to_record_it(entries):
    trace = read_trace(snapshot([segment(0, 2 * MiB, [(512, 512, 5)])], entries))
    assert trace.size[trace["address"] == BASE + 512].tolist() == [5]
    assert "_record_memory_history" in trace.origin.notes[0]


def test_a_snapshot_of_nothing_is_an_empty_trace():
    assert len(read_bytes(pickle.dumps({"segments": [], "device_traces": [[], []]}))) == 0


def without(data, *actions):
    kept = [each for each in data["device_traces"][0] if each["action"] not in actions]
    return data | {"device_traces": [kept]}


def test_skipping_free_requested_loses_nothing():
    data = Job(seed=4).snapshot(first=90)
    assert contents(read_trace(without(data, "free_requested"))) == contents(read_trace(data))


def test_without_free_completed_the_requests_are_the_frees():
    data = Job(seed=4).snapshot()
    whole, trace = read_trace(data), read_trace(without(data, "free_completed"))
    assert contents(trace)[0] == contents(whole)[0]
    assert trace.origin.repairs == {lifetimes.UNCOMPLETED: (whole.op == FREE).sum()}


@pytest.mark.parametrize(
    "skipped",
    [
        ["alloc"],
        ["free_requested", "free_completed"],
        ["segment_alloc", "segment_free"],
    ],
)
def test_skipped_actions_are_said_to_be_missing(skipped):
    trace = read_trace(without(Job(seed=4, calls=600).snapshot(), *skipped))
    assert "skip_actions" in trace.origin.recording.missing


def test_what_a_pause_in_the_recording_leaves_unpaired_is_counted():
    entries = [
        entry("alloc", 0, 8),
        entry("alloc", 0, 16),
        *frees(0, 32),
        *frees(0, 8),
        entry("alloc", 512, 8),
        entry("defragment", 0, 0),
    ]
    trace = read_trace(snapshot([EMPTY], entries))
    assert trace.op.tolist() == [ALLOC, FREE, ALLOC, FREE, ALLOC]
    assert trace.origin.repairs == {
        lifetimes.OVERWRITTEN: 1,
        lifetimes.RESIZED: 1,
        lifetimes.UNSEEN: 1,
        lifetimes.VANISHED: 1,
        "skipped entries of an unknown kind": 1,
    }


def test_an_unknown_kind_of_entry_does_not_spoil_a_reproduction():
    trace = read_trace(snapshot([EMPTY], [{"action": "from_the_future"}, *frees(0, 8)]))
    assert (len(trace), trace.origin.recording.missing) == (2, "")


@pytest.mark.parametrize(
    ("data", "phrase"),
    [
        (snapshot([], [entry("segment_alloc", 0, MiB), entry("alloc", 0, 8)]), "of segments"),
        (snapshot([EMPTY], frees(4 * MiB, 8)), "blocks fit into its segments"),
        (snapshot([EMPTY], frees(0, 1024) + frees(512, 8)), "blocks fit into its segments"),
        (snapshot([EMPTY], [entry("segment_alloc", 0, 2 * MiB)]), "its last segment was for"),
        ({"device_traces": [[entry("alloc", 0, 8)]]}, "final state"),
    ],
)
def test_a_rewind_that_does_not_add_up_is_said_so(data, phrase):
    assert phrase in read_trace(data).origin.recording.missing


def test_the_layout_that_profile_plot_invents_is_not_taken_for_real():
    torch = import_torch()
    from torch.cuda._memory_viz import profile_plot

    with torch.profiler.profile(profile_memory=True, record_shapes=True, with_stack=True) as run:
        torch.ones(1000) + torch.ones(1000)
    trace = read_bytes(profile_plot(run).encode())
    assert trace.size.tolist().count(4000) >= 2
    assert trace.origin.device == "cpu"
    assert "profile_plot" in trace.origin.recording.missing
    assert trace.origin.recording.peak_reserved is None


def on_devices(*traces):
    segments = [EMPTY | {"device": device} for device, entries in enumerate(traces) if entries]
    return {"segments": segments, "device_traces": list(traces)}


def test_the_busiest_device_is_read_and_the_others_are_named():
    origin = read_trace(on_devices(frees(0, 8), [], frees(0, 8) + frees(512, 8))).origin
    assert origin.device == "cuda:2"
    assert "busiest" in origin.notes[0]
    assert "also has cuda:0" in origin.notes[0]


def test_a_device_that_ran_out_of_memory_comes_before_a_busier_one():
    origin = read_trace(on_devices(frees(0, 8) + frees(512, 8), [oom(MiB, 0)])).origin
    assert origin.device == "cuda:1"
    assert "ran out of memory" in origin.notes[0]


@pytest.mark.parametrize("device", [1, "1", "cuda:1", "CUDA:1"])
def test_a_device_is_named_by_index_or_text(device):
    origin = read_trace(on_devices(frees(0, 8) + frees(512, 8), frees(0, 8)), device).origin
    assert (origin.device, origin.notes) == ("cuda:1", ())


@pytest.mark.parametrize("device", [1, -1, "cpu", "tpu"])
def test_an_absent_device_gets_a_list_of_those_present(device):
    with pytest.raises(TraceError, match=r"no device .*; it has cuda:0, cuda:2$"):
        read_trace(on_devices(frees(0, 8), [], frees(0, 8)), device)


def test_a_device_of_the_wrong_type_is_refused():
    with pytest.raises(ArgumentError, match="device must be"):
        read_trace(on_devices(frees(0, 8)), 1.5)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"weights": [1.0]}, "not a PyTorch snapshot"),
        ({"segments": 3}, "segments is not a list"),
        ([EMPTY, 1], "segment 1: it is not a dictionary"),
        (snapshot([], [*frees(0, 8), entry("alloc", 0, -8)]), "entry 2: size is not from 0 to"),
        (snapshot([], [entry("alloc", 0, 2**51)]), "entry 0: size is not from 0 to 1 PiB"),
        (snapshot([], [entry("alloc", 0, "8")]), "size is not a whole number"),
        (snapshot([], [entry("alloc", 2**70, 8)]), "addr is not a whole number of 64 bits"),
        (snapshot([], [{"action": "alloc", "size": 8}]), "device 0, entry 0: addr is missing"),
        (snapshot([], [{"action": "alloc", "addr": 8}]), "entry 0: size is missing"),
        (snapshot([EMPTY, segment(MiB, 2 * MiB)]), "segment 0: it overlaps the next segment"),
        (snapshot([segment(0, MiB, [(0, 1024, 1), (512, 512, 1)])]), "block 0: it overlaps"),
        (snapshot([segment(0, MiB, [(0, 2 * MiB, 1)])]), "block 0: it lies outside its segment"),
        (snapshot([segment(0, MiB, [(0, 512, 1, {"state": "odd"})])]), "block 0: state is none"),
        (snapshot([EMPTY], max_split_size="big"), "no valid value for max_split_size"),
    ],
)
def test_a_bad_value_is_refused_with_its_place(data, message):
    with pytest.raises(TraceError, match=message):
        read_bytes(pickle.dumps(data))
