import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure

import jitalloc as ja
from jitalloc.cli import main
from jitalloc.swap import accesses
from jitalloc.traces.origin import FAILURE, USE, Recording
from tests.events import trace_of

ACTIONS = st.sampled_from(["alloc", "alloc", "free", "read", "write", "release"])
PROGRAMS = st.lists(st.tuples(ACTIONS, st.integers(0, 12)), min_size=8, max_size=50)


def recorded(program, with_uses):
    """A program's trace, and its (action, block, size) for each access."""
    events, uses, script, live = [], [], [], []
    for action, number in program:
        if action == "alloc":
            live.append((len(events), number))
            script.append(("write", *live[-1]))
            events.append(("alloc", *live[-1]))
        elif action == "free" and live:
            block, size = live.pop(number % len(live))
            script.append(("free", block, size))
            events.append(("free", block, 0))
        elif action == "release":
            events.append(("release", 0, 0))
        elif live and with_uses:
            block, size = live[number % len(live)]
            script.append((action, block, size))
            uses.append((len(events), block, action == "write"))
    trace = ja.Trace(*([event[at] for event in events] for at in range(3)))
    trace.origin = replace(trace.origin, uses=np.array(uses, USE))
    if not uses:  # a free then stands for a last read
        pairs = [[("read", *step[1:]), step] if step[0] == "free" else [step] for step in script]
        script = [step for pair in pairs for step in pair]
    return trace, script


def plain_traffic(script, budget, eviction):
    memory, on_disk, clean, read, written = {}, set(), set(), 0, 0  # least recently used first
    for now, (action, block, size) in enumerate(script):
        was_in_memory = memory.pop(block, None) is not None
        if action == "free":
            continue
        later = [other for action, other, _ in script[now:] if action != "free"]
        distance = {other: [*later, other].index(other) for other in memory}
        while sum(memory.values()) + size > budget:
            victim = max(memory, key=distance.get) if eviction == "furthest" else next(iter(memory))
            written += memory.pop(victim) * (victim not in clean)
            on_disk.add(victim)
            clean.add(victim)
        read += size * (block in on_disk and not was_in_memory)
        memory[block] = size
        if action == "write":
            clean.discard(block)
    return {"budget": budget, "bytes_read": read, "bytes_written": written}


@settings(max_examples=300)
@given(PROGRAMS, st.booleans(), st.sampled_from(["furthest", "lru"]))
def test_the_traffic_equals_plain_pythons(program, with_uses, eviction):
    trace, script = recorded(program, with_uses)
    budgets = [20, 12, 16, 30]
    expected = [plain_traffic(script, budget, eviction) for budget in budgets]
    assert ja.swap_traffic(trace, budgets, eviction=eviction).to_pylist() == expected


def test_the_traffic_does_not_depend_on_where_compiled_calls_end(monkeypatch):
    trace = ja.workloads.steady(2000, live=50).load()
    whole = ja.swap_traffic(trace)
    monkeypatch.setattr(accesses, "_CHUNK", 7)
    assert ja.swap_traffic(trace) == whole


def test_furthest_use_keeps_what_lru_evicts_and_the_time_follows_the_bandwidth():
    trace = trace_of("a=4 b=2 c=2 -a -c -b", 1)
    furthest, lru = (
        ja.swap_traffic(trace, 6, eviction=eviction, bandwidth="2B/s").to_pylist()
        for eviction in ("furthest", "lru")
    )
    assert furthest == [{"budget": 6, "bytes_read": 2, "bytes_written": 2, "seconds": 2}]
    assert lru == [{"budget": 6, "bytes_read": 6, "bytes_written": 6, "seconds": 6}]


def test_the_budgets_default_to_eighths_of_the_peak_that_hold_the_largest_block():
    table = ja.swap_traffic(trace_of("a=30 b=30 c=20 -a", 1))
    assert table["budget"].to_pylist() == [30, 40, 50, 60, 70, 80]
    assert table["bytes_written"][-1].as_py() == 0 < table["bytes_written"][-2].as_py()


def test_a_budget_below_the_largest_block_has_no_figures_and_a_note():
    table = ja.swap_traffic(trace_of("a=4 b=2", 1), [3, 4])
    assert table["bytes_written"].to_pylist() == [None, 4]
    assert b"below the largest block, 4 B" in table.schema.metadata[b"notes"]


def test_only_a_trace_without_uses_is_said_to_give_a_floor():
    for with_uses in (False, True):
        trace, _ = recorded([("alloc", 1), ("read", 0)], with_uses)
        assert (b"a floor" in ja.swap_traffic(trace).schema.metadata[b"notes"]) != with_uses


def test_an_allocation_that_failed_in_the_recording_moves_nothing():
    trace = trace_of("a=4 b=100", 1)
    recording = Recording("bfc", failures=np.array([(1, 0)], FAILURE))
    trace.origin = replace(trace.origin, recording=recording)
    assert ja.swap_traffic(trace, 4)["bytes_written"].to_pylist() == [0]


@pytest.mark.parametrize("use", [(0, 0), (2, 0), (2, 1), (3, 2), (1, -1)])
def test_a_use_of_no_live_block_is_refused(use):
    trace = trace_of("a=4 -a", 1)
    trace.origin = replace(trace.origin, uses=np.array([(*use, False)], USE))
    with pytest.raises(ja.TraceError, match=r"use 0: event .* has no live block"):
        ja.swap_traffic(trace)


@pytest.mark.parametrize(
    "options", [{"budgets": ["lots"]}, {"eviction": "mru"}, {"bandwidth": 0}, {"bandwidth": "fast"}]
)
def test_a_bad_argument_is_named_before_the_trace_is_read(options):
    with pytest.raises(ja.ArgumentError, match=next(iter(options)).removesuffix("s")):
        ja.swap_traffic("no such file", **options)


def test_a_path_and_a_stream_give_the_traffic_of_their_trace(tmp_path):
    trace, path = trace_of("a=4 b=2 c=2 -a -c -b", 1), tmp_path / "run.csv"
    trace.write(path)
    assert ja.swap_traffic(path) == ja.swap_traffic(ja.stream_trace(path)) == ja.swap_traffic(trace)


def test_the_curve_has_a_point_for_each_budget_that_works():
    ax = Figure().subplots()
    ja.swap_traffic(trace_of("a=4 b=2 c=2 -a -c -b", 1024), ["8KiB", "6KiB", 1], ax=ax)
    assert ax.lines[0].get_xydata().tolist() == [[6, 4], [8, 0]]
    assert ax.get_ylabel() == "read and written (at least, KiB)"


def test_the_command_gives_both_evictions_and_keeps_a_file_that_is_no_picture(tmp_path, capsys):
    path, picture = tmp_path / "run.csv", tmp_path / "curve.png"
    trace_of("a=4 b=2 c=2 -a -c -b", 1).write(path)
    command = ["swap-traffic", str(path), "--budget", "6", "--budget", "1", "-o", str(picture)]
    picture.write_text("notes")
    assert (main(command), picture.read_text()) == (2, "notes")
    assert main([*command, "--force"]) == 0
    assert "too small" in capsys.readouterr().out
    assert main([*command, "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert [printed[each]["bytes_read"] for each in ("furthest", "lru")] == [[2, None], [6, None]]
    assert picture.read_bytes()[1:4] == b"PNG"
