"""One set of tests over every system allocator."""

import functools
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jitalloc.errors import ArgumentError, OutOfMemory, StateError
from jitalloc.memory import (
    Arena,
    CPUAllocator,
    CUDAPinnedAllocator,
    GPUAllocator,
    MemmapAllocator,
    SystemAllocator,
    Tensor,
)
from jitalloc.units import KiB, PiB, TiB

KINDS = {
    "cpu": (CPUAllocator, 0),
    "cpu locked": (functools.partial(CPUAllocator, use_pinned_memory=True), 1),
    "cpu in files": (MemmapAllocator, 0),
    "gpu": (GPUAllocator, 0),
    "pinned": (CUDAPinnedAllocator, 1),
    "gpu on a fake driver": (GPUAllocator, 0),
    "pinned on a fake driver": (CUDAPinnedAllocator, 1),
}


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def make(kind, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if not kind.startswith("cpu"):
        request.getfixturevalue("driver" if "fake" in kind else "bindings")
    try:
        KINDS[kind][0]()
    except StateError as error:
        if "fake" in kind:
            raise
        pytest.skip(str(error))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "cannot lock")
        yield KINDS[kind][0]


def test_memory_has_the_size_asked_for_and_the_kinds_index(make, kind):
    system = make()
    memory, index = system.allocate(2048)
    assert isinstance(system, SystemAllocator)
    assert (memory.nbytes, index, system.used) == (2048, KINDS[kind][1], 2048)
    assert isinstance(memory, np.ndarray) == (system.device is None)
    system.free(memory, index)
    assert system.used == 0


def test_size_zero_gives_no_memory_which_can_be_freed(make):
    system = make()
    memory, index = system.allocate(0)
    assert memory is None
    system.free(memory, index)
    assert system.used == 0


def test_a_limit_can_be_reached_but_not_passed(make):
    system = make(limit="8KiB")
    first = system.allocate(5 * KiB)
    with pytest.raises(OutOfMemory, match="5 KiB is in use, and the limit is 8 KiB"):
        system.allocate(3 * KiB + 1)
    system.free(*system.allocate(3 * KiB))
    system.free(*first)
    system.free(*system.allocate(8 * KiB))


def test_a_request_past_the_machine_is_refused_and_the_allocator_still_works(make, kind):
    system = make()
    with pytest.raises(OutOfMemory, match=r"cannot allocate 1 [TP]iB"):
        system.allocate(TiB if kind.startswith("gpu") else PiB)
    assert system.used == 0
    assert system.allocate(100)[0].nbytes == 100


def test_a_wrong_free_changes_nothing(make):
    system, other = make(), make()
    memory, index = system.allocate(100)
    with pytest.raises(StateError, match="not from this allocator"):
        other.free(memory, index)
    with pytest.raises(ArgumentError, match=f"has index {index}"):
        system.free(memory, 1 - index)
    assert (system.used, other.used) == (100, 0)
    system.free(memory, index)
    with pytest.raises(StateError, match="already free"):
        system.free(memory, index)
    assert system.used == 0


@pytest.mark.parametrize("size", [-1, 1.5, "much", 2**64])
def test_a_bad_size_is_refused(make, size):
    with pytest.raises(ArgumentError, match="size must be"):
        make().allocate(size)


def test_threads_can_share_it(make):
    system = make()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda size: system.free(*system.allocate(size)), range(1, 400)))
    assert system.thread_safe
    assert system.used == 0


def test_an_arena_and_a_tensor_work_over_it(make, kind):
    system = make()
    with Arena("1MiB", system=system) as arena:
        tensor = Tensor((4, 8))
        tensor.mutable_data(arena, "float32")
        assert tensor.holder.address % 64 == 0
        assert set(arena.blocks()["index"]) == {KINDS[kind][1]}
        assert hasattr(tensor, "__cuda_array_interface__") == kind.startswith("gpu")
    assert system.used == 1 << 20
    tensor.clear()
    assert system.used == 0
