"""Runs attention a block of queries at a time, so that its memory grows only with the length.

It applies to any matmul whose left operand is made row by row from another matmul, and is far
larger than the operands of both. A block has all its keys, so a row's arithmetic stays as it was.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

from headrace.backends.cpu.passes.blocks import Blocks, Range, operand_axes, stacked
from headrace.backends.cpu.schedule.indexing import base_of
from headrace.ir import primitives, sizes
from headrace.ir.core import Program, Value
from headrace.ir.rewrite import Rewriter
from headrace.ir.sizes import Size

_LARGE = 1 << 18  # scores of one head
_SCORES_IN_BLOCK = 1 << 16  # of one head, which stay in a core's cache
_FEWEST_ROWS = 48  # enough to be worth fetching the keys for
_MOST_VALUES = 100


def put_rows_first(program: Program) -> Program:
    """transpose(dot(a, b)) == dot(transpose(b), transpose(a)), as an einsum of keys and queries.

    Otherwise the softmax after it would run down columns.
    """
    found = any(_is_turned(x) for each in program.body.walk() for x in each.results)
    return _Turning(program).run(program) if found else program


def _is_turned(x: Value) -> bool:
    if x.op != "transpose" or (matmul := x.operands[0]).op != "dot":
        return False
    batch, contract = matmul.attrs["batch"], matmul.attrs["contract"]
    left, right = matmul.operands
    is_plain = batch > 0 and contract == 1 and left.rank == right.rank == batch + 2
    return is_plain and x.attrs["order"][-1] == batch


class _Turning(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program.body)
        self._uses = self.use_counts()

    def pure(self, old: Value, operands: list[Value], attrs: dict[str, Any]) -> Value:
        if not _is_turned(old) or self._uses[matmul := old.operands[0]] > 1:
            return super().pure(old, operands, attrs)
        left, right = (self.b.move_axis(self.new[x], -1, -2) for x in matmul.operands)
        turned = self.b.emit("dot", [right, left], **matmul.attrs)
        return self.b.emit("transpose", [self.b.move_axis(turned, -1, -2)], **attrs)


def attend_in_blocks(program: Program) -> Program:
    rewriter = _Attention(program)
    return rewriter.run(program) if rewriter.found else program


def _outgrows(size: Size, features: Size) -> bool:
    """An open size is taken to be long, and the features of a head never are."""
    return isinstance(features, int) and (not isinstance(size, int) or size >= 2 * features)


def _may_be_large(matmul: Value) -> bool:
    left, batch = matmul.operands[0], matmul.attrs["batch"]
    if matmul.attrs["contract"] != 1 or not left.rank == matmul.rank > batch + 1:
        return False
    rows, keys = left.shape[-2:]
    is_square = isinstance(rows, int) or not isinstance(keys, int)  # not a batch of a dense layer
    is_long = sizes.high(rows) > 2 * _FEWEST_ROWS and sizes.high(rows * keys) >= _LARGE
    return is_square and is_long and _outgrows(keys, matmul.shape[-1])


class _Attention(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program.body)
        matmuls = (x.results[0] for x in program.body.walk() if x.op == "dot")
        candidates = [x for x in matmuls if x in self.live.values and _may_be_large(x)]
        self._uses = self.use_counts() if candidates else Counter[Value]()
        self.found = {x: remade for x in candidates if (remade := self._scores_of(x))}
        """For the second matmul, all that is as large as the scores or follows from them."""

    def _scores_of(self, matmul: Value) -> set[Value] | None:
        """None unless a first matmul is among them, and nothing else needs what comes of it."""
        weights, keys = matmul.operands[0], matmul.operands[0].shape[-1]
        follows: dict[Value, bool] = {}

        def visit(x: Value, axis: int) -> bool:
            if x not in follows and len(follows) < _MOST_VALUES:
                if (inner := operand_axes(x, axis)) is None:
                    return False
                is_rows = x.op == "dot" and inner[1] is None
                follows[x] = is_rows and _outgrows(keys, x.operands[0].shape[-1])
                for y, position in zip(x.operands, inner) if x.op != "dot" else ():
                    follows[x] |= position is not None and visit(y, position)
            return follows.get(x, False)

        if not visit(weights, weights.rank - 2) or len(follows) >= _MOST_VALUES:
            return None
        scores = {x for x in follows if follows[x]}
        inside = Counter(y for x in (*scores, matmul) for y in x.operands)
        if any(inside[x] != self._uses[x] or x.depth != matmul.depth for x in scores):
            return None
        masks = (x for x in follows if x.op not in ("dot", "reduce") and _is_spread(x))
        return {matmul, *scores, *masks}

    def pure(self, old: Value, operands: list[Value], attrs: dict[str, Any]) -> Value:
        if old not in self.found:
            return super().pure(old, operands, attrs)
        b, axis, (rows, keys) = self.b, old.rank - 2, old.operands[0].shape[-2:]
        most = sizes.floordiv(_SCORES_IN_BLOCK, sizes.maximum(keys, 1))
        count = sizes.ceildiv(rows, sizes.maximum(most, _FEWEST_ROWS))
        length = sizes.ceildiv(rows, sizes.maximum(count, 1))
        others = *old.shape[:axis], old.shape[-1]

        def block(i: Value) -> Value:
            part = Range(i * b.const(length, i.dtype), length, sizes.same(count * length, rows))
            return b.move_axis(Blocks(b, self.new, self.found[old]).of(old, {axis: part}), axis, 0)

        whole = stacked(b, count, (length, *others), old.dtype, block)
        whole = b.emit("reshape", [whole], shape=(count * length, *others))
        shape, steps = (rows, *others), (1,) * old.rank
        whole = b.emit("slice", [whole], starts=(0,) * old.rank, shape=shape, steps=steps)
        return b.move_axis(whole, 0, axis)


def _is_spread(x: Value, depth: int = 12) -> bool:
    """Whether a broadcast goes into it, as into a mask, so that its sources may be far smaller."""
    if x.op == "broadcast" or base_of(x).op == "iota":
        return True
    is_light = x.op in primitives.ELEMENTWISE or x.op in ("reshape", "transpose", "stretch")
    return is_light and depth > 0 and any(_is_spread(y, depth - 1) for y in x.operands)
