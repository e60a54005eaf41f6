import multiprocessing
import os
import pickle
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
from numba import njit

import jitalloc as ja
from jitalloc.answers.sweep import jobs, workers
from jitalloc.answers.sweep.workers import batches
from jitalloc.cli import main
from jitalloc.policies import BUILT_IN_NAMES
from jitalloc.policies.registry import MODELS
from tests.conftest import ROOT, absent
from tests.events import trace_of
from tests.manual import example_policy
from tests.processes import python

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


def test_compare_takes_every_policy_when_asked():
    assert ja.compare(TRACE, "all")["policy"].to_pylist() == list(MODELS)


def test_the_default_policies_are_the_first_releases_the_traces_own_and_the_users(monkeypatch):
    monkeypatch.setattr(jobs, "run_job", lambda trace, job: {})
    monkeypatch.setattr(jobs.Job, "compile", lambda job: None)
    for name in set(MODELS) - set(BUILT_IN_NAMES):
        monkeypatch.delitem(MODELS, name)
    monkeypatch.setitem(MODELS, "worst-fit", None)
    exec(example_policy(), {"__name__": "__main__"})
    rows = ja.sweep({"any": TRACE, "malloc": ROOT / "tests/data/traces/calls.mtrace"}).to_pylist()
    usual = {"paddle-buddy", "paddle-auto-growth", "torch-caching", "bfc", "tlsf", "binary-buddy"}
    usual.add("worst-fit")
    assert {row["policy"] for row in rows if row["trace"] == "any"} == usual
    assert {row["policy"] for row in rows if row["trace"] == "malloc"} == usual | {"glibc"}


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
    table = ja.sweep(*arguments, measure="means", executor=executor)
    assert table["error"].null_count == table["seconds"].is_valid().to_pylist().count(True) == 8
    assert table.drop("seconds").equals(ja.sweep(*arguments, measure="means").drop("seconds"))


@pytest.mark.parametrize("executor", ["processes", "dask"], indirect=True)
def test_a_lost_worker_loses_only_the_run_that_killed_it(executor):
    traces = {"deadly": chunks_that(lambda: os._exit(1)), "steady": TRACE, "small": trace_of("a=1")}
    table = ja.sweep(traces, "bfc", executor=executor)
    assert [error is None for error in table["error"].to_pylist()] == [False, True, True]


@pytest.mark.parametrize("executor", ["processes", "dask"], indirect=True)
def test_a_trace_is_sent_once_and_short_runs_go_in_batches(executor, monkeypatch):
    trace, sent = trace_of("a=1"), []
    monkeypatch.setattr(ja.Trace, "__getstate__", lambda self: sent.append(1) or vars(self), False)
    assert ja.sweep(trace, "bfc", range(1024, 1034), executor=executor)["error"].null_count == 10
    assert sent == [1]

    submit, tasks = executor.submit, []
    monkeypatch.setattr(executor, "submit", lambda *a, **k: tasks.append(1) or submit(*a, **k))
    monkeypatch.setattr(workers, "cores", lambda: 2)
    arguments = ja.workloads.steady(200, live=10), POLICIES
    table = ja.sweep(*arguments, seeds=40, executor=executor)
    assert len(tasks) == 8
    assert table.drop("seconds").equals(ja.sweep(*arguments, seeds=40).drop("seconds"))


RECEIVES_WHILE_COMPILING = """
import pickle, threading
from numba.core.compiler_lock import global_compiler_lock
with open("sent", "rb") as sent:
    pickle.load(sent)
    receiver = threading.Thread(target=pickle.load, args=[sent], daemon=True)
    with global_compiler_lock:
        receiver.start()
        receiver.join(20)
        print("blocked" if receiver.is_alive() else "received")
"""


def test_a_dask_worker_receives_a_users_function_while_it_compiles_another(tmp_path):
    sent = [workers._Opaque(trace_of("a=1")), workers._Opaque(njit(lambda: 1))]
    (tmp_path / "sent").write_bytes(b"".join(map(pickle.dumps, sent)))
    assert python("-c", RECEIVES_WHILE_COMPILING, cwd=tmp_path).stdout == "received\n"


def test_a_batch_has_whole_traces_or_part_of_one_and_a_long_run_is_alone():
    traces = [ja.workloads.steady(n) for n in (10, 10, 10**8, 4 * 10**6, 10)] + [chunks_that(int)]
    work = [jobs.Job(trace, None, None) for trace in range(6) for _ in range(3)]
    found = list(batches(traces, work, workers=1))
    assert [number for batch in found for number in batch] == list(range(18))
    held = [tuple(sorted({job.trace for job in batch.values()})) for batch in found]
    assert list(zip(held, map(len, found), strict=True)) == [
        *[((0, 1), 6)],
        *[((2,), 1)] * 3,
        *[((3,), 2), ((3,), 1), ((4,), 3)],
        *[((5,), 1)] * 3,
    ]


def test_a_row_does_not_depend_on_the_other_capacities():
    trace = ja.read_trace(ROOT / "tests/data/traces/bfc-dump.log")
    alone = {limit: ja.sweep(trace, "bfc", [limit]).to_pylist()[0] for limit in (None, "1GiB")}
    assert "total_memory" in alone[None]["settings"]
    for row, limit in zip(ja.sweep(trace, "bfc", list(alone)).to_pylist(), alone, strict=True):
        expected = ja.simulate(trace, "bfc", limit, start="fresh")
        assert (row["peak_reserved"], row["failure_count"]) == (
            expected.peak_reserved,
            expected.failure_count,
        )
        assert all(row[name] == cell for name, cell in alone[limit].items() if name != "seconds")


def test_each_workload_takes_each_seed_and_other_traces_run_once():
    table = ja.sweep({"steady": TRACE, "tiny": trace_of("a=5")}, "bfc", seeds=[7, 3])
    assert table["seed"].to_pylist() == [7, 3, None]
    expected = [ja.simulate(ja.workloads.steady(5000, seed, live=100), "bfc") for seed in (7, 3)]
    assert table["peak_requested"].to_pylist() == [each.peak_requested for each in expected] + [5]
    assert ja.sweep(TRACE, "bfc", seeds=3)["seed"].to_pylist() == [0, 1, 2]
    assert "seed" not in ja.sweep(TRACE, "bfc").column_names


@pytest.mark.parametrize("seeds", [0, [], [-1], [1.5], "many", range(10**12), 10**12])
def test_bad_seeds_are_refused(seeds):
    with pytest.raises(ja.ArgumentError, match="seed"):
        ja.sweep(TRACE, "bfc", seeds=seeds)


def test_seeds_without_a_workload_are_refused():
    with pytest.raises(ja.ArgumentError, match="only a workload takes seeds"):
        ja.sweep(trace_of("a=5"), "bfc", seeds=3)


def test_each_setting_that_is_named_has_a_column_with_the_value_in_force():
    policies = ["bfc garbage_collection:True", "paddle-buddy"]
    settings = {"allow_growth": [True, False], "FLAGS_max_chunk_size": ["64MiB"]}
    table = ja.sweep(TRACE, policies, settings=settings)
    assert table.select(table.column_names[-3:]).to_pydict() == {
        "allow_growth": [True, False, None],
        "max_chunk_size": [None, None, 2**26],
        "garbage_collection": [True, True, None],
    }


def test_a_runs_time_leaves_out_the_generation_of_its_workload(monkeypatch):
    def sizes(rng, count):
        clock[0] += 100
        return rng.integers(1, 99, count)

    def replay(*arguments, replay=jobs.replay, **options):
        clock[0] += 3
        return replay(*arguments, **options)

    clock = [0]
    monkeypatch.setattr(jobs.time, "thread_time", lambda: clock[0])
    monkeypatch.setattr(jobs, "replay", replay)
    table = ja.sweep(ja.workloads.synthetic(99, size=sizes, lifetime=9), "bfc")
    assert table["seconds"].to_pylist() == [3]


@pytest.mark.parametrize(("most_held", "passes"), [(99, 1), (98, 4 + 1)])  # and the digest
def test_a_workload_is_generated_once_unless_it_is_too_long(most_held, passes, monkeypatch):
    def counted(rng, count):
        draws.append(count)
        return rng.integers(1, 99, count)

    draws = []
    workload = ja.workloads.synthetic(99, size=counted, lifetime=9)
    draws.clear()
    workload.load()
    one_pass = len(draws)
    draws.clear()
    monkeypatch.setattr(jobs, "MAX_HELD_EVENTS", most_held)
    ja.sweep(workload, POLICIES, [None, "1GiB"], seeds=3)
    assert len(draws) == 3 * passes * one_pass


def test_the_last_run_of_a_workload_lets_go_of_its_events():
    shared = jobs.SharedTrace(TRACE, runs=2)
    for held in (True, False):
        with shared.borrowed() as evidence:
            events = weakref.ref(evidence.trace)
        del evidence
        assert (events() is not None) == held


def test_a_folder_gives_rows_for_each_of_its_traces(tmp_path, capsys):
    for rank in (0, 1):
        trace_of(f"a={5 + rank}").write(tmp_path / f"rank{rank}.csv")
    assert ja.sweep(tmp_path, "bfc")["lower_bound"].to_pylist() == [5, 6]
    names = ja.sweep({"job": tmp_path}, "bfc")["trace"].to_pylist()
    assert names == ["job/rank0.csv", "job/rank1.csv"]
    assert main(["compare", str(tmp_path), "--policy", "bfc"]) == 0
    assert "rank1.csv has a peak of 6 B" in capsys.readouterr().out
