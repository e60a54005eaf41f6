import pytest

from jitalloc.formats import read_trace
from tests.formats.snapshot.writer import (
    ALLOC,
    BASE,
    FREE,
    RELEASE,
    MiB,
    entry,
    frames,
    frees,
    oom,
    segment,
    snapshot,
)


def release_then_grow(given, got, release_frames=(), alloc_frames=(), peak=0, **settings):
    """A cached segment is given back and a new one got. An earlier one may set a higher peak."""
    earlier = [entry("segment_free", 900 * MiB, peak * MiB), entry("snapshot", 0, 0)]
    entries = [
        *(earlier if peak else []),
        entry("segment_free", 0, given * MiB, frames=frames(*release_frames)),
        entry("segment_alloc", 500 * MiB, got * MiB),
        entry("alloc", 500 * MiB, got * MiB, frames=frames(*alloc_frames)),
    ]
    final = segment(500 * MiB, got * MiB, [(500 * MiB, got * MiB, got * MiB)])
    trace = read_trace(snapshot([final], entries, **settings))
    event = trace.origin.recording.system_calls["event"][-2]
    assert trace.op.tolist().count(RELEASE) == bool(peak) + int(trace.op[event] == RELEASE)
    return {RELEASE: "program", ALLOC: "allocator"}[trace.op[event]]


def test_a_release_that_no_new_segment_follows_is_the_programs():
    entries = [
        entry("segment_free", 20 * MiB, 20 * MiB),
        entry("segment_free", 40 * MiB, 2 * MiB),
        entry("alloc", 0, 8),
    ]
    trace = read_trace(snapshot([segment(0, 2 * MiB, [(0, 512, 8)])], entries))
    assert trace.op.tolist() == [RELEASE, ALLOC]
    assert trace.origin.recording.system_calls.tolist() == [
        (0, BASE + 20 * MiB, -20 * MiB),
        (0, BASE + 40 * MiB, -2 * MiB),
    ]


@pytest.mark.parametrize(("peak", "who"), [(0, "allocator"), (28, "allocator"), (30, "program")])
def test_the_allocator_releases_only_where_the_system_may_have_refused(peak, who):
    assert release_then_grow(20, 30, peak=peak) == who


@pytest.mark.parametrize(
    ("at_release", "who"),
    [
        (["empty_cache", "step"], "program"),
        (["THCPModule_emptyCache(_object*, _object*)"], "program"),
        (["elsewhere"], "program"),
        (["forward"], "allocator"),
    ],
)
def test_frames_tell_who_released(at_release, who):
    assert release_then_grow(20, 30, at_release, ["forward"]) == who


def test_a_collection_needs_no_refusal():
    assert release_then_grow(20, 30, peak=100, garbage_collection_threshold=0.5) == "allocator"


def test_a_collection_never_drops_a_small_segment():
    assert release_then_grow(2, 30, peak=100, garbage_collection_threshold=0.5) == "program"


def test_oversize_blocks_given_back_within_an_allocation_are_the_allocators():
    stack, settings = ["forward"], {"max_split_size": 40 * MiB}
    assert release_then_grow(80, 30, stack, stack, peak=100, **settings) == "allocator"


def test_a_release_at_the_peak_is_the_programs_if_it_has_that_habit():
    entries = []
    for given, at in [(20, 0), (100, 200)]:
        entries += [
            entry("segment_free", 1000 * MiB + at * MiB, given * MiB),
            entry("segment_alloc", at * MiB, 30 * MiB),
            entry("alloc", at * MiB, 30 * MiB),
        ]
    grow = [entry("segment_alloc", 1200 * MiB, 100 * MiB), entry("alloc", 1200 * MiB, 100 * MiB)]
    entries[3:3] = grow + frees(1200 * MiB, 100 * MiB)
    final = [segment(at * MiB, 30 * MiB, [(at * MiB, 30 * MiB, 30 * MiB)]) for at in (0, 200)]
    trace = read_trace(snapshot(final, entries))
    assert trace.op.tolist() == [RELEASE, ALLOC, ALLOC, FREE, RELEASE, ALLOC]


def test_the_release_before_a_failure_belongs_to_the_failed_allocation():
    entries = [entry("segment_free", 20 * MiB, 20 * MiB), oom(50 * MiB, 30 * MiB)]
    trace = read_trace(snapshot([segment(0, 2 * MiB, [(0, 512, 8)])], entries))
    recording = trace.origin.recording
    assert trace.op.tolist() == [ALLOC, ALLOC]
    assert recording.system_calls["event"].tolist() == [1]
    assert recording.failures.tolist() == [(1, 30 * MiB)]
    assert recording.capacity == 32 * MiB


def test_empty_cache_just_before_a_failure_is_still_the_programs():
    entries = [entry("segment_free", 0, 20 * MiB, frames=frames("empty_cache")), oom(MiB, 0)]
    assert read_trace(snapshot([], entries)).op.tolist() == [RELEASE, ALLOC]


def test_a_private_pool_is_let_go_before_the_release_that_empties_it():
    entries = [
        entry("segment_free", 0, 20 * MiB, pool_id=(0, 0)),
        entry("segment_free", 20 * MiB, 20 * MiB, pool_id=(0, 7)),
    ]
    trace = read_trace(snapshot([], entries))
    assert (trace.op.tolist(), trace["pool"].tolist()) == ([RELEASE, RELEASE], [1, 0])
    assert trace.origin.recording.system_calls["event"].tolist() == [1, 1]
    assert trace.origin.recording.start_segments["pool"].tolist() == [0, 1]
