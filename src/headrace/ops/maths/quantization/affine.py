"""Integers that stand for `(level - zero_point) * scale`, and the arithmetic on them."""

from __future__ import annotations

from typing import NamedTuple

from headrace import dtypes
from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value
from headrace.ir.sizes import Shape
from headrace.ops.builder import OpBuilder
from headrace.ops.maths.common import along, require_same_shape, round_half_away


class Affine(NamedTuple):
    """Both are shaped to broadcast against the tensor that they describe."""

    scale: Value
    zero_point: Value

    @classmethod
    def of(cls, b: OpBuilder, shape: Shape, scales: Value, zero_points: Value, axis: int) -> Affine:
        b.check(b.all(scales > 0), "the scales must all be positive")
        return cls.of_any_sign(b, shape, scales, zero_points, axis)

    @classmethod
    def of_any_sign(
        cls, b: OpBuilder, shape: Shape, scales: Value, zero_points: Value, axis: int
    ) -> Affine:
        """An axis of -1 means one scale for the whole tensor."""
        require_same_shape(scales, zero_points)
        if not -1 <= axis < len(shape) or scales.shape != (() if axis == -1 else (shape[axis],)):
            shapes = f"{list(scales.shape)} do not fit axis {axis} of shape {list(shape)}"
            raise InvalidArgumentError(f"scales of shape {shapes}")
        if axis == -1:
            return cls(scales, zero_points)
        return cls(along(b, scales, axis, len(shape)), along(b, zero_points, axis, len(shape)))

    def centered(self, b: OpBuilder, levels: Value) -> Value:
        return b.convert(levels, dtypes.INT32) - self.zero_point


def quantize(b: OpBuilder, x: Value, inverse: Value, zero: Value, first: int, last: int) -> Value:
    level = b.convert(b.floor(x * inverse + 0.5), dtypes.INT32) + zero
    _require_int32(first, last)
    return b.maximum(b.minimum(level, last), first)


def clip_levels(b: OpBuilder, levels: Value, first: int, last: int) -> Value:
    _require_int32(first, last)
    return b.clip(levels, first, last)


def _require_int32(*levels: int) -> None:
    if not all(-(2**31) <= level < 2**31 for level in levels):
        raise InvalidArgumentError(f"the quantization range {list(levels)} must fit int32")


def rescale(b: OpBuilder, centered: Value, output: Affine, *scales: Value) -> Value:
    """From units of the scales' product to those of the output, with a 31-bit multiplier."""
    ratio = b.const(1, dtypes.FLOAT64)
    for scale in scales:
        ratio = ratio * b.convert(scale, dtypes.FLOAT64)
    bits = b.bitcast(ratio / b.convert(output.scale, dtypes.FLOAT64), dtypes.INT64)
    multiplier = ((bits & (2**52 - 1)) + 2**52 + 2**21) >> 22
    carry = multiplier >> 31
    exponent = (bits >> 52) - 1022 + carry
    multiplier = b.select(
        exponent > 30, 2**31 - 1, b.select(exponent < -31, 0, multiplier >> carry)
    )
    shift = 31 - b.clip(exponent, -31, 30)
    half = b.const(1, dtypes.INT64) << (shift - 1)
    scaled = (b.convert(centered, dtypes.INT64) * multiplier + half) >> shift
    return b.convert(b.clip(scaled, -(2**31), 2**31 - 1), dtypes.INT32)


def quantize_rows(b: OpBuilder, x: Value, axis: int) -> tuple[Value, Value]:
    """Each slice along an axis in 8 bits over its own range: the centred levels, and the scales."""
    others = [other for other in range(x.rank) if other != axis]
    low = b.convert(b.minimum(b.reduce("min", x, others, keep_dims=True), 0), dtypes.FLOAT64)
    high = b.convert(b.maximum(b.reduce("max", x, others, keep_dims=True), 0), dtypes.FLOAT64)
    scale, inverse = (b.convert(v, x.dtype) for v in ((high - low) / 255, 255 / (high - low)))
    below, above = (bound / b.convert(scale, dtypes.FLOAT64) for bound in (low, high))
    zero = b.select(128 - below < 127 + above, -128 - below, 127 - above)
    zero = b.convert(round_half_away(b, b.clip(zero, -128, 127)), dtypes.INT32)
    levels = quantize(b, x, inverse, zero, -128, 127) - zero
    usable = inverse < dtypes.highest(x.dtype)
    return b.select(usable, levels, 0), b.select(usable, scale, 1)
