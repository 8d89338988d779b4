"""StableHLO's batch normalisation, which JAX does not use, but PyTorch/XLA does."""

from __future__ import annotations

from headrace import dtypes
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ops.builder import OpBuilder
from headrace.ops.maths.common import along
from headrace.ops.xla.rules import other_axes, picked, require, rule


def _per_feature(b: OpBuilder, x: Value, axis: int, *vectors: Value) -> list[Value]:
    other_axes(x.rank, [axis])
    fits = all(each.shape == (x.shape[axis],) and each.dtype == x.dtype for each in vectors)
    require(fits and dtypes.is_float(x.dtype), f"{vectors} do not fit the features of {x}")
    return [along(b, b.widen(vector), axis, x.rank) for vector in vectors]


def _mean(b: OpBuilder, x: Value, axis: int) -> Value:
    rest = other_axes(x.rank, [axis])
    return b.sum(x, rest, keep_dims=True) / sizes.product(picked(x.shape, rest))


@rule("batch_norm_inference")
def inference(b: OpBuilder, x: Value, *vectors: Value, epsilon: float, feature_index: int) -> Value:
    require(len(vectors) == 4, "it takes a scale, an offset, a mean and a variance")
    scale, offset, mean, variance = _per_feature(b, x, feature_index, *vectors)
    return b.convert((b.widen(x) - mean) * (scale / b.sqrt(variance + epsilon)) + offset, x.dtype)


@rule("batch_norm_training")
def training(
    b: OpBuilder, x: Value, scale: Value, offset: Value, *, epsilon: float, feature_index: int
) -> list[Value]:
    _per_feature(b, x, feature_index, scale, offset)
    mean = _mean(b, b.widen(x), feature_index)
    variance = _mean(b, b.pow(b.widen(x) - mean, 2), feature_index)
    moments = [b.convert(b.reshape(each, scale.shape), x.dtype) for each in (mean, variance)]
    y = inference(b, x, scale, offset, *moments, epsilon=epsilon, feature_index=feature_index)
    return [y, *moments]


@rule("batch_norm_grad")
def gradient(
    b: OpBuilder, x: Value, *operands: Value, epsilon: float, feature_index: int
) -> list[Value]:
    require(len(operands) == 4, "it takes a scale, a mean, a variance and a gradient")
    scale, mean, variance = _per_feature(b, x, feature_index, *operands[:3])
    dy, inverse = b.widen(b.broadcast_to(operands[3], x.shape)), 1 / b.sqrt(variance + epsilon)
    normal = (b.widen(x) - mean) * inverse
    drift = _mean(b, dy, feature_index) + normal * _mean(b, dy * normal, feature_index)
    rest = other_axes(x.rank, [feature_index])
    results = scale * inverse * (dy - drift), b.sum(dy * normal, rest), b.sum(dy, rest)
    return [b.convert(each, x.dtype) for each in results]
