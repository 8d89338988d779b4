"""Normal numbers between any two bounds, by Robert's rejection samplers (1995).

TensorFlow takes a few batches from the stream one after another, and so does this. Many it splits
among its threads, so that its numbers depend on the machine. Then only the distribution agrees.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from headrace import dtypes
from headrace.errors import InvalidArgumentError, OpInternalError
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.sizes import Size
from headrace.ops.arrays.checks import require_countable
from headrace.ops.builder import OpBuilder
from headrace.ops.random import philox
from headrace.ops.random.distributions import (
    arrange,
    normal_floats,
    output_shape,
    per_block,
    unit_floats,
)
from headrace.ops.random.philox import Stream
from headrace.ops.registry import lowering

_MOST_TRIES = 1000
_WIDE_ENOUGH = 1.3  # standard deviations, from which plain normal numbers are the best proposal
_SHARED_BATCH = 100
_FEW_BATCHES = 64


def _proposals(stream: Stream, low: Value, high: Value, pairs: Size) -> list[Value]:
    """[batches, candidates]: standardised numbers, their verdicts, and the blocks used so far."""
    b, dtype = stream.b, low.dtype
    words = stream.skip(b.reshape(b.iota(2 * pairs, dtypes.INT64), (pairs, 2))).block()
    normal = b.stack(normal_floats(b, words, dtype), -1)
    units = b.stack(unit_floats(b, words, dtype), -1)  # [batches, pairs, 2, numbers]
    low, high = low[..., None], high[..., None]

    # A flat proposal takes its numbers from one block and their judges from the next.
    flat = units[:, :, :1] * (high - low) + low
    peak = b.select(low < 0, 0, low * low)
    flat_fits = (units[:, :, 1:] <= b.exp((peak - flat * flat) / 2)) & b.equal(b.iota(2), 0)[
        :, None
    ]

    # An exponential one takes each number and its judge from neighbouring places.
    root = b.sqrt(low * low + 4)
    rate, place = (low + root) / 2, b.iota(per_block(dtype))
    tail = low - b.log(units) / rate
    judged = b.take(units, place + 1, -1) <= b.exp((rate - tail) * (rate - tail) / -2)
    tail_fits = judged & (tail < high) & b.equal(place & 1, 0)

    is_wide = ((low < -_WIDE_ENOUGH) & (high >= 0)) | ((high > _WIDE_ENOUGH) & (low <= 0))
    is_narrow = high - low < b.exp(0.5 + low * (low - root) / 4) / rate
    numbers = b.select(is_wide, normal, b.select(is_narrow, flat, tail))
    normal_fits = (normal >= low) & (normal <= high)
    fits = b.select(is_wide, normal_fits, b.select(is_narrow, flat_fits, tail_fits))
    place_in_pair = b.select(~is_wide & is_narrow, 2, b.iota(2, dtypes.INT64)[:, None] + 1)
    used = b.iota(pairs, dtypes.INT64)[:, None, None] * 2 + place_in_pair
    shape = numbers.shape[0], sizes.product(numbers.shape[1:])
    return [b.reshape(x, shape) for x in b.broadcast(numbers, fits, used)]


def _standard(stream: Stream, starts: Value, count: Size, low: Value, high: Value) -> list[Value]:
    """[batches, count] numbers, and where in the stream each batch ended."""
    b, batches = stream.b, starts.shape[0]
    pairs = require_countable(count, "samples") // per_block(low.dtype) + 1

    def draw(attempt: Value, filled: Value, results: Value, at: Value) -> list[Value]:
        here = stream.skip(at[:, None, None])
        numbers, fits, used = _proposals(here, low[:, None, None], high[:, None, None], pairs)
        ones = b.convert(fits, dtypes.INT32)
        place = filled + b.cumulative("add", ones, 1) - ones
        at = at + b.reduce("max", b.select(place < count, used, 0), [1])
        places = b.iota(batches)[:, None], b.select(fits, place, -1)
        filled = filled + b.sum(ones, [1], keep_dims=True)
        return [attempt + 1, filled, b.scatter("set", results, numbers, *places), at]

    def more(attempt: Value, filled: Value, *_: Value) -> Value:
        return (attempt < _MOST_TRIES) & ~b.all(filled >= count)

    empty = b.zeros((batches, 1), dtypes.INT32), b.zeros((batches, count), low.dtype)
    _, filled, *outcome = b.while_loop(more, draw, [b.const(0, dtypes.INT64), *empty, starts])
    b.check(b.all(filled >= count), "no sample was accepted", error=OpInternalError)
    return outcome


def _sample(stream: Stream, batches: Size, count: Size, parameters: Sequence[Value]) -> Value:
    """[batches, count], for vectors of parameters."""
    b = stream.b
    mean, spread, low, high = (b.broadcast_to(b.widen(x), (batches,)) for x in parameters)
    bounded = (low > -math.inf) | (high < math.inf)
    valid = b.all((spread > 0) & (low < high) & bounded)
    b.check(valid, "stddev must be positive, minval below maxval, and one of those finite")
    # Mirrored, a single bound is the lower one and two bounds on one side are both above.
    mirrored = b.equal(low, -math.inf) | (high < mean)
    spread = b.select(mirrored, -spread, spread)
    low, high = ((b.select(mirrored, x, y) - mean) / spread for x, y in ((high, low), (low, high)))

    def next_batch(batch: Value, start: Value, results: Value) -> list[Value]:
        row, end = _standard(stream, start, count, *(b.gather(x, batch[None]) for x in (low, high)))
        return [batch + 1, end, b.dynamic_update_slice(results, row, [batch, 0])]

    if 0 < batches <= _FEW_BATCHES:
        zero = b.const(0, dtypes.INT64)
        initial = [zero, zero[None], b.zeros((batches, count), low.dtype)]
        results = b.while_loop(lambda batch, *_: batch < batches, next_batch, initial)[2]
    else:
        starts = b.iota(batches, dtypes.INT64) * _reserved(count)
        results = _standard(stream, starts, count, low, high)[0]
    return b.convert(results * spread[:, None] + mean[:, None], parameters[0].dtype)


def _reserved(count: Size) -> Size:
    """The blocks set aside for one batch."""
    return _MOST_TRIES // 2 * (count + 3)


@lowering("ParameterizedTruncatedNormal")
def parameterized(b: OpBuilder, shape: Value, *parameters: Value, seed: int, seed2: int) -> Value:
    dimensions = output_shape(b, shape)
    if not dimensions or any(x.rank > 1 for x in parameters):
        raise InvalidArgumentError("the shape needs an axis, and the parameters at most one")
    batches, count = dimensions[0], sizes.product(dimensions[1:])
    if all(x.size == 1 for x in parameters[:2]) and not any(x.rank for x in parameters[2:]):
        batches, count = sizes.ceildiv(batches * count, _SHARED_BATCH), _SHARED_BATCH
    stream = philox.reserve(b, seed, seed2, batches * _reserved(count))
    return arrange(b, _sample(stream, batches, count, parameters), dimensions)


@lowering("StatelessParameterizedTruncatedNormal")
def stateless_parameterized(b: OpBuilder, shape: Value, seed: Value, *parameters: Value) -> Value:
    dimensions, vectors = output_shape(b, shape), b.broadcast(*parameters)
    extra, batches = len(dimensions) - vectors[0].rank, vectors[0].size
    if extra < 0 or dimensions[extra:] != vectors[0].shape:
        raise InvalidArgumentError(f"shape {list(dimensions)} must end in {list(vectors[0].shape)}")
    count, vectors = sizes.product(dimensions[:extra]), [b.reshape(x, [batches]) for x in vectors]
    samples = _sample(philox.from_seed(b, seed), batches, count, vectors)
    return b.reshape(b.transpose(samples, [1, 0]), dimensions)
