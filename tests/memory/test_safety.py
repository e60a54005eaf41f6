"""Threads, the garbage collector, signals, forks and exit."""

import contextlib
import ctypes
import gc
import os
import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from jitalloc.answers.simulate import simulate
from jitalloc.errors import OutOfMemory, StateError
from jitalloc.memory import Arena, core
from jitalloc.units import KiB, MiB
from tests.memory.helpers import Hooked, run_script

posix_only = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and timers")


class Cycle:
    """Garbage that only the collector frees."""

    def __init__(self, cargo=None, finalizer=None):
        self.cargo, self.finalizer, self.itself = cargo, finalizer, self

    def __del__(self):
        if self.finalizer:
            self.finalizer()


@pytest.fixture
def no_automatic_collection():
    gc.disable()
    yield
    gc.enable()


def test_eight_threads_doing_a_million_operations_leave_nothing_allocated():
    arena = Arena(policy="paddle-buddy max_chunk_size=256KiB", record=True)
    passed_on = [None] * 16

    def work(mark):
        rng, arrays, handles = (
            random.Random(mark),
            [None] * 8,
            [arena.allocate(1) for _ in range(8)],
        )
        for turn in range(1_000_000 // 8 // 4):
            at, size = rng.getrandbits(3), rng.getrandbits(15) + 1 if turn % 97 else MiB
            arena.free(handles[at])
            handles[at] = arena.allocate(size)
            old, arrays[at] = arrays[at], arena.empty(size, "uint8")
            arrays[at][0] = arrays[at][-1] = mark
            assert old is None or old[0] == old[-1] == mark
            passed_on[rng.getrandbits(4)] = old  # for some other thread to drop
            if turn % 1000 == 0:
                arena.release()
        for handle in handles:
            arena.free(handle)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    passed_on.clear()
    arena.check()
    stats, trace = arena.stats(), arena.trace()
    assert len(trace) >= 1_000_000
    assert (stats.allocated, arena.system.used) == (0, stats.reserved)
    assert simulate(trace, arena.policy).system_allocations == stats.system_allocations


@pytest.mark.usefixtures("no_automatic_collection")
def test_the_collector_may_free_blocks_in_the_middle_of_an_allocation():
    arena = Arena(policy="paddle-buddy max_chunk_size=64KiB", system=Hooked())
    handle = arena.allocate(100)
    Cycle([arena.empty(size, "uint8") for size in (10, 2 * MiB)], lambda: arena.free(handle))
    arena.system.hook = gc.collect
    kept = arena.empty(MiB, "uint8")
    arena.check()
    assert arena.stats().requested == kept.nbytes


@pytest.mark.usefixtures("no_automatic_collection")
def test_arrays_that_only_cycles_keep_make_way_for_new_ones():
    arena = Arena("1MiB", record=True)
    for _ in range(50):
        Cycle(arena.empty(200 * KiB, "uint8"))
    assert arena.stats().failure_count == 0
    assert simulate(arena.trace(), arena.policy, arena.capacity).failure_count == 0


@pytest.mark.usefixtures("no_automatic_collection")
def test_old_cycles_that_are_dropped_after_a_refusal_make_way():
    arena = Arena("1MiB")
    kept = [Cycle(arena.empty(200 * KiB, "uint8")) for _ in range(5)]
    with pytest.raises(OutOfMemory):
        arena.empty(900 * KiB, "uint8")
    kept.clear()
    assert arena.empty(900 * KiB, "uint8").size == 900 * KiB


def test_refusals_in_a_row_do_not_each_visit_every_array(monkeypatch):
    arena, generations, clock = Arena("1MiB"), [], SimpleNamespace(now=0)
    kept = [arena.empty(200 * KiB, "uint8") for _ in range(5)]

    def collect(generation=2):
        generations.append(generation)
        clock.now += generation == 2

    monkeypatch.setattr(core, "gc", SimpleNamespace(collect=collect))
    monkeypatch.setattr(core, "time", SimpleNamespace(monotonic=lambda: clock.now))
    for refusals, full_runs in [(100, 3), (1, 4)]:
        for _ in range(refusals):
            with pytest.raises(OutOfMemory):
                arena.empty(kept[0].shape, "uint8")
        assert generations.count(2) == full_runs
        clock.now += 10


def test_in_the_middle_of_an_allocation_only_a_first_free_is_accepted():
    arena = Arena(policy="paddle-auto-growth", system=Hooked())
    handle, refused = arena.allocate(100), []

    def hook():
        arena.free(handle)
        calls = (arena.free, handle), (arena.empty, 1), (arena.release,), (arena.close,)
        for call, *arguments in calls:
            with pytest.raises(StateError) as caught:
                call(*arguments)
            refused.append("already free" in str(caught.value))

    arena.system.hook = hook
    arena.allocate(KiB)
    assert refused == [True, False, False, False]
    assert arena.stats().requested == KiB


def test_finalizers_may_use_the_arena_whenever_the_collector_runs():
    arena, threshold = Arena(policy="paddle-auto-growth free_idle_chunk=true"), gc.get_threshold()

    def finalize(handle):
        arena.free(handle)
        with contextlib.suppress(StateError):
            arena.empty(50).fill(-1)

    gc.set_threshold(3, 10**6, 10**6)
    try:
        arrays = []
        for number in range(2000):
            handle = arena.allocate(number + 1)
            Cycle(arena.empty(number + 1), lambda handle=handle: finalize(handle))
            arrays.append(arena.empty(50))
            arrays[-1].fill(number)
    finally:
        gc.set_threshold(*threshold)
    gc.collect()
    arena.check()
    assert all((array == number).all() for number, array in enumerate(arrays))
    assert arena.stats().requested == 2000 * 400


@pytest.mark.parametrize("policy", ["paddle-buddy", "paddle-auto-growth", "torch-caching"])
@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_an_error_in_the_system_allocator_comes_out_and_leaks_nothing(policy, error):
    arena, errors = Arena("8MiB", policy, Hooked()), [error]

    def hook():
        if errors:
            raise errors.pop()

    arena.system.hook = hook
    with pytest.raises(error):
        arena.empty(10)
    assert arena.stats().allocated == 0
    assert arena.empty(10).size == 10
    arena.check()


@posix_only
@pytest.mark.parametrize("policy", ["paddle-buddy", "paddle-auto-growth free_idle_chunk=true"])
def test_interrupts_at_any_moment_corrupt_nothing_and_leak_no_array(policy):
    said = run_script(f"""
        import random, signal, threading
        from jitalloc.errors import OutOfMemory
        arena, rng = Arena("64MiB", {policy!r}, record=True), random.Random(0)
        arrays, armed = [None] * 50, False

        def interrupt(*_):
            if armed:
                raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, interrupt)
        sys.unraisablehook = bool  # Python drops an interrupt that lands in a finalizer
        for _ in range(3000):
            try:
                armed = True
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 3e-4))
                for _ in range(20):
                    at = rng.randrange(50)
                    array = arena.empty(rng.randrange(1, 9000), "uint8")
                    array[:] = at
                    arrays[at] = array
                armed = False
            except (KeyboardInterrupt, OutOfMemory):
                armed = False
        intact = all((array == at).all() for at, array in enumerate(arrays))
        del array, arrays
        other = threading.Thread(target=arena.check)  # which needs the lock to have been let go
        other.start(), other.join()
        ops = arena.trace()["op"]
        print(intact, arena.stats().allocated, len(ops) > 3000)
    """)
    assert said == "True 0 True"


@posix_only
def test_a_forked_child_has_its_own_memory_even_if_a_thread_was_allocating():
    said = run_script("""
        import threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        arena, done = Arena(policy="paddle-auto-growth free_idle_chunk=true"), False
        kept = arena.empty(1000)
        kept[:] = 1

        def churn():
            while not done:
                arena.empty(5000)

        thread = threading.Thread(target=churn)
        thread.start()
        statuses = set()
        for _ in range(20):
            if (child := os.fork()) == 0:
                inherited = kept.sum()
                kept[:] = arena.empty(1000)[:] = 2
                arena.check()
                os._exit(int(inherited != 1000))
            statuses.add(os.waitpid(child, 0)[1])
        done = True
        print(statuses, kept.sum())
    """)
    assert said == "{0} 1000.0"


def test_exit_is_clean_with_live_arrays_finalizers_and_a_daemon_thread_inside_the_arena():
    said = run_script("""
        import atexit, threading, time
        atexit.register(lambda: print(kept.sum()))

        class Stuck(CPUAllocator):
            allocate = staticmethod(time.sleep)

        class Owner:
            def __del__(self):
                self.arena.free(self.handle)
                self.arena.close()

        owner = Owner()
        owner.arena = Arena("8MiB")
        owner.handle, kept = owner.arena.allocate(10), owner.arena.empty(2**21, "uint8")
        kept[:] = 1
        threading.Thread(target=Arena(system=Stuck()).empty, args=[1], daemon=True).start()
        time.sleep(0.2)
    """)
    assert said == str(2**21)


def test_a_callback_that_an_interrupt_cut_off_counts_as_a_refusal_and_leaks_nothing():
    arena = Arena(policy="paddle-auto-growth free_idle_chunk=true")
    heap, cut_off = arena._core.heap, ctypes.CFUNCTYPE(None)(lambda: None)
    array, callback = arena.empty(KiB, "uint8"), heap.system
    heap.system = ctypes.cast(cut_off, ctypes.c_void_p).value
    del array
    with pytest.raises(MemoryError):
        arena.empty(2 * KiB, "uint8")
    heap.system = callback
    array = arena.empty(2 * KiB, "uint8")
    array.fill(1)
    assert arena.system.used == arena.stats().reserved == 2 * KiB
