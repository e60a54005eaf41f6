"""A pool of weights and a pool of all other tensors, under one memory budget."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from jitalloc.errors import ArgumentError
from jitalloc.memory.arena import Arena
from jitalloc.memory.scratch import Folder
from jitalloc.pools.arguments import read_writes
from jitalloc.pools.memory_pool import Planner
from jitalloc.pools.specs import PlanOptions, PoolTensor, Spec, TensorLayout
from jitalloc.pools.tensor_pool import TensorPool, adopt, running, unknown_tensor
from jitalloc.support.arguments import listed
from jitalloc.swap.schedule import SwapStats, check_budget
from jitalloc.swap.timetable import Element
from jitalloc.units import Size


class Manager:
    """Owns `weight_pool` and `tensor_pool`. Its options are those of a `TensorPool`, for both.

    Request tensors from them, `allocate`, and then `with manager.step(n):` has that step's tensors
    in memory as `manager[name]`. The end of `with Manager() as manager:` deallocates.
    """

    def __init__(
        self,
        enable_swap: bool | None = None,
        swap_path: Folder = "",
        *,
        memory_budget: Size | None = None,
        prefetch: bool = True,
        arena: Arena | None = None,
        memmap: bool = True,
    ) -> None:
        new_pool = partial(
            TensorPool,
            enable_swap,
            swap_path,
            memory_budget=memory_budget,
            prefetch=prefetch,
            arena=arena,
            memmap=memmap,
        )
        self.weight_pool = new_pool(name="weight_pool")
        self.tensor_pool = new_pool(name="tensor_pool")
        self._pools = self.weight_pool, self.tensor_pool
        self.weight_pool._default_lifespan = "long"
        self._swapper = self.tensor_pool._swapper = self.weight_pool._swapper  # for one budget

    @property
    def enable_swap(self) -> bool:
        return self.weight_pool.enable_swap

    @property
    def swap_path(self) -> str:
        return self.weight_pool.swap_path

    @property
    def size(self) -> int:
        """The bytes that both plans need: in memory or, with swap, on disk."""
        return sum(pool.size for pool in self._pools)

    @property
    def stats(self) -> SwapStats:
        """The swap traffic of both pools so far. Waits for the background thread."""
        return self._swapper.stats()

    def finalize(
        self,
        planner: Planner = None,
        start: int = 0,
        end: int | None = None,
        *,
        time_limit: float = 0,
    ) -> None:
        """`TensorPool.finalize` for both pools. After an error, both are as they were."""
        options = PlanOptions.read(planner, start, end, time_limit)
        layouts = {pool: pool._plan(options) for pool in self._pools}
        if any(pool.allocated for pool in self._pools):
            self._check_budget(layouts.values())
        adopt(layouts, options)

    def allocate(self) -> None:
        """Allocate each pool that is not yet allocated. After an error, both are as they were.

        Raises `OutOfMemory` if the tensors of some step exceed the budget, and `FileError` if a
        swap file cannot be made.
        """
        self._check_budget([pool._finalized() for pool in self._pools])
        with contextlib.ExitStack() as undo:
            for pool in self._pools:
                if not pool.allocated:
                    pool.allocate()
                    undo.callback(pool.deallocate)
            undo.pop_all()

    def deallocate(self) -> None:
        """Give up the memory, the files and the data, and keep the plans."""
        for pool in self._pools:
            pool.deallocate()

    @contextlib.contextmanager
    def step(self, step: int, read_only: Iterable[str | PoolTensor] = ()) -> Iterator["Manager"]:
        """Keep the step's tensors in memory for the block of a `with`. Steps do not nest.

        `read_only` and the errors are those of `TensorPool.step`. With swap, it costs the moves
        that the step still needs.
        """
        specs: dict[TensorPool, list[Spec]] = {pool: [] for pool in self._pools}
        for name in listed(read_only):
            owner = self._owner(name)
            specs[owner].append(owner._spec(name))
        with running(step, specs):
            yield self

    def flush(self) -> None:
        """Swap all tensors out. Does nothing without swap."""
        with self._swapper.moving() as schedule:
            for element in schedule.residents():
                schedule.invalidate(element)

    def simulate(
        self,
        memory_budget: Size | None,
        *,
        cycles: int = 1,
        steps: Iterable[int] | None = None,
        writes: Mapping[str | PoolTensor, Iterable[int]] | None = None,
        flushed: bool = False,
    ) -> SwapStats:
        """`CachePool.simulate` for both pools, with `writes` by name. Swap need not be on."""
        elements = _elements(pool._finalized() for pool in self._pools)
        changes: dict[Element, set[int]] = {}
        for name, at in read_writes(writes).items():
            owner = self._owner(name)
            if element := owner._layout.elements.get(owner._spec(name).root.name):
                changes.setdefault(element, set()).update(at)
        return self._swapper.simulate(elements, memory_budget, steps, cycles, changes, flushed)

    def __getitem__(self, name: str | PoolTensor) -> np.ndarray:
        """The data of a tensor of either pool, swapped in if need be."""
        return self._owner(name)[name]

    def __setitem__(self, name: str | PoolTensor, values: ArrayLike) -> None:
        self._owner(name)[name] = values

    def __contains__(self, name: object) -> bool:
        return any(name in pool for pool in self._pools)

    def __iter__(self) -> Iterator[str]:
        return iter([*self.weight_pool, *self.tensor_pool])

    def __enter__(self) -> "Manager":
        return self

    def __exit__(self, *error: object) -> None:
        self.deallocate()

    def __repr__(self) -> str:
        weights, others = (len(pool._specs) for pool in self._pools)
        swap = "on" if self.enable_swap else "off"
        return f"<Manager of {weights:,} weights and {others:,} other tensors, swap {swap}>"

    def _owner(self, name: str | PoolTensor) -> TensorPool:
        owners = [pool for pool in self._pools if name in pool]
        if not owners:
            raise unknown_tensor(name, self)
        if len(owners) > 1:
            raise ArgumentError(f"both pools have a tensor {name!r}: ask one of them for it")
        return owners[0]

    def _check_budget(self, layouts: Iterable[TensorLayout]) -> None:
        if self.enable_swap:
            check_budget(_elements(layouts), self._swapper.budget)


def _elements(layouts: Iterable[TensorLayout]) -> list[Element]:
    return [element for layout in layouts for element in layout.elements.values()]
