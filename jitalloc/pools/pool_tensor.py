"""The handle that a tensor pool gives for each tensor."""

from typing import Any

import numpy as np

from jitalloc.memory.shapes import Shape
from jitalloc.memory.tensor import Tensor
from jitalloc.pools.specs import Spec
from jitalloc.pools.tensor_table import TensorTable


class PoolTensor:
    """A tensor of a pool. The handle holds no memory: keep it between steps, not an array."""

    def __init__(self, table: TensorTable, spec: Spec) -> None:
        self._table, self._spec = table, spec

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
        return self._table.array(self._spec)

    def tensor(self) -> Tensor:
        """The data as a `Tensor`, without a copy."""
        return Tensor.from_buffer(self.numpy())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.tensor().__array__(dtype, copy)

    def __repr__(self) -> str:
        return f"<PoolTensor {self.name!r}: {self.shape} of {self.dtype}>"


def find_spec(table: TensorTable, name: object) -> Spec | None:
    """The table's tensor of that name or handle, if it has one."""
    if isinstance(name, PoolTensor):
        return name._spec if name._table is table else None
    return table.specs.get(name) if isinstance(name, str) else None
