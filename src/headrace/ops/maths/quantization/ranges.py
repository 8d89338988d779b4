"""Quantisation that is described by the least and the greatest value of a range."""

from __future__ import annotations

import numpy as np

from headrace import dtypes
from headrace.dtypes import DType
from headrace.errors import InvalidArgumentError, UnimplementedError
from headrace.ir.core import Value
from headrace.ops.arrays.checks import require_rank
from headrace.ops.builder import OpBuilder
from headrace.ops.maths.common import along, require_same_shape, round_half_away
from headrace.ops.maths.quantization.levels import Range
from headrace.ops.registry import lowering

_LARGEST_BFLOAT16 = 2.0**128 - 2.0**120


def _spread(b: OpBuilder, bound: Value, x: Value, axis: int) -> Value:
    """One bound for the whole of `x` if the axis is -1, and otherwise one for each slice."""
    if axis == -1:
        return b.reshape(bound, ())
    if not 0 <= axis < x.rank or bound.shape != (x.shape[axis],):
        shapes = f"{list(bound.shape)} does not fit axis {axis} of shape {list(x.shape)}"
        raise InvalidArgumentError(f"a range of shape {shapes}")
    return along(b, bound, axis, x.rank)


def _scale_to_fit(b: OpBuilder, level: Value, bound: Value) -> Value:
    """The scale that takes a bound to its level, or the largest float if their signs differ."""
    largest = _LARGEST_BFLOAT16 if bound.dtype.name == "bfloat16" else np.finfo(bound.dtype).max
    return b.select(level * bound > 0, level / bound, float(largest))


def _given_range(b: OpBuilder, x: Value, low: Value, high: Value, axis: int) -> tuple[Value, Value]:
    low, high = _spread(b, low, x, axis), _spread(b, high, x, axis)
    b.check(b.all(low <= high), "Invalid range: input_min is greater than input_max")
    return low, high


def _round_trip(
    b: OpBuilder,
    x: Value,
    given: tuple[Value, Value] | None,
    num_bits: Value,
    signed: bool,
    narrow_range: bool = False,
    axis: int = -1,
    round_mode: str = "HALF_TO_EVEN",
) -> Value:
    if not -1 <= axis < x.rank:
        raise InvalidArgumentError(f"axis {axis} is out of range for shape {list(x.shape)}")
    require_rank(num_bits, 0, "num_bits")
    limit = 62 if signed else 63
    b.check((num_bits > 0) & (num_bits < limit), "num_bits is out of range: {}", num_bits)
    count = b.const(1, dtypes.INT64) << b.convert(num_bits - int(signed), dtypes.INT64)
    first = b.convert(int(narrow_range) - count, x.dtype) if signed else b.const(0, x.dtype)
    last = b.convert(count - 1, x.dtype)
    if given:
        low, high = _given_range(b, x, *given, axis)
    else:
        others = [other for other in range(x.rank) if other != axis]
        low, high = (b.reduce(kind, x, others, keep_dims=True) for kind in ("min", "max"))
    from_low, from_high = _scale_to_fit(b, first, low), _scale_to_fit(b, last, high)
    by_low = from_low < from_high
    step = b.select(by_low, low / first, high / last)
    if given:
        x = b.minimum(x, b.select(by_low, last * step, high))
        x = b.maximum(x, b.select(by_low, low, first * step))
    level = x * b.select(by_low, from_low, from_high)
    return (b.floor(level + 0.5) if round_mode == "HALF_UP" else b.round(level)) * step


@lowering("QuantizeAndDequantize")
def quantize_and_dequantize(
    b: OpBuilder,
    x: Value,
    *,
    signed_input: bool,
    num_bits: int,
    range_given: bool,
    input_min: float,
    input_max: float,
) -> Value:
    given = (b.const(input_min, x.dtype), b.const(input_max, x.dtype)) if range_given else None
    return _round_trip(b, x, given, b.const(num_bits, dtypes.INT64), signed_input)


@lowering("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV4")
def quantize_and_dequantize_v2(
    b: OpBuilder,
    x: Value,
    low: Value,
    high: Value,
    *,
    signed_input: bool,
    num_bits: int,
    range_given: bool,
    round_mode: str,
    narrow_range: bool,
    axis: int,
) -> Value:
    given, bits = (low, high) if range_given else None, b.const(num_bits, dtypes.INT64)
    return _round_trip(b, x, given, bits, signed_input, narrow_range, axis, round_mode)


@lowering("QuantizeAndDequantizeV3")
def quantize_and_dequantize_v3(
    b: OpBuilder,
    x: Value,
    low: Value,
    high: Value,
    num_bits: Value,
    *,
    signed_input: bool,
    range_given: bool,
    narrow_range: bool,
    axis: int,
) -> Value:
    given = (low, high) if range_given else None
    return _round_trip(b, x, given, num_bits, signed_input, narrow_range, axis)


def is_inside(b: OpBuilder, x: Value, low: Value, high: Value, axis: int) -> Value:
    return (x >= _spread(b, low, x, axis)) & (x <= _spread(b, high, x, axis))


@lowering("QuantizeAndDequantizeV4Grad")
def quantize_and_dequantize_grad(
    b: OpBuilder, gradients: Value, x: Value, low: Value, high: Value, *, axis: int
) -> tuple[Value, Value, Value]:
    require_same_shape(gradients, x)
    require_rank(low, int(axis != -1), "input_min")
    inside = is_inside(b, x, low, high, axis)
    nothing = b.zeros(low.shape, x.dtype)
    return gradients * b.convert(inside, x.dtype), nothing, nothing


def _validate_mode(*, mode: str, axis: int, round_mode: str = "") -> None:
    if round_mode == "HALF_TO_EVEN" and mode != "SCALED":
        raise InvalidArgumentError(f"round mode HALF_TO_EVEN needs mode SCALED, not {mode}")
    if mode == "MIN_FIRST" and axis != -1:
        raise UnimplementedError("mode MIN_FIRST takes no axis")


def _ratio(b: OpBuilder, x: Value, y: Value) -> Value:
    """A float32 quotient that TensorFlow works out in float64."""
    return b.convert(b.convert(x, dtypes.FLOAT64) / b.convert(y, dtypes.FLOAT64), dtypes.FLOAT32)


@lowering("QuantizeV2", validate=_validate_mode)
def quantize(
    b: OpBuilder,
    x: Value,
    min_range: Value,
    max_range: Value,
    *,
    T: DType,
    mode: str,
    round_mode: str,
    narrow_range: bool,
    axis: int,
    ensure_minimum_range: float,
) -> tuple[Value, Value, Value]:
    low, high = _spread(b, min_range, x, axis), _spread(b, max_range, x, axis)
    b.check(b.all(~(high < low)), "input_max_range must be larger than input_min_range")
    least_width = b.maximum(b.maximum(b.abs(low), b.abs(high)), 1) * ensure_minimum_range
    low = b.minimum(low, 0)
    high = b.maximum(b.maximum(high, low + least_width), 0)
    first, last = dtypes.lowest(T), dtypes.highest(T)
    if mode == "SCALED":
        least, most = b.const(first + int(narrow_range), x.dtype), b.const(last, x.dtype)
        scale = b.minimum(_scale_to_fit(b, least, low), _scale_to_fit(b, most, high))
        low, high = least / scale, most / scale
        scaled = b.clip(x, low, high) * scale
        level = b.round(scaled) if round_mode == "HALF_TO_EVEN" else round_half_away(b, scaled)
    elif mode == "MIN_FIRST":
        level = Range(b, low, high).rough_level(x, T)
    else:
        scale = _ratio(b, b.const(last - first, dtypes.FLOAT64), high - low)
        scaled = (b.clip(x, low, high) - low) * scale
        level = round_half_away(b, scaled + first) if first else scaled + 0.5
    shape = () if axis == -1 else min_range.shape
    return b.convert(level, T), b.reshape(low, shape), b.reshape(high, shape)


@lowering("Dequantize", validate=_validate_mode)
def dequantize(
    b: OpBuilder,
    x: Value,
    min_range: Value,
    max_range: Value,
    *,
    mode: str,
    narrow_range: bool,
    axis: int,
    dtype: DType,
) -> Value:
    if dtype != dtypes.FLOAT32 and mode != "MIN_COMBINED":
        raise InvalidArgumentError(f"a bfloat16 result needs mode MIN_COMBINED, not {mode}")
    low, high = _spread(b, min_range, x, axis), _spread(b, max_range, x, axis)
    first, last = int(np.iinfo(x.dtype).min), int(np.iinfo(x.dtype).max)
    level = b.convert(x, dtypes.FLOAT32)
    if mode == "SCALED":
        step = b.maximum(low / (first + int(narrow_range)), high / last) if first else high / last
        return level * step
    if mode == "MIN_FIRST":
        return Range(b, low, high).rough_number(x)
    step = _ratio(b, high - low, b.const(last - first, dtypes.FLOAT64))
    return b.convert((level - first) * step + low, dtype)
