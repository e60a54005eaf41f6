import gc
import mmap
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from jitalloc.errors import ArgumentError, OutOfMemory, StateError
from jitalloc.pools import CachePool, SwapStats
from jitalloc.pools.buffers import Buffers
from tests.pools.support import contents, fill, linux, open_files, ring


@pytest.fixture(params=[True, False], ids=["mapped", "copied"])
def memmap(request):
    """A mapped request is part of the file, so only a copied one shows a move that was left out."""
    return request.param


def resident(pool, count):
    return [token for token in range(1, count + 1) if pool.is_resident(token)]


def traffic(pool):
    assert pool.stats.bytes_written == pool.device.bytes_written
    return pool.device.bytes_read, pool.device.bytes_written


def test_validate_and_invalidate_do_nothing_the_second_time(tmp_path, memmap):
    pool = ring(tmp_path, 1, memmap=memmap)
    pool.get(1)[:] = 5
    for _ in range(2):
        pool.invalidate(1)
        assert (resident(pool, 1), traffic(pool)) == ([], (0, 1000))
    for _ in range(2):
        pool.validate(1)
        assert (resident(pool, 1), traffic(pool)) == ([1], (1000, 1000))
    assert contents(pool, 1) == [{5}]


def test_load_flush_except_and_flush(tmp_path):
    pool = CachePool("pool", tmp_path)
    for steps in ([0, 1], [1, 2], [0, 2]):
        pool.request(10, 0, 3, steps)
    pool.allocate()
    pool.load(0)
    assert resident(pool, 3) == [1, 3]
    pool.flush_except(1)
    assert resident(pool, 3) == [1]
    pool.load(1)
    assert resident(pool, 3) == [1, 2]
    pool.flush()
    assert resident(pool, 3) == []


@pytest.mark.parametrize("by_hand", [False, True])
def test_nothing_is_read_before_its_first_use_or_written_after_its_last(tmp_path, by_hand):
    pool = CachePool("pool", tmp_path)
    token = pool.request(10, 1, 4, [1, 3])
    pool.allocate()

    def use(step):
        if step in (1, 3):
            pool.get(token)[:] += 1
            assert pool.get(token)[0] == {1: 1, 3: 2}[step]

    for cycle in (1, 2):
        for step in range(4):
            if by_hand:
                pool.flush_except(step)
                pool.load(step)
                use(step)
            else:
                with pool.step(step):
                    use(step)
        assert traffic(pool) == (10 * cycle, 10 * cycle)
    pool.flush_except(4) if by_hand else pool.flush()
    assert (resident(pool, 1), traffic(pool)) == ([], (20, 20))


def test_only_changed_data_is_written_again(tmp_path, memmap):
    pool = ring(tmp_path, 3, memmap=memmap)
    fill(pool, 3)
    pool.flush()
    pool.get(1).sum()
    pool.get(2)[:] = 2
    np.asarray(memoryview(pool.get(3)))[500] ^= 1
    pool.flush()
    assert traffic(pool) == (3000, 4000)
    assert contents(pool, 3) == [{1}, {2}, {2, 3}]


@pytest.mark.parametrize("values", [[-0.0, 1, 2, np.nan], [0.0, 2, 1, np.nan]])
def test_a_change_that_keeps_the_sum_or_the_value_is_written(tmp_path, memmap, values):
    pool = ring(tmp_path, 1, size=32, memmap=memmap)
    for version in ([0.0, 1, 2, np.nan], values):
        pool.get(1).view(float)[:] = version
        pool.flush()
    assert pool.get(1).tobytes() == np.array(values).tobytes()
    assert pool.stats.bytes_written == 2 * 32


def test_a_held_array_never_shows_the_data_that_takes_its_planned_place(tmp_path):
    pool = CachePool("pool", tmp_path, memory_budget=1000)
    tokens = [pool.request(1000, step, step + 1) for step in range(3)]
    pool.allocate()
    assert pool.size == 1000
    held = []
    for step, token in enumerate(tokens):
        with pool.step(step):
            pool.get(token)[:] = token
            held.append(memoryview(pool.get(token).view(np.uint16)[10:].view(np.uint8)))
            pool.flush()
    pool.deallocate()
    del pool
    gc.collect()
    assert [set(array) for array in held] == [{1}, {2}, {3}]


def test_memory_that_is_used_again_starts_as_zeros(tmp_path, memmap):
    pool = ring(tmp_path, 2, memory_budget=1000, memmap=memmap)
    pool.get(1)[:] = 1
    assert not pool.get(2).any()


@pytest.mark.parametrize("let_go", [False, True])
def test_writes_to_an_array_held_across_a_swap_out_are_kept(tmp_path, memmap, let_go):
    pool = ring(tmp_path, 3, memory_budget=1000, memmap=memmap)
    held = pool.get(1)
    fill(pool, 3)
    assert not pool.is_resident(1)
    held[:] = 7
    if let_go:
        del held
        pool.flush()
    assert contents(pool, 3) == [{7}, {2}, {3}]


def page_is_present(address):
    with Path("/proc/self/pagemap").open("rb", buffering=0) as table:
        table.seek(address // mmap.PAGESIZE * 8)
        return bool(table.read(8)[-1] >> 7)


@linux
@pytest.mark.parametrize("how", ["invalidate", "step", "deallocate", "let go"])
def test_swapping_out_gives_the_pages_back(tmp_path, memmap, how):
    pool = ring(tmp_path, 1, size=8 << 20, memmap=memmap)
    array = pool.get(1)
    array[:] = 1
    middle = array.ctypes.data + (4 << 20)
    if how == "let go":
        pool.flush()
    assert page_is_present(middle)
    del array
    if how == "step":
        with pool.step(1):
            pass
    else:
        pool.deallocate() if how == "deallocate" else pool.invalidate(1)
    assert not page_is_present(middle)


def test_the_next_step_is_read_in_the_background_while_this_one_runs(tmp_path, monkeypatch):
    pool = ring(tmp_path, 4, memory_budget=2000)
    fill(pool, 4)
    pool.flush()
    pool.load(0)
    began, go, read = threading.Event(), threading.Event(), Buffers.swap_in

    def slow_read(*arguments):
        assert threading.current_thread() is not threading.main_thread()
        began.set()
        assert go.wait(60)
        read(*arguments)

    monkeypatch.setattr(Buffers, "swap_in", slow_read)
    with pool.step(0):
        assert began.wait(60)
        assert pool.get(1)[0] == 1
        go.set()
    assert resident(pool, 4) == [1, 2]


def test_the_last_step_loads_the_first(tmp_path):
    pool = ring(tmp_path, 4, memory_budget=2000)
    fill(pool, 4)
    assert resident(pool, 4) == [1, 4]


def test_everything_that_fits_stays(tmp_path):
    pool = ring(tmp_path, 4, memory_budget=4000)
    fill(pool, 4)
    fill(pool, 4)
    assert pool.stats == SwapStats(0, 0, 4000)


def test_a_step_larger_than_the_budget_is_refused_before_any_file_is_made(tmp_path):
    pool = CachePool("pool", tmp_path / "missing", memory_budget=150)
    pool.request(100, 0, 3)
    pool.request(100, 2, 4)
    for call in (pool.allocate, lambda: pool.simulate(199)):
        with pytest.raises(OutOfMemory, match=r"step 2 .* 200 B"):
            call()


def test_the_running_step_is_never_evicted_for_another_tensor(tmp_path):
    pool = ring(tmp_path, 2, memory_budget=1500)
    with pool.step(0):
        with pytest.raises(OutOfMemory, match="step 0 and this tensor"):
            pool.get(2)
        assert resident(pool, 2) == [1]


def test_steps_do_not_nest(tmp_path):
    pool = ring(tmp_path, 2)
    with pool.step(0):
        for call in (pool.step(1).__enter__, pool.deallocate):
            with pytest.raises(StateError, match="step 0 is still running"):
                call()
    fill(pool, 2)


def test_an_array_of_no_dims_is_not_a_list_of_read_only_tokens(tmp_path):
    with pytest.raises(ArgumentError, match="a token must be"):
        ring(tmp_path, 1).step(0, read_only=np.array(1)).__enter__()


def test_too_many_steps_are_refused(tmp_path):
    pool = CachePool("pool", tmp_path)
    pool.request(1, 0, 10**12)
    with pytest.raises(ArgumentError, match="give it an exec_order"):
        pool.allocate()


def test_many_threads_can_use_one_pool(tmp_path, memmap):
    pool = ring(tmp_path, 4, memory_budget=1000, memmap=memmap)

    def count(token):
        for _ in range(200):
            array = pool.get(token)
            time.sleep(0)
            array += 1

    threads = [threading.Thread(target=count, args=[token]) for token in range(1, 5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert contents(pool, 4) == [{200}] * 4


@linux
def test_a_dropped_pool_closes_its_file(tmp_path):
    pool = ring(tmp_path, 2, memory_budget=1000)
    fill(pool, 2)
    assert open_files(tmp_path)
    del pool
    gc.collect()
    assert not open_files(tmp_path)
