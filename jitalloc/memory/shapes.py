"""Checks on shapes and dtypes, made before any memory is touched."""

import functools
import math
import operator
from collections.abc import Iterable
from typing import Any, SupportsIndex

import numpy as np

from jitalloc.errors import ArgumentError, import_extra
from jitalloc.units import MAX_SIZE, format_size

Shape = tuple[int, ...]
ShapeLike = SupportsIndex | Iterable[SupportsIndex]

_MOST_DIMS = 32  # NumPy 1's limit
_ML_DTYPES = ("bfloat16", "float8_", "float6_", "float4_")


def as_dims(shape: Any) -> Shape:
    """Whole numbers, of any sign, whose product fits in 64 bits."""
    try:
        lengths: Any = shape if np.iterable(shape) else [shape]
        if len(lengths) > _MOST_DIMS:
            raise ArgumentError(f"a shape has at most {_MOST_DIMS} dims, not {len(lengths)}")
        dims = tuple(map(operator.index, lengths))
    except TypeError:
        raise ArgumentError(f"a shape is a sequence of whole numbers, not {shape!r}") from None
    if abs(math.prod(filter(None, dims))) >= 2**63:
        raise ArgumentError(f"shape {dims} overflows: its product does not fit in 64 bits")
    return dims


def as_dtype(dtype: Any) -> np.dtype:
    """What NumPy takes as a dtype, a name from ml-dtypes, or a PyTorch dtype."""
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    if isinstance(dtype, str) and dtype.startswith(_ML_DTYPES):
        import_extra("ml_dtypes", "dtypes")  # which teaches NumPy its names
    try:
        found = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        raise ArgumentError(f"unknown dtype {dtype!r}") from None
    if found.hasobject or not found.itemsize:
        raise ArgumentError(f"dtype {found} is not plain data of a fixed size")
    return found


def byte_count(dims: Shape, dtype: np.dtype) -> int:
    """The size of an array. Raises `ArgumentError` if no such array can exist."""
    if dims and min(dims) < 0:
        raise ArgumentError(f"shape {dims} has a negative dim")
    if math.prod(filter(None, dims)) * dtype.itemsize > MAX_SIZE:
        raise ArgumentError(
            f"shape {dims} of {dtype} overflows the largest size, {format_size(MAX_SIZE)}"
        )
    return math.prod(dims) * dtype.itemsize


@functools.lru_cache(4096, typed=True)
def layout_of(dtype: Any, *shape: Any) -> tuple[Shape, np.dtype, int]:
    """The checked dims, dtype and size. Raises `TypeError` for what cannot be hashed."""
    dims, dtype = as_dims(shape), as_dtype(dtype)
    return dims, dtype, byte_count(dims, dtype)
