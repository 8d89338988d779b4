"""Reductions inside a nest. The order of the terms depends on the shapes, never on threads."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence

from headrace import dtypes
from headrace.backends.cpu.codegen import conversions, elementwise
from headrace.backends.cpu.codegen.assembler import Reg
from headrace.backends.cpu.codegen.expressions import Expressions, Shift, Vector
from headrace.backends.cpu.schedule import vectorize
from headrace.backends.cpu.schedule.loops import Expr, Loop, iterations, walk
from headrace.ir import primitives, sizes
from headrace.ir.evaluate import identity

State = list[Reg]
"""For each copy its accumulator; for `argmax` and `argmin`, followed by its index, and by the
last NaN if the extreme itself is wanted too."""

_CASCADE = 128
"""A float sum takes this many steps and then starts afresh, so that its error grows slowly."""


class Elements(Expressions):
    _pairs: Mapping[Expr, tuple[Expr, Expr]] = {}

    def pair_extremes(self, roots: Sequence[Expr]) -> None:
        """From now on a maximum among these is found in the loop that finds its position."""
        reductions = [x for x in walk(roots, into_reductions=False) if x.op == "reduce"]
        found = {(x.attr, x.operands, _range_of(x)): x for x in reductions}
        pairs = ((found.get((f"arg{kind}", y, over)), x) for (kind, y, over), x in found.items())
        self._pairs = {each: (place, x) for place, x in pairs if place for each in (place, x)}

    def reduce(self, expr: Expr, shifts: Sequence[Shift]) -> list[Reg]:
        if expr not in self._pairs:
            return _Reduction(self, expr, shifts).emit()[-1]
        position, extreme = self._pairs[expr]
        both = _Reduction(self, position, shifts, keeps_nan=True).emit()
        for each, results in zip((extreme, position), both):
            self.f.known.update(zip((self._key(each, shift) for shift in shifts), results))
        return both[expr is position]


def _range_of(reduction: Expr) -> tuple[tuple[str, str], ...]:
    return tuple((loop.name, str(loop.extent)) for loop in reduction.loops)


class _Reduction:
    def __init__(
        self, elements: Expressions, expr: Expr, shifts: Sequence[Shift], *, keeps_nan: bool = False
    ) -> None:
        self._elements, self._f, self._frame = elements, elements.f, elements.frame
        self._expr, self._shifts = expr, shifts
        self._kind, self._term = expr.attr, expr.operands[0]
        self._finds_index = self._kind in primitives.ARG_REDUCTIONS
        self._width = 1 + self._finds_index + (keeps_nan and dtypes.is_float(self._term.dtype))
        self._is_float_sum = self._kind == "add" and dtypes.is_float(expr.dtype)
        outer = elements.vector
        self._lanes = outer.lanes if outer and outer.loop in expr.names else 1
        self._along: Loop | None = None
        if self._lanes == 1:
            lanes = vectorize.native_lanes([self._term], self._f.target)
            self._along, _ = vectorize.reduction_loop(expr, lanes)
            if self._along:
                several = min(self._along.likely_extent // (2 * lanes), 4 // len(shifts))
                self._lanes = lanes * (4 if several >= 4 else 2 if several >= 2 else 1)

    def emit(self) -> list[list[Reg]]:
        """The results for each copy, and then their positions if it finds those."""
        loops = [loop for loop in self._expr.loops if loop is not self._along]
        unrolled: list[Loop] = []
        count = 1
        while loops and not self._along and isinstance(extent := loops[-1].extent, int):
            divides = any(vectorize.divisions(x, loops[-1].name) for x in walk([self._term]))
            if (count := count * extent) > vectorize.UNROLLED_TERMS or divides:
                break
            unrolled.insert(0, loops.pop())
        state = self._loops(loops, unrolled, self._nothing(self._lanes))
        if self._along:
            state = self._across_lanes(state)
        parts = [state[i :: self._width] for i in range(self._width)]
        if self._width == 3:
            parts[0] = list(map(self._unless_nan, parts[0], parts.pop()))
        return parts

    def _unless_nan(self, x: Reg, other: Reg) -> Reg:
        return self._f.select(self._f.compare("ne", other, other), other, x)

    def _nothing(self, lanes: int) -> State:
        dtype = self._term.dtype
        start = conversions.constant(self._f, identity(self._kind, dtype), dtype)
        each = [start, self._f.const(0, "i32"), start][: self._width]
        return [self._f.splat(x, lanes) for x in each] * len(self._shifts)

    def _loops(self, loops: list[Loop], unrolled: list[Loop], state: State) -> State:
        if not loops:
            return (
                self._vectors(self._along, state) if self._along else self._terms(unrolled, state)
            )

        is_long = sizes.high(iterations(self._expr.loops)) > _CASCADE

        def body(index: Reg, state: State) -> State:
            with self._frame.binding({loops[0].name: index}):
                if self._is_float_sum and (len(loops) > 1 or self._along) and is_long:
                    part = self._loops(loops[1:], unrolled, self._nothing(self._lanes))
                    return [a + b for a, b in zip(state, part)]
                return self._loops(loops[1:], unrolled, state)

        return self._repeat(self._frame.size(loops[0].extent), 1, body, state)

    def _repeat(
        self, stop: Reg, step: int, body: Callable[[Reg, State], State], state: State
    ) -> State:
        f = self._f
        chunks = [step * _CASCADE**level for level in (2, 1)] if self._is_float_sum else []

        def run(start: Reg | int, end: Reg, state: State, chunks: list[int]) -> State:
            with f.loop(start, end, chunks[0] if chunks else step, state) as loop:
                if chunks:
                    until = f.intrinsic("smin", loop.index + chunks[0], end)
                    part = run(loop.index, until, self._nothing(self._lanes), chunks[1:])
                    loop.values = [a + b for a, b in zip(loop.values, part)]
                else:
                    loop.values = body(loop.index, loop.values)
            return loop.values

        return run(
            0, stop, state, [n for n in chunks if stop.number is None or stop.number > 2 * n]
        )

    def _terms(self, unrolled: list[Loop], state: State) -> State:
        with self._frame.binding({loop.name: self._f.const(0) for loop in unrolled}):
            for amounts in itertools.product(*(range(int(loop.extent)) for loop in unrolled)):
                state = self._take(state, tuple(zip((loop.name for loop in unrolled), amounts)))
        return state

    def _vectors(self, loop: Loop, state: State) -> State:
        f, lanes = self._f, self._lanes
        extent = self._frame.size(loop.extent)
        whole = extent & -lanes if extent.number is None else f.const(extent.number & -lanes)

        def body(index: Reg, state: State, mask: Reg | None = None) -> State:
            with self._elements.along(Vector(loop.name, lanes, mask), index):
                taken = self._take(state, ())
                return [f.select(mask, a, b) for a, b in zip(taken, state)] if mask else taken

        if whole.number != 0:
            state = self._repeat(whole, lanes, body, state)
        if extent.number is None or extent.number % lanes:
            with f.loop(whole, extent, lanes, state) as last:
                last.values = body(whole, last.values, self._elements.mask(lanes, extent - whole))
            state = last.values
        return state

    def _take(self, state: State, position: Shift) -> State:
        """Combine one more term into each copy."""
        f, value, term = self._f, self._elements.value, self._term
        taken: State = []
        for copy, outer in enumerate(self._shifts):
            shift = outer + position
            if self._finds_index:
                best, index, *nan = state[self._width * copy : self._width * (copy + 1)]
                is_better = self._is_better(x := value(term, shift), best)
                taken += (
                    f.select(is_better, x, best),
                    f.select(is_better, self._place(shift), index),
                    *(self._unless_nan(seen, x) for seen in nan),
                )
            elif self._is_float_sum and term.op == "mul":
                a, b = (value(factor, shift) for factor in term.operands)
                taken.append(f.fma(a, b, state[copy]))
            else:
                taken.append(self._combine(state[copy], value(term, shift)))
        return taken

    def _place(self, shift: Shift) -> Reg:
        offset = self._expr.loops[0].index if self._expr.loops else 0
        return self._elements.value(Expr("index", dtypes.INT32, offset=offset), shift)

    def _is_better(self, x: Reg, best: Reg) -> Reg:
        test = "gt" if self._kind == "argmax" else "lt"
        return self._f.compare(test, x, best, signed=self._term.dtype.kind == "i")

    def _combine(self, total: Reg, x: Reg) -> Reg:
        return elementwise.apply(self._kind, [total, x], self._term.dtype, self._term.dtype)

    def _across_lanes(self, state: State) -> State:
        f, lanes = self._f, self._lanes
        while (lanes := lanes // 2) >= 1:
            low, high = ([f.shuffle(x, range(i, i + lanes)) for x in state] for i in (0, lanes))
            if not self._finds_index:
                state = list(map(self._combine, low, high))
                continue
            state = []
            for first in range(0, len(low), self._width):
                (a, i, *nan), (b, j, *other) = (x[first : first + self._width] for x in (low, high))
                wins = self._is_better(b, a) | (f.compare("eq", a, b) & (j < i))
                state += f.select(wins, b, a), f.select(wins, j, i)
                state += map(self._unless_nan, nan, other)
        return state
