import json
import re

import pytest

import jitalloc as ja
from jitalloc.cli import main
from jitalloc.policies.registry import MODELS
from tests.conftest import ROOT
from tests.events import trace_of
from tests.policies import faulty
from tests.processes import python

NOISE = " ".join(
    f"n{n}={2 * n + 2}" + (f" -n{n - 5}" if n % 3 == 2 and n > 5 else "") for n in range(60)
)
TRACE = trace_of(f"first=1000 {NOISE} bad=777 x=10 -x -bad {NOISE.replace('n', 'm')}")
BAD = TRACE.size.tolist().index(777)
AT_ALLOCATION = rf"policy faulty fault:\d+, event {BAD} \(an allocation of 777 bytes\): "
AT_FREE = rf"policy faulty fault:\d+, event {BAD + 3} \(a free\): "


@pytest.fixture(scope="module", autouse=True)
def registered():
    faulty.register()
    yield
    del MODELS["faulty"]


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ("pool", ja.BoundsError, AT_ALLOCATION + "there is no pool 9: .* from 0 to 0"),
        ("row", ja.BoundsError, AT_ALLOCATION + r"there is no block row 1000000\d\d: heap.bin"),
        ("array", IndexError, AT_ALLOCATION + "index .*is out of bounds"),
        ("twice", ja.StateError, AT_ALLOCATION + "corrupt heap: .*cannot own block"),
        ("unmarked", ja.StateError, AT_ALLOCATION + "corrupt heap: .*free but not in the index"),
        ("unindexed", ja.StateError, AT_ALLOCATION + "corrupt heap: .*free but not in the index"),
        ("resized", ja.StateError, AT_ALLOCATION + "corrupt heap: .*does not (start|end) where"),
        ("indexed twice", ja.StateError, AT_ALLOCATION + "corrupt heap: .*in its bin"),
        ("leak", ja.StateError, AT_FREE + "corrupt heap: .*in use but has no owner"),
    ],
)
def test_check_stops_at_the_event_that_does_the_harm(fault, error, message):
    with pytest.raises(error, match=message):
        ja.simulate(TRACE, faulty.with_fault(fault), check=True)


@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ("small", ja.StateError, AT_ALLOCATION + ".*smaller than the request"),
        ("result", ja.StateError, AT_ALLOCATION + ".*not a block's row"),
        ("raises", ValueError, AT_ALLOCATION + "not today"),
        ("double free", ja.StateError, AT_FREE + "double free"),
    ],
)
def test_any_error_of_a_run_names_the_policy_and_event(fault, error, message, check):
    with pytest.raises(error, match=message):
        ja.simulate(TRACE, faulty.with_fault(fault), check=check)


def test_an_allocator_refuses_too_small_a_block_as_well():
    with pytest.raises(ja.StateError, match="smaller than the request"):
        ja.Allocator(faulty.with_fault("small")).allocate(777)


def test_a_policys_state_can_be_read_afterwards():
    state = ja.simulate(trace_of("a=1 b=2 -a c=3"), "faulty").state
    assert (state["calls"].tolist(), state["quarters"].tolist()) == ([3, 0], [0.75])
    assert state["first"] == 1
    assert ja.simulate(trace_of("a=1")).state == {}


@pytest.mark.parametrize("policy", ["faulty", "sequential-fit fit:next"])
def test_a_sound_policy_gives_the_same_result_and_is_checked_whole_only_once(policy, monkeypatch):
    checks = []
    monkeypatch.setattr("jitalloc.replay.run.check", checks.append)
    trace = ja.workloads.steady(60_000, live=20_000, sizes=(8, 700)).load()
    assert ja.simulate(trace, policy, check=True).to_dict() == ja.simulate(trace, policy).to_dict()
    assert len(checks) == 1


def figures():
    """What a few lines of ordinary use give, in this process or in one that compiles nothing."""
    churn = ja.workloads.steady(600, live=150)
    results = [ja.simulate(churn, name, "400MiB") for name in MODELS if name != "faulty"]
    results += [ja.simulate(ROOT / "examples" / "distilgpt2-adam.json.gz", "tlsf")]
    results += [ja.simulate(TRACE, "faulty", check=True)]
    allocator = ja.Allocator("sequential-fit")
    allocator.free(allocator.allocate(5))
    found = [[r.peak_reserved, r.failure_count, r.system_calls] for r in results]
    return [*found, results[1].means, allocator.stats().free, ja.Arena().empty(3).shape[0]]


WITHOUT_JIT = """
import json, sys, traceback
from tests.policies.test_debugging import *
faulty.register()
print(json.dumps(figures()))
try:
    ja.simulate(TRACE, faulty.with_fault("raises"))
except ValueError as error:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    print(frame.f_code.co_name, frame.f_locals["size"], frame.f_locals["heap"].size[1])
"""


def test_with_the_jit_disabled_all_runs_as_plain_python_that_a_debugger_can_enter():
    done = python("-W", "error", "-c", WITHOUT_JIT, NUMBA_DISABLE_JIT=1)
    plain, frame = done.stdout.splitlines()
    assert (frame, done.stderr) == ("allocate 777 1000", "")
    assert json.loads(plain) == figures()


RECORDED = """
import jitalloc as ja, jitalloc.replay.run
checks, check = [], jitalloc.replay.run.check
jitalloc.replay.run.check = lambda heap: checks.append(check(heap))
churn = ja.workloads.steady(150, live=30)
for policy in ("glibc", "slab", "torch-caching expandable_segments:True"):
    ja.simulate(churn, policy, "60MiB", check=True, record=True)
print(ja.simulate("tests/data/traces/bfc-dump.log", check=True).start, len(checks))
"""


def test_own_lists_holes_and_a_recorded_start_raise_no_false_alarm():
    """Plain Python, since it would take minutes to compile each of these policies again."""
    assert python("-c", RECORDED, cwd=ROOT, NUMBA_DISABLE_JIT=1).stdout == "recorded 4\n"


def test_the_replay_command_checks_and_gives_the_means_on_request(tmp_path, capsys):
    TRACE.write(path := tmp_path / "run.csv")
    replay = ["replay", str(path), "--policy", "faulty", "--json"]
    assert main([*replay, "--check", "--means"]) == 0
    assert json.loads(capsys.readouterr().out)["means"] == ja.simulate(TRACE, "faulty").means
    assert main([*replay, "--check", "--set", f"fault={faulty.LEAK}"]) != 0
    assert re.search(AT_FREE, capsys.readouterr().err)
