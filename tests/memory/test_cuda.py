import ctypes
import os
import sys

import numpy as np
import pytest

from jitalloc.errors import ArgumentError, MissingExtra, OutOfMemory, StateError
from jitalloc.memory import Arena, CUDAPinnedAllocator, DeviceArray, GPUAllocator, Tensor
from jitalloc.units import MiB

both = pytest.mark.parametrize("kind", [GPUAllocator, CUDAPinnedAllocator])


@both
def test_the_real_bindings_without_a_device_say_so(kind, bindings):
    try:
        if bindings.cuInit(0)[0] == bindings.CUresult.CUDA_SUCCESS:
            pytest.skip("this machine has a CUDA device")
    except RuntimeError:
        pass  # no driver
    with pytest.raises(StateError, match=r"there is no CUDA device: .") as caught:
        kind()
    assert "\n" not in str(caught.value)


@both
def test_a_driver_without_the_device_says_so(kind, driver):
    with pytest.raises(ArgumentError, match="no CUDA device 2: the last is 1"):
        kind(2)
    driver.devices = 0
    with pytest.raises(StateError, match=r"no CUDA device: .*NO_DEVICE"):
        kind()


@both
def test_missing_bindings_name_the_extra(kind, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with pytest.raises(MissingExtra, match=r"\[cuda\]"):
        kind()


def test_the_fake_has_only_what_the_real_bindings_have(bindings, driver):
    calls = [name for name in dir(driver) if name.startswith("cu")]
    assert len(calls) > 10
    assert all(hasattr(bindings, name) for name in calls)


def test_memory_comes_from_the_given_device_and_leaves_no_context_current(driver):
    system = GPUAllocator(1)
    memory, index = system.allocate(60 * MiB)
    with pytest.raises(OutOfMemory, match="5 MiB: 60 MiB is in use, and cuda:1 has 4 MiB avail"):
        system.allocate(5 * MiB)
    assert (driver.held(0), driver.held(1), memory.device) == (0, 60 * MiB, 1)
    system.free(memory, index)
    assert (driver.live, driver.contexts) == ({}, [])


def test_pinned_pages_go_back_only_with_their_last_view(driver):
    system = CUDAPinnedAllocator()
    memory, index = system.allocate(100)
    part = memory[10:]
    system.free(memory, index)
    del memory
    assert driver.held("host") == 100
    del part
    assert driver.held("host") == 0


def test_a_forked_child_neither_allocates_nor_frees_the_parents_memory(driver, monkeypatch):
    system = GPUAllocator()
    memory = system.allocate(100)
    monkeypatch.setattr(os, "getpid", lambda: -1)
    with pytest.raises(StateError, match="after a fork"):
        system.allocate(1)
    system.free(*memory)
    assert driver.held(0) == 100


@pytest.fixture
def rows(driver):
    """Rows 2 to 4 of a tensor on device 1, and the address of row 2."""
    tensor = Tensor((8, 4))
    tensor.mutable_data(Arena("1MiB", system=GPUAllocator(1)), "float32")
    (segment,) = driver.live
    return [tensor.slice(2, 5)], segment + 64 + 2 * 16


def test_a_gpu_tensor_offers_the_cuda_array_interface_but_not_numpy(rows):
    (tensor,), address = rows
    interface = tensor.__cuda_array_interface__
    assert interface["data"] == (address, False)
    assert (interface["shape"], interface["typestr"], interface["version"]) == ((3, 4), "<f4", 3)
    with pytest.raises(ArgumentError, match="on cuda:1"):
        tensor.numpy()


def labels(capsule):
    """A capsule's address, device type, device, number of dims, type code and bits."""
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )(capsule, b"dltensor")
    return np.frombuffer(ctypes.string_at(pointer, 22), "u8,i4,i4,i4,u1,u1")[0].tolist()


def test_an_empty_gpu_tensor_is_exported_with_its_dims_and_no_address(driver):
    tensor = Tensor((0, 4))
    tensor.mutable_data(Arena("1MiB", system=GPUAllocator(1)), "float32")
    assert labels(tensor.__dlpack__()) == (0, 2, 1, 2, 2, 32)


def test_a_device_array_passes_bfloat16_on(driver, ml_dtypes):
    array = Arena("1MiB", system=GPUAllocator(1)).empty((3, 4), "bfloat16")
    for each in (array, DeviceArray(array.address, (3, 4), "bfloat16", 1)):
        assert each.__dlpack_device__() == (2, 1)
        assert labels(each.__dlpack__(stream=1)) == (array.address, 2, 1, 2, 4, 16)  # kDLBfloat


def test_a_gpu_capsule_names_the_device_and_keeps_the_memory(rows, driver):
    tensors, address = rows
    assert tensors[0].__dlpack_device__() == (2, 1)
    with pytest.raises(BufferError):
        tensors[0].__dlpack__(dl_device=(1, 0))
    capsule = tensors.pop().__dlpack__(stream=1)
    assert labels(capsule) == (address, 2, 1, 2, 2, 32)  # kDLCUDA, two dims, kDLFloat
    assert driver.held(1) == MiB
    del capsule
    assert driver.held(1) == 0


def test_a_full_device_makes_the_arena_give_back_idle_segments(driver):
    arena = Arena(policy="paddle-buddy max_chunk_size=40MiB", system=GPUAllocator())
    arena.empty(MiB, "uint8")
    large = arena.empty(50 * MiB, "uint8")
    with pytest.raises(OutOfMemory, match=r"cuda:0 has 14 MiB available"):
        arena.empty(MiB, "uint8")
    assert large.nbytes == 50 * MiB
