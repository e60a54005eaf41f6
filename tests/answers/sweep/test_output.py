import csv
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pyarrow.csv
import pyarrow.parquet
import pytest
from numba import njit

import jitalloc as ja
from jitalloc import kit
from jitalloc.answers.sweep import jobs, workers
from jitalloc.cli import main
from jitalloc.policies import bfc
from jitalloc.policies.registry import MODELS
from tests.events import trace_of
from tests.processes import python

TRACE = ja.workloads.steady(5000, live=100)


@pytest.fixture(params=["runs.parquet", "runs.csv"])
def name(request):
    return request.param


def saved(path):
    return (pyarrow.csv.read_csv if path.suffix == ".csv" else pyarrow.parquet.read_table)(path)


def test_an_interrupted_sweep_resumes_from_its_file(name, tmp_path, monkeypatch, no_batches):
    ran, run = [], jobs.run_job

    def counted(trace, job):
        ran.append(job.capacity)
        if len(ran) == 3:
            raise KeyboardInterrupt
        return run(trace, job)

    arguments = {"=cmd|x": TRACE}, "bfc", [2**20, 2**28, 2**30]
    expected = ja.sweep(*arguments).drop(["run", "seconds"])
    monkeypatch.setattr(jobs, "run_job", counted)
    monkeypatch.setattr(workers.futures, "as_completed", iter)
    with pytest.raises(KeyboardInterrupt):
        ja.sweep(*arguments, output=tmp_path / name, workers=1)
    assert ja.sweep(*arguments, output=tmp_path / name).drop(["run", "seconds"]).equals(expected)
    assert ran == [2**20, 2**28, 2**30, 2**30]
    ja.sweep({"=cmd|x": ja.workloads.steady(5000, seed=1)}, "bfc", 2**20, output=tmp_path / name)
    assert len(ran) == 5  # another trace under the same name is not mistaken for it
    if name.endswith("csv"):
        rows = csv.DictReader((tmp_path / name).read_text().splitlines())
        assert [row["trace"] for row in rows] == ["'=cmd|x"] * 4


def test_a_file_that_is_not_a_sweeps_is_left_alone(tmp_path):
    (tmp_path / "notes.csv").write_text("a,b\n1,2\n")
    with pytest.raises(ja.ArgumentError, match="not the output of a sweep"):
        ja.sweep(TRACE, "bfc", output=tmp_path / "notes.csv")
    assert (tmp_path / "notes.csv").read_text() == "a,b\n1,2\n"


def test_overwrite_replaces_another_kind_of_file_but_keeps_a_sweeps_rows(name, tmp_path):
    path = tmp_path / f"caf\udce9-{name}"  # a name in Latin-1
    path.write_text("notes")
    for capacity in (1, 2):
        ja.sweep(trace_of("a=1"), "bfc", capacity, output=path, overwrite=True)
    assert saved(path.rename(tmp_path / name))["capacity"].to_pylist() == [1, 2]


def test_streams_that_begin_alike_keep_their_own_rows(tmp_path):
    def stream(size):
        return ja.Stream(
            [{"op": ["alloc"], "id": [id], "size": [n]} for id, n in enumerate([1, size])]
        )

    table = ja.sweep({"a": stream(5), "b": stream(7)}, "bfc", output=tmp_path / "runs.csv")
    assert table["lower_bound"].to_pylist() == [6, 8]


def test_a_resumed_sweep_returns_the_same_table_with_the_same_times(name, tmp_path):
    policies = ["bfc", "torch-caching roundup_power2_divisions:[256:1,>:4]", "torch-caching"]
    settings = {"allow_growth": [True, False], "garbage_collection_threshold": [None, 0.5]}
    options = {"settings": settings, "seeds": 2, "output": tmp_path / name}
    first = ja.sweep(TRACE, policies, [None, "8MiB"], **options)
    assert ja.sweep(TRACE, policies, [None, "8MiB"], **options).equals(first)
    assert saved(tmp_path / name).column_names == first.column_names
    assert len(saved(tmp_path / name)) == len(first) == 2 * (2 + 2 + 2) * 2


@njit
def whole_segment(heap, settings, size, lane):
    block = kit.get_segment(heap, 0, size + settings.extra + settings.hidden)
    return kit.take(heap, 0, block, heap.size[block])


def test_a_policy_that_is_registered_again_gets_new_rows(tmp_path, monkeypatch):
    monkeypatch.setitem(MODELS, "own", None)

    def row(extra, hidden, header=0):
        parts = {"settings": {"extra": extra}, "state": {"hidden": hidden}, "header": header}
        ja.register_policy("own", whole_segment, **parts)
        return ja.sweep(trace_of("a=100"), "own", output=tmp_path / "runs.csv").to_pylist()[0]

    rows = [row(1, 10), row(2, 10), row(2, 20), row(2, 20, header=8)]
    assert [each["peak_reserved"] for each in rows] == [111, 112, 122, 122]
    assert len({each["run"] for each in rows}) == 4
    assert row(1, 10) == rows[0]


def test_a_corrected_built_in_model_gets_new_rows(tmp_path, monkeypatch):
    def row():
        table = ja.sweep(trace_of("a=100"), "bfc", output=tmp_path / "runs.csv")
        return table.select(["peak_allocated", "peak_reserved", "run"]).to_pylist()[0]

    before, prepare = row(), bfc.Bfc.prepare
    with monkeypatch.context() as patch:
        patch.setattr(bfc.Bfc, "prepare", lambda *given: prepare(*given) | {"next": 2**23})
        assert (before["peak_reserved"], row()["peak_reserved"]) == (2**21, 2**23)
    with monkeypatch.context() as patch:
        patch.setattr(type(bfc.Bfc.loop()), "digest", "other kernels")
        assert row()["run"] != before["run"]
    assert row() == before


def test_traces_with_the_same_events_each_have_a_row_in_the_file(name, tmp_path):
    ja.sweep({"a": trace_of("a=1"), "b": trace_of("a=1")}, "bfc", output=tmp_path / name)
    assert saved(tmp_path / name)["trace"].to_pylist() == ["a", "b"]


def test_sweeps_into_one_file_at_once_lose_no_row(name, tmp_path):
    def sweep(first):
        for capacity in range(first, first + 5):
            ja.sweep(trace_of("a=1"), "bfc", capacity, output=tmp_path / name)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(sweep, range(1000, 1020, 5)))
    assert sorted(saved(tmp_path / name)["capacity"].to_pylist()) == list(range(1000, 1020))
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_rows_and_columns_that_a_user_has_added_are_kept(name, tmp_path):
    path = tmp_path / name
    first = ja.sweep(trace_of("a=1"), "bfc", [1, 2], output=path)
    noted = first.append_column("note", [["=good", "bad"]]).append_column("gain", [[-1.5, None]])
    (pyarrow.csv.write_csv if name.endswith("csv") else pyarrow.parquet.write_table)(noted, path)
    again = ja.sweep(trace_of("a=1"), "bfc", [2, 3], output=path)
    assert again.column_names == first.column_names
    after = saved(path)
    assert after["gain"].to_pylist() == [-1.5, None, None]
    assert [note.lstrip("'") for note in after["note"].to_pylist()[:2]] == ["=good", "bad"]


def test_an_output_that_cannot_be_written_is_refused_before_any_run(tmp_path, monkeypatch):
    ran = []
    monkeypatch.setattr(jobs, "run_job", lambda trace, job: ran.append(job))
    (tmp_path / "folder.csv").mkdir()
    for path in (tmp_path / "folder.csv", tmp_path / "missing" / "runs.csv"):
        with pytest.raises(ja.FileError, match="cannot write"):
            ja.sweep(TRACE, "bfc", output=path)
    assert ran == []


@pytest.mark.parametrize("option", [{"workers": 0}, {"executor": "threads"}])
def test_bad_workers_are_refused_before_the_output_is_replaced(option, tmp_path):
    (tmp_path / "notes.csv").write_text("notes")
    with pytest.raises(ja.ArgumentError, match=next(iter(option))):
        ja.sweep(TRACE, "bfc", output=tmp_path / "notes.csv", overwrite=True, **option)
    assert (tmp_path / "notes.csv").read_text() == "notes"


KILLED = """
import os, signal, pyarrow.parquet, jitalloc as ja
def write(table, file, write=pyarrow.parquet.write_table):
    write(table, file)
    if len(table) > 1:
        os.kill(os.getpid(), signal.SIGKILL)
pyarrow.parquet.write_table = write
ja.sweep(ja.Trace(["alloc"], [0], [1]), "bfc", [1, 2], workers=1, output="runs.parquet")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")
def test_a_kill_while_saving_leaves_the_file_whole_and_no_lock(tmp_path):
    python("-c", KILLED, cwd=tmp_path, status=-signal.SIGKILL)
    ja.sweep(ja.Trace(["alloc"], [0], [1]), "bfc", [1, 2], output=tmp_path / "runs.parquet")
    assert [path.name for path in tmp_path.glob("[!.]*")] == ["runs.parquet"]
    assert len(saved(tmp_path / "runs.parquet")) == 2


@njit
def count_sizes(heap, state, event):
    if event.is_alloc:
        state.by_parity[event.size % 2] += 1
        state.debt -= event.size


def test_measures_become_columns_that_survive_the_file(name, tmp_path, monkeypatch):
    def sweep(debt):
        observer = ja.Observer(count_sizes, {"by_parity": [0, 0], "debt": debt})
        measure = ["means", "free_blocks", "state", observer]
        trace = trace_of("a=100 b=301 c=500 -a")
        return ja.sweep(trace, ["own", "bfc"], measure=measure, output=tmp_path / name)

    monkeypatch.setitem(MODELS, "own", None)
    ja.register_policy("own", whole_segment, settings={"extra": 1}, state={"hidden": 10})
    ja.sweep(trace_of("a=100 b=301 c=500 -a"), ["own", "bfc"], output=tmp_path / name)
    first = sweep(0.0)
    assert first["mean_requested"].to_pylist() == [(100 + 401 + 901 + 801) / 4] * 2
    assert first["mean_used_blocks"].to_pylist() == [(1 + 2 + 3 + 2) / 4] * 2
    assert first["state_hidden"].to_pylist() == [10, None]
    assert first["observed_by_parity"].to_pylist() == [[2, 1]] * 2
    assert sweep(0.0).equals(first)
    assert sweep(1.0)["observed_debt"].to_pylist() == [-900.0] * 2
    assert (
        saved(tmp_path / name)["observed_debt"].to_pylist() == [None] * 2 + [-901] * 2 + [-900] * 2
    )


def test_the_command_shows_measures_and_forces_its_output(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    trace_of("a=1024 b=2048").write("trace.csv")
    (tmp_path / "runs.csv").write_text("notes")
    command = "compare trace.csv --policy bfc --measure means -o runs.csv"
    assert (main(command.split()), main([*command.split(), "--force"])) == (2, 0)
    assert "mean_requested" in capsys.readouterr().out
    assert saved(tmp_path / "runs.csv")["mean_requested"].to_pylist() == [2048]
