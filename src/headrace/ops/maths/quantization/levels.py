"""The conversions of TF1's eight-bit ops, whose tensors come with the range that their levels span.

TensorFlow has three that round differently, and each op is tied to one. So float32 and float64
alternate here as they do there.
"""

from __future__ import annotations

from typing import NamedTuple

from headrace import dtypes
from headrace.dtypes import FLOAT32, FLOAT64, INT64, DType
from headrace.ir.core import Operand, Value
from headrace.ops.arrays.checks import require_rank
from headrace.ops.builder import OpBuilder
from headrace.ops.maths.common import round_half_away

_HIGHEST_FLOAT32_IN_INT32 = 2**31 - 128


def _gaps(dtype: DType) -> int:
    return int(dtypes.highest(dtype) - dtypes.lowest(dtype))


def wide(x: Value) -> Value:
    return x.builder.convert(x, FLOAT64)


def narrow(x: Value) -> Value:
    return x.builder.convert(x, FLOAT32)


class Range(NamedTuple):
    b: OpBuilder
    low: Value
    high: Value

    @staticmethod
    def of(b: OpBuilder, low: Value, high: Value) -> Range:
        return Range(b, require_rank(low, 0, "a minimum"), require_rank(high, 0, "a maximum"))

    @property
    def bounds(self) -> tuple[Value, Value]:
        return self.low, self.high

    @property
    def is_point(self) -> Value:
        return self.b.equal(self.low, self.high)

    def require_width(self) -> Range:
        self.b.check(self.high > self.low, "the range from {} to {} is empty", *self.bounds)
        return self

    def step(self, dtype: DType) -> Value:
        return (self.high - self.low) / float(_gaps(dtype))

    def _stretched(self, dtype: DType) -> Value:
        """The width, and one step more."""
        return wide(self.high - self.low) * ((_gaps(dtype) + 1) / _gaps(dtype))

    def unclamped_level(self, x: Operand, dtype: DType) -> Value:
        """As an int64, worked out in float64."""
        b, scale = self.b, float(_gaps(dtype) + 1) / self._stretched(dtype)
        at, start = (round_half_away(b, wide(b.operand(y, FLOAT32)) * scale) for y in (x, self.low))
        return b.select(self.is_point, 0, b.convert(at - start, INT64)) + int(dtypes.lowest(dtype))

    def level(self, x: Operand, dtype: DType) -> Value:
        return self.clamped(self.unclamped_level(x, dtype), dtype)

    def clamped(self, levels: Value, dtype: DType) -> Value:
        highest = dtypes.highest(dtype)
        if levels.dtype == FLOAT32:
            highest = min(highest, _HIGHEST_FLOAT32_IN_INT32)
        return self.b.convert(self.b.clip(levels, dtypes.lowest(dtype), highest), dtype)

    def number(self, levels: Value) -> Value:
        """The float32 that each level stands for, worked out in float64."""
        b, step = self.b, self._stretched(levels.dtype) / float(_gaps(levels.dtype) + 1)
        start = round_half_away(b, self.low / narrow(step)) * narrow(step)
        number = wide(start) + (wide(levels) - dtypes.lowest(levels.dtype)) * step
        return b.select(self.is_point, self.low, narrow(number))

    def rough_level(self, x: Value, dtype: DType) -> Value:
        """Like `level`, in float32."""
        b, scale = self.b, narrow(float(_gaps(dtype)) / wide(self.high - self.low))
        scale = b.select(self.is_point, 0, scale)
        start = round_half_away(b, self.low * scale) - dtypes.lowest(dtype)
        return self.clamped(round_half_away(b, x * scale) - start, dtype)

    def rough_number(self, levels: Value) -> Value:
        """Like `number`, in float32."""
        b, step = self.b, narrow(wide(self.high - self.low) / float(_gaps(levels.dtype)))
        start = b.select(self.is_point, self.low, round_half_away(b, self.low / step) * step)
        return (start - step * int(dtypes.lowest(levels.dtype))) + narrow(levels) * step

    def to_bytes(self, levels: Value, target: Range) -> Value:
        """From int32 levels in this range to uint8 ones in another, with 16 bits of fraction."""
        b, one, width = self.b, 1 << 16, target.high - target.low
        middle = narrow(wide(self.low + self.high) / 2)
        factor = 255.0 * one * wide(self.high - self.low) / wide(width)
        offset = b.convert(middle * narrow(255.0 / wide(width)) * one, INT64)
        offset -= b.convert(round_half_away(b, one * (wide(target.low) * 255) / wide(width)), INT64)
        factor, offset = (b.select(target.is_point, 0, x) for x in (factor, offset))
        scaled = b.convert(levels, INT64) * b.convert(factor, INT64) >> 32
        return self.clamped(scaled + (offset + one // 2) >> 16, dtypes.UINT8)
