"""TF1's eight-bit arithmetic. Each tensor of levels comes and goes with its range."""

from __future__ import annotations

import functools
from collections.abc import Callable

from headrace import dtypes
from headrace.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT8, DType
from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value
from headrace.ops.arrays.checks import require_min_rank, require_rank, require_shape
from headrace.ops.arrays.shapes import reshape
from headrace.ops.builder import OpBuilder
from headrace.ops.maths.quantization.levels import Range
from headrace.ops.registry import lowering

Quantized = tuple[Value, Value, Value]
"""Levels, and the least and the greatest number of their range."""


def among(*allowed: DType) -> Callable[[DType], bool]:
    return lambda dtype: dtype in allowed


BYTES, WORDS = among(UINT8), among(INT32)
_BINARY = {"T1": BYTES, "T2": BYTES, "Toutput": WORDS}


def centred(b: OpBuilder, levels: Value, span: Range, dtype: DType) -> Value:
    """Counted from the level of zero."""
    zero = b.convert(span.unclamped_level(0, levels.dtype), INT32)
    return b.convert(levels, dtype) - b.convert(zero, dtype)


def products(b: OpBuilder, sums: Value, first: Range, second: Range) -> Quantized:
    """From sums of products of centred bytes.

    They are taken in float64, which holds them exactly and has the fast kernels. They wrap in
    int32.
    """
    if sums.dtype == FLOAT64:
        sums = b.convert(b.convert(b.round(sums), INT64), INT32)
    step = first.step(UINT8) * second.step(UINT8)
    return sums, step * dtypes.lowest(INT32), step * dtypes.highest(INT32)


def _two_ranges(b: OpBuilder, bounds: tuple[Value, ...]) -> tuple[Range, Range]:
    return Range.of(b, *bounds[:2]), Range.of(b, *bounds[2:])


@lowering("QuantizedMatMul", types=_BINARY)
def matmul(
    b: OpBuilder, x: Value, y: Value, *bounds: Value, transpose_a: bool, transpose_b: bool
) -> Quantized:
    spans = [span.require_width() for span in _two_ranges(b, bounds)]
    x, y = (
        b.transpose(centred(b, require_rank(z, 2, "each operand"), span, FLOAT64), order)
        for z, span, order in zip((x, y), spans, ((t, 1 - t) for t in (transpose_a, transpose_b)))
    )
    return products(b, b.dot(x, y), *spans)


@lowering("QuantizedMul", types=_BINARY)
def multiply(b: OpBuilder, x: Value, y: Value, *bounds: Value) -> Quantized:
    first, second = (span.require_width() for span in _two_ranges(b, bounds))
    return products(b, centred(b, x, first, INT32) * centred(b, y, second, INT32), first, second)


def _symmetric(b: OpBuilder, first: Range, second: Range, headroom: int) -> Range:
    """Its level of zero is 0, so that levels can be added."""
    high = functools.reduce(b.maximum, [first.high, -first.low, second.high, -second.low])
    return Range(b, high * -float(headroom), high * float(headroom))


def _in_steps(b: OpBuilder, levels: Value, span: Range, target: Range) -> Value:
    """Bytes as int32 levels, along the line through those of the bytes 0 and 1."""
    ends = target.unclamped_level(span.number(b.iota(2, UINT8)), INT32)
    step = b.convert(b.convert(ends[1] - ends[0], INT32), INT64)
    return target.clamped(ends[0] + b.convert(levels, INT64) * step, INT32)


@lowering("QuantizedAdd", types=_BINARY)
def add(b: OpBuilder, x: Value, y: Value, *bounds: Value) -> Quantized:
    first, second = (span.require_width() for span in _two_ranges(b, bounds))
    target = _symmetric(b, first, second, 1 << 14)
    # TensorFlow converts an operand of one element directly, and `x` if both are such.
    counts = [b.const(z.size, INT64) for z in (x, y)]
    lone = [b.equal(counts[0], 1), b.equal(counts[1], 1) & b.not_equal(counts[0], 1)]
    terms = [
        b.select(is_lone, target.level(span.number(z), INT32), _in_steps(b, z, span, target))
        for z, span, is_lone in zip((x, y), (first, second), lone)
    ]
    return terms[0] + terms[1], *target.bounds


_ANY_BYTES = among(UINT8, dtypes.INT8)


@lowering("QuantizedBiasAdd", types={"T1": _ANY_BYTES, "T2": _ANY_BYTES, "out_type": WORDS})
def bias_add(b: OpBuilder, x: Value, bias: Value, *bounds: Value) -> Quantized:
    require_shape(bias.shape, require_min_rank(x, 2, "the input").shape[-1:], "the bias")
    if bias.size == 0:
        raise InvalidArgumentError("the bias is empty")
    first, second = _two_ranges(b, bounds)
    target = _symmetric(b, first, second, 1 << 17)
    x, bias = (
        target.rough_level(span.rough_number(z), INT32) for z, span in ((x, first), (bias, second))
    )
    return x + (bias + target.level(0, INT32)), *target.bounds


def _check_activation(*, Tinput: DType, out_type: DType) -> None:
    if Tinput != out_type:
        raise InvalidArgumentError("out_type must be the type of the features")


@lowering("QuantizedRelu", "QuantizedRelu6", "QuantizedReluX", validate=_check_activation)
def relu(b: OpBuilder, x: Value, *rest: Value) -> Quantized:
    span = Range.of(b, *rest[-2:])
    y = b.maximum(x, span.level(0, x.dtype))
    if b.node_op != "QuantizedRelu":
        limit = require_rank(rest[0], 0, "max_value") if len(rest) == 3 else 6
        y = b.minimum(y, span.level(limit, x.dtype))
    return y, *span.bounds


@lowering("RequantizationRange", types={"Tinput": WORDS})
def used_range(b: OpBuilder, x: Value, low: Value, high: Value) -> tuple[Value, Value]:
    """It reaches down to zero at least."""
    span = Range.of(b, low, high)
    return b.minimum(span.number(b.reduce("min", x)), 0), span.number(b.reduce("max", x))


_NARROWING = {"Tinput": WORDS, "out_type": BYTES}


@lowering("Requantize", types=_NARROWING)
def requantize(b: OpBuilder, x: Value, *bounds: Value) -> Quantized:
    span, target = _two_ranges(b, bounds)
    is_sound = (target.low <= 0) & (target.high >= target.low)
    b.check(is_sound, "the range from {} to {} is reversed, or starts above 0", *target.bounds)
    return span.to_bytes(x, target), *target.bounds


@lowering("QuantizeDownAndShrinkRange", types=_NARROWING)
def shrink(b: OpBuilder, x: Value, low: Value, high: Value) -> Quantized:
    target = Range(b, *used_range(b, x, low, high))
    return Range(b, low, high).to_bytes(x, target), *target.bounds


@lowering("QuantizedReshape")
def reshape_levels(b: OpBuilder, x: Value, shape: Value, low: Value, high: Value) -> Quantized:
    return reshape(b, x, shape), b.reshape(low, ()), b.reshape(high, ())


@lowering("QuantizedConcat", types={"T": among(UINT8, INT32)})
def concat(
    b: OpBuilder, axis: Value, parts: list[Value], lows: list[Value], highs: list[Value]
) -> Quantized:
    spans = [Range(b, b.reshape(low, ()), b.reshape(high, ())) for low, high in zip(lows, highs)]
    low = functools.reduce(b.minimum, (span.low for span in spans), b.const(0, FLOAT32))
    target = Range(b, low, functools.reduce(b.maximum, (span.high for span in spans)))
    if parts[0].dtype == INT32:
        target = _symmetric(b, target, target, 1)
    if (along := b.integer(require_rank(axis, 0, "the axis"))) < 0:
        raise InvalidArgumentError(f"the axis must not be negative, but is {along}")

    def converted(x: Value, span: Range) -> Value:
        is_same = b.equal(span.low, target.low) & b.equal(span.high, target.high)
        return b.select(is_same, x, target.rough_level(span.rough_number(x), x.dtype))

    return b.concat([*map(converted, parts, spans)], along), *target.bounds
