"""Random ops that keep a generator of their own, which their `seed` attrs start."""

from __future__ import annotations

from headrace.dtypes import DType
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.sizes import Shape
from headrace.ops.builder import OpBuilder
from headrace.ops.random import distributions, rejection
from headrace.ops.random.distributions import output_shape
from headrace.ops.random.philox import BLOCKS_PER_OUTPUT, Stream, reserve
from headrace.ops.registry import lowering


def _stream(b: OpBuilder, seed: int, seed2: int, shape: Shape) -> Stream:
    return reserve(b, seed, seed2, sizes.product(shape) * BLOCKS_PER_OUTPUT)


@lowering("RandomUniform", "RandomStandardNormal", "TruncatedNormal")
def random_floats(b: OpBuilder, shape: Value, *, seed: int, seed2: int, dtype: DType) -> Value:
    dimensions = output_shape(b, shape)
    return distributions.for_op(b.node_op)(_stream(b, seed, seed2, dimensions), dimensions, dtype)


@lowering("RandomUniformInt")
def random_integers(
    b: OpBuilder, shape: Value, low: Value, high: Value, *, seed: int, seed2: int
) -> Value:
    dimensions = output_shape(b, shape)
    return distributions.integers(_stream(b, seed, seed2, dimensions), dimensions, low, high)


@lowering("NonDeterministicInts")
def non_deterministic_integers(b: OpBuilder, shape: Value, *, dtype: DType) -> Value:
    dimensions = output_shape(b, shape)
    return distributions.full_range(_stream(b, 0, 0, dimensions), dimensions, dtype)


@lowering("RandomShuffle")
def random_shuffle(b: OpBuilder, x: Value, *, seed: int, seed2: int) -> Value:
    swaps = sizes.maximum(sizes.minimum(x.shape[0], x.size) - 1, 0) if x.rank else 0
    return distributions.shuffled(reserve(b, seed, seed2, sizes.ceildiv(swaps, 4)), x)


@lowering("Multinomial")
def multinomial(
    b: OpBuilder, logits: Value, num_samples: Value, *, seed: int, seed2: int, output_dtype: DType
) -> Value:
    shape = distributions.multinomial_shape(b, logits, num_samples)
    stream = _stream(b, seed, seed2, (shape[0], sizes.ceildiv(shape[1], 4) * 8))
    return distributions.multinomial(stream, logits, shape, output_dtype)


@lowering("RandomGamma")
def random_gamma(b: OpBuilder, shape: Value, alpha: Value, *, seed: int, seed2: int) -> Value:
    dimensions = output_shape(b, shape) + alpha.shape
    return rejection.gamma(_stream(b, seed, seed2, dimensions), dimensions, alpha)


@lowering("RandomPoisson", "RandomPoissonV2")
def random_poisson(
    b: OpBuilder, shape: Value, rate: Value, *, seed: int, seed2: int, dtype: DType
) -> Value:
    dimensions = output_shape(b, shape) + rate.shape
    return rejection.poisson(_stream(b, seed, seed2, dimensions), dimensions, rate, dtype)
