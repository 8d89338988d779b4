"""Lowers each convolution and matrix multiplication to one of two forms with fast kernels.

One is a `dot` with a single column axis, whose right operand lies in panels. The other is a sum of
elementwise products, for what a register tile does not suit.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from headrace import dtypes
from headrace.backends.cpu.microkernels.instructions import multiply_add
from headrace.backends.cpu.microkernels.tiles import panel_width
from headrace.backends.cpu.passes.weights import fixed_values
from headrace.backends.cpu.schedule import indexing
from headrace.backends.cpu.schedule.loops import stride_of
from headrace.backends.cpu.target import Target
from headrace.dtypes import DType
from headrace.ir import sizes
from headrace.ir.core import Program, Value
from headrace.ir.rewrite import Rewriter
from headrace.ir.sizes import Shape, Size

_TILED = dtypes.FLOAT32, dtypes.FLOAT64, dtypes.INT32
_FEW_PRODUCTS = 256
_ROWS_WORTH_PACKING = 32
_COMPACT = 64  # rows that lie further apart crowd into a few sets of the cache


def lower_matmuls(program: Program, target: Target) -> Program:
    return _Lowering(program, target).run(program)


def _at_most(size: Size, limit: int) -> bool:
    return isinstance(size, int) and size <= limit


class _Lowering(Rewriter):
    def __init__(self, program: Program, target: Target) -> None:
        super().__init__(program.body)
        self._fixed, self._target = fixed_values(program), target

    def pure(self, old: Value, operands: list[Value], attrs: dict[str, Any]) -> Value:
        if old.op not in ("conv", "dot") or old in self._fixed:
            return super().pure(old, operands, attrs)
        is_reused = old.operands[1] in self._fixed or operands[1].depth < self.b.depth
        lower = self._conv if old.op == "conv" else self._dot
        attrs = {**attrs, "dtype": old.dtype}
        return lower(*operands, is_reused=is_reused, **attrs)

    def _reshape(self, x: Value, shape: Shape) -> Value:
        return self.b.emit("reshape", [x], shape=shape)

    def _conv(
        self,
        x: Value,
        filters: Value,
        *,
        strides: Shape,
        dilations: Shape,
        groups: int,
        dtype: DType,
        is_reused: bool,
    ) -> Value:
        b, window, (inputs, outputs) = self.b, filters.shape[:-2], filters.shape[-2:]
        patches = b.emit("windows", [x], window=window, strides=strides, dilations=dilations)
        pixels, contract = patches.shape[: 1 + len(window)], len(window) + 1
        dot = partial(self._dot, contract=contract, dtype=dtype, is_reused=is_reused)
        if groups == 1:
            return dot(patches, filters, batch=0)
        each = sizes.floordiv(outputs, groups)
        filters = self._reshape(filters, (*window, inputs, groups, each))
        if sizes.same(inputs, 1):
            shape = (*patches.shape, each)
            weights = self._reshape(filters, (*window, groups, each))
            factors = self._spread(weights, shape, len(pixels))
            if is_reused and _has_short_pixels(shape, len(window), strides):
                factors = self._along_rows(weights, shape)
            terms = self._spread(patches, shape, 0) * factors
            sums = b.sum(terms, range(len(pixels), len(pixels) + len(window)))
        else:
            patches = self._reshape(patches, (*patches.shape[:-1], groups, inputs))
            left, right = b.move_axis(patches, -2, 0), b.move_axis(filters, -2, 0)
            sums = b.move_axis(dot(left, right, batch=1), 0, -2)
        return self._reshape(sums, (*pixels, outputs))

    def _along_rows(self, weights: Value, shape: Shape) -> Value:
        """Depthwise weights, stored for each pixel of a row, which is then one long vector."""
        taps = weights.rank - 2
        row = self._spread(weights, (shape[taps], *weights.shape), 1)
        stored = self.b.emit("copy", [self.b.move_axis(row, 0, taps)])
        return self._spread(self.b.move_axis(stored, taps, 0), shape, taps)

    def _spread(self, x: Value, shape: Shape, start: int, batch: int = 0) -> Value:
        """Broadcast `x`, with its axes after the batch at `start` and on."""
        axes = (*range(batch), *range(start, start + x.rank - batch))
        return self.b.emit("broadcast", [x], shape=shape, axes=axes)

    def _dot(
        self, left: Value, right: Value, *, batch: int, contract: int, dtype: DType, is_reused: bool
    ) -> Value:
        outer, columns = left.shape[: left.rank - contract], right.shape[batch + contract :]
        rows, count = sizes.product(outer[batch:]), sizes.product(columns)
        if (
            dtype not in _TILED
            or _at_most(count, 2)
            or _at_most(sizes.product(left.shape[batch:]) * count, _FEW_PRODUCTS)
            or (_at_most(rows, 2) and not is_reused)
        ):
            shape = (*left.shape, *columns)
            left, right = self.b.convert(left, dtype), self.b.convert(right, dtype)
            terms = self._spread(left, shape, 0) * self._spread(right, shape, len(outer), batch)
            return self.b.sum(terms, range(len(outer), left.rank))
        right = self._reshape(right, (*right.shape[: batch + contract], count))
        group = multiply_add(left.dtype, right.dtype, dtype, self._target).group
        is_grouped = group == 1 or _is_one(_strides(left)[-1])
        if not (is_grouped and _moves_evenly(left, range(len(outer), left.rank))):
            left = self.b.emit("copy", [left])
        width = panel_width(count, dtype, self._target)
        spacing = _strides(right)[-2] if contract else 0
        is_compact = spacing is not None and _at_most(spacing, _COMPACT)
        is_worth_packing = is_reused or not (_at_most(rows, _ROWS_WORTH_PACKING) or is_compact)
        if is_worth_packing or group > 1 or not _lies_in_panels(right, batch, width):
            right = self._packed(right, batch, width, group)
        matmul = self.b.emit("dot", [left, right], batch=batch, contract=contract, dtype=dtype)
        return self._reshape(matmul, (*outer, *columns))

    def _packed(self, right: Value, batch: int, width: int, group: int) -> Value:
        """The same value, as a view of a copy in the order [batch, panel, depth, lane, group]."""
        b, count, leading = self.b, right.shape[-1], right.shape[:-1]
        if right.op == "broadcast" and set(right.attrs["axes"]) >= set(range(batch, right.rank)):
            source = right.operands[0]
            packed = self._packed(source, source.rank - (right.rank - batch), width, group)
            return b.emit("broadcast", [packed], **right.attrs)
        panels, none = sizes.ceildiv(count, width), (0,) * right.rank
        extra = (*none[1:], panels * width - count)
        padded = b.emit(
            "pad", [right, b.const(0, right.dtype)], low=none, high=extra, interior=none
        )
        split = self._reshape(padded, (*leading, panels, width))
        if group > 1:
            groups = (*leading[:-1], sizes.floordiv(leading[-1], group), group, panels, width)
            split = b.move_axis(self._reshape(split, groups), -3, -1)
        panel = len(leading)
        stored = b.move_axis(b.emit("copy", [b.move_axis(split, panel, batch)]), batch, panel)
        joined = self._reshape(b.move_axis(stored, -1, -3) if group > 1 else stored, padded.shape)
        return b.emit("slice", [joined], starts=none, shape=right.shape, steps=(1,) * right.rank)


def _has_short_pixels(shape: Shape, rank: int, strides: Shape) -> bool:
    """`shape` is [image, *pixels, *window, channels, multiplier]."""
    *_, channels, each = shape
    is_short = _at_most(channels, 4) and not _at_most(channels, 1) and sizes.same(each, 1)
    return (
        is_short
        and rank > 0
        and strides[-1] == 1
        and _at_most(sizes.product(shape[rank:]), 1 << 17)
    )


def _strides(x: Value) -> list[Size | None]:
    _, index = indexing.loops_over(x.shape, "i")
    base, offset = indexing.locate(x, index)
    if base.op == "constant" and not base.shape:  # a scalar has no buffer to point into
        return [None] * x.rank
    return [stride_of(offset, str(position)) for position in index]


def _moves_evenly(x: Value, axes: range) -> bool:
    strides = _strides(x)
    return all(strides[axis] is not None for axis in axes) and strides != [None] * x.rank


def _is_one(stride: Size | None) -> bool:
    return isinstance(stride, int) and stride == 1


def _lies_in_panels(right: Value, batch: int, width: int) -> bool:
    is_contiguous = _is_one(_strides(right)[-1])
    is_whole = sizes.same(sizes.mod(right.shape[-1], width), 0)
    return is_contiguous and is_whole and _moves_evenly(right, range(batch, right.rank))
