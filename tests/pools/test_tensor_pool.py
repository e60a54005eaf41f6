import numpy as np
import pytest

from jitalloc.errors import ArgumentError, BoundsError, StateError
from jitalloc.memory import Arena, Tensor
from jitalloc.pools import TensorPool


@pytest.fixture(params=[False, True], ids=["memory", "swap"])
def pool(request, tmp_path):
    return TensorPool(request.param, tmp_path)


def test_a_tensor_is_an_aligned_array_of_zeros_and_a_tensor(pool):
    pool.request("odd", 3, "int8", [0])
    handle = pool.request(name="x", shape=(2, 3), dtype="float16", exec_order=[0], lifespan="short")
    pool.allocate()
    array = pool["x"]
    assert (type(array), array.shape, array.dtype) == (np.ndarray, (2, 3), np.float16)
    assert not array.any()
    assert array.ctypes.data % 64 == pool["odd"].ctypes.data % 64 == 0
    handle.tensor().slice(1, 2).numpy()[:] = 4
    assert array.tolist() == np.asarray(handle).tolist() == [[0, 0, 0], [4, 4, 4]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("x", 1), "already has a tensor 'x'"),
        (("", 1), "not empty"),
        (("y", (4, 0)), "no items"),
        (("y", (-4, -4)), "negative"),
        (("y", (2**40, 2**40)), "overflows"),
        (("y", 1, object), "not plain data"),
        (("y", 1, "(2,)f4"), "in its shape"),
        (("y", 1, "f4", [-1]), "each step of exec_order"),
        (("y", 1, "f4", [0], "lnog"), "did you mean 'long'"),
    ],
)
def test_a_bad_request_is_an_error_and_adds_nothing(pool, arguments, message):
    pool.request("x", 1)
    with pytest.raises(ArgumentError, match=message):
        pool.request(*arguments)
    assert list(pool) == ["x"]


@pytest.mark.parametrize(
    ("steps", "lifespan", "size"),
    [([0, 1], "short", 64), ([0, 2], "short", 128), ([0], "long", 128)],
)
def test_a_tensor_is_valid_through_its_last_step_or_for_ever(pool, steps, lifespan, size):
    pool.request("first", 64, "uint8", steps, lifespan)
    pool.request("second", 64, "uint8", [2, 3])
    assert pool.size == size


def test_a_view_of_a_view_points_at_the_root_and_extends_its_steps(pool):
    root = pool.request("root", (4, 4), "int32", [0])
    pool.view("rows", "root", (2, 4), [1], offset=4)
    pool.view("row", source="rows", shape=4, exec_order=[3], offset=4)
    pool.request("other", 16, "int32", [2])
    assert (root.exec_order, pool.size) == ((0, 1, 3), 128)
    pool.allocate()
    with pool.step(0):
        pool["root"] = np.arange(16).reshape(4, 4)
    with pool.step(2):
        pool["other"] = -1
    with pool.step(3):
        assert pool["row"].tolist() == [8, 9, 10, 11]
        assert np.shares_memory(pool["row"], pool["root"])


def test_a_view_lies_within_its_source(pool):
    root = pool.request("root", 16, "float32", [0])
    pool.view("half", "root", 8)
    for source, offset in (("root", 9), ("half", 1)):
        with pytest.raises(BoundsError, match=f"but '{source}' has"):
            pool.view("bad", source, 8, [5], offset)
    with pytest.raises(ArgumentError, match="no tensor 'rot': did you mean 'root'"):
        pool.view("bad", "rot", 8)
    assert (root.exec_order, list(pool)) == ((0,), ["root", "half"])


def test_extend_adds_steps_to_a_tensor_of_the_same_shape(pool):
    pool.request("x", (4, 4), "float32", [0])
    pool.request("y", (4, 4), "float32", [1])
    assert pool.size == 64
    with pytest.raises(ArgumentError, match=r"has the shape \(4, 4\), not \(16,\)"):
        pool.extend("x", 16, [2])
    assert pool.extend("x", (4, 4), [2]).exec_order == (0, 2)
    assert pool.size == 128


def test_a_placeholder_shows_outside_data_that_is_large_enough(pool):
    pool.placeholder("input", (2, 2), "float64")
    pool.view("last", "input", 1, [0], offset=3)
    pool.allocate()
    assert pool.size == 0
    with pytest.raises(StateError, match="fill_placeholder"):
        pool["input"]
    data = np.arange(6.0)
    pool.fill_placeholder("input", Tensor.from_buffer(data))
    for bad in (data[:3], data.astype("int64"), np.zeros(8)[::2]):
        with pytest.raises(ArgumentError):
            pool.fill_placeholder("input", bad)
    data[3] = 9
    assert (pool["input"].tolist(), pool["last"].tolist()) == ([[0, 1], [2, 9]], [9])


def network(pool):
    """Steps 0 to 2 go forward, and 3 to 5 go back."""
    pool.request("weight", 64, "uint8", [0, 5], "long")
    pool.request("moment", 64, "uint8", [5], "long")
    for layer in range(3):
        pool.request(f"h{layer}", 64, "uint8", [layer, layer + 1, 5 - layer])


def test_finalize_plans_only_the_steps_given(pool):
    network(pool)
    assert pool.size == 5 * 64
    pool.finalize("greedy", 0, 3)
    assert pool.size == 3 * 64
    pool.allocate()
    with pytest.raises(StateError, match="'moment' has no memory"):
        pool["moment"]
    with pytest.raises(BoundsError, match=r"step 3 is outside .* \[0, 3\)"), pool.step(3):
        pass


def test_long_lived_data_survives_finalize_even_if_unused(pool):
    network(pool)
    pool.allocate()
    pool["weight"], pool["moment"] = 1, 2
    for planner, end in (("greedy", 3), ("basic", None)):
        pool.finalize(planner=planner, start=0, end=end)
        for layer in range(3):
            with pool.step(layer):
                pool[f"h{layer}"] = 9
        assert (set(pool["weight"]), set(pool["moment"])) == ({1}, {2})


def test_a_new_batch_size_takes_effect_at_the_next_finalize(pool):
    pool.request("h", (2, 16), "float32", [0])
    pool.view("row", "h", 16, offset=16)
    pool.allocate()
    pool.resize("h", (1, 16))
    with pytest.raises(StateError, match="finalize"):
        pool["h"]
    with pytest.raises(BoundsError, match="view 'row'"):
        pool.finalize()
    pool.resize("h", (8, 16))
    pool.finalize()
    assert (pool["h"].shape, pool.size) == ((8, 16), 512)


def test_an_allocated_pool_refuses_what_would_need_new_memory_for_its_data(pool):
    network(pool)
    pool.allocate()
    for call in (
        lambda: pool.request("x", 1),
        lambda: pool.view("x", "h0", 1),
        lambda: pool.extend("h0", 64, [9]),
        lambda: pool.resize("weight", 1),
    ):
        with pytest.raises(StateError, match="while the pool is allocated"):
            call()


def test_a_failed_finalize_changes_nothing(pool):
    network(pool)
    pool.allocate()
    pool["h0"] = 3
    for arguments in (("gredy",), (None, 3, 3), (None, -1)):
        with pytest.raises(ArgumentError):
            pool.finalize(*arguments)
    assert (set(pool["h0"]), pool.size) == ({3}, 5 * 64)


@pytest.mark.parametrize("alignment", [1, 24, 256, 4096, 2**21])
@pytest.mark.parametrize("memory", ["own", "swap", "arena"])
def test_addresses_are_multiples_of_the_alignment(alignment, memory, tmp_path):
    arena = Arena("64MiB", "tlsf", alignment=8) if memory == "arena" else None
    pool = TensorPool(memory == "swap", tmp_path, alignment=alignment, arena=arena)
    sizes = {"a": 3, "b": 100, "c": 5000}
    for name, size in sizes.items():
        pool.request(name, size, "uint8", [0])
    pool.allocate()
    with pool.step(0):
        for name, size in sizes.items():
            assert pool[name].ctypes.data % alignment == 0
            assert pool[name].tolist() == [0] * size


@pytest.mark.parametrize("values", [np.ones(3), "text", [[1], [1, 2]], 2**70, object()])
def test_values_that_do_not_suit_a_tensor_are_refused_by_its_name(pool, values):
    pool.request("x", 2, "int32", [0])
    pool.placeholder("input", 2, "int32")
    pool.allocate()
    with pytest.raises(ArgumentError, match="tensor 'x' cannot take these values"):
        pool["x"] = values
    with pytest.raises(ArgumentError, match="'input'"):
        pool.fill_placeholder("input", values)
    assert not pool["x"].any()


def test_an_array_of_no_dims_is_not_an_exec_order(pool):
    with pytest.raises(ArgumentError, match="sequence of steps"):
        pool.request("x", 2, "int32", np.array(3))
