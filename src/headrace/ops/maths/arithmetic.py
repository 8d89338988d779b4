"""Sums, products, quotients, remainders and powers of two tensors."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

from headrace import dtypes
from headrace.errors import Error, InvalidArgumentError, OpInternalError
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.shaping import broadcast_shapes
from headrace.ir.simplify import splat
from headrace.ops.builder import OpBuilder
from headrace.ops.maths.common import require_same_shape, rounded_once, truncate
from headrace.ops.registry import lowering


@lowering("Add", "AddV2")
def add(b: OpBuilder, x: Value, y: Value) -> Value:
    return x + y


@lowering("AddN", "AccumulateNV2", types={"T": lambda dtype: dtype != dtypes.VARIANT})
def add_n(b: OpBuilder, inputs: list[Value]) -> Value:
    require_same_shape(*inputs)
    return b.convert(functools.reduce(operator.add, map(b.widen, inputs)), inputs[0].dtype)


@lowering("Sub")
def subtract(b: OpBuilder, x: Value, y: Value) -> Value:
    return x - y


@lowering("Mul")
def multiply(b: OpBuilder, x: Value, y: Value) -> Value:
    return x * y


@lowering("MulNoNan")
def multiply_no_nan(b: OpBuilder, x: Value, y: Value) -> Value:
    return b.select(b.equal(y, 0), 0, x * y)


@lowering("SquaredDifference")
@rounded_once
def squared_difference(b: OpBuilder, x: Value, y: Value) -> Value:
    difference = x - y
    return b.conj(difference) * difference


@lowering("Maximum")
def maximum(b: OpBuilder, x: Value, y: Value) -> Value:
    return b.maximum(x, y)


@lowering("Minimum")
def minimum(b: OpBuilder, x: Value, y: Value) -> Value:
    return b.minimum(x, y)


@lowering("ClipByValue")
def clip_by_value(b: OpBuilder, t: Value, low: Value, high: Value) -> Value:
    require_same_shape(t, *(bound for bound in (low, high) if bound.rank))

    def clip(part: Callable[[Value], Value]) -> Value:
        # Not `minimum` and `maximum`: a bound that is NaN does not bind.
        below = b.select(part(high) < part(t), part(high), part(t))
        return b.select(below < part(low), part(low), below)

    return b.complex(clip(b.real), clip(b.imag)) if dtypes.is_complex(t.dtype) else clip(b.real)


def _check_right_operand(
    b: OpBuilder, x: Value, allowed: Value, message: str, error: type[Error] = InvalidArgumentError
) -> None:
    """An element that broadcasts to an empty result is never used, so it cannot fail."""
    count = sizes.product(broadcast_shapes(x.shape, allowed.shape))
    if not splat(allowed):
        b.check(b.all(allowed) | b.equal(b.const(count, dtypes.INT64), 0), message, error=error)


def _check_divisor(
    b: OpBuilder, x: Value, y: Value, error: type[Error] = InvalidArgumentError
) -> None:
    if dtypes.is_integer(y.dtype):
        _check_right_operand(b, x, b.not_equal(y, 0), "Integer division by zero", error)


@lowering("Div", "RealDiv")
def divide(b: OpBuilder, x: Value, y: Value) -> Value:
    _check_divisor(b, x, y)
    return x / y


@lowering("DivNoNan")
def divide_no_nan(b: OpBuilder, x: Value, y: Value) -> Value:
    return b.select(b.equal(y, 0), 0, x / y)


@lowering("FloorDiv")
def floor_divide(b: OpBuilder, x: Value, y: Value) -> Value:
    _check_divisor(b, x, y)
    return x // y if dtypes.is_integer(x.dtype) else b.floor(x / y)


@lowering("TruncateDiv")
def truncate_divide(b: OpBuilder, x: Value, y: Value) -> Value:
    _check_divisor(b, x, y, OpInternalError)
    return x / y if dtypes.is_integer(x.dtype) else truncate(b, x / y)


@lowering("FloorMod")
@rounded_once
def floor_mod(b: OpBuilder, x: Value, y: Value) -> Value:
    _check_divisor(b, x, y)
    if dtypes.is_integer(x.dtype):
        return x % y
    remainder = b.rem(x, y)
    wrong_sign = b.not_equal(remainder, 0) & ((remainder < 0) ^ (y < 0))
    return b.select(wrong_sign, remainder + y, remainder)


@lowering("Mod")
def mod(b: OpBuilder, x: Value, y: Value) -> Value:
    _check_divisor(b, x, y)
    return b.rem(x, y)


@lowering("TruncateMod")
def truncate_mod(b: OpBuilder, x: Value, y: Value) -> Value:
    _check_divisor(b, x, y, OpInternalError)
    return b.rem(x, y)


@lowering("Pow")
def power(b: OpBuilder, x: Value, y: Value) -> Value:
    if not dtypes.is_integer(x.dtype):
        return b.pow(x, y)
    _check_right_operand(b, x, y >= 0, "Integers to negative integer powers are not allowed")
    return integer_power(b, x, y)


def integer_power(b: OpBuilder, x: Value, y: Value) -> Value:
    """For exponents that are not negative."""

    def square_and_multiply(result: Value, base: Value, exponent: Value) -> list[Value]:
        odd = b.not_equal(exponent & 1, 0)
        return [b.select(odd, result * base, result), base * base, exponent >> 1]

    def has_bits(result: Value, base: Value, exponent: Value) -> Value:
        return b.reduce("or", exponent > 0)

    state = [b.full(broadcast_shapes(x.shape, y.shape), 1, x.dtype), x, y]
    if y.constant is None:
        return b.while_loop(has_bits, square_and_multiply, state)[0]
    for _ in range(int(y.constant.max(initial=0)).bit_length()):
        state = square_and_multiply(*state)
    return state[0]
