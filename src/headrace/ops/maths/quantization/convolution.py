"""Convolution of uniformly quantised tensors, in any layout."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from headrace import dtypes
from headrace.errors import DataLossError, InvalidArgumentError
from headrace.ir import primitives, sizes
from headrace.ir.core import Value
from headrace.ir.sizes import Size
from headrace.ops.arrays.checks import require_rank
from headrace.ops.builder import OpBuilder
from headrace.ops.maths.quantization.affine import Affine, clip_levels, quantize_rows, rescale
from headrace.ops.maths.quantization.uniform import require_axis
from headrace.ops.registry import lowering


class _Layout(NamedTuple):
    """For each tensor, its axes in the order that the `conv` primitive has them."""

    input: list[int]
    kernel: list[int]
    output: list[int]


def _layout(dimension_numbers: bytes, rank: int) -> _Layout:
    from headrace.formats.messages import parse_binary

    try:
        axes = parse_binary("ConvolutionAxes", dimension_numbers, "dimension_numbers")
    except DataLossError as error:
        raise InvalidArgumentError(str(error)) from None
    if rank < 3:
        raise InvalidArgumentError(f"the operands must have rank 3 or more, not {rank}")
    if not axes.input_spatial:
        spatial = range(2, rank)
        return _Layout([0, *spatial, 1], [*spatial, 1, 0], [0, *spatial, 1])
    layout = _Layout(
        [axes.input_batch, *axes.input_spatial, axes.input_feature],
        [*axes.kernel_spatial, axes.kernel_input, axes.kernel_output],
        [axes.output_batch, *axes.output_spatial, axes.output_feature],
    )
    if any(sorted(order) != list(range(rank)) for order in layout):
        raise InvalidArgumentError(f"dimension_numbers must name each of {rank} axes once")
    return layout


def _steps(attrs: Mapping[str, Any], name: str, count: int) -> list[int]:
    steps = list(attrs[name]) or [1] * count
    if len(steps) != count or min(steps) < 1:
        raise InvalidArgumentError(f"{name} must be {count} positive numbers, not {steps}")
    return steps


def _padding(attrs: Mapping[str, Any], same: Sequence[Size]) -> Sequence[Size]:
    """The amounts before and after each spatial axis, given the totals that SAME would add."""
    kind, explicit = attrs["padding"], list(attrs["explicit_padding"])
    if kind == "EXPLICIT" and len(explicit) == 2 * len(same):
        return explicit
    if kind not in ("SAME", "VALID") or explicit:
        raise InvalidArgumentError(f"padding {kind!r} does not go with the amounts {explicit}")
    totals = same if kind == "SAME" else [0] * len(same)
    return [amount for total in totals for amount in (total // 2, total - total // 2)]


def _convolve(b: OpBuilder, lhs: Value, rhs: Value, layout: _Layout) -> Value:
    """Of centred levels, so that padding is zero."""
    attrs = b.context.node.attrs
    x, kernel = b.transpose(lhs, layout.input), b.transpose(rhs, layout.kernel)
    strides, spacing, dilations = (
        _steps(attrs, name, x.rank - 2)
        for name in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    same = []
    for size, extent, stride, space, dilation in zip(
        x.shape[1:], kernel.shape, strides, spacing, dilations
    ):
        spread = primitives.padded_size(size, 0, 0, space - 1)
        reach = (sizes.ceildiv(spread, stride) - 1) * stride + (extent - 1) * dilation + 1
        same.append(sizes.maximum(reach - spread, 0))
    amounts = _padding(attrs, same)
    gaps = [0, *(space - 1 for space in spacing), 0]
    x = b.pad(x, [0, *amounts[::2], 0], [0, *amounts[1::2], 0], 0, gaps)
    if x.shape[-1] != kernel.shape[-2] * attrs["feature_group_count"]:
        raise InvalidArgumentError("feature_group_count does not fit the operands' channels")
    groups = attrs["batch_group_count"]
    if groups < 1 or x.shape[0] % groups != 0 or kernel.shape[-1] % groups != 0:
        raise InvalidArgumentError("batch_group_count must divide the batch and the outputs")
    # Each group of outputs reads its own part of the batch.
    batch, outputs = x.shape[0] // groups, kernel.shape[-1] // groups
    parts = [
        b.conv(x[i * batch : (i + 1) * batch], kernel, strides, dilations) for i in range(groups)
    ]
    result = b.concat(
        [b.slice_axis(part, x.rank - 1, i * outputs, outputs) for i, part in enumerate(parts)], -1
    )
    return _to_output(b, result, layout)


def _to_output(b: OpBuilder, x: Value, layout: _Layout) -> Value:
    return b.transpose(x, map(layout.output.index, range(x.rank)))


def _kernel(
    b: OpBuilder, rhs: Value, scales: Value, zero_points: Value, axis: int, layout: _Layout
) -> tuple[Value, Value]:
    """The centred levels, and the scales shaped for the output."""
    require_rank(rhs, len(layout.kernel), "the kernel")
    require_axis("kernel", axis, layout.kernel[-1])
    affine = Affine.of(b, rhs.shape, scales, zero_points, axis)
    channels_last = b.reshape(scales, (*[1] * (rhs.rank - 1), scales.size))
    return affine.centered(b, rhs), _to_output(b, channels_last, layout)


@lowering("UniformQuantizedConvolution")
def uniform_convolution(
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
    dimension_numbers: bytes,
    lhs_quantization_axis: int,
    rhs_quantization_axis: int,
    output_quantization_axis: int,
    output_quantization_min_val: int,
    output_quantization_max_val: int,
) -> Value:
    layout = _layout(dimension_numbers, lhs.rank)
    require_axis("input", lhs_quantization_axis)
    require_axis("output", output_quantization_axis, layout.output[-1])
    left = Affine.of(b, lhs.shape, lhs_scales, lhs_zero_points, -1)
    kernel, scale = _kernel(b, rhs, rhs_scales, rhs_zero_points, rhs_quantization_axis, layout)
    total = _convolve(b, left.centered(b, lhs), kernel, layout)
    output = Affine.of(b, total.shape, output_scales, output_zero_points, output_quantization_axis)
    levels = rescale(b, total, output, left.scale, scale) + output.zero_point
    return clip_levels(b, levels, output_quantization_min_val, output_quantization_max_val)


@lowering("UniformQuantizedConvolutionHybrid")
def uniform_convolution_hybrid(
    b: OpBuilder,
    lhs: Value,
    rhs: Value,
    rhs_scales: Value,
    rhs_zero_points: Value,
    *,
    dimension_numbers: bytes,
    batch_group_count: int,
    rhs_quantization_axis: int,
) -> Value:
    layout = _layout(dimension_numbers, lhs.rank)
    kernel, scale = _kernel(b, rhs, rhs_scales, rhs_zero_points, rhs_quantization_axis, layout)
    levels, row_scales = quantize_rows(b, lhs, layout.input[0])
    total = _convolve(b, levels, kernel, layout)
    batch, outputs = total.shape[layout.output[0]], total.shape[layout.output[-1]]
    group = b.positions(total.shape, layout.output[-1]) // (outputs // batch_group_count)
    row = group * batch + b.positions(total.shape, layout.output[0])
    return b.convert(total, dtypes.FLOAT32) * b.gather(b.reshape(row_scales, [-1]), row) * scale
