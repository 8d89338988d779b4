"""Random ops that are pure functions of a seed, or of a key and a counter."""

from __future__ import annotations

from headrace import dtypes
from headrace.dtypes import DType
from headrace.ir.core import Value
from headrace.ops.builder import OpBuilder
from headrace.ops.random import distributions, philox, rejection
from headrace.ops.random.distributions import output_shape
from headrace.ops.registry import lowering

_PLAIN = (
    "StatelessRandomUniform",
    "StatelessRandomUniformFullInt",
    "StatelessRandomNormal",
    "StatelessTruncatedNormal",
)


def _stream(b: OpBuilder, *source: Value) -> philox.Stream:
    """From a seed; or from a key, a counter and an algorithm."""
    return philox.from_seed(b, *source) if len(source) == 1 else philox.from_key(b, *source)


@lowering(*_PLAIN, *(f"{op}V2" for op in _PLAIN))
def stateless(b: OpBuilder, shape: Value, *source: Value, dtype: DType) -> Value:
    return distributions.for_op(b.node_op)(_stream(b, *source), output_shape(b, shape), dtype)


@lowering("StatelessRandomUniformInt", "StatelessRandomUniformIntV2")
def stateless_integers(b: OpBuilder, shape: Value, *rest: Value) -> Value:
    *source, low, high = rest
    return distributions.integers(_stream(b, *source), output_shape(b, shape), low, high)


@lowering("StatelessRandomGammaV2", "StatelessRandomGammaV3")
def stateless_gamma(b: OpBuilder, shape: Value, *rest: Value) -> Value:
    *source, alpha = rest
    return rejection.gamma(_stream(b, *source), output_shape(b, shape), alpha)


@lowering("StatelessRandomPoisson")
def stateless_poisson(
    b: OpBuilder, shape: Value, seed: Value, rate: Value, *, dtype: DType
) -> Value:
    return rejection.poisson(_stream(b, seed), output_shape(b, shape), rate, dtype)


@lowering("StatelessRandomBinomial")
def stateless_binomial(
    b: OpBuilder, shape: Value, seed: Value, counts: Value, probs: Value, *, dtype: DType
) -> Value:
    return rejection.binomial(_stream(b, seed), output_shape(b, shape), counts, probs, dtype)


@lowering("StatelessMultinomial")
def stateless_multinomial(
    b: OpBuilder, logits: Value, num_samples: Value, seed: Value, *, output_dtype: DType
) -> Value:
    shape = distributions.multinomial_shape(b, logits, num_samples)
    return distributions.multinomial(_stream(b, seed), logits, shape, output_dtype)


@lowering("StatelessShuffle")
def stateless_shuffle(b: OpBuilder, x: Value, *source: Value) -> Value:
    return distributions.shuffled(_stream(b, *source), x)


@lowering("StatelessRandomGetAlg", harmless=True)
def get_algorithm(b: OpBuilder) -> Value:
    return b.const(philox.PHILOX, dtypes.INT32)


@lowering("StatelessRandomGetKeyCounter")
def get_key_counter(b: OpBuilder, seed: Value) -> tuple[Value, Value]:
    stream = _stream(b, seed)
    return stream.key[None], b.stack([stream.low, stream.high])


@lowering("StatelessRandomGetKeyCounterAlg")
def get_key_counter_algorithm(b: OpBuilder, seed: Value) -> tuple[Value, Value, Value]:
    return *get_key_counter(b, seed), get_algorithm(b)
