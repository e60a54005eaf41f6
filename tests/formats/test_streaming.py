"""Files that are read and written a chunk at a time."""

import os
import pickle

import pytest

import jitalloc as ja
from tests.formats.common import DATA, changes, churn, events, everything

ENDINGS = [".parquet", ".csv", ".csv.gz"]


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_streamed_file_can_be_pickled_and_read_again_in_chunks(tmp_path, monkeypatch, ending):
    trace = ja.workloads.steady(events=300_000).load()
    monkeypatch.chdir(tmp_path)
    trace.write(f"run{ending}")
    stream = ja.stream_trace(f"run{ending}")
    monkeypatch.chdir(DATA)
    stream = pickle.loads(pickle.dumps(stream))
    assert (len(stream), stream.repeatable, stream.origin.source) == (300_000, True, f"run{ending}")
    assert max(map(len, stream)) < 300_000
    assert events(stream.load()) == events(trace)


def test_an_error_in_a_streamed_csv_names_its_line(tmp_path):
    rows = ["", "op,id,size,stream", *churn(70_000), "free,3,0,0"]
    (tmp_path / "run.csv").write_text("\n".join(rows))
    with pytest.raises(ja.TraceError, match=f"line {len(rows)}: id 3 is freed, but is not alloc"):
        list(ja.stream_trace(tmp_path / "run.csv"))


def test_a_file_that_changes_under_a_stream_is_refused(tmp_path):
    everything().write(tmp_path / "run.csv")
    stream = ja.stream_trace(tmp_path / "run.csv")
    ja.Trace(["alloc"], [1], [1]).write(tmp_path / "run.csv")
    with pytest.raises(ja.TraceError, match="no longer has 5 events"):
        list(stream)


def test_other_formats_are_not_streamed():
    with pytest.raises(ja.TraceError, match="convert it first"):
        ja.stream_trace(DATA / "small.rep")


@pytest.mark.parametrize("ending", ENDINGS)
def test_columns_that_first_appear_in_later_chunks_are_written(tmp_path, ending):
    chunks = [
        {"op": ["alloc"], "id": [1], "size": [10]},
        {"op": ["alloc"], "id": [2], "size": [20], "pool": [4]},
        {"op": ["free"], "id": [1], "size": [0], "free_requested": [1]},
        {"op": ["free"], "id": [2], "size": [0]},
    ]
    ja.Stream(iter(chunks)).write(tmp_path / f"run{ending}")
    copy = ja.read_trace(tmp_path / f"run{ending}")
    assert changes(copy) == [10, 20, -10, -20]
    assert copy["pool"].tolist() == [0, 4, 0, 0]
    assert copy["free_requested"].tolist() == [-1, -1, 1, -1]


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path, ending):
    everything().write(path := tmp_path / f"run{ending}")
    old = path.read_bytes()
    with pytest.raises(ja.TraceError, match="allocated again"):
        ja.Stream([{"op": ["alloc"], "id": [1], "size": [10]}] * 2).write(path)
    assert [(file, file.read_bytes()) for file in tmp_path.iterdir()] == [(path, old)]


def test_writing_through_a_link_keeps_the_link_and_the_mode(tmp_path):
    (path := tmp_path / "run.csv").touch(0o600)
    (link := tmp_path / "link.csv").symlink_to(path)
    everything().write(link)
    assert (link.is_symlink(), path.stat().st_mode & 0o777, len(ja.read_trace(path))) == (
        True,
        0o600,
        5,
    )


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("run.xlsx", ja.ArgumentError),
        ("absent/run.csv", ja.FileError),
        ("folder.csv", ja.FileError),
    ],
)
def test_a_path_that_cannot_be_written_is_refused(tmp_path, name, error):
    (tmp_path / "folder.csv").mkdir()
    with pytest.raises(error, match="cannot write"):
        everything().write(tmp_path / name)
    assert os.listdir(tmp_path) == ["folder.csv"]


@pytest.mark.parametrize("chunks", [[], [{"op": ["alloc"], "id": [1], "size": [10]}]])
def test_a_stream_is_written_with_only_the_columns_that_it_has(tmp_path, chunks):
    ja.Stream(iter(chunks)).write(tmp_path / "run.csv")
    lines = (tmp_path / "run.csv").read_text().splitlines()
    assert lines == ["op,id,size,stream", *["alloc,1,10,0"] * len(chunks)]
    assert os.listdir(tmp_path) == ["run.csv"]
