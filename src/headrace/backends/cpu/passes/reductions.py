"""Splits a long reduction over the first axis in two, so that threads can share the first part.

Each task then also reads one stretch of memory, and not a narrow column of all of it. The split
follows from the shape alone, so the result does not depend on the number of threads.
"""

from __future__ import annotations

from typing import Any

from headrace.ir import primitives, sizes
from headrace.ir.core import Program, Value
from headrace.ir.rewrite import Rewriter

_LARGE = 1 << 16
_ROWS_OF_A_COLUMN = 64


def split_reductions(program: Program) -> Program:
    if not any(_part_length(x) for instruction in program.body.walk() for x in instruction.results):
        return program
    return _Splitter(program.body).run(program)


def _long_axis(value: Value) -> int:
    """The first axis of the operand that is not of size 1."""
    return next((i for i, n in enumerate(value.operands[0].shape) if not sizes.same(n, 1)), 0)


def _part_length(value: Value) -> int | None:
    if value.op != "reduce" or value.attrs["kind"] in primitives.ARG_REDUCTIONS:
        return None
    source, axis = value.operands[0], _long_axis(value)
    if axis not in value.attrs["axes"] or not sizes.is_static(source.shape) or source.size < _LARGE:
        return None
    rows, keeps_columns = int(source.shape[axis]), value.size > 8
    wanted = max(_ROWS_OF_A_COLUMN, rows // 256) if keeps_columns else -(-rows // 16)
    if rows < 2 * wanted:
        return None
    return next((n for n in range(wanted, wanted // 2, -1) if rows % n == 0), None)


class _Splitter(Rewriter):
    def pure(self, old: Value, operands: list[Value], attrs: dict[str, Any]) -> Value:
        if not (length := _part_length(old)):
            return super().pure(old, operands, attrs)
        x, axis, kind = operands[0], _long_axis(old), attrs["kind"]
        parts = self.b.reshape(
            x, (x.shape[axis] // length, *x.shape[:axis], length, *x.shape[axis + 1 :])
        )
        return self.b.reduce(kind, self.b.reduce(kind, parts, [a + 1 for a in attrs["axes"]]), [0])
