"""Multiplies all the steps of a sequence by a loop's weights at once, before the loop.

    for t: dot(x[t], w)   ==   y = dot(x, w); for t: y[t]

A recurrent cell's input projection then runs at the speed of a matrix product, and its weights
leave the cache to the recurrent ones.
"""

from __future__ import annotations

from typing import Any

from headrace.ir import sizes
from headrace.ir.core import Instruction, Program, Value
from headrace.ir.rewrite import Rewriter
from headrace.ir.simplify import splat
from headrace.ir.sizes import Size

_MAX_ELEMENTS = 1 << 24


def hoist_projections(program: Program) -> Program:
    return _Hoister(program).run(program)


class _Hoister(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program.body)
        self._trip_counts: dict[Value, list[Size]] = {}
        for loop in (x for x in program.body.walk() if x.op == "while"):
            counters, limits = _counters(loop), _limits(loop)
            self._trip_counts.update((loop.blocks[1].parameters[i], limits) for i in counters)

    def pure(self, old: Value, operands: list[Value], attrs: dict[str, Any]) -> Value:
        if old.op == "dot" and (attrs["batch"], attrs["contract"]) == (0, 1):
            row = _under(old.operands[0], "reshape")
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

    def _swept_axis(self, row: Value, product: Value) -> int | None:
        """The axis of an outer value that the loop visits whole, one step in each iteration."""
        if row.op != "dynamic_slice" or row.operands[0].depth >= product.depth:
            return None
        whole = row.operands[0].shape
        cut = [axis for axis, size in enumerate(row.shape) if not sizes.same(size, whole[axis])]
        if len(cut) != 1 or not sizes.same(row.shape[cut[0]], 1):
            return None
        counter, length = _under(row.operands[1 + cut[0]], "convert"), whole[cut[0]]
        is_swept = any(sizes.same(limit, length) for limit in self._trip_counts.get(counter, ()))
        return cut[0] if is_swept and sizes.hint(length * product.size) <= _MAX_ELEMENTS else None


def _under(value: Value, op: str) -> Value:
    while value.op == op:
        value = value.operands[0]
    return value


def _counters(loop: Instruction) -> list[int]:
    """The positions of the state that counts 0, 1, 2 and on."""
    body = loop.blocks[1]
    return [
        i
        for i, (start, now, then) in enumerate(zip(loop.operands, body.parameters, body.results))
        if splat(start) == 0
        and then.op == "add"
        and then.operands[0] is now
        and splat(then.operands[1]) == 1
    ]


def _limits(loop: Instruction) -> list[Size]:
    """The sizes that the condition compares a counter with."""
    test = loop.blocks[0]
    counters = {test.parameters[i] for i in _counters(loop)}
    bounds = [
        x.operands[1] for x in test.instructions if x.op == "lt" and x.operands[0] in counters
    ]
    found = (_under(bound, "convert") for bound in bounds)
    limits = (x.attrs["size"] if x.op == "size" else splat(x) for x in found)
    return [limit for limit in limits if limit is not None]
