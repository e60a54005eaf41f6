import json
import pickle

import pytest

import jitalloc as ja
from jitalloc.formats import read_traces
from jitalloc.formats.snapshot import container
from tests.formats.common import DATA, named, plain
from tests.formats.profiles import memory, profile
from tests.formats.snapshot.writer import Job, MiB, segment

TWO_GPUS = {"segments": [segment(0, 2 * MiB, [(0, 512, n)], device=n) for n in (10, 2)]}


@pytest.fixture
def ranks(tmp_path):
    for rank in (10, 2, 0):
        (tmp_path / f"rank{rank}.pickle").write_bytes(pickle.dumps(Job(rank, 20).snapshot()))
    return tmp_path


def test_a_folder_is_read_in_the_order_of_ranks(ranks):
    traces = read_traces(ranks)
    assert list(traces) == ["rank0.pickle", "rank2.pickle", "rank10.pickle"]
    assert all(plain(traces[name]) == plain(ja.read_trace(ranks / name)) for name in traces)
    assert list(read_traces(ranks.glob("*0.pickle"))) == ["rank0.pickle", "rank10.pickle"]


def test_a_file_is_parsed_once_for_all_its_devices(monkeypatch):
    loads = []
    monkeypatch.setattr(container, "load_plain", lambda *_: loads.append(1) or TWO_GPUS)
    traces = read_traces(named(pickle.dumps(TWO_GPUS)))
    assert [(name, t.size.tolist()) for name, t in traces.items()] == [
        ("cuda:2", [2]),
        ("cuda:10", [10]),
    ]
    assert loads == [1]
    assert not any("also has" in note for note in traces["cuda:2"].origin.notes)
    assert list(read_traces(TWO_GPUS)) == ["cuda:2", "cuda:10"]
    assert list(read_traces(TWO_GPUS, device=10)) == ["cuda:10"]


@pytest.mark.parametrize("name", ["bfc.log", "paddle-stats.log", "small.csv", "bfc-dump.log"])
def test_each_device_is_what_read_trace_gives_for_it(name):
    for trace in read_traces(DATA / name).values():
        assert plain(trace) == plain(ja.read_trace(DATA / name, trace.origin.device or None))


def test_among_several_files_each_gpu_is_a_trace_and_the_host_gives_way(tmp_path):
    both = profile(memory(1, 512, 8, device=-1), memory(2, 1024, 16, device=3))
    (tmp_path / "a.json").write_text(json.dumps(both))
    (tmp_path / "b.pickle").write_bytes(pickle.dumps(TWO_GPUS))
    traces = read_traces(tmp_path)
    assert list(traces) == ["a.json", "b.pickle cuda:2", "b.pickle cuda:10"]
    assert "also has cpu" in traces["a.json"].origin.notes[0]
    assert list(read_traces(tmp_path / "a.json")) == ["cpu", "cuda:3"]


def test_files_of_one_name_keep_their_folders(tmp_path):
    paths = [tmp_path / node / "run.csv" for node in ("b", "a")]
    for path in paths:
        path.parent.mkdir()
        path.write_text("op,id,size\nalloc,1,8\n")
    assert [t.origin.source for t in read_traces(paths).values()] == ["a/run.csv", "b/run.csv"]


def test_other_files_in_a_folder_are_named_in_a_note(ranks):
    (ranks / "config.json").write_text('{"lr": 0.1}')
    (ranks / "losses.csv").write_text("id,size,loss\n1,2,3\n")
    (ranks / "model.pkl").write_bytes(pickle.dumps(range(3)))
    (ranks / ".hidden").write_text("x")
    (ranks / "logs").mkdir()
    note = "Not read, since they are not traces: config.json, logs, losses.csv, model.pkl."
    assert [trace.origin.notes[0] for trace in read_traces(ranks).values()] == [note] * 3
    with pytest.raises(ja.TraceError, match=r"config\.json: it is not a trace"):
        read_traces([ranks / "rank0.pickle", ranks / "config.json"])


@pytest.mark.parametrize(
    "data",
    [json.dumps({"text": "x" * 5 * MiB}).encode(), pickle.dumps([0.5]), pickle.dumps([{"n": 1}])],
    ids=["one long line", "a list of numbers", "a list of dictionaries"],
)
def test_a_jobs_other_data_is_not_taken_for_a_damaged_trace(ranks, data):
    (ranks / "other").write_bytes(data)
    notes = [trace.origin.notes[0] for trace in read_traces(ranks).values()]
    assert notes == ["Not read, since they are not traces: other."] * 3


@pytest.mark.parametrize(("name", "kept"), [("rank3.pickle", 0), ("last.pickle", 100)])
def test_a_rank_that_is_empty_or_cut_short_is_an_error(ranks, name, kept):
    (ranks / name).write_bytes((ranks / "rank0.pickle").read_bytes()[:kept])
    with pytest.raises(ja.TraceError, match=name):
        read_traces(ranks)


def test_nothing_to_read_is_an_error(tmp_path):
    with pytest.raises(ja.TraceError, match="the folder is empty"):
        read_traces(tmp_path)
    (tmp_path / "notes.txt").write_text("hello")
    with pytest.raises(ja.TraceError, match=r"no file in this folder is a trace \(notes"):
        read_traces(tmp_path)
    for nothing in ([], None, [3]):
        with pytest.raises(ja.ArgumentError):
            read_traces(nothing)
