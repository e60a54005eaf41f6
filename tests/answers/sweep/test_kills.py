"""Finished rows reach the disk whatever else a sweep is doing, and a `run` tells traces apart."""

import signal
import sys
import threading
import time

import pyarrow.parquet
import pytest

import jitalloc as ja
from jitalloc.answers.sweep import jobs, table
from tests.conftest import absent
from tests.events import trace_of
from tests.processes import python

pytestmark = pytest.mark.usefixtures("no_batches")

PAIR = {"op": ["alloc", "free"], "id": [0, 0], "size": [1, 0]}


def rows_in(path):
    return pyarrow.parquet.read_table(path).num_rows


def comes_true(condition):
    for _ in range(3000):
        if condition():
            return True
        time.sleep(0.01)
    return False


def test_rows_are_saved_while_a_policy_compiles(tmp_path, monkeypatch):
    path, seen, compile = tmp_path / "runs.parquet", [], jobs.Job.compile

    def slowly(job):
        if job.policy.name == "tlsf" and not seen:
            seen.append(comes_true(lambda: rows_in(path) == 3))
        compile(job)

    monkeypatch.setattr(jobs.Job, "compile", slowly)
    ja.sweep(trace_of("a=1"), ["bfc", "tlsf"], [1, 2, 3], output=path)
    assert seen == [True]


@pytest.fixture(params=["threads", "dask"])
def executor(request):
    if request.param == "threads":
        yield None
        return
    try:
        from dask.distributed import Client
    except ImportError:
        absent("Dask is not installed")
    options = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": None}
    with Client(processes=False, host="127.0.0.1", protocol="tcp://", **options) as client:
        yield client


def test_rows_are_saved_during_a_long_run_of_the_same_batch(executor, tmp_path, monkeypatch):
    path, seen, run = tmp_path / "runs.parquet", [], jobs.run_job

    def slowly(shared, job):
        if job.capacity == 3:
            seen.append(comes_true(lambda: rows_in(path) >= 3))
        return run(shared, job)

    monkeypatch.setattr(jobs, "run_job", slowly)
    ja.sweep(trace_of("a=1"), "bfc", range(40), executor=executor, workers=1, output=path)
    assert (seen, rows_in(path)) == ([True], 40)
    assert [each.name for each in tmp_path.iterdir()] == [path.name]


KILLED = """
import os, signal, time, pyarrow.parquet, jitalloc as ja
from jitalloc.answers.sweep import jobs
jobs.Job.is_plain = False
def run(shared, job, run=jobs.run_job):
    for _ in range(3000 * (job.capacity == 3)):
        if pyarrow.parquet.read_table("runs.parquet").num_rows == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.01)
    return run(shared, job)
jobs.run_job = run
ja.sweep(ja.Trace(["alloc"], [0], [1]), "bfc", range(5), workers=1, output="runs.parquet")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")
def test_a_sweep_that_was_killed_resumes_after_its_finished_rows(tmp_path, monkeypatch):
    python("-c", KILLED, cwd=tmp_path, status=-signal.SIGKILL)
    ran, run, trace = [], jobs.run_job, ja.Trace(["alloc"], [0], [1])
    expected = ja.sweep(trace, "bfc", range(5)).drop("seconds")
    monkeypatch.setattr(jobs, "run_job", lambda s, job: ran.append(job.capacity) or run(s, job))
    resumed = ja.sweep(trace, "bfc", range(5), output=tmp_path / "runs.parquet")
    assert sorted(ran) == [3, 4]
    assert resumed.drop("seconds").equals(expected)


def test_a_save_that_fails_stops_the_sweep(tmp_path, monkeypatch):
    failed, run = threading.Event(), jobs.run_job

    def write(path, rows):
        if rows:
            failed.set()
            raise ja.FileError("the disk is full")

    def run_after_the_failure(shared, job):
        assert job.capacity == 0 or failed.wait(30)
        return run(shared, job)

    monkeypatch.setattr(table, "write_rows", write)
    monkeypatch.setattr(jobs, "run_job", run_after_the_failure)
    with pytest.raises(ja.FileError, match="full"):
        ja.sweep(trace_of("a=1"), "bfc", range(100), output=tmp_path / "runs.csv")


def run_of(trace, **options):
    return ja.sweep(trace, "bfc", **options)["run"][0].as_py()


def test_a_run_follows_the_events_with_or_without_an_output(tmp_path):
    step, other = trace_of("a=1 -a"), trace_of("a=2 -a")
    traces = [
        *(step, other, step.repeat(10**9), step.repeat(10**9 + 1), other.repeat(10**9)),
        *(ja.workloads.steady(300_000, seed) for seed in (0, 1)),
        *(ja.workloads.training(5000, layers=layers) for layers in (1, 2)),
        ja.Stream([PAIR, PAIR | {"stream": [1, 1]}]),
        ja.Stream([PAIR | {"stream": [1, 1]}, PAIR]),
    ]
    runs = [run_of(trace) for trace in traces]
    assert len(set(runs)) == len(traces)
    assert [run_of(trace, output=tmp_path / "runs.csv") for trace in traces] == runs
