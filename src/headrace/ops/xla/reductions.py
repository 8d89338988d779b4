"""Reductions by any function, over axes and over windows.

Sums, products, extremes and JAX's argmax become the IR's reductions. Any other function is applied
in order along the reduced axes, to all results at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from headrace import dtypes
from headrace.formats.stablehlo.model import TensorType, Type
from headrace.ir import sizes
from headrace.ir.core import Operand, Value
from headrace.ir.evaluate import identity
from headrace.ir.simplify import splat
from headrace.ir.sizes import Size
from headrace.ops.builder import OpBuilder
from headrace.ops.linalg.matrices import repeat
from headrace.ops.xla.computations import Computation, ScalarFunction, Trace, only
from headrace.ops.xla.indexing import scatter_windows
from headrace.ops.xla.layout import padded, size_vector
from headrace.ops.xla.rules import (
    Ints,
    common_shape,
    custom_call,
    one_for_each,
    other_axes,
    picked,
    require,
    rule,
)

_MOST_UNROLLED = 9


class _Reduction(NamedTuple):
    inputs: list[Value]
    initial: list[Value]
    step: ScalarFunction

    @staticmethod
    def of(
        b: OpBuilder, operands: Sequence[Value], step: Computation, results: Sequence[Type] = ()
    ) -> _Reduction:
        """The function, and so the results, may be of wider types than the operands."""
        count = len(operands) // 2
        wide = [kind.dtype for kind in results if isinstance(kind, TensorType)]
        values = [*map(b.convert, operands, wide * 2)] if len(wide) == count else list(operands)
        inputs, initial = values[:count], values[count:]
        common_shape(inputs)
        kinds = [x.dtype for x in inputs]
        fits = [x.dtype for x in initial] == kinds and not any(x.shape for x in initial)
        require(fits and len(values) == len(operands), "each input needs a scalar to start from")
        return _Reduction(inputs, initial, step.on_scalars(b, values, kinds))

    def kinds(self) -> list[str]:
        """Of the IR's reductions, if each result is one."""
        kinds = self.step.kinds() or []
        return [] if "set" in kinds else kinds

    def finish(self, b: OpBuilder, kinds: list[str], totals: Sequence[Value]) -> list[Value]:
        """Brings in the initial values, unless they are known to change nothing."""
        return [
            x if splat(first) == identity(kind, x.dtype) else b.elementwise(kind, first, x)
            for kind, first, x in zip(kinds, self.initial, totals)
        ]


def _extreme_sought(trace: Trace | None) -> str | None:
    """Whether it keeps the "max" or the "min" of values, with the least index that has it."""
    if not trace or len(trace.results) != 2:
        return None
    b, (x, i, y, j) = trace.b, trace.parameters
    if not dtypes.is_integer(i.dtype) or dtypes.is_complex(x.dtype) or x.dtype == dtypes.BOOL:
        return None
    for kind, is_better in ("max", x > y), ("min", x < y):
        for keeps in is_better | b.not_equal(x, x), is_better:
            keeps_index = keeps | (b.equal(x, y) & (i < j))
            wanted = b.select(keeps, x, y), b.select(keeps_index, i, j)
            passes_nan_on = keeps is not is_better or dtypes.is_integer(x.dtype)
            if passes_nan_on and all(p is q for p, q in zip(trace.results, wanted)):
                return kind
    return None


def _fold(
    b: OpBuilder, reduction: _Reduction, axes: Ints, inside: Value | None = None
) -> list[Value]:
    """Leaves out the cells that are not `inside`."""
    shape = reduction.inputs[0].shape
    kept = picked(shape, other_axes(len(shape), axes))
    part = [1 if axis in axes else size for axis, size in enumerate(shape)]

    def step(k: Value, *state: Value) -> list[Value]:
        corner: list[Operand] = [0] * len(shape)
        for axis in sorted(axes, reverse=True):
            k, corner[axis] = k // shape[axis], k % shape[axis]

        def cell(x: Value) -> Value:
            return b.reshape(b.dynamic_slice(x, corner, part), kept)

        new = reduction.step(b, *state, *map(cell, reduction.inputs))
        return new if inside is None else [b.select(cell(inside), *x) for x in zip(new, state)]

    count, state = sizes.product(picked(shape, axes)), reduction.initial
    state = [b.broadcast_to(x, kept) for x in state]
    if sizes.high(count) > _MOST_UNROLLED or not (reduction.step.trace and type(count) is int):
        return repeat(b, count, step, *state)
    for k in range(count):
        state = step(b.const(k, dtypes.INT32), *state)
    return state


@rule("reduce")
def reduce(
    b: OpBuilder,
    *operands: Value,
    dimensions: Ints,
    regions: list[Computation],
    results: Sequence[Type] = (),
) -> list[Value]:
    reduction = _Reduction.of(b, operands, only(regions), results)
    other_axes(operands[0].rank, dimensions)
    if kinds := reduction.kinds():
        totals = [b.reduce(kind, x, dimensions) for kind, x in zip(kinds, reduction.inputs)]
        return reduction.finish(b, kinds, totals)
    if kind := _extreme_sought(reduction.step.trace):
        x, indices = reduction.inputs
        best = b.reduce(kind, x, dimensions, keep_dims=True)
        found = b.select(b.equal(x, best) | b.is_nan(x), indices, dtypes.highest(indices.dtype))
        winners = b.squeeze(best, dimensions), b.reduce("min", found, dimensions)
        return reduction.step(b, *reduction.initial, *winners)
    return _fold(b, reduction, dimensions)


class Windows(NamedTuple):
    """Each field has an entry for every axis."""

    size: Sequence[Size]
    strides: Ints
    gaps: Ints
    """How far apart the operand's cells lie."""
    dilations: Ints
    low: Sequence[Size]
    high: Sequence[Size]

    @staticmethod
    def of(
        rank: int,
        size: Sequence[Size],
        strides: Ints,
        padding: Sequence[Size],
        gaps: Ints = (),
        dilations: Ints = (),
    ) -> Windows:
        strides, gaps, dilations = (n or (1,) * rank for n in (strides, gaps, dilations))
        padding = padding or (0,) * 2 * rank
        one_for_each(rank, window=size, strides=strides, base_dilations=gaps, dilations=dilations)
        one_for_each(2 * rank, padding=padding)
        is_positive = all(n > 0 for n in (*size, *strides, *gaps, *dilations))
        require(is_positive, "its window, strides and dilations must be positive")
        return Windows(size, strides, gaps, dilations, padding[::2], padding[1::2])

    def moving_axes(self) -> list[int]:
        """Those along which it does more than take each cell alone."""
        rows = zip(self.size, self.strides, self.gaps, self.low, self.high)
        return [axis for axis, row in enumerate(rows) if not sizes.same_shape(row, (1, 1, 1, 0, 0))]

    def is_padded(self) -> bool:
        return max(self.gaps, default=1) > 1 or any(
            sizes.high(n) > 0 for n in (*self.low, *self.high)
        )

    def over(self, b: OpBuilder, x: Value, fill: Value) -> tuple[Value, range]:
        """The windows, and the axes that run inside one. The other axes are the result's."""
        x = padded(b, x, fill, self.low, self.high, [gap - 1 for gap in self.gaps])
        if not (moving := self.moving_axes()):
            return x, range(0)
        first, end = moving[0], moving[-1] + 1
        batch, span = x.shape[:first], slice(first, end)
        rows = b.emit("reshape", [x], shape=(sizes.product(batch), *x.shape[first:]))
        cells = b.windows(rows, self.size[span], self.strides[span], self.dilations[span])
        return b.emit("reshape", [cells], shape=batch + cells.shape[1:]), range(
            end, 2 * end - first
        )

    def running_axis(self, shape: Sequence[Size]) -> tuple[int, bool] | None:
        """The axis, and whether it is run backwards, if this is how JAX writes `cumsum`."""
        if len(moving := self.moving_axes()) != 1:
            return None
        axis, (size, *steps, low, high) = moving[0], (field[moving[0]] for field in self)
        if steps == [1, 1, 1] and sizes.same(size, shape[axis]):
            for is_backwards, margins in (False, (size - 1, 0)), (True, (0, size - 1)):
                if sizes.same_shape((low, high), margins):
                    return axis, is_backwards
        return None


def _running(b: OpBuilder, reduction: _Reduction, axis: int) -> list[Value]:
    if (kinds := reduction.kinds()) and all(x.dtype != dtypes.BOOL for x in reduction.inputs):
        totals = [b.cumulative(kind, x, axis) for kind, x in zip(kinds, reduction.inputs)]
        return reduction.finish(b, kinds, totals)
    shape, count = reduction.inputs[0].shape, len(reduction.inputs)
    line = [1 if i == axis else size for i, size in enumerate(shape)]

    def step(k: Value, *state: Value) -> list[Value]:
        corner: list[Operand] = [k if i == axis else 0 for i in range(len(shape))]
        cells = [b.dynamic_slice(x, corner, line) for x in reduction.inputs]
        totals = reduction.step(b, *state[:count], *cells)
        return [*totals, *(b.dynamic_update_slice(*x, corner) for x in zip(state[count:], totals))]

    state = [b.broadcast_to(x, extents) for extents in (line, shape) for x in reduction.initial]
    return repeat(b, shape[axis], step, *state)[count:]


def _reduce_windows(b: OpBuilder, reduction: _Reduction, windows: Windows) -> list[Value]:
    """As on XLA's CPU, padding takes no part: the initial value counts once."""
    shape = reduction.inputs[0].shape
    if running := windows.running_axis(shape):
        axis, is_backwards = running
        flipped = [axis] * is_backwards
        reduction = reduction._replace(inputs=[b.reverse(x, flipped) for x in reduction.inputs])
        return [b.reverse(x, flipped) for x in _running(b, reduction, axis)]
    if kinds := reduction.kinds():
        fills = (
            b.const(identity(kind, x.dtype), x.dtype) for kind, x in zip(kinds, reduction.inputs)
        )
        cells = (windows.over(b, x, fill) for x, fill in zip(reduction.inputs, fills))
        return reduction.finish(b, kinds, [b.reduce(kind, *x) for kind, x in zip(kinds, cells)])
    inside, axes = windows.over(b, b.full(shape, True, dtypes.BOOL), b.const(False))
    inputs = [windows.over(b, *pair)[0] for pair in zip(reduction.inputs, reduction.initial)]
    return _fold(
        b, reduction._replace(inputs=inputs), axes, inside if windows.is_padded() else None
    )


@rule("reduce_window")
def reduce_window(
    b: OpBuilder,
    *operands: Value,
    window_dimensions: Sequence[Size],
    window_strides: Ints,
    base_dilations: Ints,
    window_dilations: Ints,
    padding: Sequence[Size],
    regions: list[Computation],
    results: Sequence[Type] = (),
) -> list[Value]:
    reduction = _Reduction.of(b, operands, only(regions), results)
    steps = window_dimensions, window_strides, padding, base_dilations, window_dilations
    return _reduce_windows(b, reduction, Windows.of(operands[0].rank, *steps))


@custom_call("stablehlo.dynamic_reduce_window")
def dynamic_reduce_window(
    b: OpBuilder, *operands: Value, regions: list[Computation]
) -> list[Value]:
    require(len(operands) > 5, "it has too few operands")
    size, strides, gaps, dilations, padding = (size_vector(b, x) for x in operands[-5:])
    return reduce_window(
        b,
        *operands[:-5],
        window_dimensions=size,
        window_strides=[*map(int, strides)],
        base_dilations=[*map(int, gaps)],
        window_dilations=[*map(int, dilations)],
        padding=padding,
        regions=regions,
    )


@rule("select_and_scatter")
def select_and_scatter(
    b: OpBuilder,
    x: Value,
    source: Value,
    initial: Value,
    *,
    window_dimensions: Sequence[Size],
    window_strides: Ints,
    padding: Sequence[Size],
    regions: list[Computation],
) -> Value:
    """Each element of `source` goes to the cell that its window selects: a pooling's gradient."""
    require(len(regions) == 2, "it takes two functions")
    require(source.dtype == initial.dtype and not initial.shape, f"it cannot start from {initial}")

    def choose(b: OpBuilder, scalars: Sequence[Value]) -> list[Value]:
        best, place, other, other_place = scalars
        (stays,) = regions[0].on_scalars(b, [best, other], [dtypes.BOOL])(b, best, other)
        stays &= place >= 0
        return [b.select(stays, best, other), b.select(stays, place, other_place)]

    places = b.reshape(b.iota(x.size), x.shape)
    operands = x, places, b.const(0, x.dtype), b.const(-1, dtypes.INT32)
    windows = Windows.of(x.rank, window_dimensions, window_strides, padding)
    _, chosen = _reduce_windows(b, _Reduction.of(b, operands, Computation(choose)), windows)
    common_shape([chosen, source])
    combine = regions[1].on_scalars(b, [source, source], [source.dtype])
    blank = b.broadcast_to(initial, [x.size])
    return b.reshape(
        scatter_windows(b, [blank], {0: chosen}, [source[..., None]], combine)[0], x.shape
    )
