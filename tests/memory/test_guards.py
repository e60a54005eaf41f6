import ctypes

import pytest

from jitalloc.answers.simulate import simulate
from jitalloc.errors import ArgumentError, OutOfMemory, StateError
from jitalloc.memory import Arena, GPUAllocator
from jitalloc.units import MiB


@pytest.mark.parametrize("policy", ["paddle-buddy", "torch-caching"])
@pytest.mark.parametrize(
    ("at", "side"), [(-64, "before"), (-1, "before"), (101, "after"), (164, "after")]
)
def test_one_byte_outside_the_data_names_the_block_in_check_and_free(policy, at, side):
    arena = Arena("8MiB", policy, guards=True)
    handles = [arena.allocate(101) for _ in range(3)]
    for handle in handles:
        ctypes.memset(arena.address(handle), 0, 101)
    arena.check()
    address, before = arena.address(handles[1]), arena.stats()
    ctypes.memset(address + at, 0, 1)
    named = rf"101 bytes at address {address:#x} \(handle {handles[1]},.* guard {side} its data"
    for call in (arena.check, lambda: arena.free(handles[1])):
        with pytest.raises(StateError, match=named):
            call()
    assert arena.stats() == before
    arena.free(handles[0])
    arena.free(handles[2])
    assert arena.empty(10).size == 10


@pytest.mark.parametrize("size", [10, 2 * MiB])
def test_an_array_that_was_overrun_is_reported_by_the_call_after_its_death(size):
    arena = Arena("8MiB", guards=True)
    array = arena.empty(size, "uint8")
    address = array.ctypes.data
    ctypes.memset(address, 1, size + 1)
    del array
    with pytest.raises(StateError, match=f"{size} bytes at address {address:#x}"):
        arena.empty(1)
    assert arena.empty(size, "uint8").ctypes.data != address
    with pytest.raises(StateError, match=f"{address:#x}"):
        arena.check()


def test_closing_reports_an_overrun_array_and_still_closes():
    arena = Arena("8MiB", guards=True)
    array = arena.empty(10, "uint8")
    ctypes.memset(array.ctypes.data, 1, 11)
    del array
    with pytest.raises(StateError, match="overrun"):
        arena.close()
    assert (arena.closed, arena.system.used) == (True, 0)


def test_a_long_overrun_names_the_block_that_it_began_in():
    arena = Arena("8MiB", guards=True)
    handles = [arena.allocate(100) for _ in range(4)]
    ctypes.memset(arena.address(handles[1]), 0, 9000)
    with pytest.raises(StateError, match=f"handle {handles[1]},"):
        arena.check()


def test_a_copy_that_brings_another_blocks_guard_along_is_noticed():
    arena = Arena("8MiB", guards=True)
    source, target = arena.allocate(96), arena.allocate(96)
    ctypes.memmove(arena.address(target), arena.address(source), 104)
    with pytest.raises(StateError, match="overrun"):
        arena.free(target)


@pytest.mark.parametrize("alignment", [1, 64, 8192])
def test_guarded_blocks_are_aligned_and_their_trace_replays(alignment):
    arena = Arena("1MiB", alignment=alignment, guards=True, record=True)
    arrays = [arena.empty(size, "uint8") for size in (1, 63, 4000)]
    for array in arrays:
        array[:] = 0
    handle = arena.allocate(7)
    assert {array.ctypes.data % alignment for array in arrays} == {0}
    assert (arena.block(handle).requested, arena.address(handle) % alignment) == (7, 0)
    arena.free(arena.allocate(0))
    arena.check()
    replayed = simulate(arena.trace(), arena.policy, arena.capacity)
    assert replayed.peak_allocated == arena.stats().peak_allocated


def test_guards_count_against_the_capacity():
    assert Arena("1MiB", "bfc").empty(MiB, "uint8").size == MiB
    with pytest.raises(OutOfMemory):
        Arena("1MiB", "bfc", guards=True).empty(MiB, "uint8")


def test_guards_on_a_gpu_are_refused(driver):
    with pytest.raises(ArgumentError, match="guards need host memory"):
        Arena(system=GPUAllocator(), guards=True)
