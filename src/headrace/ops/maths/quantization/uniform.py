"""The elementwise ops and the matrix products on uniformly quantised tensors."""

from __future__ import annotations

from headrace import dtypes
from headrace.dtypes import DType
from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value
from headrace.ir.shaping import broadcast_shapes
from headrace.ops.arrays.checks import require_rank
from headrace.ops.builder import OpBuilder
from headrace.ops.maths.common import along, require_same_shape
from headrace.ops.maths.quantization.affine import (
    Affine,
    clip_levels,
    quantize,
    quantize_rows,
    rescale,
)
from headrace.ops.registry import lowering


def require_axis(name: str, axis: int, *allowed: int) -> None:
    if axis != -1 and axis not in allowed:
        raise InvalidArgumentError(f"the {name} cannot be quantised along axis {axis}")


@lowering("UniformQuantize")
def uniform_quantize(
    b: OpBuilder,
    x: Value,
    scales: Value,
    zero_points: Value,
    *,
    Tout: DType,
    quantization_axis: int,
    quantization_min_val: int,
    quantization_max_val: int,
) -> Value:
    scale, zero = Affine.of_any_sign(b, x.shape, scales, zero_points, quantization_axis)
    levels = quantize(b, x, 1 / scale, zero, quantization_min_val, quantization_max_val)
    return b.convert(levels, Tout)


@lowering("UniformDequantize")
def uniform_dequantize(
    b: OpBuilder, x: Value, scales: Value, zero_points: Value, *, quantization_axis: int
) -> Value:
    affine = Affine.of(b, x.shape, scales, zero_points, quantization_axis)
    return b.convert(affine.centered(b, x), dtypes.FLOAT32) * affine.scale


@lowering("UniformRequantize")
def uniform_requantize(
    b: OpBuilder,
    x: Value,
    input_scales: Value,
    input_zero_points: Value,
    output_scales: Value,
    output_zero_points: Value,
    *,
    Tout: DType,
    input_quantization_axis: int,
    output_quantization_axis: int,
    output_quantization_min_val: int,
    output_quantization_max_val: int,
) -> Value:
    if input_quantization_axis != -1:
        require_axis("output", output_quantization_axis, input_quantization_axis)
    source = Affine.of(b, x.shape, input_scales, input_zero_points, input_quantization_axis)
    output = Affine.of(b, x.shape, output_scales, output_zero_points, output_quantization_axis)
    levels = rescale(b, source.centered(b, x), output, source.scale) + output.zero_point
    return b.convert(
        clip_levels(b, levels, output_quantization_min_val, output_quantization_max_val), Tout
    )


@lowering("UniformQuantizedAdd")
def uniform_add(
    b: OpBuilder,
    lhs: Value,
    rhs: Value,
    lhs_scales: Value,
    lhs_zero_points: Value,
    rhs_scales: Value,
    rhs_zero_points: Value,
    output_scales: Value,
    output_zero_points: Value,
    *,
    lhs_quantization_axis: int,
    rhs_quantization_axis: int,
    output_quantization_axis: int,
    output_quantization_min_val: int,
    output_quantization_max_val: int,
) -> Value:
    shape = broadcast_shapes(lhs.shape, rhs.shape)
    output = Affine.of(b, shape, output_scales, output_zero_points, output_quantization_axis)
    total = output.zero_point
    for x, scales, zero_points, axis in (
        (lhs, lhs_scales, lhs_zero_points, lhs_quantization_axis),
        (rhs, rhs_scales, rhs_zero_points, rhs_quantization_axis),
    ):
        if output_quantization_axis != -1:
            require_axis("operand", axis, output_quantization_axis - len(shape) + x.rank)
        source = Affine.of(b, x.shape, scales, zero_points, axis)
        total = total + rescale(b, source.centered(b, x), output, source.scale)
    return clip_levels(b, total, output_quantization_min_val, output_quantization_max_val)


@lowering("UniformQuantizedClipByValue")
def uniform_clip(
    b: OpBuilder,
    x: Value,
    low: Value,
    high: Value,
    scales: Value,
    zero_points: Value,
    *,
    quantization_axis: int,
) -> Value:
    Affine.of(b, x.shape, scales, zero_points, quantization_axis)  # only to check them
    require_same_shape(scales, low, high)
    if quantization_axis != -1:
        low, high = (along(b, bound, quantization_axis, x.rank) for bound in (low, high))
    return b.clip(x, low, high)


def _centered_matrix(
    b: OpBuilder, lhs: Value, rhs: Value, scales: Value, zero_points: Value, axis: int
) -> tuple[Value, Value]:
    require_rank(lhs, 2, "the left operand")
    require_rank(rhs, 2, "the right operand")
    require_axis("right operand", axis, 1)
    affine = Affine.of(b, rhs.shape, scales, zero_points, axis)
    return affine.centered(b, rhs), affine.scale


@lowering("UniformQuantizedDot")
def uniform_dot(
    b: OpBuilder,
    lhs: Value,
    rhs: Value,
    lhs_scales: Value,
    lhs_zero_points: Value,
    rhs_scales: Value,
    rhs_zero_points: Value,
    output_scales: Value,
    output_zero_points: Value,
    *,
    lhs_quantization_axis: int,
    rhs_quantization_axis: int,
    output_quantization_axis: int,
    output_quantization_min_val: int,
    output_quantization_max_val: int,
) -> Value:
    require_axis("left operand", lhs_quantization_axis)
    require_axis("output", output_quantization_axis, rhs_quantization_axis)
    left = Affine.of(b, lhs.shape, lhs_scales, lhs_zero_points, -1)
    right, scale = _centered_matrix(b, lhs, rhs, rhs_scales, rhs_zero_points, rhs_quantization_axis)
    total = b.dot(left.centered(b, lhs), right)
    output = Affine.of(b, total.shape, output_scales, output_zero_points, output_quantization_axis)
    levels = rescale(b, total, output, left.scale, scale) + output.zero_point
    return clip_levels(b, levels, output_quantization_min_val, output_quantization_max_val)


@lowering("UniformQuantizedDotHybrid")
def uniform_dot_hybrid(
    b: OpBuilder,
    lhs: Value,
    rhs: Value,
    rhs_scales: Value,
    rhs_zero_points: Value,
    *,
    rhs_quantization_axis: int,
) -> Value:
    right, scale = _centered_matrix(b, lhs, rhs, rhs_scales, rhs_zero_points, rhs_quantization_axis)
    left, row_scales = quantize_rows(b, lhs, 0)
    return b.convert(b.dot(left, right), dtypes.FLOAT32) * row_scales * scale
