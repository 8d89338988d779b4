"""Reductions along axes, and their running forms."""

from __future__ import annotations

import math
from collections.abc import Callable

from headrace import dtypes
from headrace.dtypes import DType
from headrace.errors import InvalidArgumentError
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.shaping import normalize_axis
from headrace.ops.arrays.checks import require_rank
from headrace.ops.builder import OpBuilder
from headrace.ops.maths.common import is_finite, rounded_once
from headrace.ops.maths.unbroadcast import summed_back
from headrace.ops.registry import lowering


def _axes(b: OpBuilder, x: Value, indices: Value) -> list[int]:
    axes = [normalize_axis(axis, x.rank) for axis in b.integers(indices)]
    if len(set(axes)) < len(axes):
        raise InvalidArgumentError(f"the axes {axes} hold a duplicate")
    return axes


def _one_axis(b: OpBuilder, x: Value, axis: Value) -> int:
    require_rank(axis, 0, "the axis")
    return normalize_axis(b.integer(axis), x.rank)


@lowering("Sum")
def reduce_sum(b: OpBuilder, x: Value, indices: Value, *, keep_dims: bool) -> Value:
    if keep_dims and (total := summed_back(b, x, indices)) is not None:
        return total
    return b.sum(x, _axes(b, x, indices), keep_dims)


@lowering("Max", "Any")
def reduce_max(b: OpBuilder, x: Value, indices: Value, *, keep_dims: bool) -> Value:
    return b.reduce("max", x, _axes(b, x, indices), keep_dims)


@lowering("Min", "All")
def reduce_min(b: OpBuilder, x: Value, indices: Value, *, keep_dims: bool) -> Value:
    return b.reduce("min", x, _axes(b, x, indices), keep_dims)


@lowering("Prod")
def reduce_product(b: OpBuilder, x: Value, indices: Value, *, keep_dims: bool) -> Value:
    axes = _axes(b, x, indices)
    if not dtypes.is_complex(x.dtype):
        return b.reduce("mul", x, axes, keep_dims)
    for axis in axes:
        leading = _after(b, b.move_axis(x, axis, 0), 1)
        x = b.move_axis(_scan(b, leading, Value.__mul__)[-1][None], 0, axis)
    return x if keep_dims else b.squeeze(x, axes)


@lowering("Mean")
def reduce_mean(b: OpBuilder, x: Value, indices: Value, *, keep_dims: bool) -> Value:
    axes = _axes(b, x, indices)
    wide = b.widen(x)
    if dtypes.is_integer(x.dtype):  # so that the sum does not overflow
        wide = b.convert(x, dtypes.UINT64 if x.dtype.kind == "u" else dtypes.INT64)
    total = b.sum(wide, axes, keep_dims)
    count = b.const(sizes.product(x.shape[axis] for axis in axes), dtypes.real_part(wide.dtype))
    if dtypes.is_complex(x.dtype):
        count = b.maximum(count, 1)  # TensorFlow's mean of no complex numbers is 0, not NaN
        return b.complex(b.real(total) / count, b.imag(total) / count)
    return b.convert(total / count, x.dtype)


@lowering("EuclideanNorm")
def euclidean_norm(b: OpBuilder, x: Value, indices: Value, *, keep_dims: bool) -> Value:
    wide = b.widen(x)
    total = b.sum(b.real(wide * b.conj(wide)), _axes(b, x, indices), keep_dims)
    if dtypes.is_integer(x.dtype):
        total = b.convert(total, dtypes.FLOAT64)
    return b.convert(b.sqrt(total), x.dtype)


@lowering("L2Loss")
@rounded_once
def l2_loss(b: OpBuilder, t: Value) -> Value:
    return b.sum(t * t * 0.5)


def _best_index(b: OpBuilder, kind: str, x: Value, dimension: Value) -> Value:
    axis = _one_axis(b, x, dimension)
    if x.shape[axis] == 0:
        raise InvalidArgumentError(f"axis {axis} of shape {list(x.shape)} is empty")
    return b.reduce(kind, x, [axis])


@lowering("ArgMax")
def arg_max(b: OpBuilder, x: Value, dimension: Value, *, output_type: DType) -> Value:
    return b.convert(_best_index(b, "argmax", x, dimension), output_type)


@lowering("ArgMin")
def arg_min(b: OpBuilder, x: Value, dimension: Value, *, output_type: DType) -> Value:
    return b.convert(_best_index(b, "argmin", x, dimension), output_type)


def _after(b: OpBuilder, x: Value, first: float, axis: int = 0) -> Value:
    """`x`, with `first` put in front along an axis."""
    return b.pad(x, [int(i == axis) for i in range(x.rank)], [0] * x.rank, first)


def _scan(b: OpBuilder, x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """A running combination along the first axis, for those that no primitive has.

    Each round doubles the span that an element covers, so a length of n takes log2(n) rounds.
    """
    length = b.const(x.shape[0], dtypes.INT64)
    positions = b.iota(x.shape[0], dtypes.INT64)

    def double_span(span: Value, partial: Value) -> list[Value]:
        reaches = b.reshape(positions >= span, (x.shape[0], *[1] * (x.rank - 1)))
        combined = combine(b.gather(partial, positions - span), partial)
        return [span * 2, b.select(reaches, combined, partial)]

    start = [b.const(1, dtypes.INT64), x]
    return b.while_loop(lambda span, _: span < length, double_span, start)[1]


def _step_by_step(b: OpBuilder, x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Like `_scan`, but in order, and rounded to the type of `x` after each element."""
    if x.shape[0] == 0:
        return x
    rest = [0] * (x.rank - 1)

    def advance(i: Value, total: Value, totals: Value) -> list[Value]:
        row = b.dynamic_slice(x, [i, *rest], total.shape)
        total = b.convert(combine(b.widen(total), b.widen(row)), x.dtype)
        return [i + 1, total, b.dynamic_update_slice(totals, total, [i, *rest])]

    start = [b.const(1, dtypes.INT64), b.slice_axis(x, 0, 0, 1), x]
    return b.while_loop(lambda i, *_: i < x.shape[0], advance, start)[2]


def _running(
    b: OpBuilder,
    x: Value,
    axis: Value,
    combine: Callable[[Value, Value], Value],
    primitive: str | None,
    neutral: float,
    exclusive: bool,
    reverse: bool,
) -> Value:
    along = _one_axis(b, x, axis)
    flipped = [along] if reverse else []
    x = b.reverse(x, flipped)
    if primitive and not dtypes.is_half(x.dtype):
        result = b.cumulative(primitive, x, along)
    else:
        # Unlike its reductions, TensorFlow's scans keep a half type's total in that type.
        scan = _step_by_step if dtypes.is_half(x.dtype) else _scan
        result = b.move_axis(scan(b, b.move_axis(x, along, 0), combine), 0, along)
    if exclusive:
        result = b.slice_axis(_after(b, result, neutral, along), along, 0, x.shape[along])
    return b.reverse(result, flipped)


@lowering("Cumsum")
def cumsum(b: OpBuilder, x: Value, axis: Value, *, exclusive: bool, reverse: bool) -> Value:
    return _running(b, x, axis, Value.__add__, "add", 0, exclusive, reverse)


@lowering("Cumprod")
def cumprod(b: OpBuilder, x: Value, axis: Value, *, exclusive: bool, reverse: bool) -> Value:
    primitive = None if dtypes.is_complex(x.dtype) else "mul"
    return _running(b, x, axis, Value.__mul__, primitive, 1, exclusive, reverse)


@lowering("CumulativeLogsumexp")
def cumulative_logsumexp(
    b: OpBuilder, x: Value, axis: Value, *, exclusive: bool, reverse: bool
) -> Value:
    def log_add_exp(p: Value, q: Value) -> Value:
        high = b.maximum(p, q)
        return b.select(is_finite(b, high), high + b.log1p(b.exp(b.minimum(p, q) - high)), high)

    return _running(b, x, axis, log_add_exp, None, -math.inf, exclusive, reverse)
