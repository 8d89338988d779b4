"""Multiplies by each part of a concat separately, so that the concat is never copied.

    dot(x, concat(a, b, columns))  ==  concat(dot(x, a), dot(x, b))
    dot(x, concat(a, b, rows))     ==  dot(x[:n], a) + dot(x[n:], b)

With few rows in `x`, the copy would cost more than the matmul. Attention over a cache and one new
position is the usual case.
"""

from __future__ import annotations

import functools
import operator
from typing import Any, NamedTuple

from headrace.backends.cpu.passes.weights import fixed_values
from headrace.ir import axes, sizes
from headrace.ir.core import Program, Value
from headrace.ir.rewrite import Rewriter
from headrace.ir.sizes import Size

_MAX_ROWS = 8
_MAX_PARTS = 3
_MIN_ELEMENTS = 1024


class _Joined(NamedTuple):
    concat: Value
    views: list[tuple[Value, int]]
    """From the concat to the matmul, each with the axis that the parts lie along."""
    axis: int


def multiply_parts(program: Program) -> Program:
    splitter = _Splitter(program)
    return splitter.run(program) if splitter.joined else program


class _Splitter(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program.body)
        self._uses, self._fixed = self.use_counts(), fixed_values(program)
        dots = (x.results[0] for x in program.body.walk() if x.op == "dot")
        self.joined = {dot: found for dot in dots if (found := self._right_operand(dot))}

    def _right_operand(self, dot: Value) -> _Joined | None:
        (left, right), batch = dot.operands, dot.attrs["batch"]
        rows = sizes.product(left.shape[batch : left.rank - dot.attrs["contract"]])
        if sizes.high(rows) > _MAX_ROWS or sizes.high(right.size) < _MIN_ELEMENTS:
            return None
        if right in self._fixed or right.depth < dot.depth:
            return None  # it is built once, and packed
        chain = [right]
        while chain[-1].op in ("reshape", "transpose"):
            chain.append(chain[-1].operands[0])
        concat = chain[-1]
        if concat.op != "concat" or len(concat.operands) > _MAX_PARTS:
            return None
        shapes = tuple(x.shape for x in (left, *chain, *concat.operands))
        if sizes.computed_in(shapes) or any(self._uses[x] != 1 for x in chain):
            return None
        axis, views = concat.attrs["axis"], []
        for view in reversed(chain[:-1]):
            same = (i for i in range(view.rank) if axes.operand_axes(view, i) == [axis])
            if (axis := next(same, None)) is None:
                return None
            views.append((view, axis))
        return _Joined(concat, views, axis) if axis >= batch else None

    def pure(self, old: Value, operands: list[Value], attrs: dict[str, Any]) -> Value:
        if old not in self.joined:
            return super().pure(old, operands, attrs)
        b, left, (concat, views, axis) = self.b, operands[0], self.joined[old]
        # Where the axis lies in the left operand if it is contracted, and else in the result.
        within = left.rank - attrs["contract"] + axis - attrs["batch"]
        is_contracted = within < left.rank
        matmuls: list[Value] = []
        start: Size = 0
        for part in map(self.new.__getitem__, concat.operands):
            length, factor = part.shape[concat.attrs["axis"]], left
            for view, along in views:
                part = b.emit(view.op, [part], **axes.resized(view, {along: length}))
            if is_contracted:
                starts = tuple(start if i == within else 0 for i in range(left.rank))
                shape = tuple(length if i == within else n for i, n in enumerate(left.shape))
                factor = b.emit("slice", [left], starts=starts, shape=shape, steps=(1,) * left.rank)
            matmuls.append(b.emit("dot", [factor, part], **attrs))
            start += length
        if is_contracted:
            return functools.reduce(operator.add, matmuls)
        return b.emit("concat", matmuls, axis=within - attrs["contract"])
