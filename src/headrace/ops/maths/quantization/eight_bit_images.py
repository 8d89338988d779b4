"""TF1's eight-bit convolution, pooling, normalisation and resizing."""

from __future__ import annotations

from headrace.dtypes import FLOAT32, FLOAT64, INT8, INT32, INT64, UINT8
from headrace.errors import InvalidArgumentError
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ops.arrays.checks import require_rank, require_shape
from headrace.ops.builder import OpBuilder
from headrace.ops.images.resampling import require_pixels, target_size
from headrace.ops.images.resize import Axis, bilinear
from headrace.ops.maths.quantization.eight_bit import (
    BYTES,
    WORDS,
    Quantized,
    among,
    centred,
    products,
)
from headrace.ops.maths.quantization.levels import Range, narrow
from headrace.ops.networks import pooling
from headrace.ops.networks.window import Ints, Window
from headrace.ops.registry import lowering


def _check_convolution(*, strides: Ints, dilations: Ints) -> None:
    if len(strides) != 4 or strides[1] < 1 or list(strides) != [1, strides[1], strides[1], 1]:
        raise InvalidArgumentError(f"strides must be [1, n, n, 1], not {list(strides)}")
    if list(dilations) != [1] * 4:
        raise InvalidArgumentError(f"dilations must be [1, 1, 1, 1], not {list(dilations)}")


@lowering(
    "QuantizedConv2D",
    types={"Tinput": BYTES, "Tfilter": BYTES, "out_type": WORDS},
    validate=_check_convolution,
)
def convolve(
    b: OpBuilder, x: Value, filters: Value, *bounds: Value, strides: Ints, padding: str
) -> Quantized:
    require_rank(x, 4, "the input")
    require_shape(require_rank(filters, 4, "the filter").shape[2:3], x.shape[3:], "its depth")
    first, second = Range.of(b, *bounds[:2]), Range.of(b, *bounds[2:])
    window = Window.over(x.shape[1:3], filters.shape[:2], strides[1:3], padding)
    if any(size == 0 for size in (x.shape[0], *window.counts, *filters.shape)):
        raise InvalidArgumentError(f"nothing comes of {x} and {filters}")
    zero = first.unclamped_level(0, UINT8)
    border = b.select(zero < 0, 0, (zero & 255) - zero)  # it is padded with a byte, if it can be
    x = window.pad(b, centred(b, x, first, FLOAT64), b.convert(border, FLOAT64))
    for axis, (count, size) in enumerate(zip(window.counts, window.size), 1):
        # Unlike Conv2D, it centres the windows where they leave some of the image unused.
        used = (count - 1) * strides[axis] + size
        unused = sizes.maximum(x.shape[axis] - used - int(padding == "VALID"), 0)
        x = b.slice_axis(x, axis, unused // 2, used)
    sums = b.conv(x, centred(b, filters, second, FLOAT64), window.strides, window.dilations)
    return products(b, window.trim(b, sums), first, second)


@lowering("QuantizedMaxPool", "QuantizedAvgPool", types={"T": among(UINT8, INT8)})
def pool(
    b: OpBuilder, x: Value, low: Value, high: Value, *, ksize: Ints, strides: Ints, padding: str
) -> Quantized:
    pooled = pooling.max_pool if "Max" in b.node_op else pooling.average_pool
    y = pooled(
        b, b.convert(x, INT32), ksize=ksize, strides=strides, padding=padding, data_format="NHWC"
    )
    return b.convert(y, x.dtype), *Range.of(b, low, high).bounds


@lowering("QuantizedBatchNormWithGlobalNormalization", types={"Tinput": BYTES, "out_type": WORDS})
def batch_norm(
    b: OpBuilder, *inputs: Value, variance_epsilon: float, scale_after_normalization: bool
) -> Quantized:
    """In fixed point, with 11 bits of fraction."""
    x, mean, variance, beta, gamma = (
        Range(b, b.reshape(low, ()), b.reshape(high, ())).number(levels)
        for levels, low, high in zip(inputs[::3], inputs[1::3], inputs[2::3])
    )
    for parameter in mean, variance, beta, gamma:
        require_shape(parameter.shape, require_rank(x, 4, "the input").shape[3:], "a parameter")
    if x.shape[3] == 0:
        raise InvalidArgumentError("the input has no channels")
    scale = 1 / b.sqrt(variance + variance_epsilon)
    scale = scale * gamma if scale_after_normalization else scale
    target = Range(b, b.const(-(1 << 20), FLOAT32), b.const(1 << 20, FLOAT32))
    x, scale, offset, one = (target.level(y, INT32) for y in (x, scale, beta - mean * scale, 1))
    return x * scale / one + offset, *target.bounds


def _check_given_range(*, output_range_given: bool, given_y_min: float, given_y_max: float) -> None:
    if output_range_given and not given_y_min < given_y_max:
        raise InvalidArgumentError("given_y_min must be less than given_y_max")


@lowering("QuantizedInstanceNorm", types={"T": BYTES}, validate=_check_given_range)
def instance_norm(
    b: OpBuilder,
    x: Value,
    low: Value,
    high: Value,
    *,
    output_range_given: bool,
    given_y_min: float,
    given_y_max: float,
    variance_epsilon: float,
    min_separation: float,
) -> Quantized:
    step = Range.of(b, low, high).require_width().step(UINT8)
    if require_rank(x, 4, "the input").size == 0:
        raise InvalidArgumentError("the input is empty")

    def mean(y: Value) -> Value:
        return b.sum(y, (1, 2), keep_dims=True) / (x.shape[1] * x.shape[2])

    deviation = step * (narrow(x) - mean(narrow(x)))
    y = deviation * (1 / b.sqrt(mean(deviation * deviation) + variance_epsilon))
    if output_range_given:
        low, high = b.const(given_y_min, FLOAT32), b.const(given_y_max, FLOAT32)
    else:
        low, high = b.reduce("min", y), b.reduce("max", y)
    target = Range(b, low, b.select(high - low < min_separation, low + min_separation, high))
    return target.rough_level(y, UINT8), *target.bounds


@lowering("QuantizedResizeBilinear")
def resize(
    b: OpBuilder,
    x: Value,
    size: Value,
    low: Value,
    high: Value,
    *,
    align_corners: bool,
    half_pixel_centers: bool,
) -> Quantized:
    """Levels are mixed in fixed point: along the rows, and then down the columns."""
    bounds = Range.of(b, low, high).bounds
    if x.dtype == FLOAT32:
        return bilinear(b, x, size, align_corners, half_pixel_centers), *bounds
    require_pixels(x)
    one, dtype = (1 << 7, INT32) if x.dtype == UINT8 else (1 << 30, INT64)
    target = target_size(b, size)

    def neighbours(y: Value, axis: int) -> tuple[Value, Value, Value]:
        along = Axis(b, x.shape[axis], target[axis - 1], align_corners, half_pixel_centers)
        before, after, share = along.neighbours()
        share = b.reshape(b.convert(share * one, dtype), (share.size, *[1] * (3 - axis)))
        return b.take(y, before, axis), b.take(y, after, axis), share

    left, right, share = neighbours(b.convert(x, dtype), 2)
    top, bottom, share = neighbours(left * one + (right - left) * share, 1)
    y = b.convert((top + (bottom - top) / one * share + one // 2) / one, x.dtype)
    if x.dtype == INT32 and tuple(target) == x.shape[1:3]:  # else negative levels would move up
        return x, *bounds
    return y, *bounds
