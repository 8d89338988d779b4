"""The ops of `tf.random.Generator`, whose counter and key are in a variable of the model."""

from __future__ import annotations

from headrace import dtypes
from headrace.dtypes import DType
from headrace.errors import InvalidArgumentError
from headrace.ir import sizes
from headrace.ir.core import Operand, Value
from headrace.ir.shaping import broadcast_shapes
from headrace.ops.builder import OpBuilder
from headrace.ops.random import distributions, rejection
from headrace.ops.random.distributions import output_shape
from headrace.ops.random.philox import BLOCKS_PER_OUTPUT, Stream, require_philox
from headrace.ops.registry import lowering
from headrace.ops.state.variables import variable_of
from headrace.state.resources import Variable


def _advance(b: OpBuilder, resource: Variable, algorithm: Value | None, outputs: Operand) -> Stream:
    """The stream as it stood. The variable moves on by what `outputs` elements may use."""
    state = b.read(variable_of(resource))
    first = 1 if algorithm is None else 0  # the oldest op finds its algorithm in the state
    if state.dtype != dtypes.INT64 or state.rank != 1 or state.shape[0] < first + 3:
        raise InvalidArgumentError(f"the state must be {first + 3} or more int64, but is {state}")
    require_philox(b, state[0] if algorithm is None else algorithm)
    words = b.bitcast(state[first:], dtypes.UINT64)
    stream = Stream(b, words[2], words[0], words[1])
    after = stream.skip(outputs * BLOCKS_PER_OUTPUT)
    counter = b.bitcast(b.stack([after.low, after.high]), dtypes.INT64)
    b.write(variable_of(resource), b.dynamic_update_slice(state, counter, [first]))
    return stream


@lowering("RngSkip", "RngReadAndSkip", writes=True)
def read_and_skip(b: OpBuilder, resource: Variable, algorithm: Value, delta: Value) -> Value:
    if delta.rank:
        raise InvalidArgumentError(f"delta must be a scalar, but is {delta}")
    stream = _advance(b, resource, algorithm, delta)
    return b.bitcast(b.stack([stream.low, stream.high, stream.key]), dtypes.INT64)


@lowering(
    "StatefulUniform",
    "StatefulUniformFullInt",
    "StatefulStandardNormal",
    "StatefulStandardNormalV2",
    "StatefulTruncatedNormal",
    writes=True,
)
def stateful(b: OpBuilder, resource: Variable, *rest: Value, dtype: DType) -> Value:
    algorithm, shape = rest[0] if len(rest) == 2 else None, output_shape(b, rest[-1])
    stream = _advance(b, resource, algorithm, sizes.product(shape))
    return distributions.for_op(b.node_op)(stream, shape, dtype)


@lowering("StatefulUniformInt", writes=True)
def stateful_integers(
    b: OpBuilder, resource: Variable, algorithm: Value, shape: Value, low: Value, high: Value
) -> Value:
    dimensions = output_shape(b, shape)
    stream = _advance(b, resource, algorithm, sizes.product(dimensions))
    return distributions.integers(stream, dimensions, low, high)


@lowering("StatefulRandomBinomial", writes=True)
def stateful_binomial(
    b: OpBuilder,
    resource: Variable,
    algorithm: Value,
    shape: Value,
    counts: Value,
    probs: Value,
    *,
    dtype: DType,
) -> Value:
    dimensions = output_shape(b, shape)
    batches = sizes.product(broadcast_shapes(counts.shape, probs.shape))
    stream = _advance(b, resource, algorithm, 50 * (sizes.product(dimensions) + 3 * batches))
    return rejection.binomial(stream, dimensions, counts, probs, dtype)
