"""Comparisons, tests, selection, and operations on truth values and bits."""

from __future__ import annotations

import math

from headrace import dtypes
from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value
from headrace.ir.shaping import broadcast_shapes
from headrace.ops.builder import OpBuilder
from headrace.ops.maths import common
from headrace.ops.maths.common import require_same_shape
from headrace.ops.registry import lowering


def _can_broadcast(x: Value, y: Value) -> bool:
    try:
        broadcast_shapes(x.shape, y.shape)
    except InvalidArgumentError:
        return False
    return True


@lowering("Equal")
def equal(b: OpBuilder, x: Value, y: Value, *, incompatible_shape_error: bool) -> Value:
    return b.equal(x, y) if incompatible_shape_error or _can_broadcast(x, y) else b.const(False)


@lowering("NotEqual")
def not_equal(b: OpBuilder, x: Value, y: Value, *, incompatible_shape_error: bool) -> Value:
    return b.not_equal(x, y) if incompatible_shape_error or _can_broadcast(x, y) else b.const(True)


@lowering("ApproximateEqual")
def approximate_equal(b: OpBuilder, x: Value, y: Value, *, tolerance: float) -> Value:
    require_same_shape(x, y)
    return b.abs(x - y) <= tolerance


@lowering("Less")
def less(b: OpBuilder, x: Value, y: Value) -> Value:
    return x < y


@lowering("LessEqual")
def less_equal(b: OpBuilder, x: Value, y: Value) -> Value:
    return x <= y


@lowering("Greater")
def greater(b: OpBuilder, x: Value, y: Value) -> Value:
    return x > y


@lowering("GreaterEqual")
def greater_equal(b: OpBuilder, x: Value, y: Value) -> Value:
    return x >= y


@lowering("IsNan")
def is_nan(b: OpBuilder, x: Value) -> Value:
    return b.is_nan(x)


@lowering("IsInf")
def is_inf(b: OpBuilder, x: Value) -> Value:
    return b.equal(b.abs(x), math.inf)


@lowering("IsFinite")
def is_finite(b: OpBuilder, x: Value) -> Value:
    return common.is_finite(b, x)


@lowering("Select")
def select(b: OpBuilder, condition: Value, t: Value, e: Value) -> Value:
    require_same_shape(t, e)
    if condition.rank == 1 and t.rank > 1:  # it chooses whole rows
        require_same_shape(condition, b.zeros(t.shape[:1], dtypes.BOOL))
        condition = b.reshape(condition, (t.shape[0], *[1] * (t.rank - 1)))
    elif condition.rank:
        require_same_shape(condition, t)
    return b.select(condition, t, e)


@lowering("SelectV2")
def select_v2(b: OpBuilder, condition: Value, t: Value, e: Value) -> Value:
    return b.select(condition, t, e)


@lowering("LogicalAnd", "BitwiseAnd")
def bitwise_and(b: OpBuilder, x: Value, y: Value) -> Value:
    return x & y


@lowering("LogicalOr", "BitwiseOr")
def bitwise_or(b: OpBuilder, x: Value, y: Value) -> Value:
    return x | y


@lowering("BitwiseXor")
def bitwise_xor(b: OpBuilder, x: Value, y: Value) -> Value:
    return x ^ y


def _shift_count(b: OpBuilder, count: Value) -> Value:
    return b.clip(count, 0, 8 * count.dtype.itemsize - 1)


@lowering("LeftShift")
def left_shift(b: OpBuilder, x: Value, y: Value) -> Value:
    return x << _shift_count(b, y)


@lowering("RightShift")
def right_shift(b: OpBuilder, x: Value, y: Value) -> Value:
    return x >> _shift_count(b, y)


@lowering("PopulationCount")
def population_count(b: OpBuilder, x: Value) -> Value:
    return b.convert(b.popcount(x), dtypes.UINT8)
