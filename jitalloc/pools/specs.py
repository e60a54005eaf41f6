"""What a tensor pool knows of each tensor, and a layout of them all in one memory pool."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jitalloc.errors import ArgumentError, BoundsError
from jitalloc.memory.shapes import Shape, as_dims, byte_count
from jitalloc.memory.tensor import Tensor
from jitalloc.pools.arguments import MAX_STEP, read_range
from jitalloc.pools.memory_pool import MemoryPool, Planner
from jitalloc.swap.timetable import Element


@dataclass(eq=False)
class Spec:
    name: str
    shape: Shape
    dtype: np.dtype
    steps: tuple[int, ...]
    long_lived: bool = False
    placeholder: bool = False
    source: "Spec | None" = None
    """For a view, the tensor that owns the memory, which is never a view itself."""
    offset: int = 0
    """In bytes, from the start of the source."""
    data: np.ndarray | None = None
    """A placeholder's bytes, which the user owns."""

    @property
    def root(self) -> "Spec":
        return self.source or self

    @property
    def nbytes(self) -> int:
        return byte_count(self.shape, self.dtype)

    def add_steps(self, steps: Iterable[int]) -> None:
        for spec in {self, self.root}:
            spec.steps = tuple(sorted({*spec.steps, *steps}))

    def check_within(self, source: "Spec") -> None:
        first = self.offset - source.offset
        stop = first + self.nbytes
        if stop > source.nbytes:
            item = self.dtype.itemsize
            raise BoundsError(
                f"view {self.name!r} covers the items [{first // item}, {stop // item}), "
                f"but {source.name!r} has {source.nbytes // item}"
            )


class PoolTensor:
    """A tensor of a pool. The handle holds no memory: keep it between steps, not an array."""

    def __init__(self, spec: Spec, array_of: Callable[[Spec], np.ndarray]) -> None:
        self._spec, self._array_of = spec, array_of

    @property
    def name(self) -> str:
        return self._spec.name

    @property
    def shape(self) -> Shape:
        return self._spec.shape

    @property
    def dtype(self) -> np.dtype:
        return self._spec.dtype

    @property
    def exec_order(self) -> tuple[int, ...]:
        """The steps that use it or one of its views."""
        return self._spec.steps

    def numpy(self) -> np.ndarray:
        """The data, without a copy: the same as `pool[name]`."""
        return self._array_of(self._spec)

    def tensor(self) -> Tensor:
        """The data as a `Tensor`, without a copy."""
        return Tensor.from_buffer(self.numpy())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.tensor().__array__(dtype, copy)

    def __repr__(self) -> str:
        return f"<PoolTensor {self.name!r}: {self.shape} of {self.dtype}>"


def read_shape(name: str, shape: Any, dtype: np.dtype) -> Shape:
    dims = as_dims(shape)
    if not byte_count(dims, dtype):
        raise ArgumentError(f"tensor {name!r} has no items: its shape is {dims}")
    return dims


class PlanOptions(NamedTuple):
    """The arguments of `finalize`."""

    planner: Planner = None
    span: range = range(MAX_STEP)
    time_limit: float = 0

    @classmethod
    def read(
        cls, planner: Planner, start: int, end: int | None, time_limit: float
    ) -> "PlanOptions":
        return cls(planner, read_range(start, MAX_STEP if end is None else end), time_limit)


@dataclass(eq=False)
class TensorLayout:
    """The tensors that have memory, by name, and the pool that holds them."""

    pool: MemoryPool
    elements: dict[str, Element] = field(default_factory=dict)

    def plan(self, specs: Iterable[Spec], options: PlanOptions, keep: set[str]) -> None:
        """Plan the tensors that `options.span` uses, and the long-lived ones named in `keep`."""
        planner, span, time_limit = options
        for spec in specs:
            if spec.source:
                spec.check_within(spec.source)
            if spec.source or spec.placeholder:
                continue
            steps = [step for step in spec.steps if step in span]
            if steps or (spec.long_lived and (spec.name in keep or not spec.steps)):
                start, end = (span[0], span[-1]) if spec.long_lived else (steps[0], steps[-1])
                token = self.pool.request(
                    spec.nbytes, start, end + 1, steps, long_lived=spec.long_lived
                )
                self.elements[spec.name] = self.pool._element(token)
        self.pool.plan(planner, time_limit=time_limit)

    def long_lived_names(self) -> list[str]:
        return [name for name, element in self.elements.items() if element.long_lived]

    def bytes_of(self, name: str) -> np.ndarray:
        return self.pool.get(self.elements[name].id)

    def fits_in(self, old: "TensorLayout") -> bool:
        """Whether the memory of `old` can serve this layout, with every tensor where it is."""
        if list(self.elements) != list(old.elements):
            return False
        pairs = list(zip(self.elements.values(), old.elements.values(), strict=True))
        return all(ours.long_lived for ours, _ in pairs) or all(
            (ours.offset, ours.length, ours.steps) == (theirs.offset, theirs.length, theirs.steps)
            for ours, theirs in pairs
        )

    def copy_long_lived(self, old: "TensorLayout") -> None:
        for name in old.long_lived_names():
            source = old.bytes_of(name)
            self.bytes_of(name)[:] = source
