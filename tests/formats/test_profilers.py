import gzip
import io
import json
import re

import pytest

from jitalloc.errors import TraceError
from jitalloc.files.json_file import INVALID_JSON
from jitalloc.formats import read_trace
from jitalloc.formats.profiler import events, pairing
from jitalloc.formats.profiler.operators import MAX_DEPTH
from jitalloc.traces.origin import UNKNOWN, Frame
from tests.formats.common import DATA, changes, named
from tests.formats.profiles import memory, paddle_memory, profile, span
from tests.formats.snapshot.writer import ALLOC, FREE, contents, read_bytes


def read(*trace_events, device=None, **top):
    return read_trace(io.StringIO(json.dumps(profile(*trace_events, **top))), device)


def names(trace, event):
    return [frame.name for frame in trace.origin.stacks[trace["stack"][event]]]


def test_events_are_put_in_time_order_and_ties_keep_theirs():
    trace = read(memory(9, -20, 64), memory(1, 10, 64), memory(5, -10, 64), memory(5, 20, 64))
    assert (trace.op.tolist(), trace.size.tolist()) == ([ALLOC, FREE] * 2, [10, 0, 20, 0])
    assert trace["time"].tolist() == [1, 5, 5, 9]
    assert trace.origin.repairs == {}


def test_the_totals_order_events_of_one_instant_on_two_threads():
    trace = read(memory(1, 10, 64, 10), memory(5, 20, 64, 20), memory(5, -10, 64, 0, tid=2))
    assert (trace.op.tolist(), trace.origin.repairs) == ([ALLOC, FREE, ALLOC], {})
    assert trace.origin.notes == ()


def test_a_jump_in_the_totals_is_noted():
    assert "jumps at 1 " in read(memory(1, 10, 64, 10), memory(2, 10, 128, 99)).origin.notes[0]


def test_times_are_microseconds_from_the_base_time():
    trace = read(memory(7.6, 10, 64), baseTimeNanoseconds=1_790_857_026_000_000_000)
    assert trace["time"].tolist() == [1_790_857_026_000_008]


def test_memory_that_predates_a_gpu_trace_is_its_first_events():
    trace = read(memory(1, 512, 64, 10_752), memory(2, -2048, 4096, 8704))
    assert trace.op.tolist() == [ALLOC, ALLOC, ALLOC, FREE]
    assert trace.size.tolist() == [2048, 8192, 512, 0]
    assert trace.id[3] == trace.id[0]
    assert trace["address"].tolist() == [4096, UNKNOWN, 64, UNKNOWN]
    assert trace.origin.recording.start_blocks.tolist() == [2048, 8192]
    assert trace.origin.notes[0].startswith("8 KiB was allocated before")


def test_a_gpu_trace_has_a_recording_that_cannot_be_reproduced():
    cards = [{"id": 1, "totalGlobalMem": 5000}, {"id": 0, "totalGlobalMem": 9000}]
    both = memory(1, 512, 64, 512, 4096), memory(2, -512, 64, 0, 2048)
    recording = read(*both, deviceProperties=cards).origin.recording
    assert recording.allocator == "torch-caching"
    assert (recording.capacity, recording.peak_reserved) == (9000, 4096)
    assert "segments" in recording.missing


def test_a_cpu_trace_has_no_recording_and_says_what_an_estimate_leaves_out():
    trace = read(memory(1, 10, 64, 999, device=-1))
    assert (trace.origin.device, trace.origin.recording, len(trace)) == ("cpu", None, 1)
    assert "CUDA context" in trace.origin.notes[0]


def test_without_addresses_a_free_goes_to_the_latest_block_of_its_size():
    trace = read(*(memory(ts, change) for ts, change in enumerate([8, 8, 4, -8, -8, -16])))
    assert trace.size.tolist() == [16, 8, 8, 4, 0, 0, 0]
    assert trace.id[4:].tolist() == trace.id[[2, 1, 0]].tolist()
    assert "paired by size" in trace.origin.notes[0]


def test_what_cannot_be_paired_is_counted():
    trace = read(*(memory(ts, change, 64) for ts, change in enumerate([8, 8, -8, -8, 0])))
    assert trace.op.tolist() == [ALLOC, FREE, ALLOC, FREE]
    assert trace.origin.repairs == {pairing.OVERWRITTEN: 1, pairing.UNSEEN: 1, pairing.EMPTY: 1}


def test_a_gpu_comes_before_a_busier_cpu_and_a_failure_before_both():
    cpu = [memory(ts, 8, 64 * ts, device=-1) for ts in range(5)]
    gpus = [memory(1, 8, 64), memory(2, 8, 128), memory(1, 8, 64, device=1)]
    assert read(*cpu, *gpus).origin.device == "cuda:0"
    assert len(read(*cpu, *gpus, device="cpu")) == 5
    assert read(*cpu, *gpus, memory(1, 9, device=2, name="[OutOfMemory]")).origin.device == "cuda:2"
    with pytest.raises(TraceError, match="it has cpu, cuda:0, cuda:1"):
        read(*cpu, *gpus, device=3)


def test_a_failed_request_on_a_gpu_is_a_recorded_failure():
    trace = read(memory(1, 8, 64, 8), memory(2, 999, None, 8, name="[OutOfMemory]"))
    assert trace.size.tolist() == [8, 999]
    assert trace.origin.recording.failures.tolist() == [(1, UNKNOWN)]
    assert trace.origin.notes == ()


def test_a_failed_request_on_the_cpu_is_dropped_and_counted():
    trace = read(memory(2, 2**60, device=-1, name="[OutOfMemory]"))
    assert (len(trace), trace.origin.repairs) == (0, {events.FAILED: 1})


def test_an_allocation_is_named_after_the_events_around_it_on_its_thread():
    trace = read(
        span("aten::empty", 10, 5),
        span("aten::linear", 10, 20),
        span("ProfilerStep#3", 0, 100),
        span("model.py(12): forward", 5, 50),
        span("backward", 0, 100, tid=2),
        *(memory(ts, 8, 64 * ts) for ts in (12, 20, 60, 200)),
    )
    assert [names(trace, event) for event in range(4)] == [
        ["aten::empty", "aten::linear", "forward", "ProfilerStep"],
        ["aten::linear", "forward", "ProfilerStep"],
        ["ProfilerStep"],
        [],
    ]
    assert trace.origin.stacks[trace["stack"][1]][1] == Frame("model.py", 12, "forward")


def test_a_span_that_overlaps_another_ends_in_its_own_time():
    trace = read(span("early", 0, 10), span("late", 5, 20), memory(7, 8, 64), memory(15, 8, 128))
    assert [names(trace, 0), names(trace, 1)] == [["late", "early"], ["late"]]


def test_a_deep_stack_keeps_its_innermost_frames():
    trace = read(*(span(str(n), n, 2000 - 2 * n) for n in range(900)), memory(1000, 8, 64))
    assert names(trace, 0) == [str(899 - n) for n in range(MAX_DEPTH)]


SAMPLE = profile(span("aten::add", 0, 9), memory(1, 512, 64, 1024), memory(2, -512, 64, 512))


@pytest.mark.parametrize(
    "data",
    [
        json.dumps(SAMPLE["traceEvents"]).encode(),
        gzip.compress(json.dumps(SAMPLE).encode()),
        json.dumps(SAMPLE).encode("utf-8-sig"),
        json.dumps(SAMPLE, indent=2).replace("\n", "\r\n").encode("utf-16"),
        json.dumps({"distributedInfo": {"ranks": [0] * 50_000}} | SAMPLE).encode(),
    ],
    ids=range(5),
)
def test_other_ways_of_saving_read_the_same(data):
    assert contents(read_bytes(data)) == contents(read_bytes(json.dumps(SAMPLE).encode()))


def test_names_and_numbers_that_json_forbids_are_replaced_and_counted():
    data = json.dumps(SAMPLE).encode().replace(b'add"', b'a\xffd\x01", "GB/s": inf')
    trace = read_bytes(data)
    assert (names(trace, 1), trace.origin.repairs) == (["aten::a\ufffdd "], {INVALID_JSON: 3})


@pytest.mark.parametrize(
    ("event", "message"),
    [
        (span("aten::add", 0, 9), "no memory events: profile with profile_memory=True"),
        (memory(1, 2**51, 64), "traceEvents[1]: a size is not from 0 to 1 PiB"),
        (memory(1, "many", 64), "traceEvents[1]: its args are not valid"),
        (memory(1, 8, 64) | {"args": {}}, "`Bytes`"),
        (memory(None, 8, 64), "traceEvents[1]: a memory event needs a time"),
        (memory(1e300, 8, 64), "a memory event needs a time"),
        (7, "$.traceEvents[1]"),
    ],
)
def test_a_bad_event_is_refused_with_its_place(event, message):
    with pytest.raises(TraceError, match=re.escape(message)):
        read({}, event)


def test_a_truncated_profile_is_refused():
    with pytest.raises(TraceError, match="truncated"):
        read_bytes(json.dumps(SAMPLE).encode()[:-30])


def test_paddles_events_are_named_after_both_halves_of_their_thread():
    trace = read(
        span("Linear[1.5 ms]", 0, 9, tid="1(Python)"),
        span("matmul dygraph[80.250 us]", 1, 5, tid="1(C++)"),
        paddle_memory(3, -40, 64, 100),
        paddle_memory(2, 40, 64, 140),
        {},
    )
    assert (trace.origin.format, trace.origin.device) == ("paddle-profiler", "cpu")
    assert trace.size.tolist() == [100, 40, 0]
    assert names(trace, 1) == ["matmul dygraph", "Linear"]


def test_a_paddle_gpu_is_recorded_by_paddles_allocator_and_its_segments_are_no_events():
    trace = read(
        paddle_memory(1, 4096, 64, 0, "Place(gpu:1)") | {"cat": "ReservedAllocate"},
        paddle_memory(2, 256, 64, 256, "Place(gpu:1)"),
        *(paddle_memory(ts, 8, 64 * ts, 8 * ts, "Place(gpu_pinned)") for ts in (1, 2, 3)),
    )
    recording = trace.origin.recording
    assert (trace.origin.device, trace.size.tolist()) == ("cuda:1", [256])
    assert (recording.allocator, recording.peak_reserved) == ("paddle-auto-growth", 4096)


def test_a_paddle_address_may_need_all_64_bits():
    assert read(paddle_memory(1, 8, 2**63 + 64, 8))["address"].view("u8").tolist() == [2**63 + 64]


def test_a_paddle_address_that_is_no_number_is_refused():
    with pytest.raises(TraceError, match=r"traceEvents\[0\]: .*addr"):
        read(paddle_memory(1, 8, "here", 8))


@pytest.mark.parametrize(
    "name", ['say "hi"', 'f("a", "b")', "C:\\dir\\", "two\nlines", '{"a": "b"}']
)
def test_a_name_that_the_profiler_did_not_escape_is_read_as_it_was_given(name):
    text = (DATA.parent / "files" / "unescaped-quote.json").read_text().replace('say "hi"', name)
    trace = read_trace(named(text))
    assert changes(trace) == [4096, -4096]
    assert trace.origin.stacks[trace["stack"][0]][-1].name == name
    assert sum(trace.origin.repairs.values()) == 1
