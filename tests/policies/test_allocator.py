import numpy as np
import pytest
from numba import njit

import jitalloc as ja


def test_stats_and_blocks_describe_the_heap():
    allocator = ja.Allocator(ja.policy("paddle-buddy", max_chunk_size=16384))
    first, _ = allocator.allocate(100), allocator.allocate("4KiB")
    allocator.free(first)
    blocks = allocator.blocks()
    assert blocks["state"].tolist() == ["free", "used", "free"]
    assert blocks["offset"].tolist() == [0, 4096, 12288]
    assert blocks["requested"].tolist() == [0, 4096, 0]
    assert allocator.stats()[:8] == (4096, 8192, 16384, 4196, 12288, 16384, 8192, 4096)


def test_a_refusal_says_what_is_free_and_leaves_the_allocator_usable():
    allocator = ja.Allocator(ja.policy("binary-buddy", segment_size="1MiB"), "1MiB")
    handles = [allocator.allocate("256KiB") for _ in range(4)]
    allocator.free(handles[0])
    allocator.free(handles[2])
    with pytest.raises(MemoryError, match="512 KiB is free, but the largest free block is 256 KiB"):
        allocator.allocate("300KiB")
    assert allocator.block(allocator.allocate("256KiB")).offset == 0


def test_stale_and_foreign_handles_are_refused_and_change_nothing():
    allocator, other = ja.Allocator(), ja.Allocator()
    stale, foreign = allocator.allocate(10), other.allocate(10)
    allocator.free(stale)
    allocator.allocate(10)
    for handle in (stale, foreign, 0, -1, 1, 2**70):
        with pytest.raises(ja.StateError, match="already free, or is not from this allocator"):
            allocator.free(handle)
    with pytest.raises(ja.ArgumentError):
        allocator.free(None)
    assert allocator.stats().requested == 10
    allocator.check()


@pytest.mark.parametrize("size", [-1, 2**60, 1.5, "lots", None, True])
def test_a_bad_size_is_refused(size):
    with pytest.raises(ja.ArgumentError, match="size must be"):
        ja.Allocator().allocate(size)


def test_a_request_of_no_bytes_has_a_handle_and_no_block():
    allocator = ja.Allocator()
    handle = allocator.allocate(0)
    assert (allocator.address(handle), allocator.stats().reserved) == (0, 0)
    allocator.free(handle)


def test_release_returns_the_bytes_given_back():
    allocator = ja.Allocator("torch-caching")
    for stream in range(40):
        allocator.free(allocator.allocate(1, stream=stream << 40))
    assert (allocator.release(), allocator.release()) == (80 * 2**20, 0)


@njit
def fill(allocator, sizes):
    handles = np.array([allocator.allocate(size) for size in sizes])
    addresses = np.array([allocator.address(handle) for handle in handles])
    for handle in handles:
        allocator.free(handle)
    return addresses, allocator.release()


@pytest.mark.parametrize("name", ["paddle-buddy", "torch-caching"])
def test_compiled_code_gets_the_same_addresses_as_python(name):
    sizes = np.random.default_rng(0).integers(1, 10**7, 5000)
    compiled, plain = ja.Allocator(name), ja.Allocator(name)
    compiled.reserve(len(sizes))
    addresses, released = fill(compiled, sizes)
    assert addresses.tolist() == [plain.address(plain.allocate(size)) for size in sizes]
    assert released == plain.stats().reserved
    compiled.check()


def test_compiled_code_gets_errors_and_not_a_corrupt_heap():
    allocator = ja.Allocator(capacity="1GiB")
    with pytest.raises(ja.StateError, match="call reserve"):
        fill(allocator, np.ones(5000, np.int64))
    allocator.reserve(10)
    with pytest.raises(ja.OutOfMemory):
        fill(allocator, np.array([2**31]))
    with pytest.raises(ja.ArgumentError):
        fill(allocator, np.array([-1]))
    with pytest.raises(ja.StateError, match="already free"):
        njit(lambda allocator: allocator.free(12345))(allocator)
    allocator.check()
