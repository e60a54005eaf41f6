"""Gives a policy or an observer random numbers of its own.

Compiled `np.random` and `random` each draw from a generator that belongs to the thread. Code that
draws has two seeded generators at the start of its record, and swaps them with the thread's while
it runs. They are copied with the record, so a replay draws the same numbers wherever it goes on.
"""

import ctypes
import functools
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.cpython.randomimpl import get_state_ptr
from numba.extending import intrinsic

from jitalloc.compiled.plain import plainly

_TWISTER = np.dtype([("at", "i4"), ("words", "u4", 624), ("has_normal", "i4"), ("normal", "f8")])
"""A Mersenne twister, as Numba lays it out."""


def with_generators(fields: Mapping[str, Any], seed: int) -> dict[str, Any]:
    """The fields of a record, after generators as `np.random.seed` and `random.seed` leave them."""
    return {"_generators": _seeded(seed), **fields}


@functools.lru_cache(maxsize=64)
def _seeded(seed: int) -> np.ndarray:
    return _saved(np.random.RandomState(seed % 2**32), random.Random(seed)).view(np.int64)


def _saved(of_numpy: Any, of_python: Any) -> np.ndarray:
    (_, words, at, *normal), (_, state, spare) = of_numpy.get_state(), of_python.getstate()
    rows = [(at, words, *normal), (state[-1], state[:-1], spare is not None, spare or 0)]
    return np.array(rows, _TWISTER)


def _swap_plainly(record: int) -> None:
    own = np.asarray((ctypes.c_uint8 * (2 * _TWISTER.itemsize)).from_address(record)).view(_TWISTER)
    (at, words, has_normal, normal), (place, state, has_spare, spare) = own.copy().tolist()
    own[:] = _saved(np.random, random)
    np.random.set_state(("MT19937", words, at, has_normal, normal))
    random.setstate((3, (*state.tolist(), place), spare if has_spare else None))


@plainly(lambda record: _swap_plainly(int(record)))
@intrinsic
def swap_generators(context: Any, record: Any) -> Any:
    """Exchange the thread's generators with those of the record at an address."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        # Word by word: LLVM takes half a minute over a copy through a buffer of this size.
        words, pointer = _TWISTER.itemsize // 8, ir.IntType(64).as_pointer()
        for number, name in enumerate(("np", "py")):
            own = builder.gep(
                builder.inttoptr(values[0], pointer), [cgutils.intp_t(number * words)]
            )
            threads = builder.bitcast(get_state_ptr(context, builder, name), pointer)
            with cgutils.for_range(builder, cgutils.intp_t(words)) as loop:
                cells = [builder.gep(each, [loop.index]) for each in (own, threads)]
                for value, cell in zip([*map(builder.load, cells)], cells[::-1], strict=True):
                    builder.store(value, cell)
        return context.get_dummy_value()

    return types.none(types.int64), generate
