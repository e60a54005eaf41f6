import csv
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

import jitalloc as ja
from jitalloc.answers.sweep import workers
from jitalloc.policies.registry import MODELS
from tests.conftest import absent
from tests.events import trace_of
from tests.manual import example_policy

TRACE = ja.workloads.steady(5000, live=100)
POLICIES = ["paddle-buddy", "bfc"]


def chunks_that(act):
    def chunks():
        act()
        yield {"op": ["alloc"], "id": [1], "size": [1]}

    return ja.Stream(chunks)


def test_there_is_a_row_for_each_run_with_the_lower_bound_beside_it():
    traces = {"steady": TRACE, "tiny": trace_of("a=5 b=7")}
    settings = {"allow_growth": [True, False]}
    rows = ja.sweep(traces, POLICIES, [None, "64MiB"], settings=settings).to_pylist()
    assert len(rows) == 2 * (1 + 2) * 2
    for row in rows:
        trace = traces[row["trace"]]
        result = ja.simulate(trace, f"{row['policy']} {row['settings']}", row["capacity"])
        assert (row["peak_reserved"], row["failure_count"]) == (
            result.peak_reserved,
            result.failure_count,
        )
        assert row["first_failure"] == min(result.failures, default=None)
        assert (row["lower_bound"], row["error"]) == (ja.simulate(trace).peak_requested, None)


def test_compare_takes_every_policy_by_default():
    assert ja.compare(TRACE)["policy"].to_pylist() == list(MODELS)


def test_a_setting_that_no_policy_has_is_refused():
    with pytest.raises(ja.ArgumentError, match="did you mean 'allow_growth'"):
        ja.sweep(TRACE, POLICIES, settings={"alow_growth": [True]})


def test_one_failed_run_loses_no_other():
    table = ja.sweep([chunks_that(lambda: 1 / 0), TRACE], "bfc")
    assert table["error"].to_pylist() == ["ZeroDivisionError: division by zero", None]


@pytest.fixture(params=["threads", "processes", "dask"])
def executor(request):
    if request.param == "threads":
        made = ThreadPoolExecutor(2)
    elif request.param == "processes":
        made = ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))
    else:
        try:
            import dask.distributed
        except ImportError:
            absent("Dask is not installed")
        with dask.config.set({"distributed.scheduler.allowed-failures": 0}):
            made = dask.distributed.Client(
                n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
            )
    with made:
        yield made


def test_any_executor_gives_the_same_table_even_for_a_policy_from_a_notebook(executor, monkeypatch):
    monkeypatch.setitem(MODELS, "worst-fit", None)
    exec(example_policy(), {"__name__": "__main__"})
    made_here = ja.workloads.synthetic(999, size=lambda rng, n: rng.integers(1, 99, n), lifetime=9)
    arguments = [TRACE.load(), made_here], ["bfc", "worst-fit"], [None, "200MiB"]
    table = ja.sweep(*arguments, executor=executor)
    assert table["error"].null_count == 8
    assert table.equals(ja.sweep(*arguments))


@pytest.mark.parametrize("executor", ["processes", "dask"], indirect=True)
def test_a_lost_worker_loses_only_the_run_that_killed_it(executor):
    traces = {"deadly": chunks_that(lambda: os._exit(1)), "steady": TRACE, "small": trace_of("a=1")}
    table = ja.sweep(traces, "bfc", executor=executor)
    assert [error is None for error in table["error"].to_pylist()] == [False, True, True]


@pytest.mark.parametrize("executor", ["processes", "dask"], indirect=True)
def test_a_trace_is_sent_once(executor, monkeypatch):
    trace, sent = trace_of("a=1"), []
    monkeypatch.setattr(ja.Trace, "__getstate__", lambda self: sent.append(1) or vars(self), False)
    assert ja.sweep(trace, "bfc", range(1024, 1034), executor=executor)["error"].null_count == 10
    assert sent == [1]


@pytest.mark.parametrize("name", ["runs.parquet", "runs.csv"])
def test_an_interrupted_sweep_resumes_from_its_file(name, tmp_path, monkeypatch):
    ran, run = [], workers._run

    def counted(trace, job):
        ran.append(job.capacity)
        if len(ran) == 3:
            raise KeyboardInterrupt
        return run(trace, job)

    arguments = {"=cmd|x": TRACE}, "bfc", [2**20, 2**28, 2**30]
    expected = ja.sweep(*arguments).drop(["run"])
    monkeypatch.setattr(workers, "_run", counted)
    monkeypatch.setattr(workers.futures, "as_completed", iter)
    with pytest.raises(KeyboardInterrupt):
        ja.sweep(*arguments, output=tmp_path / name, workers=1)
    assert ja.sweep(*arguments, output=tmp_path / name).drop(["run"]).equals(expected)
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


def test_streams_that_begin_alike_keep_their_own_rows(tmp_path):
    def stream(size):
        return ja.Stream(
            [{"op": ["alloc"], "id": [id], "size": [n]} for id, n in enumerate([1, size])]
        )

    table = ja.sweep({"a": stream(5), "b": stream(7)}, "bfc", output=tmp_path / "runs.csv")
    assert table["lower_bound"].to_pylist() == [6, 8]
