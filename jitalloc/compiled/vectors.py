"""Vector instructions over a run of `RUN` cells of a column, which Numba would take one by one.

Each takes the column and the run's first row. A guard does not see these accesses.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jitalloc.compiled.plain import plainly
from jitalloc.compiled.struct import tagged, unguarded

RUN = 16

_I64 = ir.IntType(64)
_LANES = ir.VectorType(ir.IntType(32), RUN)


class _Run:
    """Emits the accesses to one run."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        column, cells = unguarded(context, builder, signature.args[0], values[0])
        self._builder, self._tag, self._align = builder, column.tag, column.bits // 8
        self.kind = ir.VectorType(ir.IntType(column.bits), RUN)
        self._pointer = builder.bitcast(builder.gep(cells, [values[1]]), self.kind.as_pointer())
        self.cells = tagged(builder, builder.load(self._pointer, align=self._align), self._tag)

    def store(self, cells: Any) -> None:
        tagged(self._builder, self._builder.store(cells, self._pointer, self._align), self._tag)

    def filled(self, value: Any) -> Any:
        """A vector with the value in every lane."""
        value = self._builder.trunc(value, self.kind.element)
        return self.shuffled(self._builder.insert_element(self.kind(None), value, _I64(0)), 0)

    def shuffled(self, cells: Any, lanes: Any) -> Any:
        chosen = np.broadcast_to(lanes, RUN).clip(0, RUN - 1).tolist()
        return self._builder.shuffle_vector(cells, cells, _LANES(chosen))

    def choose(self, comparison: str, at: Any, chosen: Any, others: Any) -> Any:
        """`chosen` in the lanes whose number compares so with `at`, and `others` elsewhere."""
        lanes = self._builder.icmp_signed(comparison, self.kind(list(range(RUN))), self.filled(at))
        return self._builder.select(lanes, chosen, others)


def _cells(column: Any, first: int) -> np.ndarray:
    return column.cells[first : first + RUN]


@plainly(lambda column, first, value: (_cells(column, first) >= value) @ (1 << np.arange(RUN)))
@intrinsic
def at_least(context: Any, column: Any, first: Any, value: Any) -> Any:
    """A bit for each cell that is at least `value`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        run = _Run(context, builder, signature, values)
        lanes = builder.icmp_signed(">=", run.cells, run.filled(values[2]))
        return builder.zext(builder.bitcast(lanes, ir.IntType(RUN)), _I64)

    return types.int64(column, types.int64, types.int64), generate


@plainly(lambda column, first: _cells(column, first).max())
@intrinsic
def highest(context: Any, column: Any, first: Any) -> Any:
    """The highest cell of an int64 column's run."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        run = _Run(context, builder, signature, values)
        kind, name = ir.FunctionType(_I64, [run.kind]), f"llvm.vector.reduce.smax.v{RUN}i64"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [run.cells])

    return types.int64(column, types.int64), generate


def _insert_plainly(column: Any, first: int, at: int, value: int) -> None:
    cells = _cells(column, first)
    cells[:] = np.insert(cells[:-1], at, value)


@plainly(_insert_plainly)
@intrinsic
def insert(context: Any, column: Any, first: Any, at: Any, value: Any) -> Any:
    """Put a value at a place in the run. The later cells move up, and the last is lost."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        run, at = _Run(context, builder, signature, values), values[2]
        moved = run.choose(">", at, run.shuffled(run.cells, np.arange(RUN) - 1), run.cells)
        run.store(run.choose("==", at, run.filled(values[3]), moved))
        return context.get_dummy_value()

    return types.none(column, types.int64, types.int64, types.int64), generate


def _delete_plainly(column: Any, first: int, at: int) -> None:
    cells = _cells(column, first)
    cells[:-1] = np.delete(cells, at)


@plainly(_delete_plainly)
@intrinsic
def delete(context: Any, column: Any, first: Any, at: Any) -> Any:
    """Take out the cell at a place in the run. The later cells move down, and the last stays."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        run = _Run(context, builder, signature, values)
        moved = run.shuffled(run.cells, np.arange(RUN) + 1)
        run.store(run.choose(">=", values[2], moved, run.cells))
        return context.get_dummy_value()

    return types.none(column, types.int64, types.int64), generate
