"""Turns a stream's words into uniform and normal numbers, in the order that TensorFlow does."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from headrace import dtypes
from headrace.dtypes import DType
from headrace.errors import InvalidArgumentError
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.sizes import Shape, Size
from headrace.ops.builder import OpBuilder
from headrace.ops.random.philox import BLOCKS_PER_OUTPUT, Stream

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
    if dtype.name not in _MANTISSA_BITS:
        raise InvalidArgumentError(f"it draws floats, not {dtypes.name(dtype)}")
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


def truncated_normal(stream: Stream, shape: Shape, dtype: DType) -> Value:
    """Each group of outputs has a stretch of the stream, and takes the first numbers below 2."""
    b, width, groups = stream.b, per_block(dtype), _block_count(shape, dtype)
    stream = stream.skip(b.iota(groups, dtypes.INT64)[:, None] * (width * BLOCKS_PER_OUTPUT // 4))

    def draw(attempt: Value, filled: Value, results: Value) -> list[Value]:
        for candidate in normal_floats(b, stream.skip(attempt).block(), dtype):
            fits = b.abs(candidate) < 2
            results = b.select(fits & b.equal(filled, b.iota(width)), candidate, results)
            filled = filled + b.convert(fits, dtypes.INT32)
        return [attempt + 1, filled, results]

    empty = b.widen(b.zeros((groups, width), dtype))
    initial = [b.const(0, dtypes.UINT64), b.zeros((groups, 1), dtypes.INT32), empty]
    results = b.while_loop(lambda _, filled, __: b.reduce("or", filled < width), draw, initial)[2]
    return b.convert(arrange(b, results, shape), dtype)


def _unsigned(dtype: DType) -> DType:
    return dtypes.UINT64 if dtype.itemsize == 8 else dtypes.UINT32


def full_range(stream: Stream, shape: Shape, dtype: DType) -> Value:
    b, words = stream.b, stream.blocks(_block_count(shape, dtype))
    if dtype.itemsize == 8:
        words = [low | high << 32 for low, high in zip(words[::2], words[1::2])]
    return arrange(b, b.stack([b.convert(word, dtype) for word in words], 1), shape)


def integers(stream: Stream, shape: Shape, low: Value, high: Value) -> Value:
    """From `low` up to `high`, exclusive."""
    b, unsigned = stream.b, _unsigned(low.dtype)
    if low.rank or high.rank:
        raise InvalidArgumentError(f"minval and maxval must be scalars, not {low} and {high}")
    is_empty = b.equal(b.const(sizes.product(shape), dtypes.INT64), 0)
    b.check((low < high) | is_empty, "minval {} is not below maxval {}", low, high)
    span = b.convert(high, unsigned) - b.convert(low, unsigned)
    return low + b.convert(full_range(stream, shape, unsigned) % span, low.dtype)


def for_op(op: str) -> Callable[[Stream, Shape, DType], Value]:
    """The distribution that an op's name ends in."""
    if "Truncated" in op:
        return truncated_normal
    return full_range if "FullInt" in op else normal if "Normal" in op else uniform


def permutation(stream: Stream, count: Size) -> Value:
    """By Fisher and Yates's shuffle, which takes a word for each place but the last."""
    b = stream.b
    words = b.convert(full_range(stream, (count,), dtypes.UINT32), dtypes.INT64)
    places = b.iota(count, dtypes.INT64)
    partners = places + words % (count - places)
    if b.eager:  # where each primitive of the loop below would copy the whole vector
        order = list(range(count))
        for place, partner in enumerate(b.integers(partners)):
            order[place], order[partner] = order[partner], order[place]
        return b.const(order, dtypes.INT64)

    def swap(place: Value, order: Value) -> list[Value]:
        pair = b.stack([place, b.gather(partners, place, in_range=True)])
        swapped = b.gather(order, b.reverse(pair, [0]), in_range=True)
        return [place + 1, b.scatter("set", order, swapped, pair, in_range=True)]

    return b.while_loop(lambda place, _: place < count, swap, [b.const(0, dtypes.INT64), places])[1]


def shuffled(stream: Stream, x: Value) -> Value:
    return stream.b.gather(x, permutation(stream, x.shape[0]), in_range=True) if x.rank else x


def multinomial_shape(b: OpBuilder, logits: Value, num_samples: Value) -> Shape:
    if logits.rank != 2 or logits.shape[1] < 1:
        raise InvalidArgumentError(f"logits of shape {list(logits.shape)} are no matrix of classes")
    if num_samples.rank or b.size(num_samples) < 0:
        raise InvalidArgumentError("num_samples must be a scalar, and not negative")
    return logits.shape[0], b.size(num_samples)


def multinomial(stream: Stream, logits: Value, shape: Shape, dtype: DType) -> Value:
    """Inverts each row's distribution by bisection. Logits that are not finite have no weight."""
    b, x = stream.b, stream.b.convert(logits, dtypes.FLOAT64)
    finite = b.abs(x) < math.inf
    peak = b.reduce("max", b.select(finite, x, -math.inf), [1], keep_dims=True)
    totals = b.cumulative("add", b.select(finite, b.exp(x - peak), 0), 1)
    targets = uniform(stream, shape, dtypes.FLOAT64) * totals[:, -1:]

    def halve(left: Value, first: Value) -> list[Value]:
        half = left // 2
        passed = b.take_along_axis(totals, first + (half - 1), 1, in_range=True) <= targets
        return [left - half, b.select(passed, first + half, first)]

    initial = [b.const(x.shape[1] + 1, dtypes.INT32), b.zeros(shape, dtypes.INT32)]
    return b.convert(b.while_loop(lambda left, _: left > 1, halve, initial)[1], dtype)
