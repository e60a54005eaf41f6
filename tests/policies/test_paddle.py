import pytest

import jitalloc as ja
from tests.events import MiB, placed, trace_of


def reserved(script, policy, capacity=None):
    result = ja.simulate(trace_of(script, MiB), policy, capacity, record=True)
    return [size / MiB for size in result.placements["reserved"]], result.failures


def test_the_defaults_are_those_of_paddle_on_a_cpu():
    assert placed(trace_of("a=1 b=4033"), "paddle-buddy") == [(0, 64, 4096), (0, 4160, 8192)]
    assert reserved("a=1", "paddle-buddy") == ([500], [])


def test_a_gpu_refills_first_by_the_initial_size_and_then_by_the_reallocation_size():
    policy = ja.policy("paddle-buddy", initial_gpu_memory_in_mb=100, reallocate_gpu_memory_in_mb=30)
    script = "a=90 b=20 c=200 -a -b release d=1"
    levels, _ = reserved(script, policy)
    huge = 200 + 256 / MiB
    assert levels == [100, 130, 130 + huge, 130 + huge, 130 + huge, huge, 100 + huge]


def test_a_gpu_refill_is_never_smaller_than_the_request():
    policy = ja.policy("paddle-buddy", initial_gpu_memory_in_mb=100, reallocate_gpu_memory_in_mb=30)
    assert placed(trace_of("a=90 b=50", MiB), policy)[1] == (1, 64, 50 * MiB + 256)


def test_by_fraction_each_refill_is_a_share_of_what_is_then_available():
    policy = ja.policy("paddle-buddy", FLAGS_fraction_of_gpu_memory_to_use=0.5)
    levels, _ = reserved("a=400 b=200", policy, 1000 * MiB)
    assert levels == pytest.approx([475, 475 + 525 * 0.95 * 0.5])


def test_a_refill_fails_when_less_than_its_size_is_available():
    policy = ja.policy(
        "paddle-buddy", initial_gpu_memory_in_mb=100, reallocate_gpu_memory_in_mb=100
    )
    assert reserved("a=90 b=90", policy, 204 * MiB) == ([100, 100], [1])
    assert reserved("a=90 b=90", policy, 206 * MiB) == ([100, 200], [])
    assert reserved("a=1", policy, 50 * MiB) == ([0], [0])


def test_sizing_by_fraction_needs_a_capacity():
    with pytest.raises(ja.ArgumentError, match="give a capacity"):
        ja.simulate(trace_of("a=1"), ja.policy("paddle-buddy", place="gpu"))


def test_auto_growth_serves_nothing_if_its_first_segments_are_refused():
    policy = ja.policy("paddle-auto-growth", small_pool_size_in_mb=1, large_pool_pre_alloc_in_mb=64)
    assert reserved("a=1", policy, 32 * MiB) == ([0], [0])


def test_auto_growth_prints_paddles_flags():
    policy = ja.policy("paddle-auto-growth", chunk_size="8MiB", FLAGS_free_idle_chunk=True)
    assert set(policy.line.split()) == {
        "FLAGS_allocator_strategy=auto_growth",
        "FLAGS_free_idle_chunk=true",
        "FLAGS_auto_growth_chunk_size_in_mb=8",
    }
