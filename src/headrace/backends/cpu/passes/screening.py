"""Finds the argmax of a vector times a large matrix without reading most of the matrix.

Such a matmul, as before the `argmax` of a greedy decoder, waits for memory. A copy of the weights
in 8 bits gives each sum within a proven bound. Only the columns that may then still be the best
are computed from the real weights, so the answer is the full matmul's.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

from headrace.backends.cpu.passes.narrow import stored_dtype
from headrace.backends.cpu.passes.weights import fixed_values
from headrace.dtypes import FLOAT32, INT8, INT32
from headrace.ir import sizes
from headrace.ir.core import Program, Value
from headrace.ir.rewrite import Rewriter
from headrace.ir.simplify import splat

_LEAST_WEIGHTS = 1 << 22  # fewer stay in the last cache
_LEAST_TERMS = 128  # with fewer, passes over the sums cost as much as the weights
_MOST_ROWS = 12  # more keep the processor busy while the weights arrive
_SHARE = 64  # if over one column in so many is left, the full matmul is quicker
_MOST_STEPS = 16


def screen_matmuls(program: Program) -> Program:
    rewriter = _Screening(program)
    return rewriter.run(program) if rewriter.chains else program


def _rising_operands(x: Value) -> tuple[Value, ...]:
    """Those that `x` never falls with, element by element, even as rounded."""
    if x.op in ("add", "max", "min"):
        return x.operands
    if x.op == "select":
        return x.operands[1:]
    if x.op in ("mul", "div"):
        return x.operands[:1] if 0 < (splat(x.operands[1]) or 0) < math.inf else ()
    is_view = x.op == "reshape" or (x.op == "slice" and x.attrs["steps"][-1:] == (1,))
    keeps_rows = is_view and sizes.same_shape(x.shape[-1:], x.operands[0].shape[-1:])
    return x.operands[:1] if x.op == "sub" or keeps_rows else ()


class _Screening(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program.body)
        self._uses, self._fixed = self.use_counts(), fixed_values(program)
        self.chains: dict[Value, list[Value]] = {}
        """For an `argmax`, the matmul and the steps from there to its operand."""
        for best in (x.results[0] for x in program.body.walk() if x.op == "reduce"):
            is_by_row = best.attrs == {"kind": "argmax", "axes": (best.rank,)}
            if is_by_row and (chain := self._chain(best.operands[0], best.depth, _MOST_STEPS)):
                self.chains[best] = chain

    def _chain(self, x: Value, depth: int, steps: int) -> list[Value]:
        if self._uses[x] != 1 or x.depth != depth or x in self._fixed or not steps:
            return []
        if x.op == "dot":
            return [x] if self._is_worth_it(x) else []
        chains = (self._chain(operand, depth, steps - 1) for operand in _rising_operands(x))
        return next(([*chain, x] for chain in chains if chain), [])

    def _is_worth_it(self, dot: Value) -> bool:
        w = dot.operands[1]
        return (
            (dot.attrs["batch"], dot.attrs["contract"], w.rank, w.dtype) == (0, 1, 2, FLOAT32)
            and w in self._fixed
            and stored_dtype(w) is None
            and int(w.size) >= _LEAST_WEIGHTS
            and _LEAST_TERMS <= int(w.shape[0]) <= int(w.shape[1])
            and sizes.low(sizes.product(dot.shape[:-1])) <= _MOST_ROWS
        )

    def pure(self, old: Value, operands: list[Value], attrs: dict[str, Any]) -> Value:
        if old not in self.chains:
            return super().pure(old, operands, attrs)
        b, chain = self.b, self.chains[old]
        x, w = (self.new[operand] for operand in chain[0].operands)
        rows = sizes.product(x.shape[:-1])
        x = b.emit("reshape", [x], shape=(rows, x.shape[-1]))

        def best(sums: Value) -> list[Value]:
            return [b.emit("reduce", [self._after(chain, sums)], **attrs)]

        def screened() -> tuple[Value, Value]:
            low, high = (self._after(chain, bound) for bound in self._bounds(x, w))
            floor = b.reduce("max_number", low, [-1])
            floor = b.emit("broadcast", [floor], shape=low.shape, axes=tuple(range(floor.rank)))
            is_left = b.reduce("or", ~(high < floor), range(floor.rank - 1))
            return b.emit("nonzero", [is_left]), b.sum(b.convert(is_left, INT32))

        def unscreened() -> tuple[Value, Value]:
            return b.zeros(w.shape[1:], INT32), b.const(w.shape[1], INT32)

        is_thin = b.const(rows, INT32) <= _MOST_ROWS
        columns, count = b.case(b.convert(is_thin, INT32), [unscreened, screened])
        return b.case(
            b.convert(count <= int(w.shape[1]) // _SHARE, INT32),
            [lambda: best(b.dot(x, w)), lambda: best(self._only(x, w, columns, count))],
        )[0]

    def _after(self, chain: list[Value], sums: Value) -> Value:
        """The steps again, from other sums."""
        x = self.b.emit("reshape", [sums], shape=self.new[chain[0]].shape)
        for before, step in itertools.pairwise(chain):
            operands = [x if each is before else self.new[each] for each in step.operands]
            x = self.b.emit(step.op, operands, **step.attrs)
        return x

    def _bounds(self, x: Value, w: Value) -> tuple[Value, Value]:
        """Where a sum may overflow or is not finite, its bounds are infinite or NaN."""
        b, terms = self.b, int(w.shape[0])
        steps = b.maximum(b.reduce("max", b.abs(w), [0]), 2.0**-100) * (1 / 127)
        levels = b.convert(b.round(w / steps), INT8)
        rough = b.dot(x, b.convert(levels, FLOAT32)) * steps
        weight = b.sum(b.abs(x), [1]) + 2.0**-100
        reach = b.maximum(b.reduce("max", steps), 1) * 256
        weight = b.select(weight * reach < math.inf, weight, math.inf)
        # Half a step for each weight, the worst rounding of both sums, and what they may flush.
        margins = steps * (0.501 + 127 * (terms + 2) * 2.0**-22)
        spread = (
            b.emit("broadcast", [each], shape=rough.shape, axes=(axis,))
            for axis, each in enumerate([weight, margins])
        )
        error = next(spread) * next(spread) + 2.0**-100
        return rough - error, rough + error

    def _only(self, x: Value, w: Value, columns: Value, count: Value) -> Value:
        """The sums of the first `count` of those columns. The others are minus infinity."""
        b, zero = self.b, self.b.const(0, INT32)

        def step(i: Value, sums: Value) -> list[Value]:
            at = b.emit("gather", [columns, i])
            weights = b.emit("gather", [b.transpose(w, (1, 0)), at])
            column = b.sum(x * b.emit("broadcast", [weights], shape=x.shape, axes=(1,)), [1], True)
            return [i + 1, b.emit("dynamic_update_slice", [sums, column, zero, at])]

        shape = x.shape[0], w.shape[1]
        none = b.emit("broadcast", [b.const(-math.inf, FLOAT32)], shape=shape, axes=())
        return b.while_loop(lambda i, _: i < count, step, [zero, none])[1]
