"""Named tensors in planned memory."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jitalloc.errors import ArgumentError, BoundsError, JitallocError, StateError, unknown_name
from jitalloc.memory.arena import Arena
from jitalloc.memory.device import as_bytes
from jitalloc.memory.scratch import Folder, read_folder
from jitalloc.memory.shapes import ShapeLike, as_dtype
from jitalloc.memory.tensor import Tensor
from jitalloc.pools.arguments import MAX_STEP, positive_size, read_budget, read_name, read_steps
from jitalloc.pools.cache_pool import CachePool
from jitalloc.pools.memory_pool import MemoryPool, Planner
from jitalloc.pools.specs import PlanOptions, PoolTensor, Spec, TensorLayout, read_shape
from jitalloc.pools.swapper import Swapper, uninterrupted
from jitalloc.support.arguments import listed, whole_number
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
        memmap: bool = True,
    ) -> None:
        if not isinstance(enable_swap, bool | np.bool_ | None):
            raise ArgumentError(f"enable_swap must be True or False, not {enable_swap!r}")
        self._swap = memory_budget is not None if enable_swap is None else bool(enable_swap)
        if self._swap and arena is not None:
            raise ArgumentError("swap frees memory through arenas of its own: give no arena")
        self._name, self._folder = read_name(name, "a pool"), read_folder(swap_path)
        self._alignment = positive_size(alignment, "alignment")
        self._arena, self._memmap = arena, memmap
        self._swapper = Swapper(read_budget(memory_budget), bool(prefetch), self._alignment)
        self._default_lifespan = "short"
        self._specs: dict[str, Spec] = {}
        self._layout, self._options = self._new_layout(), PlanOptions()
        self._stale = True
        """Whether a tensor has been added or changed since the layout was planned."""
        self._read_only: set[Spec] = set()
        """The tensors, none of them a view, that the running step may not change."""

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
        """Add a tensor that the steps in `exec_order` use, and return its handle.

        A `"short"` tensor keeps its data from its first step to its last, and a `"long"` one until
        `deallocate`. The default is `"short"`, but `"long"` in a manager's `weight_pool`. Raises
        `ArgumentError` if the name is taken, and `StateError` while the pool is allocated.
        """
        lifespan = self._default_lifespan if lifespan is None else lifespan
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
        """Add a tensor that is part of `source`, from item number `offset` on.

        The view's steps are added to the source's. Raises `BoundsError` if it passes the end of
        the source, and otherwise as `request` does.
        """
        parent = self._spec(source)
        spec = self._new_spec(name, shape, parent.dtype, exec_order)
        spec.source = parent.root
        spec.offset = parent.offset + whole_number(offset, "offset") * parent.dtype.itemsize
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
        spec.shape, spec.data = read_shape(spec.name, shape, spec.dtype), None
        self._stale = True

    def fill_placeholder(self, name: str | PoolTensor, data: np.ndarray | Tensor) -> None:
        """Make a placeholder show `data`, without a copy.

        Raises `ArgumentError` unless `data` is contiguous, of the same dtype, and large enough.
        """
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
        spec.data = np.asarray(as_bytes(array))

    def finalize(
        self,
        planner: Planner = None,
        start: int = 0,
        end: int | None = None,
        *,
        time_limit: float = 0,
    ) -> None:
        """Plan the tensors that the steps [start, end) use, by default all.

        It costs one `jitalloc.plan`. An allocated pool stays allocated, and all its long-lived
        tensors keep their data, even those that these steps do not use. An error changes nothing.
        """
        options = PlanOptions.read(planner, start, end, time_limit)
        adopt({self: self._plan(options)}, options)

    def allocate(self) -> None:
        """Get the memory or the file, all zeros. Finalizes first if tensors have changed.

        Raises `OutOfMemory` if a step exceeds the budget, `FileError` if the swap file cannot be
        made, and `StateError` if the pool is already allocated.
        """
        self._finalized().pool.allocate()

    def deallocate(self) -> None:
        """Give up the memory, the file and the data, and keep the plan."""
        self._layout.pool.deallocate()

    @contextlib.contextmanager
    def step(self, step: int, read_only: Iterable[str | PoolTensor] = ()) -> Iterator["TensorPool"]:
        """Keep the step's tensors in memory for the block of a `with`.

        The tensors in `read_only` are given as arrays that cannot be written, as in
        `CachePool.step`. A view there stands for its whole source.

        Raises `BoundsError` outside the finalized steps, and `StateError` before `allocate` or,
        with swap, inside another step.
        """
        with running(step, {self: [self._spec(name) for name in listed(read_only)]}):
            yield self

    def __getitem__(self, name: str | PoolTensor) -> np.ndarray:
        """A tensor's data, without a copy, swapped in if need be.

        Raises `ArgumentError` for an unknown name, and `StateError` if the tensor has no memory.
        """
        return self._array(self._spec(name))

    def __setitem__(self, name: str | PoolTensor, values: ArrayLike) -> None:
        """Copy values into a tensor, as `pool[name][...] = values` does."""
        array = self[name]
        with _taking_values(self._spec(name).name):
            array[...] = values

    def __contains__(self, name: object) -> bool:
        if isinstance(name, PoolTensor):
            return self._specs.get(name.name) is name._spec
        return isinstance(name, str) and name in self._specs

    def __iter__(self) -> Iterator[str]:
        return iter(self._specs)

    def __repr__(self) -> str:
        return f"<TensorPool {self._name!r} of {len(self._specs):,} tensors>"

    def _new_spec(self, name: str, shape: ShapeLike, dtype: Any, exec_order: Any) -> Spec:
        self._layout.pool._require_unallocated("add a tensor")
        if read_name(name, "a tensor") in self._specs:
            raise ArgumentError(f"{self._name} already has a tensor {name!r}")
        if (dtype := as_dtype(dtype)).shape:
            raise ArgumentError(f"tensor {name!r}: put the dims of {dtype} in its shape")
        return Spec(name, read_shape(name, shape, dtype), dtype, read_steps(exec_order))

    def _add(self, spec: Spec) -> PoolTensor:
        self._specs[spec.name], self._stale = spec, True
        return PoolTensor(spec, self._array)

    def _spec(self, name: str | PoolTensor) -> Spec:
        if name not in self:
            raise unknown_tensor(name, self)
        return name._spec if isinstance(name, PoolTensor) else self._specs[name]

    def _new_layout(self) -> TensorLayout:
        if not self._swap:
            return TensorLayout(MemoryPool(alignment=self._alignment, arena=self._arena))
        pool = CachePool(self._name, self._folder, alignment=self._alignment, memmap=self._memmap)
        pool._swapper = self._swapper
        return TensorLayout(pool)

    def _plan(self, options: PlanOptions) -> TensorLayout:
        """A new layout, for `adopt`. The pool does not change."""
        keep = self._layout.long_lived_names() if self.allocated else []
        layout = self._new_layout()
        layout.plan(self._specs.values(), options, set(keep))
        return layout

    def _finalized(self) -> TensorLayout:
        """The layout, planned again with the last options if it is stale."""
        if self._stale:
            adopt({self: self._plan(self._options)}, self._options)
        return self._layout

    def _array(self, spec: Spec) -> np.ndarray:
        root = spec.root
        if root.placeholder:
            if root.data is None:
                raise StateError(f"placeholder {root.name!r} is empty: call fill_placeholder first")
            memory = root.data
        else:
            self._require_ready(resized=self._stale and not root.long_lived)
            if root.name not in self._layout.elements:
                raise StateError(f"tensor {spec.name!r} has no memory: no finalized step uses it")
            memory = self._layout.bytes_of(root.name)
        if spec.source:  # either may have been resized
            spec.check_within(root)
        memory = memory[spec.offset : spec.offset + spec.nbytes]
        if root in self._read_only:
            memory.flags.writeable = False
        return memory.view(spec.dtype).reshape(spec.shape)

    def _require_step(self, step: int) -> None:
        self._require_ready(resized=self._stale)
        if step not in (span := self._options.span):
            end = "..." if span.stop == MAX_STEP else span.stop
            raise BoundsError(f"step {step} is outside the finalized steps [{span.start}, {end})")

    def _require_ready(self, resized: bool) -> None:
        self._layout.pool._require_allocated()
        if resized:
            raise StateError("a tensor has been resized: call finalize() first")


def adopt(layouts: Mapping[TensorPool, TensorLayout], options: PlanOptions) -> None:
    """Give pools the layouts from their `_plan`. Allocated ones keep their long-lived data.

    All new memory is allocated and filled before any pool changes, so an error changes nothing.
    """
    with contextlib.ExitStack() as undo:
        for owner, layout in layouts.items():
            if owner.allocated and not layout.fits_in(owner._layout):
                undo.callback(layout.pool.deallocate)
                layout.pool.allocate()
                layout.copy_long_lived(owner._layout)
        with uninterrupted():
            undo.pop_all()
            for owner, layout in layouts.items():
                if owner.allocated and not layout.pool.allocated:
                    owner._layout.pool._take_steps(layout.pool)
                else:
                    owner.deallocate()
                    owner._layout = layout
                owner._options, owner._stale = options, False


@contextlib.contextmanager
def running(step: int, read_only: Mapping[TensorPool, list[Spec]]) -> Iterator[None]:
    """Run a step of pools that share a swapper, each with its read-only tensors."""
    step, elements = whole_number(step, "step"), set()
    for pool, specs in read_only.items():
        pool._require_step(step)
        planned = pool._layout.elements
        elements |= {planned[spec.root.name] for spec in specs if spec.root.name in planned}
    before = {pool: pool._read_only for pool in read_only}  # without swap, steps may nest
    first = next(iter(read_only))
    with first._swapper.step(step, elements) if first._swap else contextlib.nullcontext():
        try:
            for pool, specs in read_only.items():
                pool._read_only = {spec.root for spec in specs}
            yield
        finally:
            for pool in read_only:
                pool._read_only = before[pool]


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
