"""The gamma, Poisson and binomial distributions, by rejection.

Each output has a stretch of the stream to itself, so all of them draw at once, again and again
until the last has a result. The work is in float64, whose blocks hold two numbers each.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from headrace import dtypes
from headrace.dtypes import DType
from headrace.errors import InvalidArgumentError
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.sizes import Shape
from headrace.ops.builder import OpBuilder
from headrace.ops.random.distributions import normal_floats, unit_floats
from headrace.ops.random.philox import BLOCKS_PER_OUTPUT, Stream

_F64 = dtypes.FLOAT64
_HALF_LOG_TAU = math.log(math.tau) / 2
_TABULATED = 10
_BLOCKS_PER_INVERSION = 42


def output_numbers(b: OpBuilder, shape: Shape, parameters: Shape) -> Value:
    """Numbers the outputs as TensorFlow does: all of one parameter's samples, then the next's."""
    extra = len(shape) - len(parameters)
    if extra < 0 or shape[extra:] != parameters:
        raise InvalidArgumentError(f"the shape {list(shape)} must end in {list(parameters)}")
    samples, batches = sizes.product(shape[:extra]), sizes.product(parameters)
    numbers = b.iota(samples, dtypes.INT64)[:, None] + b.iota(batches, dtypes.INT64) * samples
    return b.reshape(numbers, shape)


def _until_done(
    b: OpBuilder, shape: Shape, attempt: Callable[..., Sequence[Value]], initial: Sequence[Value]
) -> list[Value]:
    """The state starts with which outputs are done. Any of it broadcasts to `shape`."""
    state = [b.broadcast_to(x, shape) for x in initial]
    return b.while_loop(lambda done, *_: ~b.all(done), attempt, state)


class _Supply:
    """Numbers of one kind, two from a block, the second first. Supplies can share a stream."""

    def __init__(
        self, stream: Stream, convert: Callable[..., list[Value]], spare: Value, has_spare: Value
    ) -> None:
        self._stream, self._convert = stream, convert
        self.spare, self.has_spare = spare, has_spare

    def take(self, position: Value, wanted: Value) -> tuple[Value, Value]:
        """A number for the outputs that want one, and the stream's position afterwards."""
        b, refill = self._stream.b, wanted & ~self.has_spare
        first, second = self._convert(b, self._stream.skip(position).block(), _F64)
        number = b.select(self.has_spare, self.spare, second)
        self.spare, self.has_spare = b.select(refill, first, self.spare), self.has_spare ^ wanted
        return number, position + b.convert(refill, position.dtype)


def gamma(stream: Stream, shape: Shape, alphas: Value) -> Value:
    """Marsaglia and Tsang, "A simple method for generating gamma variables" (2000)."""
    b, alpha = stream.b, stream.b.convert(alphas, _F64)
    start = output_numbers(b, shape, alpha.shape) * BLOCKS_PER_OUTPUT
    d = alpha + b.select(alpha < 1, b.const(2 / 3), -1 / 3)
    c = (1 / 3) / b.sqrt(d)

    def attempt(done: Value, result: Value, position: Value, *spares: Value) -> list[Value]:
        normals = _Supply(stream, normal_floats, *spares[:2])
        uniforms = _Supply(stream, unit_floats, *spares[2:])
        x, position = normals.take(position, ~done)
        root = 1 + c * x
        tried, v, square = ~done & (root > 0), root * root * root, x * x
        u, position = uniforms.take(position, tried)
        squeezed = u < 1 - 0.0331 * square * square
        accepted = tried & (squeezed | (b.log(u) < 0.5 * square + d * (1 - v + b.log(v))))
        spares = normals.spare, normals.has_spare, uniforms.spare, uniforms.has_spare
        return [done | accepted, b.select(accepted, d * v, result), position, *spares]

    is_exponential = b.abs(alpha - 1) < float(np.finfo(_F64).eps)
    hopeless = ~((d > 0) & (d < math.inf))  # they would never be accepted
    first = [is_exponential | hopeless, b.select(d > 0, d, math.nan), start]
    _, result, position, *spares = _until_done(
        b, shape, attempt, [*first, *[b.const(0.0), b.const(False)] * 2]
    )
    u, _ = _Supply(stream, unit_floats, *spares[2:]).take(position, b.const(True))
    result = b.select(alpha < 1, result * b.pow(u, 1 / alpha), result)
    return b.convert(b.select(is_exponential, -b.log(1 - u), result), alphas.dtype)


def _stirling_error(b: OpBuilder, k: Value) -> Value:
    """log(k!) less (k + 1/2) log(k + 1) - (k + 1) + log(2 pi) / 2."""
    exact = [
        math.lgamma(n) - (n - 0.5) * math.log(n) + n - _HALF_LOG_TAU
        for n in range(1, _TABULATED + 1)
    ]
    square = (k + 1) * (k + 1)
    series = (1 / 12 - (1 / 360 - 1 / 1260 / square) / square) / (k + 1)
    return b.select(k < _TABULATED, b.gather(b.const(exact), b.convert(k, dtypes.INT32)), series)


def _count_or_reject(
    stream: Stream,
    start: Value,
    is_settled: Value,
    is_small: Value,
    wait: Callable[[Value], Value],
    limit: Value,
    propose: Callable[[Value, Value], tuple[Value, Value]],
) -> Value:
    """Where `is_small`, how many waits fit in the limit; elsewhere the first accepted proposal."""
    b = stream.b

    def attempt(done: Value, count: Value, elapsed: Value, position: Value) -> list[Value]:
        v, u = unit_floats(b, stream.skip(position).block(), _F64)
        counted = count
        for number in (u, v):
            elapsed = elapsed + wait(number)
            counted = counted + b.convert(elapsed <= limit, _F64)
        proposal, accepted = propose(u - 0.5, v)
        count = b.select(done, count, b.select(is_small, counted, proposal))
        done = done | b.select(is_small, ~(elapsed <= limit), accepted)
        return [done, count, elapsed, position + 1]

    return _until_done(b, start.shape, attempt, [is_settled, b.const(0.0), b.const(0.0), start])[1]


def poisson(stream: Stream, shape: Shape, rates: Value, dtype: DType) -> Value:
    """Below a rate of 10 by counting arrivals, and otherwise by Hörmann's PTRS (1993)."""
    b, rate = stream.b, stream.b.convert(rates, _F64)
    width = 0.931 + 2.53 * b.sqrt(rate)
    tail, inverse_alpha = -0.059 + 0.02483 * width, 1.1239 + 1.1328 / (width - 3.4)

    def propose(u: Value, v: Value) -> tuple[Value, Value]:
        edge = 0.5 - b.abs(u)
        k = b.floor((2 * tail / edge + width) * u + rate + 0.43)
        squeezed = (edge >= 0.07) & (v <= 0.9277 - 3.6224 / (width - 2))
        possible = (k >= 0) & ((edge >= 0.013) | (v <= edge))
        log_factorial = (k + 0.5) * b.log(k + 1) - (k + 1) + _HALF_LOG_TAU + _stirling_error(b, k)
        height = b.log(v * inverse_alpha / (tail / (edge * edge) + width))
        return k, squeezed | (possible & (height <= k * b.log(rate) - rate - log_factorial))

    start = output_numbers(b, shape, rate.shape) * BLOCKS_PER_OUTPUT
    finite = rate < math.inf
    counts = _count_or_reject(stream, start, ~finite, rate < 10, lambda u: -b.log(u), rate, propose)
    counts, highest = b.select(finite, counts, rate), dtypes.highest(dtype)
    return b.select(counts >= float(highest), highest, b.convert(counts, dtype))


def binomial(stream: Stream, shape: Shape, counts: Value, probs: Value, dtype: DType) -> Value:
    """Below a mean of 10 by summing geometric waits, and otherwise by Hörmann's BTRS (1993)."""
    b = stream.b
    counts, probs = b.broadcast(counts, probs)
    rarer = b.select(probs <= 0.5, probs, 1 - probs)
    is_small, n, p = counts * rarer < 10, b.convert(counts, _F64), b.convert(rarer, _F64)
    spread, odds, mode = b.sqrt(n * p * (1 - p)), p / (1 - p), b.floor((n + 1) * p)
    width = 1.15 + 2.53 * spread
    tail, alpha = -0.0873 + 0.0248 * width + 0.01 * p, (2.83 + 5.1 / width) * spread

    def propose(u: Value, v: Value) -> tuple[Value, Value]:
        edge = 0.5 - b.abs(u)
        k = b.floor((2 * tail / edge + width) * u + (n * p + 0.5))
        squeezed = (edge >= 0.07) & (v <= 0.92 - 4.2 / width)
        log_ratio = (
            (mode + 0.5) * b.log((mode + 1) / (odds * (n - mode + 1)))
            + (n + 1) * b.log((n - mode + 1) / (n - k + 1))
            + (k + 0.5) * b.log(odds * (n - k + 1) / (k + 1))
            + (_stirling_error(b, mode) + _stirling_error(b, n - mode))
            - (_stirling_error(b, k) + _stirling_error(b, n - k))
        )
        height = b.log(v * alpha / (tail / (edge * edge) + width))
        return k, squeezed | ((k >= 0) & (k <= n) & (height <= log_ratio))

    def wait(u: Value) -> Value:
        return b.ceil(b.log(u) / b.log1p(-p))

    stride = b.select(is_small, b.const(_BLOCKS_PER_INVERSION, dtypes.INT64), BLOCKS_PER_OUTPUT)
    start = output_numbers(b, shape, n.shape) * stride
    is_random = (n > 0) & (n < math.inf) & (p > 0)
    rare = _count_or_reject(stream, start, ~is_random, is_small, wait, n, propose)
    result = b.select(b.is_nan(p + n), math.nan, b.select(probs <= 0.5, rare, n - rare))
    return b.convert(b.select(n <= 0, 0, result), dtype)
