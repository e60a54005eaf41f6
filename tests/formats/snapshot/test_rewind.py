"""The state before the first entry."""

import pytest

from jitalloc.formats import read_trace
from jitalloc.traces.origin import Frame
from tests.formats.snapshot.writer import (
    BASE,
    Job,
    MiB,
    entry,
    frames,
    frees,
    segment,
    snapshot,
)


def start_of(data):
    """The offsets and sizes of the first segments, and the same of the first blocks."""
    trace = read_trace(data)
    recording = trace.origin.recording
    assert recording.missing == ""
    segments = {row[0] - BASE: row[1] for row in recording.start_segments.tolist()}
    offsets = (trace["address"][: len(recording.start_blocks)] - BASE).tolist()
    return segments, dict(zip(offsets, recording.start_blocks.tolist(), strict=True))


@pytest.mark.parametrize("seed", range(5))
def test_rewinding_finds_the_state_that_the_allocator_had(seed):
    job = Job(seed)
    for first, (segments, live) in list(job.states.items())[::5]:
        data = job.snapshot(first)
        found_segments, blocks = start_of(data)
        assert found_segments == segments
        assert list(blocks) == sorted(live)
        assert read_trace(data).size[: len(live)].tolist() == [live[at][1] for at in sorted(live)]
        for at, size in blocks.items():
            end = at + live[at][0]
            slack_can_hide = size > MiB and end not in live
            assert size == live[at][0] or (slack_can_hide and 0 < live[at][0] - size <= MiB)


def test_a_ring_may_be_cut_at_any_entry():
    job = Job(seed=7, calls=120)
    for first in range(len(job.entries)):
        trace = read_trace(job.snapshot(first))
        recording = trace.origin.recording
        assert (recording.missing, trace.origin.repairs) == ("", {})
        reserved = recording.start_segments["size"].sum() + recording.system_calls["change"].sum()
        assert reserved == sum(job.segments.values())
        assert (trace.op == 0).sum() - (trace.op == 1).sum() == len(job.live)


def test_a_cut_after_segment_alloc_leaves_its_segment_empty_at_the_start():
    data = snapshot([segment(0, 2 * MiB, [(0, 512, 4)])], [entry("alloc", 0, 4)])
    assert start_of(data) == ({0: 2 * MiB}, {})


def test_a_surviving_block_has_its_size_from_the_final_state():
    data = snapshot([segment(0, 20 * MiB, [(0, 3 * MiB, 2 * MiB + 1)])], [])
    assert start_of(data)[1] == {0: 3 * MiB}


@pytest.mark.parametrize(("next_block", "size"), [(4 * MiB, 4 * MiB), (4 * MiB + 512, 3 * MiB)])
def test_a_freed_block_owns_a_gap_of_at_most_one_mebibyte(next_block, size):
    final = segment(0, 20 * MiB, [(next_block, 2 * MiB, 2 * MiB)])
    assert start_of(snapshot([final], frees(0, 3 * MiB - 100)))[1][0] == size


@pytest.mark.parametrize(("before_its_free", "size"), [(True, 3 * MiB + 4096), (False, 3 * MiB)])
def test_an_allocation_just_past_a_live_block_reveals_its_slack(before_its_free, size):
    at = 3 * MiB + 4096
    parts = [[entry("alloc", at, 2 * MiB)], frees(0, 3 * MiB)]
    first, second = parts if before_its_free else parts[::-1]
    data = snapshot([segment(0, 20 * MiB, [(at, 2 * MiB, 2 * MiB)])], first + second)
    assert start_of(data)[1] == {0: size}


@pytest.mark.parametrize(
    ("home", "request_size"),
    [(segment(0, 2 * MiB), MiB - 5), (segment(0, 20 * MiB, is_expandable=True), 19 * MiB - 5)],
)
def test_small_and_expandable_segments_leave_no_slack(home, request_size):
    assert start_of(snapshot([home], frees(0, request_size)))[1] == {0: request_size + 5}


def test_an_oversize_block_owns_its_whole_segment():
    data = snapshot([segment(0, 60 * MiB)], frees(0, 50 * MiB), max_split_size=40 * MiB)
    assert start_of(data)[1] == {0: 60 * MiB}


@pytest.mark.parametrize(("asked", "size"), [(2048, 2048), (2049, 2560), (4 * MiB + 1, 5 * MiB)])
def test_freed_blocks_are_rounded_by_the_recorded_divisions(asked, size):
    divisions = {str(1 << slot): 4 for slot in range(16)}
    home = segment(0, 20 * MiB, is_expandable=True)
    data = snapshot([home], frees(0, asked), roundup_power2_divisions=divisions)
    assert start_of(data)[1] == {0: size}


def test_maps_and_unmaps_are_undone_page_by_page():
    final = [
        segment(0, 20 * MiB, is_expandable=True),
        segment(60 * MiB, 40 * MiB, [(80 * MiB, 20 * MiB, 20 * MiB)], is_expandable=True),
    ]
    entries = [
        entry("segment_map", 80 * MiB, 20 * MiB),
        entry("alloc", 80 * MiB, 20 * MiB),
        entry("segment_unmap", 20 * MiB, 40 * MiB),
    ]
    assert start_of(snapshot(final, entries))[0] == {0: 80 * MiB}
    assert read_trace(snapshot(final, entries)).origin.recording.peak_reserved == 100 * MiB


@pytest.mark.parametrize(
    ("length", "block", "small"), [(4, 2 * MiB, True), (20, 512, True), (20, 2 * MiB, False)]
)
def test_a_wholly_unmapped_stretch_shows_its_pool_by_length_or_blocks(length, block, small):
    data = snapshot([], [*frees(0, block), entry("segment_unmap", 0, length * MiB)])
    assert read_trace(data).origin.recording.start_segments["small"].tolist() == [small]


def test_the_oldest_blocks_have_their_request_and_stack_in_history():
    history = [{"addr": BASE + 1024, "real_size": 7, "frames": frames("load")}]
    blocks = [
        {"size": 1024, "state": "inactive", "history": history},
        {"size": 512, "state": "active_allocated", "history": history},
        {"size": 2 * MiB - 1536, "state": "active_allocated"},
    ]
    trace = read_trace([segment(0, 2 * MiB, blocks=blocks)])
    assert trace.size.tolist() == [7, 2 * MiB - 1536]
    assert (trace["address"] - BASE).tolist() == [1024, 1536]
    assert trace.origin.stacks[trace["stack"][0]] == (Frame("train.py", 4, "load"),)


@pytest.mark.parametrize(("at_free", "expected"), [("new", ["old"]), ("elsewhere", [])])
def test_an_older_block_takes_its_frees_stack_only_if_frees_repeat_allocations(at_free, expected):
    entries = [
        *frees(0, 8, frames=frames("old")),
        entry("alloc", 0, 8, frames=frames("new")),
        *frees(0, 8, frames=frames(at_free)),
    ]
    trace = read_trace(snapshot([segment(0, 2 * MiB)], entries))
    assert [frame.name for frame in trace.origin.stacks[trace["stack"][0]]] == expected
