import numpy as np
import pytest

from jitalloc.errors import ArgumentError, BoundsError, OutOfMemory, StateError
from jitalloc.memory.arena import Arena
from jitalloc.planning import plan
from jitalloc.pools import CachePool, MemoryPool


@pytest.fixture(params=["memory", "cache"])
def pool(request, tmp_path):
    return MemoryPool() if request.param == "memory" else CachePool("pool", tmp_path)


def three(pool):
    """The first and the last never meet, and 300 bytes are live at most."""
    return [pool.request(100, 0, 2), pool.request(200, 1, 3), pool.request(100, 2, 4)]


def test_tokens_count_from_one(pool):
    assert three(pool) == [1, 2, 3]


@pytest.mark.parametrize(
    "arguments",
    [(0, 0, 1), (-1, 0, 1), (1, 2, 2), (1, 3, 2), (1, -1, 2), (1, 0.5, 2), (1, 0, 2, [2]),
     (1, 1, 3, [0, 1]), (1, 0, 2, 1), (1, 0, 2, "01"), (1, 0, 10**9, range(10**9))],
)  # fmt: skip
def test_a_bad_request_is_an_error_and_takes_no_token(pool, arguments):
    with pytest.raises(ArgumentError):
        pool.request(*arguments)
    assert pool.request(bytes=1, start=0, end=1, exec_order=[0]) == 1


def test_an_allocated_pool_refuses_requests_plans_and_a_second_allocation(pool):
    three(pool)
    pool.allocate()
    for call in (lambda: pool.request(1, 0, 1), pool.plan, pool.allocate):
        with pytest.raises(StateError, match="while the pool is allocated"):
            call()


def test_the_basic_planner_lays_requests_end_to_end(pool):
    three(pool)
    assert pool.plan("basic").offsets.tolist() == [0, 100, 300]
    assert (pool.size, pool.efficiency) == (400, 300 / 400)


def test_the_default_planner_shares_bytes(pool):
    three(pool)
    assert (pool.size, pool.efficiency) == (300, 1)


def test_a_long_lived_request_shares_no_bytes(pool):
    pool.request(100, 0, 1, long_lived=True)
    pool.request(100, 5, 6)
    assert pool.size == 200


def test_a_planner_of_the_users_is_validated(pool):
    three(pool)
    assert pool.plan(plan).size == 300
    assert pool.plan(lambda lower, upper, size: [0, 400, 0]).efficiency == 0.5
    with pytest.raises(StateError, match="overlap"):
        pool.plan(lambda lower, upper, size: [0, 50, 400])
    with pytest.raises(ArgumentError, match="3 whole offsets"):
        pool.plan(lambda lower, upper, size: [0])
    assert pool.size == 600


def test_live_requests_keep_their_own_bytes(pool):
    first, second, _ = three(pool)
    pool.allocate()
    assert pool.get(first).tolist() == [0] * 100
    pool.get(first)[:], pool.get(second)[:] = 1, 2
    assert (pool.get(first).tolist(), pool.get(second).tolist()) == ([1] * 100, [2] * 200)


def test_get_needs_memory_and_a_known_token(pool):
    three(pool)
    with pytest.raises(StateError, match="allocate"):
        pool.get(1)
    pool.allocate()
    for token in (0, 4):
        with pytest.raises(BoundsError, match="no request has token"):
            pool.get(token)


def test_deallocate_keeps_the_plan_and_clear_forgets_it(pool):
    three(pool)
    pool.plan("basic")
    pool.allocate()
    held = pool.get(2)
    held[:] = 9
    pool.deallocate()
    pool.allocate()
    assert pool.size == 400
    assert not pool.get(2).any()
    pool.clear()
    assert (pool.allocated, pool.size, pool.request(1, 0, 1)) == (False, 0, 1)
    assert held.tolist() == [9] * 200


def test_the_memory_comes_from_the_arena_and_goes_back():
    arena = Arena(capacity="1MiB")
    pool = MemoryPool(arena=arena, alignment=64)
    three(pool)
    pool.allocate()
    assert np.count_nonzero(arena.blocks()["requested"]) == 1
    assert [pool.get(token).ctypes.data % 64 for token in (1, 2, 3)] == [0, 0, 0]
    pool.deallocate()
    assert arena.stats().allocated == 0
    pool.request("2MiB", 0, 1)
    with pytest.raises(OutOfMemory):
        pool.allocate()
    assert not pool.allocated


@pytest.mark.parametrize("kind", [int, float, str, np.int32])
def test_steps_and_tokens_may_be_any_form_of_a_whole_number(pool, kind):
    token = pool.request(100, kind(0), kind(3), [kind(2)])
    pool.allocate()
    assert len(pool.get(kind(token))) == 100
    with pytest.raises(ArgumentError, match="a token must be a whole number"):
        pool.get(1.5)
