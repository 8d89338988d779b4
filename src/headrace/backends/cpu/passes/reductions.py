"""Splits a long reduction over the first axis in two, so that threads can share the first part.

Each task then also reads one stretch of memory, and not a narrow column of all of it. The split
follows from the shape alone, so the result does not depend on the number of threads.
"""

from __future__ import annotations

from typing import Any

from headrace.ir import primitives, sizes
from headrace.ir.core import Program, Value
from headrace.ir.rewrite import Rewriter
from headrace.ir.sizes import Size

_LARGE = 1 << 16
_ROWS_OF_A_COLUMN = 64
_ELEMENTS_OF_A_PART = 1 << 12
_MOST_PARTS = 256
_MOST_STEPS = 16


def split_reductions(program: Program) -> Program:
    values = (x for instruction in program.body.walk() for x in instruction.results)
    return _Splitter(program).run(program) if any(map(_is_long, values)) else program


def _long_axis(value: Value) -> int:
    """The first axis of the operand that is not of size 1."""
    return next((i for i, n in enumerate(value.operands[0].shape) if not sizes.same(n, 1)), 0)


def _is_long(value: Value) -> bool:
    """An open size counts at its hint: most are short, and there a split would only cost."""
    if value.op != "reduce" or value.attrs["kind"] in primitives.ARG_REDUCTIONS:
        return False
    source, axis = value.operands[0], _long_axis(value)
    if axis not in value.attrs["axes"] or sizes.computed_in(source.shape):
        return False
    rows = sizes.hint(source.shape[axis])
    return sizes.hint(source.size) >= _LARGE and rows >= 2 * _part_length(value)


def _part_length(value: Value) -> int:
    """One that divides the rows, if there is one near the best."""
    shape, axis = value.operands[0].shape, _long_axis(value)
    rows, row = shape[axis], max(sizes.hint(sizes.product(shape[axis + 1 :])), 1)
    least = _ROWS_OF_A_COLUMN if sizes.hint(value.size) > 8 else -(-_ELEMENTS_OF_A_PART // row)
    if not isinstance(rows, int):
        return max(least, 1 << (sizes.hint(rows) // _MOST_PARTS).bit_length())
    wanted = max(least, rows // _MOST_PARTS)
    return next((n for n in range(wanted, wanted // 2, -1) if rows % n == 0), wanted)


class _Splitter(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program.body)
        self._uses = self.use_counts()

    def pure(self, old: Value, operands: list[Value], attrs: dict[str, Any]) -> Value:
        if not _is_long(old):
            return super().pure(old, operands, attrs)
        b, x, axis, kind = self.b, old.operands[0], _long_axis(old), attrs["kind"]
        length, rows = _part_length(old), x.shape[axis]
        count, rest = sizes.floordiv(rows, length), sizes.mod(rows, length)
        is_even = sizes.same(rest, 0)
        whole = operands[0] if is_even else self._rows(x, axis, 0, count * length)
        shape = count, *x.shape[:axis], length, *x.shape[axis + 1 :]
        axes = tuple(a + 1 for a in attrs["axes"])
        parts = b.emit("reduce", [b.emit("reshape", [whole], shape=shape)], kind=kind, axes=axes)
        if not is_even:
            last = b.emit("reduce", [self._rows(x, axis, count * length, rest)], **attrs)
            last = b.emit("reshape", [last], shape=(1, *last.shape))
            parts = b.emit("concat", [parts, last], axis=0)
        return b.emit("reduce", [parts], kind=kind, axes=(0,))

    def _rows(self, x: Value, axis: int, start: Size, count: Size, depth: int = 0) -> Value:
        """Of what `x` is made from, where it can: with two users, `x` itself would be stored."""
        if x.op in primitives.ELEMENTWISE and self._uses[x] == 1 and depth < _MOST_STEPS:
            operands = [self._rows(y, axis, start, count, depth + 1) for y in x.operands]
            return self.b.emit(x.op, operands, **x.attrs)
        starts = tuple(start if i == axis else 0 for i in range(x.rank))
        shape = *x.shape[:axis], count, *x.shape[axis + 1 :]
        return self.b.emit("slice", [self.new[x]], starts=starts, shape=shape, steps=(1,) * x.rank)
