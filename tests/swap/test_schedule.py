"""The schedule against Belady's rule, the simulation against the files, and data against a dict."""

import tempfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jitalloc.pools import CachePool
from tests.pools.support import ring

STEPS = 7
uses = st.sets(st.integers(0, STEPS - 1), min_size=1, max_size=4).map(sorted)
requests = st.lists(st.tuples(st.integers(8, 40), uses, st.booleans()), min_size=1, max_size=10)
orders = st.lists(st.integers(0, STEPS - 1), max_size=30) | st.just([*range(STEPS)] * 3)
slacks = st.none() | st.integers(0, 100)


def build(folder, requests, slack, **options):
    """A pool whose budget is that much more than its largest step, and the budget."""
    largest = max(sum(size for size, at, _ in requests if step in at) for step in range(STEPS))
    budget = None if slack is None else largest + slack
    pool = CachePool("pool", folder, memory_budget=budget, **options)
    for size, at, long_lived in requests:
        pool.request(size, at[0], at[-1] + 1, at, long_lived=long_lived)
    return pool, budget


@given(st.lists(st.integers(0, 5), min_size=1, max_size=14), st.integers(1, 5))
def test_reads_are_as_few_as_with_beladys_rule_over_the_repeated_steps(cycle, slots):
    future, cache, misses = cycle * 5, set(), 0
    for now, page in enumerate(future[: 4 * len(cycle)]):
        if page not in cache:
            if len(cache) == slots:
                cache.remove(max(cache, key=lambda other: future.index(other, now)))
            cache.add(page)
            misses += 1
    pool = CachePool(prefetch=False)
    for page in set(cycle):
        at = [step for step, other in enumerate(cycle) if other == page]
        pool.request(1, 0, len(cycle), at, long_lived=True)
    assert pool.simulate(slots, cycles=4, flushed=True).bytes_read == misses


def test_after_a_jump_the_future_is_counted_from_the_new_step(tmp_path):
    pool = ring(tmp_path, 6, memory_budget=3000, prefetch=False)
    for step, kept in [(0, {0}), (5, {0, 5}), (2, {0, 2, 5}), (4, {0, 4, 5}), (1, {1, 4, 5})]:
        with pool.step(step):
            assert {step for step in range(6) if pool.is_resident(step + 1)} == kept


@settings(max_examples=150)
@given(requests, orders, slacks, st.booleans(), st.booleans(), st.randoms())
def test_the_simulation_agrees_with_the_files(requests, order, slack, prefetch, memmap, random):
    writes = {
        token: [step for step in at if random.random() < 0.5]
        for token, (_, at, _) in enumerate(requests, 1)
    }
    with tempfile.TemporaryDirectory() as folder:
        pool, budget = build(folder, requests, slack, prefetch=prefetch, memmap=memmap)
        foreseen = pool.simulate(budget, steps=order, writes=writes)
        pool.allocate()
        for time, step in enumerate(order, 1):
            unchanged = [token for token in writes if step not in writes[token]]
            with pool.step(step, read_only=[t for t in unchanged if random.random() < 0.5]):
                for token in writes:
                    if step in writes[token]:
                        pool.get(token)[-1] = time
        assert pool.stats == foreseen
        assert pool.device.bytes_read == foreseen.bytes_read
        assert pool.device.bytes_written == foreseen.bytes_written
        assert budget is None or foreseen.peak_resident <= budget
        pool.deallocate()


@settings(max_examples=200)
@given(requests, orders, slacks, st.randoms())
def test_data_lasts_as_long_as_in_a_memory_pool_in_any_order(requests, order, slack, random):
    """A short-lived request's data is promised while the run stays within its steps."""
    with tempfile.TemporaryDirectory() as folder:
        pool, _ = build(folder, requests, slack)
        pool.allocate()
        promised, held = {}, []
        for time, step in enumerate(order, 1):
            with pool.step(step):
                for token, (size, at, long_lived) in enumerate(requests, 1):
                    if not (long_lived or at[0] <= step <= at[-1]):
                        promised.pop(token, None)
                    if step not in at:
                        continue
                    array = pool.get(token)
                    if token in promised:
                        assert array.tolist() == promised[token]
                    assert set(array[:-1]) in ({0}, {token})
                    if random.random() < 0.7:
                        array[:] = promised[token] = [token] * (size - 1) + [time]
                    if random.random() < 0.2:
                        held.append((token, array))
                    del array
                if random.random() < 0.1:
                    pool.flush()
            assert all(np.isin(array[:-1], [0, token]).all() for token, array in held)
            held = held[random.random() < 0.3 :]
        pool.deallocate()


def test_a_request_keeps_its_data_over_a_step_outside_its_own(tmp_path):
    pool, _ = build(tmp_path, [(8, [0, 2], False), (8, [1, 5], False)], None)
    pool.allocate()
    with pool.step(0):
        pool.get(1)[:] = 1
    with pool.step(5):
        pool.get(2)[:] = 2
    with pool.step(2):
        assert set(pool.get(1)) == {1}


def test_a_request_out_of_its_time_cannot_overwrite_one_within_it(tmp_path):
    pool, _ = build(tmp_path, [(8, [0, 1], False), (8, [3, 5], False)], None)
    pool.allocate()
    assert pool.size == 8
    with pool.step(3):
        pool.get(2)[:] = 2
    with pool.step(4):
        pool.get(1)[:] = 1
        pool.flush()
    with pool.step(5):
        assert set(pool.get(2)) == {2}


@pytest.mark.parametrize(
    ("budget", "read", "written"), [(None, 8, 4), (1, 8, 4), (2, 5, 4), (3, 2, 3), (4, 0, 0)]
)
def test_a_simulation_needs_no_disk(budget, read, written):
    """Four read-only units, three times round. Each is written once if it is ever evicted."""
    pool = CachePool("pool", "/no/such/folder", prefetch=False)
    tokens = [pool.request(1 << 40, 0, 4, [step], long_lived=True) for step in range(4)]
    stats = pool.simulate(budget and budget << 40, cycles=3, writes=dict.fromkeys(tokens, ()))
    assert (stats.bytes_read >> 40, stats.bytes_written >> 40) == (read, written)
