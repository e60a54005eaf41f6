"""Named tensors in planned memory."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jitalloc.errors import ArgumentError, BoundsError, JitallocError, StateError, unknown_name
from jitalloc.memory.arena import Arena
from jitalloc.memory.device import as_bytes
from jitalloc.memory.shapes import ShapeLike, as_dtype
from jitalloc.memory.tensor import Tensor
from jitalloc.pools.arguments import (
    MAX_STEP,
    Folder,
    positive_size,
    read_budget,
    read_folder,
    read_name,
    read_steps,
    whole,
)
from jitalloc.pools.cache_pool import CachePool
from jitalloc.pools.memory_pool import MemoryPool, Planner
from jitalloc.pools.pool_tensor import PoolTensor
from jitalloc.pools.specs import Layout, Planning, Spec, read_shape
from jitalloc.pools.swapper import Swapper
from jitalloc.units import Size

LIFESPANS = ("short", "long")


class TensorPool:
    """Request tensors, `finalize`, `allocate`, and then `pool[name]` is a NumPy array.

    With `enable_swap`, which a `memory_budget` implies, the memory is a `CachePool` with a file in
    `swap_path`. Otherwise it is a `MemoryPool` on `arena`, and the options of swap are ignored.
    """

    def __init__(
        self,
        enable_swap: bool | None = None,
        swap_path: Folder = "",
        *,
        memory_budget: Size | None = None,
        prefetch: bool = True,
        name: str = "tensor_pool",
        alignment: Size = 64,
        arena: Arena | None = None,
    ) -> None:
        if not isinstance(enable_swap, bool | np.bool_ | None):
            raise ArgumentError(f"enable_swap must be True or False, not {enable_swap!r}")
        self._swap = memory_budget is not None if enable_swap is None else bool(enable_swap)
        if self._swap and arena is not None:
            raise ArgumentError("swap frees memory through arenas of its own: give no arena")
        self._name, self._folder = read_name(name, "a pool"), read_folder(swap_path)
        self._alignment, self._arena = positive_size(alignment, "alignment"), arena
        self._swapper = Swapper(read_budget(memory_budget), bool(prefetch), self._alignment)
        self._lifespan = "short"
        self._specs: dict[str, Spec] = {}
        self._layout = Layout(self._new_pool())
        self._planning = Planning()
        self._stale = True

    @property
    def enable_swap(self) -> bool:
        return self._swap

    @property
    def swap_path(self) -> str:
        return self._folder

    @property
    def memory_pool(self) -> MemoryPool:
        """The pool of the present plan, which is a `CachePool` with swap on."""
        return self._finalized().pool

    @property
    def size(self) -> int:
        """The bytes that the plan needs."""
        return self.memory_pool.size

    @property
    def allocated(self) -> bool:
        return self._layout.pool.allocated

    def request(
        self,
        name: str,
        shape: ShapeLike,
        dtype: Any = "float32",
        exec_order: Iterable[int] = (),
        lifespan: str | None = None,
    ) -> PoolTensor:
        """A tensor that is valid from its first step to its last or, if `"long"`, for ever.

        The default lifespan is `"short"`, but `"long"` in a manager's `weight_pool`.
        """
        lifespan = self._lifespan if lifespan is None else lifespan
        if lifespan not in LIFESPANS:
            raise unknown_name("lifespan", lifespan, LIFESPANS)
        spec = self._new_spec(name, shape, dtype, exec_order)
        spec.long_lived = lifespan == "long"
        return self._add(spec)

    def view(
        self,
        name: str,
        source: str | PoolTensor,
        shape: ShapeLike,
        exec_order: Iterable[int] = (),
        offset: int = 0,
    ) -> PoolTensor:
        """Part of another tensor, from its item `offset` on. Its steps extend its source's."""
        parent = self._spec(source)
        spec = self._new_spec(name, shape, parent.dtype, exec_order)
        spec.source = parent.root
        spec.offset = parent.offset + whole(offset, "offset") * parent.dtype.itemsize
        spec.check_within(parent)
        spec.add_steps(spec.steps)
        return self._add(spec)

    def placeholder(self, name: str, shape: ShapeLike, dtype: Any = "float32") -> PoolTensor:
        """A tensor with no pool memory, whose data comes from `fill_placeholder`."""
        spec = self._new_spec(name, shape, dtype, ())
        spec.placeholder = True
        return self._add(spec)

    def extend(
        self, name: str | PoolTensor, shape: ShapeLike, exec_order: Iterable[int]
    ) -> PoolTensor:
        """Add steps to a tensor, which must have that shape."""
        self._layout.pool._require_unallocated("extend a tensor")
        spec = self._spec(name)
        if (dims := read_shape(spec.name, shape, spec.dtype)) != spec.shape:
            raise ArgumentError(f"tensor {spec.name!r} has the shape {spec.shape}, not {dims}")
        spec.add_steps(read_steps(exec_order))
        return self._add(spec)

    def resize(self, name: str | PoolTensor, shape: ShapeLike) -> None:
        """Change a shape, as for a new batch size. The pool must then be finalized again."""
        spec = self._spec(name)
        if spec.long_lived:
            self._layout.pool._require_unallocated(f"resize the long-lived {spec.name!r}")
        spec.shape, spec.filling = read_shape(spec.name, shape, spec.dtype), None
        self._stale = True

    def fill_placeholder(self, name: str | PoolTensor, data: np.ndarray | Tensor) -> None:
        """Point a placeholder, without a copy, at contiguous data of its dtype and enough items."""
        spec = self._spec(name)
        if not spec.placeholder:
            raise ArgumentError(f"tensor {spec.name!r} is not a placeholder")
        with _taking_values(spec.name):
            array = np.asarray(data)
        if array.dtype != spec.dtype or array.nbytes < spec.nbytes:
            raise ArgumentError(
                f"placeholder {spec.name!r} needs {spec.shape} of {spec.dtype}, "
                f"not {array.shape} of {array.dtype}"
            )
        spec.filling = np.asarray(as_bytes(array))

    def finalize(
        self,
        planner: Planner = None,
        start: int = 0,
        end: int | None = None,
        *,
        time_limit: float = 0,
    ) -> None:
        """Plan the tensors that the steps [start, end) use, by default all.

        An allocated pool stays so, and keeps the data of its long-lived tensors, used or not.
        """
        planning = Planning.read(planner, start, end, time_limit)
        self._adopt(self._prepare(planning), planning)

    def allocate(self) -> None:
        """Get the memory or the file, all zeros. Finalizes first if tensors have changed."""
        self._finalized().pool.allocate()

    def deallocate(self) -> None:
        """Give up the memory, the file and the data, and keep the plan."""
        self._layout.pool.deallocate()

    @contextlib.contextmanager
    def step(self, step: int) -> Iterator["TensorPool"]:
        """Keep the step's tensors in memory for the block of a `with`."""
        step = self._runnable(step)
        with self._swapper.step(step) if self._swap else contextlib.nullcontext():
            yield self

    def __getitem__(self, name: str | PoolTensor) -> np.ndarray:
        """A tensor's data, swapped in if need be."""
        spec = self._spec(name)
        root = spec.root
        if root.placeholder:
            if root.filling is None:
                raise StateError(f"placeholder {root.name!r} is empty: call fill_placeholder first")
            spec.check_within(root)
            memory = root.filling
        else:
            self._require_ready()
            if root.name not in self._layout.elements:
                raise StateError(f"tensor {spec.name!r} has no memory: no finalized step uses it")
            memory = self._layout.bytes_of(root.name)
        return memory[spec.offset : spec.offset + spec.nbytes].view(spec.dtype).reshape(spec.shape)

    def __setitem__(self, name: str | PoolTensor, values: ArrayLike) -> None:
        """Copy values into a tensor, as `pool[name][...] = values` does."""
        array = self[name]
        with _taking_values(self._spec(name).name):
            array[...] = values

    def __contains__(self, name: object) -> bool:
        if isinstance(name, PoolTensor):
            return name._pool is self
        return isinstance(name, str) and name in self._specs

    def __iter__(self) -> Iterator[str]:
        return iter(self._specs)

    def __repr__(self) -> str:
        return f"<TensorPool {self._name!r} of {len(self._specs):,} tensors>"

    def _new_pool(self) -> MemoryPool:
        if not self._swap:
            return MemoryPool(alignment=self._alignment, arena=self._arena)
        pool = CachePool(self._name, self._folder, alignment=self._alignment)
        pool._swapper = self._swapper
        return pool

    def _new_spec(self, name: str, shape: ShapeLike, dtype: Any, exec_order: Any) -> Spec:
        self._layout.pool._require_unallocated("add a tensor")
        if read_name(name, "a tensor") in self._specs:
            raise ArgumentError(f"{self._name} already has a tensor {name!r}")
        if (dtype := as_dtype(dtype)).shape:
            raise ArgumentError(f"tensor {name!r}: put the dims of {dtype} in its shape")
        return Spec(name, read_shape(name, shape, dtype), dtype, read_steps(exec_order))

    def _add(self, spec: Spec) -> PoolTensor:
        self._specs[spec.name], self._stale = spec, True
        return PoolTensor(self, spec)

    def _spec(self, name: str | PoolTensor) -> Spec:
        if name not in self:
            raise unknown_tensor(name, self._specs)
        return name._spec if isinstance(name, PoolTensor) else self._specs[name]

    def _prepare(self, planning: Planning) -> Layout:
        layout, keep = Layout(self._new_pool()), self._layout.lasting() if self.allocated else []
        layout.plan(self._specs.values(), planning, set(keep))
        return layout

    def _adopt(self, layout: Layout, planning: Planning) -> None:
        self._layout = layout.succeed(self._layout) if self.allocated else layout
        self._planning, self._stale = planning, False

    def _finalized(self) -> Layout:
        if self._stale:
            self._adopt(self._prepare(self._planning), self._planning)
        return self._layout

    def _require_ready(self) -> None:
        self._layout.pool._require_allocated()
        if self._stale:
            raise StateError("a tensor has been resized: call finalize() first")

    def _runnable(self, step: int) -> int:
        step, span = whole(step, "step"), self._planning.span
        self._require_ready()
        if step not in span:
            end = "..." if span.stop == MAX_STEP else span.stop
            raise BoundsError(f"step {step} is outside the finalized steps [{span.start}, {end})")
        return step


@contextlib.contextmanager
def _taking_values(name: str) -> Iterator[None]:
    """Name the tensor when NumPy, or the library that the values are from, refuses them."""
    try:
        yield
    except JitallocError:
        raise
    except (ValueError, TypeError, OverflowError, RuntimeError) as error:
        raise ArgumentError(f"tensor {name!r} cannot take these values: {error}") from None


def unknown_tensor(name: object, known: Iterable[str]) -> ArgumentError:
    """The error for an unknown name. It lists only the nearest, since a model has thousands."""
    nearest = difflib.get_close_matches(str(name), list(known), n=1)
    hint = f": did you mean {nearest[0]!r}?" if nearest else ""
    return ArgumentError(f"there is no tensor {name!r}{hint}")
