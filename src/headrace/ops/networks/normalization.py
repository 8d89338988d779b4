"""Batch normalisation and local response normalisation, with their gradients."""

from __future__ import annotations

import numpy as np

from headrace import dtypes
from headrace.errors import InvalidArgumentError
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ops.arrays.checks import require_rank, require_shape
from headrace.ops.builder import OpBuilder
from headrace.ops.networks.window import Layout
from headrace.ops.registry import lowering


def _layout(x: Value, data_format: str) -> Layout:
    """The input's rank counts, whatever the length of the format's name."""
    if x.rank not in (4, 5):
        raise InvalidArgumentError(f"the input must have rank 4 or 5, not shape {list(x.shape)}")
    return Layout(x.rank, data_format.startswith("NC"))


def _require_per_channel(x: Value, **vectors: Value) -> None:
    for name, vector in vectors.items():
        require_shape(vector.shape, x.shape[-1:], name)


def _channel_sum(b: OpBuilder, x: Value) -> Value:
    return b.sum(x, range(x.rank - 1))


def normalize(
    b: OpBuilder,
    x: Value,
    scale: Value,
    offset: Value,
    mean: Value,
    variance: Value,
    epsilon: float,
) -> Value:
    """One multiplication and one addition for each element, which can fold into a convolution."""
    _require_per_channel(x, scale=scale, offset=offset, mean=mean, variance=variance)
    factor = b.widen(scale) / b.sqrt(b.widen(variance) + epsilon)
    return b.widen(x) * factor + (b.widen(offset) - b.widen(mean) * factor)


@lowering("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def fused_batch_norm(
    b: OpBuilder,
    x: Value,
    scale: Value,
    offset: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float,
    exponential_avg_factor: float,
    data_format: str,
    is_training: bool,
) -> tuple[Value, ...]:
    layout = _layout(x, data_format)
    wide = b.widen(layout.enter(b, x))
    if is_training:
        y, statistics = _train(
            b, wide, scale, offset, mean, variance, epsilon, exponential_avg_factor
        )
    else:
        y = normalize(b, wide, scale, offset, mean, variance, epsilon)
        statistics = [mean, variance, mean, variance]
    reserve = [b.zeros((), scale.dtype)] if b.node_op.endswith(("V3", "Ex")) else []
    is_empty = b.equal(b.const(x.size, dtypes.INT64), 0)
    statistics = [b.select(is_empty, np.nan, b.convert(s, scale.dtype)) for s in statistics]
    return layout.leave(b, b.convert(y, x.dtype)), *statistics, *reserve


def _train(
    b: OpBuilder,
    x: Value,
    scale: Value,
    offset: Value,
    old_mean: Value,
    old_variance: Value,
    epsilon: float,
    weight: float,
) -> tuple[Value, list[Value]]:
    """The result; the running mean and unbiased variance; the batch's mean and variance."""
    _require_per_channel(x, scale=scale, offset=offset)
    count = b.const(sizes.product(x.shape[:-1]), x.dtype)
    mean = _channel_sum(b, x) / count
    centered = x - mean
    variance = _channel_sum(b, centered * centered) / count
    y = centered * (b.widen(scale) / b.sqrt(variance + epsilon)) + b.widen(offset)
    running = [mean, variance * (count / b.maximum(count - 1, 1))]
    if weight != 1:
        _require_per_channel(x, mean=old_mean, variance=old_variance)
        olds = map(b.widen, (old_mean, old_variance))
        keep = float(np.float32(1) - np.float32(weight))
        running = [old * keep + new * weight for old, new in zip(olds, running)]
    return y, [*running, mean, variance]


@lowering("FusedBatchNormGrad", "FusedBatchNormGradV2", "FusedBatchNormGradV3")
def fused_batch_norm_grad(
    b: OpBuilder,
    gradient: Value,
    x: Value,
    scale: Value,
    mean: Value,
    variance: Value,
    reserve: Value | None = None,
    *,
    epsilon: float,
    data_format: str,
    is_training: bool,
) -> tuple[Value, ...]:
    layout = _layout(x, data_format)
    require_shape(gradient.shape, x.shape, "y_backprop")
    dy, wide = (b.widen(layout.enter(b, value)) for value in (gradient, x))
    _require_per_channel(wide, scale=scale, mean=mean, variance=variance)
    centered, inverse = wide - mean, 1 / b.sqrt(variance + epsilon)
    d_offset, d_scale = _channel_sum(b, dy), _channel_sum(b, dy * centered) * inverse
    if is_training:
        count = b.const(sizes.product(wide.shape[:-1]), wide.dtype)
        dy = dy - d_offset / count - centered * (d_scale * inverse / count)
    dx = layout.leave(b, b.convert(dy * (scale * inverse), x.dtype))
    unused = b.zeros((0,), dtypes.FLOAT32)
    return dx, d_scale, d_offset, unused, unused


@lowering("BatchNormWithGlobalNormalization")
def global_batch_norm(
    b: OpBuilder,
    x: Value,
    mean: Value,
    variance: Value,
    beta: Value,
    gamma: Value,
    *,
    variance_epsilon: float,
    scale_after_normalization: bool,
) -> Value:
    require_rank(x, 4, "the input")
    scale = gamma if scale_after_normalization else b.full(mean.shape, 1, x.dtype)
    return b.convert(normalize(b, x, scale, beta, mean, variance, variance_epsilon), x.dtype)


@lowering("BatchNormWithGlobalNormalizationGrad")
def global_batch_norm_grad(
    b: OpBuilder,
    x: Value,
    mean: Value,
    variance: Value,
    gamma: Value,
    gradient: Value,
    *,
    variance_epsilon: float,
    scale_after_normalization: bool,
) -> tuple[Value, ...]:
    require_rank(x, 4, "the input")
    require_shape(gradient.shape, x.shape, "backprop")
    _require_per_channel(x, mean=mean, variance=variance, gamma=gamma)
    dy, spread = b.widen(gradient), b.widen(variance) + variance_epsilon
    inverse = 1 / b.sqrt(spread)
    factor = inverse * b.widen(gamma) if scale_after_normalization else inverse
    d_beta, moment = _channel_sum(b, dy), _channel_sum(b, dy * (b.widen(x) - b.widen(mean)))
    d_gamma = moment * inverse if scale_after_normalization else b.zeros(mean.shape, dy.dtype)
    results = dy * factor, -d_beta * factor, moment * factor * -0.5 / spread, d_beta, d_gamma
    return tuple(b.convert(result, x.dtype) for result in results)


def _sum_of_neighbours(b: OpBuilder, x: Value, radius: int) -> Value:
    """Along the channels."""
    require_rank(x, 4, "the input")
    if radius < 0:
        raise InvalidArgumentError(f"depth_radius must not be negative, but is {radius}")
    reach = radius if isinstance(x.shape[-1], sizes.Sym) else min(radius, x.shape[-1])
    rows = b.reshape(x, (sizes.product(x.shape[:-1]), x.shape[-1]))
    neighbours = b.windows(b.pad(rows, (0, reach), (0, reach)), [2 * reach + 1])
    return b.reshape(b.sum(neighbours, [2]), x.shape)


@lowering("LRN")
def local_response_norm(
    b: OpBuilder, x: Value, *, depth_radius: int, bias: float, alpha: float, beta: float
) -> Value:
    wide = b.widen(x)
    norm = _sum_of_neighbours(b, wide * wide, depth_radius) * alpha + bias
    return b.convert(wide * _inverse_power(b, norm, beta), x.dtype)


def _inverse_power(b: OpBuilder, x: Value, exponent: float) -> Value:
    if exponent == 1:
        return 1 / x
    if exponent == 0.5:
        return 1 / b.sqrt(x)
    if exponent == 0.75:  # AlexNet's and Inception's
        return 1 / b.sqrt(x * b.sqrt(x))
    return b.exp(b.log(x) * -exponent)


@lowering("LRNGrad")
def local_response_norm_grad(
    b: OpBuilder,
    gradient: Value,
    x: Value,
    y: Value,
    *,
    depth_radius: int,
    bias: float,
    alpha: float,
    beta: float,
) -> Value:
    require_shape(gradient.shape, x.shape, "input_grads")
    require_shape(y.shape, x.shape, "output_image")
    dy, wide = b.widen(gradient), b.widen(x)
    norm = _sum_of_neighbours(b, wide * wide, depth_radius) * alpha + bias
    through_norm = _sum_of_neighbours(b, dy * b.widen(y) / norm, depth_radius)
    direct = dy * _inverse_power(b, norm, beta)
    return b.convert(direct - wide * through_norm * (2 * alpha * beta), x.dtype)
