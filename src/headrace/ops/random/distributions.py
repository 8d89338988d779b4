"""Turns a stream's words into uniform and normal numbers, in the order that TensorFlow does."""

from __future__ import annotations

import math
from collections.abc import Sequence

from headrace import dtypes
from headrace.dtypes import DType
from headrace.errors import InvalidArgumentError
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.sizes import Shape, Size
from headrace.ops.builder import OpBuilder
from headrace.ops.random.philox import Stream

_MANTISSA_BITS = {"bfloat16": 7, "float16": 10, "float32": 23, "float64": 52}


def output_shape(b: OpBuilder, shape: Value) -> Shape:
    if shape.rank != 1:
        raise InvalidArgumentError(f"the shape must be a vector, but is {shape}")
    result = tuple(b.sizes(shape))
    if any(size < 0 for size in result):
        raise InvalidArgumentError(f"the shape {list(result)} has a negative size")
    return result


def per_block(dtype: DType) -> int:
    return 2 if dtype.itemsize == 8 else 4


def unit_floats(b: OpBuilder, words: Sequence[Value], dtype: DType) -> list[Value]:
    """Numbers in [0, 1), from the low bits of one word each, or of two for float64."""
    bits = _MANTISSA_BITS[dtype.name]
    if dtype == dtypes.FLOAT64:
        one = 1023 << bits
        pairs = zip(words[::2], words[1::2])
        return [b.bitcast((high & 0xFFFFF) << 32 | low | one, dtype) - 1 for high, low in pairs]
    whole = (b.convert(word, dtypes.INT32) & (2**bits - 1) for word in words)
    return [b.convert(b.convert(n, dtypes.FLOAT32) * 2.0**-bits, dtype) for n in whole]


def normal_floats(b: OpBuilder, words: Sequence[Value], dtype: DType) -> list[Value]:
    """By the Box-Muller transform. Half types are left in float32."""
    wide = dtypes.FLOAT32 if dtypes.is_half(dtype) else dtype
    units, normals = unit_floats(b, words, wide), []
    for length, turn in zip(units[::2], units[1::2]):
        radius = b.sqrt(b.log(b.maximum(length, 1e-7)) * -2)
        angle = b.convert(b.convert(turn, dtypes.FLOAT64) * math.tau, wide)
        normals += [b.sin(angle) * radius, b.cos(angle) * radius]
    return normals


def _block_count(shape: Shape, dtype: DType) -> Size:
    return sizes.ceildiv(sizes.product(shape), per_block(dtype))


def arrange(b: OpBuilder, groups: Value, shape: Shape) -> Value:
    """The first elements of `groups`, which has at least as many as the shape."""
    flat, count = b.reshape(groups, [groups.size]), sizes.product(shape)
    return b.reshape(b.emit("slice", [flat], starts=(0,), shape=(count,), steps=(1,)), shape)


def uniform(stream: Stream, shape: Shape, dtype: DType) -> Value:
    b, words = stream.b, stream.blocks(_block_count(shape, dtype))
    return arrange(b, b.stack(unit_floats(b, words, dtype), 1), shape)


def normal(stream: Stream, shape: Shape, dtype: DType) -> Value:
    b, words = stream.b, stream.blocks(_block_count(shape, dtype))
    return b.convert(arrange(b, b.stack(normal_floats(b, words, dtype), 1), shape), dtype)
