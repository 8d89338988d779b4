"""Random ops that keep a generator of their own, which their `seed` attrs start."""

from __future__ import annotations

from headrace.dtypes import DType
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ops.builder import OpBuilder
from headrace.ops.random import distributions
from headrace.ops.random.philox import BLOCKS_PER_OUTPUT, reserve
from headrace.ops.registry import lowering

_FLOATS = {"RandomUniform": distributions.uniform, "RandomStandardNormal": distributions.normal}


@lowering(*_FLOATS)
def random_floats(b: OpBuilder, shape: Value, *, seed: int, seed2: int, dtype: DType) -> Value:
    dimensions = distributions.output_shape(b, shape)
    stream = reserve(b, seed, seed2, sizes.product(dimensions) * BLOCKS_PER_OUTPUT)
    return _FLOATS[b.node_op](stream, dimensions, dtype)
