"""Runs a 1x1 convolution and the depthwise one after it on a band of rows at a time.

The widened image between them, the largest tensor of a mobile network, then never leaves the
cache. Neighbouring bands both compute the rows that they share, so it pays only with few inputs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from headrace.backends.cpu.passes.blocks import Blocks, Range, stacked
from headrace.ir import primitives, sizes
from headrace.ir.core import Instruction, Program, Value
from headrace.ir.rewrite import Rewriter
from headrace.ir.sizes import Size

_LARGE_BYTES = 6 << 20  # of a widened image. A smaller one stays in the last cache
_BAND_BYTES = 1 << 20  # thinner bands would stay in a nearer cache, but redo more than that saves
_MOST_REDONE = 10  # multiply-adds for each widened element: what a trip through memory costs
_TRANSCENDENTAL_COST = 30
_FEWEST_BANDS = 4
_MOST_STEPS = 12


class _Plan(NamedTuple):
    remade: set[Value]
    rows: int
    """Of the result, in a band."""


def convolve_in_bands(program: Program) -> Program:
    rewriter = _Bands(program)
    return rewriter.run(program) if rewriter.plans else program


def _is_pointwise(x: Value) -> bool:
    if x.op != "conv" or x.rank != 4:
        return False
    is_single = sizes.same_shape((*x.operands[1].shape[:2], *x.attrs["strides"]), (1, 1, 1, 1))
    return is_single and x.attrs["groups"] == 1


def _is_depthwise(x: Value) -> bool:
    is_image = x.op == "conv" and x.rank == 4 and sizes.is_static(x.operands[0].shape[1:])
    return is_image and sizes.same(x.operands[1].shape[2], 1) and not _is_pointwise(x)


def _pads_pixels(x: Value) -> bool:
    if x.op != "pad":
        return False
    low, high, interior = (x.attrs[name] for name in ("low", "high", "interior"))
    is_plain = sizes.is_static((*low, *high)) and min(*low, *high) >= 0 and not any(interior)
    return is_plain and low[0] == high[0] == 0


class _Bands(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program.body)
        self._order = {x: position for position, x in enumerate(self.body.walk())}
        self._users: dict[Value, dict[Instruction | None, None]] = {}
        """In the program's order. None stands for the caller."""
        for each in (x for x in self._order if x in self.live.instructions):
            for x in (*each.operands, *(x for block in each.blocks for x in block.results)):
                self._users.setdefault(x, {})[each] = None
        for x in self.body.results:
            self._users.setdefault(x, {})[None] = None
        self.plans: dict[Value, _Plan] = {}
        """By the last value that is made in bands."""
        taken: set[Value] = set()
        for widening in filter(_is_pointwise, list(self._users)):
            if widening not in taken and (found := self._plan(widening)):
                self.plans[found[0]] = found[1]
                taken |= found[1].remade

    def _epilogue(self, x: Value) -> list[Value]:
        """`x`, and the elementwise steps after it, up to the last that alone is used further."""
        steps, pending, end = [x], set(self._users[x]), 1
        while len(steps) < _MOST_STEPS and None not in pending:
            step = min(filter(None, pending), key=self._order.__getitem__)
            if step.op not in primitives.ELEMENTWISE or step.results[0].depth != x.depth:
                break
            steps += step.results
            pending.remove(step)
            end = end if pending else len(steps)
            pending.update(self._users[steps[-1]])
        return steps[:end]

    def _next(self, x: Value, test: Callable[[Value], bool]) -> list[Value]:
        """The one user of `x`, if it takes `x` first and passes the test."""
        user, *others = self._users[x]
        if not user or others or user.op not in primitives.PURE or user.operands[0] is not x:
            return []
        return [y for y in user.results if y.depth == x.depth and test(y)]

    def _plan(self, widening: Value) -> tuple[Value, _Plan] | None:
        chain = self._epilogue(widening)
        slow = sum(x.op in primitives.TRANSCENDENTAL for x in chain)
        while padded := self._next(chain[-1], _pads_pixels):
            chain += padded
        if not (found := self._next(chain[-1], _is_depthwise)):
            return None
        cost = widening.operands[0].shape[-1] + slow * _TRANSCENDENTAL_COST
        if not (rows := _band_rows(cost, found[0])):
            return None
        chain += self._epilogue(found[0])
        for narrowing in self._next(chain[-1], _is_pointwise):
            chain += self._epilogue(narrowing)
        return chain[-1], _Plan(set(chain), rows)

    def pure(self, old: Value, operands: list[Value], attrs: dict[str, Any]) -> Value:
        if old not in self.plans:
            return super().pure(old, operands, attrs)
        b, (remade, rows), (images, height, *others) = self.b, self.plans[old], old.shape
        bands = int(height) // rows

        def band(i: Value) -> Value:
            image, number = (b.emit(op, [i, b.const(bands, i.dtype)]) for op in ("div", "rem"))
            ranges = {0: Range(image, 1, True), 1: Range(number * rows, rows, True)}
            return Blocks(b, self.new, remade).of(old, ranges)

        whole = stacked(b, images * bands, (rows, *others), old.dtype, band)
        return b.emit("reshape", [whole], shape=old.shape)


def _band_rows(cost: Size, depthwise: Value) -> int:
    """0 if bands would not pay. `cost` is that of one widened element, in multiply-adds."""
    source, filters = depthwise.operands
    row_bytes = int(sizes.product(source.shape[2:])) * source.dtype.itemsize
    if not sizes.is_static((cost, *filters.shape)) or row_bytes * source.shape[1] < _LARGE_BYTES:
        return 0
    height, stride = int(depthwise.shape[1]), depthwise.attrs["strides"][0]
    shared = (int(filters.shape[0]) - 1) * depthwise.attrs["dilations"][0] + 1 - stride
    even = (n for n in range(height // _FEWEST_BANDS, 0, -1) if height % n == 0)
    rows = next((n for n in even if (n * stride + shared) * row_bytes <= _BAND_BYTES), 0)
    return rows if rows and shared * int(cost) <= _MOST_REDONE * rows * stride else 0
