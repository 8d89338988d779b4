"""Arithmetic. Where XLA defines what C leaves open, such as a division by zero, so does this."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

import numpy as np

from headrace import dtypes
from headrace.dtypes import DType
from headrace.formats.stablehlo.model import TensorType
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.real_math import signed_bits, with_sign_of
from headrace.ir.sizes import Size
from headrace.ops.builder import OpBuilder
from headrace.ops.maths import arithmetic, casts, elementary, trigonometry
from headrace.ops.maths.common import is_finite, round_half_away, rounded_once
from headrace.ops.xla.rules import common_shape, custom_call, require, rule

_UNARY = {
    **{name: name for name in ("abs", "ceil", "floor", "log", "logistic", "not", "sqrt", "tan")},
    "cosine": "cos",
    "sine": "sin",
    "tanh": "tanh",
    "negate": "neg",
    "popcnt": "popcount",
    "exponential": "exp",
    "exponential_minus_one": "expm1",
    "log_plus_one": "log1p",
    "round_nearest_even": "round",
}
_BINARY = {"add": "add", "subtract": "sub", "multiply": "mul", "and": "and", "or": "or"}
_BINARY |= {"xor": "xor"}
_DIRECTIONS = {"LT": operator.lt, "LE": operator.le, "GT": operator.gt, "GE": operator.ge}
_FORMATS = {"float16": (5, 10), "bfloat16": (8, 7), "float32": (8, 23), "float64": (11, 52)}


def _unary(primitive: str) -> Callable[..., Value]:
    return lambda b, x: b.elementwise(primitive, x)


def _binary(primitive: str) -> Callable[..., Value]:
    return lambda b, x, y: b.elementwise(primitive, *_alike(x, y))


for _name, _primitive in _UNARY.items():
    rule(_name)(_unary(_primitive))
for _name, _primitive in _BINARY.items():
    rule(_name)(_binary(_primitive))
rule("rsqrt")(elementary.rsqrt)

# JAX writes these as custom calls or as composites, by its age.
for _name in "erf", "tan":
    custom_call(f"mhlo.{_name}", f"chlo.{_name}")(_unary(_name))
for _name in "sinh", "cosh", "asin", "acos", "asinh", "acosh", "atanh":
    custom_call(f"mhlo.{_name}", f"chlo.{_name}")(getattr(trigonometry, _name))


def _alike(*operands: Value) -> tuple[Value, ...]:
    common_shape(operands)
    require(all(x.dtype == operands[0].dtype for x in operands), f"{operands} differ in type")
    return operands


def _as_sizes(b: OpBuilder, *scalars: Value) -> list[Size] | None:
    """What they are, if they follow from shapes that are open.

    A polymorphic module works out its shapes with ordinary ops. Those that are done here on
    symbols leave polynomials, where they would leave sizes that only running shows.
    """
    if all(x.constant is not None for x in scalars):
        return None
    found = []
    for x in scalars:
        if x.shape or x.dtype not in (dtypes.INT32, dtypes.INT64) or (size := b.peek(x)) is None:
            return None
        found.append(size.item())
    return found


def _divides_sizes(operands: list[Size]) -> bool:
    """Whether the division is one that rounds down."""
    dividend, divisor = operands
    if sizes.computed_in((dividend, divisor)):
        return sizes.low(dividend) >= 0 and sizes.low(divisor) > 0
    return dividend >= 0 and divisor > 0


@rule("divide")
def divide(b: OpBuilder, x: Value, y: Value) -> Value:
    if (known := _as_sizes(b, *_alike(x, y))) and _divides_sizes(known):
        return b.const(sizes.floordiv(*known), x.dtype)
    if not dtypes.is_integer(x.dtype):
        return x / y
    return b.select(b.equal(y, 0), ~b.const(0, x.dtype), x / y)


@rule("remainder")
def remainder(b: OpBuilder, x: Value, y: Value) -> Value:
    if (known := _as_sizes(b, *_alike(x, y))) and _divides_sizes(known):
        return b.const(sizes.mod(*known), x.dtype)
    return b.select(b.equal(y, 0), x, b.rem(x, y)) if dtypes.is_integer(x.dtype) else b.rem(x, y)


@rule("sign")
def sign(b: OpBuilder, x: Value) -> Value:
    if (known := _as_sizes(b, x)) and not sizes.computed(known[0]) and known[0] > 0:
        return b.const(1, x.dtype)
    if dtypes.is_complex(x.dtype):
        return elementary.sign(b, x)
    return b.select(x > 0, 1, x if x.dtype.kind in "ub" else b.select(x < 0, -1, x))


def _ordered_bits(b: OpBuilder, x: Value) -> Value:
    """Integers in the floats' total order: -NaN, -inf, ..., -0, 0, ..., inf, NaN."""
    bits = signed_bits(b, x)
    return bits ^ ((bits >> (8 * x.dtype.itemsize - 1)) & int(dtypes.highest(bits.dtype)))


def sort_key(b: OpBuilder, x: Value) -> Value:
    """Integers that compare as the elements do in their total order."""
    require(not dtypes.is_complex(x.dtype), "complex numbers have no order")
    if x.dtype == dtypes.BOOL:
        return b.convert(x, dtypes.UINT8)
    return _ordered_bits(b, x) if dtypes.is_float(x.dtype) else x


@rule("compare")
def compare(
    b: OpBuilder, x: Value, y: Value, *, comparison_direction: str, compare_type: str
) -> Value:
    direction = comparison_direction
    require(direction in ("EQ", "NE", *_DIRECTIONS), f"there is no direction {direction!r}")
    if known := _as_sizes(b, *_alike(x, y)):
        gap = known[0] - known[1]
        least, most = sizes.low(gap), sizes.high(gap)
        if direction not in _DIRECTIONS and not least <= 0 <= most:
            return b.const(direction == "NE")
        if (test := _DIRECTIONS.get(direction)) and test(least, 0) == test(most, 0):
            return b.const(bool(test(least, 0)))
    if compare_type == "TOTALORDER" or (x.dtype == dtypes.BOOL and direction in _DIRECTIONS):
        x, y = sort_key(b, x), sort_key(b, y)
    if direction in _DIRECTIONS:
        result: Value = _DIRECTIONS[direction](x, y)
        return result
    return b.equal(x, y) if direction == "EQ" else b.not_equal(x, y)


def _is_before(b: OpBuilder, x: Value, y: Value) -> Value:
    """Of complex numbers: by their real parts, and then by the imaginary ones."""
    return b.select(b.equal(b.real(x), b.real(y)), b.imag(x) < b.imag(y), b.real(x) < b.real(y))


@rule("maximum")
def maximum(b: OpBuilder, x: Value, y: Value) -> Value:
    _alike(x, y)
    return b.select(_is_before(b, x, y), y, x) if dtypes.is_complex(x.dtype) else b.maximum(x, y)


@rule("minimum")
def minimum(b: OpBuilder, x: Value, y: Value) -> Value:
    _alike(x, y)
    return b.select(_is_before(b, y, x), y, x) if dtypes.is_complex(x.dtype) else b.minimum(x, y)


def _spread(b: OpBuilder, x: Value, like: Value) -> Value:
    """For an operand that may be a scalar."""
    return x if x.shape else b.broadcast_to(x, like.shape)


@rule("clamp")
def clamp(b: OpBuilder, low: Value, x: Value, high: Value) -> Value:
    return minimum(b, maximum(b, x, _spread(b, low, x)), _spread(b, high, x))


@rule("select")
def select(b: OpBuilder, condition: Value, x: Value, y: Value) -> Value:
    common_shape([x, y, _spread(b, condition, x)])
    return b.select(condition, x, y)


@rule("power")
def power(b: OpBuilder, x: Value, y: Value) -> Value:
    _alike(x, y)
    if not dtypes.is_integer(x.dtype):
        return b.pow(x, y)
    # With a negative exponent, only 1 and -1 give more than a fraction.
    is_negative = y < 0
    result = arithmetic.integer_power(b, x, b.select(is_negative, y & 1, y))
    return b.select(is_negative & b.not_equal(b.abs(x), 1), 0, result)


@rule("atan2")
def atan2(b: OpBuilder, y: Value, x: Value) -> Value:
    _alike(x, y)
    if not dtypes.is_complex(x.dtype):
        return b.atan2(y, x)
    return -1j * b.log((x + 1j * y) / b.sqrt(x * x + y * y))


@rule("cbrt")
@rounded_once
def cube_root(b: OpBuilder, x: Value) -> Value:
    require(dtypes.is_float(x.dtype), f"it takes real numbers, not {x}")
    size = b.abs(x)
    root = b.pow(size, 1 / 3)
    # A third is not exact, which large exponents magnify. One step of Newton's method mends that.
    better = root + (size / (root * root) - root) / 3
    return with_sign_of(b, b.select((size > 0) & (size < math.inf), better, root), x)


@rule("round_nearest_afz")
@rounded_once
def round_away_from_zero(b: OpBuilder, x: Value) -> Value:
    require(dtypes.is_float(x.dtype), f"it takes real numbers, not {x}")
    return with_sign_of(b, round_half_away(b, b.abs(x)), x)


@rule("is_finite")
def finite(b: OpBuilder, x: Value) -> Value:
    require(dtypes.is_float(x.dtype), f"it takes real numbers, not {x}")
    return is_finite(b, x)


@rule("real")
def real(b: OpBuilder, x: Value) -> Value:
    return b.real(x)


@rule("imag")
def imag(b: OpBuilder, x: Value) -> Value:
    return b.imag(x)


@rule("complex")
def make_complex(b: OpBuilder, x: Value, y: Value) -> Value:
    require(x.dtype in (dtypes.FLOAT32, dtypes.FLOAT64), f"{x} cannot be a part")
    return b.complex(*_alike(x, y))


def _with_kind(b: OpBuilder, x: Value, kind: str) -> Value:
    """The same bits as signed ("i") or unsigned ("u") integers."""
    require(dtypes.is_integer(x.dtype), f"it takes integers, not {x}")
    return b.bitcast(x, np.dtype(f"{kind}{x.dtype.itemsize}"))


def _logical_shift(b: OpBuilder, primitive: str, x: Value, count: Value) -> Value:
    bits, steps = (_with_kind(b, each, "u") for each in _alike(x, count))
    shifted = b.select(steps < 8 * x.dtype.itemsize, b.elementwise(primitive, bits, steps), 0)
    return b.bitcast(shifted, x.dtype)


@rule("shift_left")
def shift_left(b: OpBuilder, x: Value, count: Value) -> Value:
    return _logical_shift(b, "shift_left", x, count)


@rule("shift_right_logical")
def shift_right_logical(b: OpBuilder, x: Value, count: Value) -> Value:
    return _logical_shift(b, "shift_right", x, count)


@rule("shift_right_arithmetic")
def shift_right_arithmetic(b: OpBuilder, x: Value, count: Value) -> Value:
    _alike(x, count)
    steps = b.minimum(_with_kind(b, count, "u"), 8 * x.dtype.itemsize - 1)
    return b.bitcast(_with_kind(b, x, "i") >> _with_kind(b, steps, "i"), x.dtype)


@rule("count_leading_zeros")
def leading_zeros(b: OpBuilder, x: Value) -> Value:
    bits = _with_kind(b, x, "u")
    for step in range((8 * x.dtype.itemsize - 1).bit_length()):
        bits = bits | bits >> (1 << step)
    return b.bitcast(b.popcount(~bits), x.dtype)


def converted(b: OpBuilder, x: Value, dtype: DType) -> Value:
    """A float beyond an integer type's range gives the nearer end of it, and a NaN gives 0."""
    if not dtypes.is_integer(dtype) or not dtypes.is_float(dtypes.real_part(x.dtype)):
        return b.convert(x, dtype)
    x, limits = b.widen(b.real(x)), np.iinfo(dtype)
    inside = b.convert(b.select(x > float(limits.min), x, float(limits.min)), dtype)
    return b.select(b.is_nan(x), 0, b.select(x >= float(limits.max), limits.max, inside))


@rule("convert")
def convert(b: OpBuilder, x: Value, *, result: TensorType) -> Value:
    return converted(b, x, result.dtype)


@rule("bitcast_convert")
def bitcast(b: OpBuilder, x: Value, *, result: TensorType) -> Value:
    return x if x.dtype == result.dtype else casts.bitcast(b, x, type=result.dtype)


@rule("reduce_precision")
def reduce_precision(b: OpBuilder, x: Value, *, exponent_bits: int, mantissa_bits: int) -> Value:
    """Rounds to even, and then overflows to infinity or underflows to zero, with no subnormals."""
    require(dtypes.is_float(x.dtype), f"it takes real numbers, not {x}")
    require(exponent_bits >= 1 and mantissa_bits >= 0, "it leaves too few bits")
    exponent, mantissa = _FORMATS[x.dtype.name]
    bits = signed_bits(b, x)
    if (dropped := mantissa - mantissa_bits) > 0:
        bits = (bits + ((bits >> dropped) & 1) + ((1 << dropped - 1) - 1)) & (-1 << dropped)
    if exponent_bits < exponent:
        bias, reach = (1 << exponent - 1) - 1, (1 << exponent_bits - 1) - 1
        all_ones, signs = (1 << exponent) - 1, bits & dtypes.lowest(bits.dtype)
        power = (bits >> mantissa) & all_ones
        bits = b.select(power > bias + reach, signs | all_ones << mantissa, bits)
        bits = b.select(power <= bias - reach, signs, bits)
    return b.select(b.is_nan(x), x, b.bitcast(bits, x.dtype))
