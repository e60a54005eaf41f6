import os
import re
import subprocess
import sys

import numpy as np
import pytest

from jitalloc.errors import ArgumentError, OutOfMemory, StateError
from jitalloc.pools import CachePool, Manager, MemoryPool, SwapStats
from tests.conftest import ROOT
from tests.pools.support import linux, open_files

LAYERS = 4


def network(manager):
    for layer in range(LAYERS):
        steps = [layer, 2 * LAYERS - 1 - layer]
        manager.weight_pool.request(f"w{layer}", 16, "int64", steps)
        manager.tensor_pool.request(f"h{layer}", 16, "int64", steps)
    return manager


def train(manager, cycles):
    for _ in range(cycles):
        for layer in range(LAYERS):
            with manager.step(layer) as tensors:
                tensors[f"h{layer}"] = tensors[f"w{layer}"] + layer + 1
        for layer in reversed(range(LAYERS)):
            with manager.step(2 * LAYERS - 1 - layer):
                manager[f"w{layer}"] += manager[f"h{layer}"]


def weights(manager):
    return [set(manager[f"w{layer}"].tolist()) for layer in range(LAYERS)]


def after(cycles):
    return [{(layer + 1) * (2**cycles - 1)} for layer in range(LAYERS)]


@linux
def test_enable_swap_and_swap_path_reach_the_files_of_both_pools(tmp_path):
    with network(Manager(enable_swap=True, swap_path=tmp_path)) as manager:
        manager.allocate()
        for pool in (manager.weight_pool, manager.tensor_pool):
            assert (pool.enable_swap, pool.swap_path) == (True, str(tmp_path))
            assert isinstance(pool.memory_pool, CachePool)
        names = sorted(name.rsplit("-", 1)[0] for name in open_files(tmp_path))
        assert names == [f"tensor_pool-{os.getpid()}", f"weight_pool-{os.getpid()}"]
    assert not open_files(tmp_path)


def test_without_swap_there_is_no_file_and_no_budget():
    manager = network(Manager(False, "/no/such/folder", memory_budget=1))
    manager.allocate()
    train(manager, 2)
    manager.flush()
    assert type(manager.weight_pool.memory_pool) is MemoryPool
    assert (weights(manager), manager.stats) == (after(2), SwapStats())


@pytest.mark.parametrize("budget", [None, 256, 384, 512, 1024])
def test_one_budget_covers_both_pools_as_simulated(tmp_path, budget):
    writes = {f"h{layer}": [layer] for layer in range(LAYERS)}
    writes |= {f"w{layer}": [2 * LAYERS - 1 - layer] for layer in range(LAYERS)}
    manager = network(Manager(True, tmp_path, memory_budget=budget))
    manager.allocate()
    train(manager, 3)
    assert manager.stats == network(Manager()).simulate(budget, cycles=3, writes=writes)
    assert manager.stats.peak_resident == (budget or 256)
    assert weights(manager) == after(3)


def test_a_step_of_both_pools_must_fit_the_budget(tmp_path):
    manager = network(Manager(swap_path=tmp_path, memory_budget=255))
    with pytest.raises(OutOfMemory, match="256 B"):
        manager.allocate()
    assert not manager.weight_pool.allocated


@pytest.mark.parametrize("swap", [False, True])
def test_weights_stay_in_place_through_inference_and_back(tmp_path, swap):
    manager = network(Manager(swap, tmp_path, memory_budget=384))
    manager.allocate()
    train(manager, 1)
    held, training = manager["w0"], manager.size
    manager.finalize(end=LAYERS)
    assert manager.size == training - 3 * 128
    manager.finalize()
    train(manager, 1)
    assert weights(manager) == after(2)
    assert np.shares_memory(held, manager["w0"])


def test_a_batch_too_large_for_the_budget_leaves_the_weights(tmp_path):
    manager = network(Manager(True, tmp_path, memory_budget=384))
    manager.allocate()
    train(manager, 1)
    manager.tensor_pool.resize("h0", 48)
    with pytest.raises(OutOfMemory):
        manager.finalize()
    assert weights(manager) == after(1)


def test_the_last_steps_result_can_be_read_after_it(tmp_path):
    manager = network(Manager(True, tmp_path, memory_budget=256))
    manager.allocate()
    train(manager, 2)
    assert weights(manager) == after(2)
    assert set(manager["h0"]) == {2}


def test_misuse_is_named():
    manager = network(Manager())
    manager.tensor_pool.request("w0", 1, exec_order=[0])
    with pytest.raises(StateError, match="allocate"), manager.step(0):
        pass
    with pytest.raises(ArgumentError, match="both pools have"):
        manager["w0"]
    with pytest.raises(ArgumentError, match="no tensor 'loss'"):
        manager["loss"]
    for options in ({"enable_swap": "folder"}, {"swap_path": 3}, {"memory_budget": "lots"}):
        with pytest.raises(ArgumentError, match=next(iter(options))):
            Manager(**options)


@linux
def test_the_example_is_bit_identical_within_its_budget(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # its threads crawl on a busy machine
    example = ROOT / "examples" / "train_mlp_with_swap.py"
    options = ["--layers=24", "--width=1024", "--batch=8", "--iterations=2", "--budget=32MiB"]
    output = subprocess.check_output([sys.executable, example, *options], cwd=tmp_path, text=True)
    assert "bit-identical: True" in output
    assert float(re.search(r"([\d.]+) times the budget", output)[1]) <= 1.25
    measured, simulated = re.findall(r"[\d.]+ \w+ read, [\d.]+ \w+ written", output)
    assert measured == simulated
    assert not list(tmp_path.iterdir())
