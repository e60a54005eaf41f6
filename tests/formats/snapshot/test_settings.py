import pytest

from jitalloc.formats import read_trace
from tests.formats.snapshot.writer import MiB, entry, segment, snapshot


def divisions(*counts):
    padded = [*counts, *[counts[-1]] * (16 - len(counts))]
    return {"roundup_power2_divisions": {str(1 << slot): n for slot, n in enumerate(padded)}}


DEFAULTS = divisions(0) | {
    "PYTORCH_CUDA_ALLOC_CONF": "",
    "max_split_size": -1,
    "garbage_collection_threshold": 0.0,
    "expandable_segments": False,
    "pinned_num_register_threads": 1,
}


def conf(text):
    return {"PYTORCH_CUDA_ALLOC_CONF": text}


@pytest.mark.parametrize(
    ("recorded", "settings"),
    [
        ({}, {}),
        ({"max_split_size": 128 * MiB}, {"max_split_size_mb": 128}),
        ({"max_split_size": 2**64 - 1}, {}),
        ({"garbage_collection_threshold": 0.6}, {"garbage_collection_threshold": 0.6}),
        ({"expandable_segments": True}, {"expandable_segments": True}),
        (divisions(4), {"roundup_power2_divisions": 4}),
        (divisions(8, 8, 1, 0, 4), {"roundup_power2_divisions": "[1:8,2:8,4:1,8:0,>:4]"}),
        (
            conf("roundup_power2_divisions:[2:8,>:4], max_non_split_rounding_mb : 64"),
            {"max_non_split_rounding_mb": 64},
        ),
        (
            conf("max_non_split_rounding_mb:32,large_segment_size_mb:32,backend:native"),
            {"large_segment_size_mb": 32},
        ),
        (conf("per_process_memory_fraction:0.5"), {"per_process_memory_fraction": 0.5}),
        (conf("pinned_use_cuda_host_register:True"), {"pinned_use_cuda_host_register": "True"}),
        (conf("per_process_memory_fraction:1.0,large_segment_size_mb:20"), {}),
        (conf("throw_on_cudamalloc_oom:True"), {"throw_on_cudamalloc_oom": True}),
    ],
)
def test_only_settings_that_differ_from_the_defaults_are_kept(recorded, settings):
    assert read_trace(snapshot(**DEFAULTS | recorded)).origin.recording.settings == settings


def test_expandable_segments_are_seen_where_no_settings_were_recorded():
    trace = read_trace([segment(0, 20 * MiB, is_expandable=True)])
    assert trace.origin.recording.settings == {"expandable_segments": True}


def test_a_request_for_expandable_segments_that_the_platform_ignored_is_dropped():
    trace = read_trace(snapshot([segment(0, 20 * MiB)], expandable_segments=True))
    assert trace.origin.recording.settings == {}


def test_a_change_of_expandable_segments_during_the_run_is_said_to_be_missing():
    entries, final = [], []
    for at, action in [(0, "segment_alloc"), (20 * MiB, "segment_map")]:
        entries += [entry(action, at, 20 * MiB), entry("alloc", at, 20 * MiB)]
        final.append(segment(at, 20 * MiB, [(at, 20 * MiB, 20 * MiB)], is_expandable=bool(at)))
    missing = read_trace(snapshot(final, entries)).origin.recording.missing
    assert missing == "the moment at which expandable_segments was changed"
