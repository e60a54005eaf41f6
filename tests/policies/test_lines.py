"""The line to paste works where it is offered."""

import shlex

import pytest

import jitalloc as ja
from bench import real
from tests.events import MiB, trace_of

CONF = "expandable_segments:True,max_split_size_mb:128"


@pytest.mark.parametrize(
    "line",
    [
        f"export 'PYTORCH_CUDA_ALLOC_CONF={CONF}'",
        f'export PYTORCH_ALLOC_CONF="{CONF}";',
        f'$env:PYTORCH_CUDA_ALLOC_CONF = "{CONF}"',
        f"$Env:PYTORCH_HIP_ALLOC_CONF='{CONF}'",
        f'set "PYTORCH_CUDA_ALLOC_CONF={CONF}"',
    ],
)
def test_a_settings_line_is_read_as_each_shell_writes_it(line):
    assert ja.policy(line) == ja.policy("torch-caching", CONF)


def test_settings_that_place_nothing_stay_in_the_line():
    policy = ja.policy("torch-caching", "pinned_use_cuda_host_register:True")
    tuning = ja.tune(trace_of("a=600 -a b=16 c=600", MiB), policy)
    assert policy == ja.policy("torch-caching")
    assert "max_split_size_mb:" in tuning.line
    assert "pinned_use_cuda_host_register:True" in tuning.line


def test_a_users_text_in_a_line_stays_text():
    line = ja.tune(trace_of("a=1"), ja.policy("torch-caching", pinned_x="$(true)"))[0].line
    assert line == "PYTORCH_CUDA_ALLOC_CONF='pinned_x:$(true)'"


def test_a_line_names_only_what_its_version_and_device_read():
    assert (
        "fraction"
        not in ja.policy("torch-caching version:2.9,per_process_memory_fraction:0.5").line
    )
    assert ja.policy("torch-caching", padding=32).line.startswith("PYTORCH_NPU_ALLOC_CONF=")
    assert "FLAGS" not in ja.policy("paddle-buddy", max_chunk_size="64MiB").line


@pytest.mark.parametrize("name", ["torch-caching", "paddle-auto-growth", "bfc"])
def test_the_real_allocator_given_the_line_runs_in_the_promised_capacity(name, tmp_path):
    if not real.is_installed(name):
        pytest.skip(real.MISSING)
    trace = ja.workloads.training(3000, layers=3, hidden=512).load()
    trace.write(tmp_path / "run.csv")
    tuning = ja.tune(trace, name)
    for candidate in {tuning[0], tuning[-1], *(each for _, each in tuning.alternatives)}:
        variables = dict(word.split("=", 1) for word in shlex.split(candidate.line))
        if name == "bfc":
            growth, collect = variables.values()
            settings = {"allow_growth": growth, "garbage_collection": collect}
            policy = ja.policy(name, total_memory=candidate.capacity, **settings)
        else:
            policy = ja.policy(name, candidate.line)
        if chunk := policy.settings.get("auto_growth_chunk_size_in_mb"):  # as Paddle passes it on
            policy = policy.replace(auto_growth_chunk_size_in_mb=None, chunk_size=chunk * MiB)
        rows = real.rows(policy, tmp_path / "run.csv", candidate.capacity)
        assert [row for row in rows if row["segment"] == "-1"] == []
