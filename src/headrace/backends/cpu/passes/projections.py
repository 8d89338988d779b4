"""Hoists a recurrent cell's input projection out of its loop, as one multiplication.

    for t: dot(x[t], w)   ==   y = dot(x, w); for t: y[t]

A recurrent cell's input projection then runs at the speed of a large matmul, and its weights
leave the cache to the recurrent ones.
"""

from __future__ import annotations

from typing import Any

from headrace.ir import counting, sizes
from headrace.ir.core import Program, Value
from headrace.ir.rewrite import Rewriter
from headrace.ir.sizes import Size

_MAX_ELEMENTS = 1 << 24


def hoist_projections(program: Program) -> Program:
    return _Hoister(program).run(program)


class _Hoister(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program.body)
        self._trip_counts: dict[Value, list[Size]] = {}
        for loop in (x for x in program.body.walk() if x.op == "while"):
            counters = counting.counters(loop)
            limits = [limit for limit in counting.limits(loop) if limit is not None]
            self._trip_counts.update((loop.blocks[1].parameters[i], limits) for i in counters)

    def pure(self, old: Value, operands: list[Value], attrs: dict[str, Any]) -> Value:
        if old.op == "dot" and (attrs["batch"], attrs["contract"]) == (0, 1):
            row = counting.under(old.operands[0], "reshape")
            if (
                old.operands[1].depth < old.depth
                and (axis := self._swept_axis(row, old)) is not None
            ):
                sequence, start = (self.new[row.operands[i]] for i in (0, 1 + axis))
                steps = self.b.move_axis(sequence, axis, 0)
                stacked = self.b.emit(
                    "reshape", [steps], shape=(steps.shape[0], *operands[0].shape)
                )
                products = self.b.emit("dot", [stacked, operands[1]], **attrs)
                starts = [start, *[self.b.const(0, start.dtype)] * old.rank]
                taken = self.b.emit("dynamic_slice", [products, *starts], shape=(1, *old.shape))
                return self.b.emit("reshape", [taken], shape=old.shape)
        return super().pure(old, operands, attrs)

    def _swept_axis(self, row: Value, matmul: Value) -> int | None:
        """The axis of an outer value that the loop visits whole, one step in each iteration."""
        if row.op != "dynamic_slice" or row.operands[0].depth >= matmul.depth:
            return None
        whole = row.operands[0].shape
        cut = [axis for axis, size in enumerate(row.shape) if not sizes.same(size, whole[axis])]
        if len(cut) != 1 or not sizes.same(row.shape[cut[0]], 1):
            return None
        counter, length = counting.under(row.operands[1 + cut[0]], "convert"), whole[cut[0]]
        is_swept = any(sizes.same(limit, length) for limit in self._trip_counts.get(counter, ()))
        return cut[0] if is_swept and sizes.hint(length * matmul.size) <= _MAX_ELEMENTS else None
