"""Fuses a large matrix multiplication with the top-k after it, a few rows at a time.

A retrieval model multiplies its queries by all items. The scores of a whole batch would be far
larger than anything else in the call, and would pass through memory twice.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from headrace.backends.cpu.passes.blocks import Blocks, Range
from headrace.dtypes import INT64
from headrace.ir import primitives, sizes
from headrace.ir.core import Program, Value
from headrace.ir.rewrite import Rewriter

_LARGE = 1 << 20  # scores
_ROWS = 24  # enough to be worth fetching the items for
_MOST_STEPS = 8


def rank_in_blocks(program: Program) -> Program:
    rewriter = _Ranking(program)
    return rewriter.run(program) if rewriter.chains else program


def _is_row_numbers(x: Value) -> bool:
    return x.op == "broadcast" and x.attrs["axes"] == (0,) and x.operands[0].op == "iota"


class _Ranking(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program.body)
        self._uses, self._taken = self.use_counts(), dict[Value, Value]()
        values = [x.results[0] for x in program.body.walk() if x.op in ("argsort", "gather")]
        self._takes = defaultdict[Value, list[Value]](list)
        """For an order, the gathers that pick each row's elements by it."""
        for x in values:
            if len(x.operands) == 3 and x in self.live.values and _is_row_numbers(x.operands[1]):
                self._takes[x.operands[2]].append(x)
        self.chains: dict[Value, list[Value]] = {}
        """For an order, the matmul and the steps from there to its keys."""
        for order in (x for x in values if x.op == "argsort" and x.rank == 2):
            rows, columns = order.operands[0].shape
            is_large = sizes.high(rows) > _ROWS and sizes.hint(columns) * 2 * _ROWS > _LARGE
            if is_large and (chain := self._chain(order.operands[0], order, _MOST_STEPS)):
                self.chains[order] = chain

    def _chain(self, x: Value, order: Value, steps: int) -> list[Value]:
        takes = sum(take.operands[0] is x for take in self._takes[order])
        if self._uses[x] != 1 + takes or x.depth != order.depth or not steps:
            return []
        if x.op == "dot":
            return (
                [x]
                if (x.attrs["batch"], x.attrs["contract"], x.operands[0].rank) == (0, 1, 2)
                else []
            )
        operands = x.operands if x.op in primitives.ELEMENTWISE else ()
        chains = (self._chain(operand, order, steps - 1) for operand in operands)
        return next(([*chain, x] for chain in chains if chain), [])

    def pure(self, old: Value, operands: list[Value], attrs: dict[str, Any]) -> Value:
        if old in self._taken:
            return self._taken[old]
        if old not in self.chains:
            return super().pure(old, operands, attrs)
        b, chain, shape = self.b, self.chains[old], self.sized(old.shape)
        takes = [x for x in self._takes[old] if x.operands[0] in chain]
        length, zero = sizes.minimum(shape[0], _ROWS), b.const(0, INT64)
        numbers = b.emit(
            "broadcast", [b.iota(length, old.dtype)], shape=(length, shape[1]), axes=(0,)
        )

        def step(done: Value, *wholes: Value) -> list[Value]:
            """Slices are clamped, so the last block repeats some rows."""

            blocks, rows = Blocks(b, self.new, chain), {0: Range(done, length, is_inside=True)}
            order = b.emit("argsort", [blocks.of(chain[-1], rows)], **attrs)
            scores = (blocks.of(x.operands[0], rows) for x in takes)
            picked = (b.emit("gather", [x, numbers, order]) for x in scores)
            pairs = zip(wholes, [order, *picked])
            return [
                done + _ROWS,
                *(b.emit("dynamic_update_slice", [*x, done, zero]) for x in pairs),
            ]

        start = [zero, *(b.zeros(shape, x.dtype) for x in (old, *takes))]
        _, order, *taken = b.while_loop(
            lambda done, *_: done < b.const(shape[0], INT64), step, start
        )
        self._taken |= zip(takes, taken)
        return order
