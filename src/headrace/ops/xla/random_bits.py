"""XLA's generators, bit for bit. JAX's default generator is plain arithmetic, and needs none."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from headrace import dtypes
from headrace.dtypes import DType
from headrace.errors import InvalidArgumentError
from headrace.formats.stablehlo.model import TensorType, Type
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.sizes import Shape, Size
from headrace.ops.builder import OpBuilder
from headrace.ops.random import distributions
from headrace.ops.random.philox import BLOCKS_PER_OUTPUT, Stream, reserve
from headrace.ops.xla.layout import shape_in
from headrace.ops.xla.rules import custom_call, fixed_shape, require, rule

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA


def _halves(b: OpBuilder, x: Value) -> list[Value]:
    return [b.convert(x, dtypes.UINT32), b.convert(x >> 32, dtypes.UINT32)]


def _threefry(b: OpBuilder, key: Value, first: Value, shape: Sequence[Size]) -> list[Value]:
    """Threefry 2x32-20 (Salmon et al., 2011): two words for each count from `first` on."""
    counts = b.bitcast(b.iota(sizes.product(shape), dtypes.INT64), dtypes.UINT64)
    keys = _halves(b, key)
    keys.append(keys[0] ^ keys[1] ^ _PARITY)
    x, y = (word + k for word, k in zip(_halves(b, first + b.reshape(counts, shape)), keys))
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            x = x + y
            y = x ^ (y << distance | y >> (32 - distance))
        x, y = x + keys[group % 3], y + (keys[(group + 1) % 3] + group)
    return [x, y]


def _threefry_bits(b: OpBuilder, state: Value, shape: Shape, dtype: DType) -> list[Value]:
    if dtype.itemsize == 8:
        low, high = (b.convert(x, dtype) for x in _threefry(b, state[0], state[1], shape))
        return [b.stack([state[0], state[1] + sizes.product(shape)]), low | high << 32]
    # The two words of a count are neighbours on the first even axis, or else on the longest.
    full = list(shape or (1,))
    even = (axis for axis, size in enumerate(full) if size % 2 == 0)
    axis = next(even, None)
    axis = max(range(len(full)), key=full.__getitem__) if axis is None else axis
    half = [*full[:axis], sizes.ceildiv(full[axis], 2), *full[axis + 1 :]]
    pairs = b.stack(_threefry(b, state[0], state[1], half), axis + 1)
    words = b.reshape(pairs, [*half[:axis], 2 * half[axis], *half[axis + 1 :]])
    bits = b.reshape(b.slice(words, [0] * len(full), full), shape)
    return [b.stack([state[0], state[1] + sizes.product(half)]), b.convert(bits, dtype)]


def _philox_bits(b: OpBuilder, state: Value, shape: Shape, dtype: DType) -> list[Value]:
    is_long = state.shape[0] > 2  # else the key is also the counter's upper half
    stream = Stream(b, state[0], state[1], state[2 if is_long else 0])
    after = stream.skip(sizes.ceildiv(sizes.product(shape), distributions.per_block(dtype)))
    new = b.stack([after.key, after.low, after.high][: 3 if is_long else 2])
    return [new, distributions.full_range(stream, shape, dtype)]


def generate(b: OpBuilder, algorithm: str, state: Value, shape: Shape, dtype: DType) -> list[Value]:
    """The next state, and the bits."""
    is_state = state.dtype == dtypes.UINT64 and state.rank == 1 and state.shape[0] >= 2
    require(is_state, f"{state} cannot be a generator's state")
    require(dtypes.is_integer(dtype) or dtypes.is_float(dtype), f"it cannot give {dtype}")
    unsigned = np.dtype(f"u{dtype.itemsize}")
    generator = _threefry_bits if algorithm == "THREE_FRY" else _philox_bits
    new, bits = generator(b, state, shape, unsigned)
    return [new, b.bitcast(bits, dtype)]


@rule("rng_bit_generator")
@custom_call("stablehlo.dynamic_rng_bit_generator")
def bit_generator(
    b: OpBuilder,
    state: Value,
    shape: Value | None = None,
    *,
    rng_algorithm: str,
    results: list[Type],
) -> list[Value]:
    if len(results) != 2 or not isinstance(bits := results[1], TensorType):
        raise InvalidArgumentError("it must give a state and a tensor")
    extents = fixed_shape(bits) if shape is None else tuple(shape_in(b, shape))
    return generate(b, rng_algorithm, state, extents, bits.dtype)


@rule("rng")
def unseeded(b: OpBuilder, x: Value, y: Value, shape: Value, *, rng_distribution: str) -> Value:
    """Uniform from `x` up to `y`, or normal with that mean and deviation."""
    require(not (x.shape or y.shape) and x.dtype == y.dtype, "it takes two scalars of one type")
    is_whole = dtypes.is_integer(x.dtype) and rng_distribution == "UNIFORM"
    require(is_whole or dtypes.is_float(x.dtype), f"it cannot draw {x.dtype}")
    extents = tuple(shape_in(b, shape))
    stream = reserve(b, 0, 0, sizes.product(extents) * BLOCKS_PER_OUTPUT)
    if is_whole:
        low, high = (b.convert(bound, dtypes.INT64) for bound in (x, y))
        return b.convert(distributions.integers(stream, extents, low, high), x.dtype)
    if rng_distribution == "UNIFORM":
        return x + (y - x) * distributions.uniform(stream, extents, x.dtype)
    return x + y * distributions.normal(stream, extents, x.dtype)
