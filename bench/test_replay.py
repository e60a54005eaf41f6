"""`simulate` as a whole beside each real allocator's bare loop, on the same events."""

import json
import os
import shutil
from functools import partial
from pathlib import Path

import pytest

import jitalloc as ja
from bench import real
from bench.instructions import count
from bench.recordings import RECORDINGS
from bench.timing import best_of
from tests.manual import example_policy
from tests.processes import python

EVENTS = 2_000_000
WORKLOADS = ("training", "steady", "ties", "crowded")
ROUNDS = 3


@pytest.fixture(scope="module", params=[*RECORDINGS, *WORKLOADS])
def workload(request, tmp_path_factory):
    """A recording is repeated in memory, where no repetition is skipped."""
    if request.param in RECORDINGS:
        step = ja.read_trace(request.getfixturevalue("shared") / RECORDINGS[request.param])
        trace = step.repeat(-(-EVENTS // len(step)))[:EVENTS].load()
        trace = ja.Trace(trace.op, trace.id, trace.size)
    else:
        trace = getattr(ja.workloads, request.param)(EVENTS).load()
    path = tmp_path_factory.mktemp("events") / f"{request.param}.csv"
    trace.write(path)
    return trace, path


@pytest.mark.parametrize("name", real.NAMES)
def test_a_model_against_its_real_allocator(benchmark, report, workload, name):
    if not real.is_installed(name):
        pytest.skip(real.MISSING)
    trace, path = workload
    ours, peer = [], []
    result = benchmark.pedantic(ja.simulate, (trace, name), rounds=3, warmup_rounds=1)
    for _ in range(ROUNDS):  # in turns, so that a slow spell of the machine falls on both
        peer.append(real.seconds_an_event(ja.policy(name), path) * 1e9)
        ours.append(best_of(lambda: ja.simulate(trace, name)) / EVENTS * 1e9)
    figures = {"policy": name, "workload": path.stem, "ours": min(ours), "peer": min(peer)}
    report(
        f"{name} on {path.stem}",
        value=min(peer) / min(ours),
        unit=f"times its speed: {min(ours):.0f} against {min(peer):.0f} ns an event",
    )
    if "JITALLOC_FIGURES" in os.environ:
        with Path(os.environ["JITALLOC_FIGURES"]).open("a") as file:
            print(json.dumps(figures), file=file)
    assert result.failure_count == 0


@pytest.mark.skipif(not shutil.which("valgrind"), reason="Valgrind is not installed")
@pytest.mark.parametrize("workload", ["training", "steady"])
def test_measure_the_instructions_of_an_event(report, workload):
    trace = getattr(ja.workloads, workload)(EVENTS // 2).load()
    policies = ("paddle-buddy", "paddle-auto-growth", "torch-caching")
    for policy, each in zip(policies, count([(trace, p, None) for p in policies]), strict=True):
        value = f"{each.instructions:.0f} instructions, {each.mispredictions:.1f} mispredictions"
        report(f"an event of {workload} under {policy}", value=value)


OWN_BEST_FIT = example_policy().replace("kit.largest(heap, 0)", "kit.best_fit(heap, 0, size)")


def test_a_users_policy_against_a_built_in_one(benchmark, report):
    exec(OWN_BEST_FIT, {"__name__": "__main__"})
    trace = ja.workloads.training(EVENTS).load()
    own = ja.policy("worst-fit", unit=4096, segment_size="500MiB")
    result = benchmark.pedantic(ja.simulate, (trace, own), rounds=7, warmup_rounds=1)
    peer = best_of(lambda: ja.simulate(trace, "paddle-buddy"), 7)
    report("a user's best fit", ours=benchmark.stats["min"], peer=peer, peer_name="paddle-buddy")
    assert (result.failure_count, result.peak_requested) == (0, trace.summary().peak)


def test_a_second_process_against_numba_alone(benchmark, report, tmp_path):
    (tmp_path / "floor.py").write_text(
        "import numba\n@numba.njit(cache=True)\ndef add(a):\n    return a + 1\nadd(1)\n"
    )
    ja.workloads.training(1000).write(tmp_path / "small.csv")
    replay = ("-m", "jitalloc", "replay", tmp_path / "small.csv")
    done = benchmark.pedantic(python, replay, rounds=7, warmup_rounds=1)
    peer = best_of(lambda: python(tmp_path / "floor.py"), 8)
    name = "import numba and one cached call"
    report(
        "a small replay in a new process", ours=benchmark.stats["min"], peer=peer, peer_name=name
    )
    assert "compiling" not in done.stderr


def test_cuda_async_beside_torch_caching(report):
    trace = ja.workloads.training(2_000_000).load()
    ours, peer = (best_of(partial(ja.simulate, trace, n)) for n in ("cuda-async", "torch-caching"))
    report("cuda-async on training", ours=ours, peer=peer, peer_name="torch-caching")
    assert ours < 2 * peer
