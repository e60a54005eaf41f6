import copy
import mmap
import sys

import numpy as np
import pytest

from jitalloc.errors import ArgumentError, BoundsError, MissingExtra, OutOfMemory, StateError
from jitalloc.memory import Arena, Holder, Tensor
from jitalloc.units import KiB


@pytest.fixture
def arena():
    return Arena("1MiB")


@pytest.fixture
def tensor(arena):
    """Eight rows of four float32, counting from 0."""
    tensor = Tensor((8, 4), layout="NHWC")
    tensor.mutable_data(arena, "float32")[:] = np.arange(32).reshape(8, 4)
    return tensor


def state(tensor):
    return tensor.holder, tensor.offset, tensor.dims, tensor.dtype, tensor.layout


def test_resize_changes_only_the_dims_and_returns_the_tensor(tensor):
    fresh = Tensor()
    assert fresh.resize((2, 3, 4)) is fresh
    assert (fresh.numel, fresh.memory_size, fresh.holder, fresh.layout) == (24, 0, None, "NCHW")
    assert tensor.resize((100, 4)).memory_size == 128
    with pytest.raises(StateError, match="need 1600 bytes, but the tensor has 128"):
        tensor.check_memory_size()


def test_mutable_data_keeps_a_holder_that_is_large_enough(arena, tensor):
    holder = tensor.holder
    data = tensor.resize((2, 8)).mutable_data(arena, "float64")
    assert (data.shape, data.dtype, data.ctypes.data) == ((2, 8), np.float64, holder.address)
    assert tensor.resize(3).mutable_data(arena).dtype == np.float64
    assert tensor.holder is holder


def test_one_byte_more_needs_a_new_holder_whatever_the_block_was_rounded_to(arena, tensor):
    holder = tensor.holder
    tensor.resize(129).mutable_data(arena, "uint8")
    assert (holder.size, tensor.holder.size) == (128, 129)


def test_another_place_needs_a_new_holder(arena, tensor):
    other = Arena("1MiB")
    tensor.mutable_data(other)
    assert tensor.place is other
    assert (arena.stats().requested, other.stats().requested) == (0, 128)


def test_the_offset_counts_against_the_holder_and_is_reset_with_it(arena, tensor):
    part = tensor.slice(6, 8)
    assert part.mutable_data(arena)[0, 0] == 24
    part.resize((3, 4)).mutable_data(arena)
    assert (part.offset, part.memory_size) == (0, 48)


def test_requested_size_replaces_the_need(arena, tensor):
    assert tensor.mutable_data(arena, "float32", requested_size="1KiB").shape == (8, 4)
    assert tensor.memory_size == KiB


def test_the_old_holder_is_dropped_before_the_new_one_is_allocated(arena):
    tensor = Tensor()
    for size in (600 * KiB, 700 * KiB):
        tensor.resize(size).mutable_data(arena, "uint8")
    assert arena.stats().peak_requested == 700 * KiB
    with pytest.raises(OutOfMemory):
        tensor.mutable_data(arena, "float64")
    assert tensor.holder is None


@pytest.mark.parametrize(("dims", "size"), [((), 4), ((0, 3), 0)])
def test_a_scalar_and_a_tensor_of_no_elements_have_data(arena, dims, size):
    tensor = Tensor(dims)
    assert tensor.mutable_data(arena, "int32").shape == tensor.numpy().shape == dims
    assert tensor.memory_size == size


def test_share_data_with_takes_everything(tensor):
    part = tensor.slice(1, 3)
    assert state(Tensor(dtype="int8").share_data_with(part)) == state(part)


def test_a_slice_shares_the_holder_and_moves_the_offset(tensor):
    part = tensor.slice(2, 7).slice(1, 3)
    assert state(part) == (tensor.holder, 48, (2, 4), np.float32, "NHWC")
    assert part.memory_size == 80
    part.numpy()[:] = -1
    assert (tensor.numpy()[:, 0] == [0, 4, 8, -1, -1, 20, 24, 28]).all()


def test_a_slice_of_one_row_equals_the_tensor(tensor):
    row = tensor.slice(3, 4)
    assert state(row.slice(0, 1)) == state(row)


def test_reset_holder_checks_with_the_old_dtype_and_zeroes_the_offset(tensor):
    part, outside = tensor.slice(1, 2), np.arange(4, dtype="int32")
    part.reset_holder(outside, "int16")
    assert (part.offset, part.dtype, part.holder.address) == (0, np.int16, outside.ctypes.data)
    fresh = Tensor(2)
    fresh.reset_holder(tensor.holder)
    assert fresh.numpy().tolist() == [0, 1]


def test_memory_is_freed_with_the_last_tensor_or_array(arena, tensor):
    array = tensor.slice(1, 2).numpy()[0]
    tensor.clear()
    assert arena.stats().requested == 128
    del array
    assert arena.stats().requested == 0


def test_a_deep_copy_has_its_own_memory(tensor):
    twin = copy.deepcopy(tensor.slice(1, 2))
    tensor.numpy()[:] = 0
    assert (twin.numpy().tolist(), twin.place) == ([[4, 5, 6, 7]], None)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda t: t.slice(-1, 2), BoundsError, "rows -1 to 2"),
        (lambda t: t.slice(2, 2), BoundsError, "rows 2 to 2"),
        (lambda t: t.slice(0, 9), BoundsError, "rows 0 to 9"),
        (lambda t: t.slice(0.5, 2), ArgumentError, "whole numbers"),
        (lambda t: t.slice(0, 1).resize(()).slice(0, 1), BoundsError, r"dims \(\)"),
        (lambda t: t.resize((2**40, 2**40)), ArgumentError, "overflows"),
        (lambda t: t.resize((2, None)), ArgumentError, "whole numbers"),
        (lambda t: t.mutable_data(t.place, "float64", 255), ArgumentError, "need 256"),
        (lambda t: t.mutable_data(t.place, "float99"), ArgumentError, "unknown dtype"),
        (lambda t: t.mutable_data("cpu", "int8"), ArgumentError, "a place is an Arena"),
        (lambda t: t.share_data_with(Tensor()), StateError, "no holder"),
        (lambda t: t.share_data_with(t.slice(7, 8).resize(5)), StateError, "need 20 bytes"),
        (lambda t: t.share_data_with(np.zeros(3)), ArgumentError, "expected a Tensor"),
        (lambda t: t.reset_holder(bytes(256), "float64"), ArgumentError, "must have 128 bytes"),
        (lambda t: t.reset_holder(None), ArgumentError, "array or a buffer"),
        (lambda t: setattr(t, "layout", "HWC"), ArgumentError, "unknown layout"),
    ],
)
def test_misuse_is_a_clear_error_that_changes_nothing(arena, tensor, misuse, error, message):
    before = state(tensor), arena.stats()
    with pytest.raises(error, match=message):
        misuse(tensor)
    assert (state(tensor), arena.stats()) == before


@pytest.mark.parametrize("dims", [(-1, 4), (-2, -2), (2**49,)])
def test_impossible_dims_or_a_closed_place_leave_the_holder(arena, tensor, dims):
    before = state(tensor.resize(dims))
    with pytest.raises(ArgumentError, match=r"negative|overflows"):
        tensor.mutable_data(arena, "float64")
    assert state(tensor) == before
    arena.close()
    with pytest.raises(StateError, match="closed"):
        tensor.resize(1000).mutable_data(arena)
    assert tensor.holder is before[0]


def test_a_tensor_with_no_holder_has_no_data(arena):
    tensor = Tensor((2, 2))
    uses = [tensor.check_memory_size, tensor.numpy, tensor.__dlpack__, lambda: tensor.slice(0, 1)]
    for use in [*uses, lambda: tensor.mutable_data(arena), lambda: np.asarray(tensor)]:
        with pytest.raises(StateError, match="no holder"):
            use()


def test_from_buffer_wraps_outside_memory_without_a_copy(tmp_path):
    array = np.memmap(tmp_path / "data", "int16", "w+", shape=(3, 4))
    whole, part = Tensor.from_buffer(array), Tensor.from_buffer(array, (2, 2), offset=8)
    part.numpy()[:] = 7
    assert array.tolist() == whole.numpy().tolist() == [[0] * 4, [7] * 4, [0] * 4]
    assert (part.place, part.offset, part.memory_size) == (None, 8, 16)
    assert Tensor.from_buffer(bytearray(12), dtype="float32", offset=4).dims == (2,)
    assert Tensor.from_buffer(Holder(array)).dims == (24,)
    assert not Tensor.from_buffer(b"abc").numpy().flags.writeable


def test_a_wrapped_map_cannot_be_closed_under_its_arrays():
    pages = mmap.mmap(-1, 100)
    array = Tensor.from_buffer(pages).numpy()
    with pytest.raises(BufferError):
        pages.close()
    assert not array.any()


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ((bytes(8), 3, "float32"), BoundsError),
        ((bytes(8), None, "float32", 2), BoundsError),
        ((bytes(8), 0, "uint8", 9), BoundsError),
        ((np.zeros((4, 4))[:, 1],), ArgumentError),
        ((np.array([None]),), ArgumentError),
        (([1, 2],), ArgumentError),
    ],
)
def test_from_buffer_refuses_what_it_cannot_cover(arguments, error):
    with pytest.raises(error):
        Tensor.from_buffer(*arguments)


def test_numpy_copies_only_when_asked(tensor):
    for shared in (np.asarray(tensor), np.from_dlpack(tensor)):
        assert shared.ctypes.data == tensor.holder.address
    assert not np.shares_memory(np.array(tensor), tensor.numpy())
    assert np.asarray(tensor, "int8")[1, 1] == 5


@pytest.mark.parametrize(
    "dtype", ["float32", "float16", "int64", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
)
def test_pytorch_shares_the_memory_and_keeps_it_alive(arena, torch, ml_dtypes, dtype):
    tensor = Tensor((3, 2))
    tensor.mutable_data(arena, dtype)[:] = [[1, 2], [3, 4], [5, 6]]
    theirs = torch.from_dlpack(tensor.slice(1, 3))
    assert (theirs.dtype, theirs.float().tolist()) == (getattr(torch, dtype), [[3, 4], [5, 6]])
    theirs.fill_(8)
    assert tensor.numpy().astype(int).tolist() == [[1, 2], [8, 8], [8, 8]]
    assert arena.empty(1, theirs.dtype).dtype == np.dtype(getattr(ml_dtypes, dtype, dtype))
    del tensor
    assert arena.stats().requested == 6 * theirs.itemsize
    del theirs
    assert arena.stats().requested == 0


def test_an_ml_dtype_without_the_extra_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    with pytest.raises(MissingExtra, match=r"\[dtypes\]"):
        Tensor(dtype="bfloat16")
