"""Multiplies one-hot codes and bags of words by looking up rows of the weights.

    dot(one_hot(ids), w)      ==  w[ids]
    dot(bincount(ids), w)     ==  the sum of w[ids] in each row

That leaves out the products with zero, so it holds for finite weights only. Weights can be
replaced, so the dense matmul stays, in a branch that is not taken.
"""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

from headrace import dtypes
from headrace.backends.cpu.passes.weights import fixed_values
from headrace.ir import sizes
from headrace.ir.core import Program, Value
from headrace.ir.rewrite import Rewriter
from headrace.ir.simplify import splat

_LEAST_WORDS = 256
_LEAST_SPARSITY = 8  # zeros for each entry


def look_up_bags(program: Program) -> Program:
    rewriter = _Lookups(program)
    return rewriter.run(program) if rewriter.matmuls else program


def _along_last(x: Value) -> Value | None:
    """The vector that `x` repeats in each row."""
    return x.operands[0] if x.op == "broadcast" and x.attrs["axes"] == (x.rank - 1,) else None


def _hot_ids(test: Value) -> Value | None:
    """For `ids[..., None] == arange(depth)`, the broadcast of the ids."""
    if test.op != "eq" or (words := _along_last(test.operands[1])) is None or words.op != "iota":
        return None
    ids = test.operands[0]
    return ids if ids.op == "broadcast" and ids.rank - 1 not in ids.attrs["axes"] else None


def _holds_counts(x: Value) -> bool:
    """Whether its elements have neither wrapped nor been rounded."""
    if x.op == "scatter":
        return splat(x.operands[1]) == 1 and x.dtype.itemsize >= 4
    return x.op in ("eq", "select")


class _Lookups(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program.body)
        self._uses, self._fixed = self.use_counts(), fixed_values(program)
        self._dense: set[Value] = set()
        """The values that only the dense matmul needs."""
        self.matmuls: set[Value] = set()
        for dot in (x.results[0] for x in program.body.walk() if x.op == "dot"):
            left, weights = dot.operands
            is_plain = (dot.attrs["batch"], dot.attrs["contract"], weights.rank) == (0, 1, 2)
            if is_plain and weights in self._fixed and dtypes.is_float(dot.dtype):
                self.matmuls |= {dot} if self._is_bag(left, dot.depth) else set()
        starts = Counter(x.operands[0] for x in self._dense if x.op == "scatter")
        self._deferred = self._dense | {x for x, count in starts.items() if self._uses[x] == count}

    def _is_bag(self, x: Value, depth: int) -> bool:
        if self._uses[x] != 1 or x.depth != depth or not x.rank or x in self._fixed:
            return False
        if not isinstance(words := x.shape[-1], int) or words < _LEAST_WORDS:
            return False
        if x.op == "scatter":
            start, amounts, *indices = x.operands
            kind = x.attrs["kind"]
            is_sparse = sizes.hint(amounts.size) * _LEAST_SPARSITY <= sizes.hint(x.size)
            is_count = kind == "add" or (kind == "set" and splat(amounts) == 1)
            found = is_count and is_sparse and splat(start) == 0 and x.rank == len(indices) == 2
        elif x.op == "select":
            test, on, off = x.operands
            found = (splat(on), splat(off)) == (1, 0) and self._is_bag(test, depth)
        elif x.op == "concat" and x.attrs["axis"] == x.rank - 1:
            is_fixed = sizes.is_static(part.shape[-1] for part in x.operands)
            found = is_fixed and sum(self._is_bag(part, depth) for part in x.operands) > 0
        else:
            found = _hot_ids(x) is not None or (
                self._is_linear(x) and self._is_bag(x.operands[0], depth)
            )
        if found:
            self._dense.add(x)
        return found

    def _is_linear(self, x: Value) -> bool:
        """Whether multiplying its first operand gives the same as multiplying itself."""
        if x.op == "mul":
            return dtypes.is_float(x.dtype) and _along_last(x.operands[1]) in self._fixed
        if x.op == "convert":
            return dtypes.is_float(x.dtype) and _holds_counts(x.operands[0])
        if x.op == "reduce":
            return (
                x.attrs["kind"] == "add"
                and dtypes.is_float(x.dtype)
                and x.operands[0].rank - 1 not in x.attrs["axes"]
            )
        is_view = x.op == "reshape" or (x.op == "slice" and x.attrs["steps"][-1] == 1)
        return is_view and sizes.same_shape(x.shape[-1:], x.operands[0].shape[-1:])

    def pure(self, old: Value, operands: list[Value], attrs: dict[str, Any]) -> Value:
        b = self.b
        if old in self._deferred:
            return self._like(old)
        if old not in self.matmuls:
            return super().pure(old, operands, attrs)
        left, weights = old.operands[0], operands[1]
        is_finite = b.const(True)
        for factor in weights, *self._scales(left):
            is_finite &= b.all(b.abs(factor) < math.inf)
        return b.case(
            b.convert(is_finite, dtypes.INT32),
            [
                lambda: [b.emit("dot", [self._built(left), weights], **attrs)],
                lambda: [self._matmul(left, weights)],
            ],
        )[0]

    def _scales(self, x: Value) -> list[Value]:
        own = [self.new[x.operands[1].operands[0]]] if x.op == "mul" else []
        return own + [y for part in x.operands if part in self._dense for y in self._scales(part)]

    def _built(self, x: Value) -> Value:
        if x not in self._deferred:
            return self.new[x]
        return self.b.emit(x.op, [*map(self._built, x.operands)], **x.attrs)

    def _matmul(self, x: Value, weights: Value) -> Value:
        b, shape = self.b, (*x.shape[:-1], weights.shape[1])
        if x.op == "scatter":
            return self._counted(x, weights)
        if x.op == "concat":
            return self._joined(x, weights)
        if (hot := _hot_ids(x)) is not None:
            ids = b.emit(
                "broadcast", [self.new[hot.operands[0]]], shape=shape[:-1], axes=hot.attrs["axes"]
            )
            return self._rows(weights, ids)
        if x.op == "mul":
            weights = (
                weights * b.convert(self.new[x.operands[1].operands[0]], weights.dtype)[:, None]
            )
        inner = self._matmul(x.operands[0], weights)
        if x.op in ("mul", "convert", "select"):
            return inner
        return b.emit(x.op, [inner], **x.attrs | ({} if x.op == "reduce" else {"shape": shape}))

    def _spread(self, x: Value, like: Value) -> Value:
        return self.b.emit("broadcast", [x], shape=like.shape, axes=tuple(range(x.rank)))

    def _rows(self, weights: Value, ids: Value, factors: Value | None = None) -> Value:
        """Zeros for the ids that are out of range."""
        b, ids = self.b, self.b.convert(ids, dtypes.INT64)
        rows = b.emit("gather", [weights, ids])
        zero, count = (self._spread(b.const(n, ids.dtype), ids) for n in (0, weights.shape[0]))
        is_inside = self._spread((ids >= zero) & (ids < count), rows)
        rows = (
            rows if factors is None else rows * self._spread(b.convert(factors, rows.dtype), rows)
        )
        return b.select(is_inside, rows, self._spread(b.const(0, rows.dtype), rows))

    def _counted(self, x: Value, weights: Value) -> Value:
        b, (amounts, rows, ids) = self.b, map(self.new.__getitem__, x.operands[1:])
        if x.attrs["kind"] == "set":  # of the entries for one word in a row, the last counts
            numbers = b.emit("reshape", [b.iota(ids.size)], shape=ids.shape)
            unset = self._spread(b.const(0, numbers.dtype), x)
            last = b.emit("scatter", [unset, numbers, rows, ids], kind="set")
            amounts = b.equal(b.emit("gather", [last, rows, ids]), numbers)
        zeros = b.emit(
            "broadcast", [b.const(0, weights.dtype)], shape=(x.shape[0], weights.shape[1]), axes=()
        )
        return b.emit("scatter", [zeros, self._rows(weights, ids, amounts), rows], kind="add")

    def _joined(self, x: Value, weights: Value) -> Value:
        b, start, matmuls, others = self.b, 0, [], []
        for part in x.operands:
            own = weights[start : (start := start + int(part.shape[-1]))]
            if part in self._dense:
                matmuls.append(self._matmul(part, own))
            else:
                others.append((b.convert(self.new[part], own.dtype), own))
        if others:
            parts, rows = zip(*others)
            operands = b.emit("concat", parts, axis=x.rank - 1), b.emit("concat", rows, axis=0)
            matmuls.append(b.emit("dot", operands, batch=0, contract=1))
        return sum(matmuls[1:], matmuls[0])
