"""General matrix products and convolutions, as transposes around `dot` and `conv`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from headrace import dtypes
from headrace.dtypes import DType
from headrace.formats.stablehlo.model import TensorType
from headrace.ir import primitives, sizes
from headrace.ir.core import Value
from headrace.ir.sizes import Size
from headrace.ops.builder import OpBuilder
from headrace.ops.maths.einsum import einsum
from headrace.ops.networks.convolution_grad import transposed
from headrace.ops.networks.window import Window
from headrace.ops.xla.elementwise import converted
from headrace.ops.xla.layout import padded, size_vector
from headrace.ops.xla.rules import Ints, one_for_each, other_axes, require, rule

_MOST_PHASES = 256


def _summed_as(
    b: OpBuilder, dtype: DType, x: Value, y: Value, product: Callable[[Value, Value], Value]
) -> Value:
    """The sums are of the result's type, unless an operand's is more precise."""

    def precision(each: DType) -> tuple[bool, bool, int]:
        return dtypes.is_complex(each), dtypes.is_float(each), each.itemsize

    wide = max(dtype, x.dtype, y.dtype, key=precision)
    wide = dtypes.INT32 if wide == dtypes.BOOL else dtypes.FLOAT32 if dtypes.is_half(wide) else wide
    return converted(b, product(b.convert(x, wide), b.convert(y, wide)), dtype)


@rule("dot_general")
def dot_general(
    b: OpBuilder,
    x: Value,
    y: Value,
    *,
    lhs_batching_dimensions: Ints,
    lhs_contracting_dimensions: Ints,
    rhs_batching_dimensions: Ints,
    rhs_contracting_dimensions: Ints,
    result: TensorType,
) -> Value:
    batch, contract = len(lhs_batching_dimensions), len(lhs_contracting_dimensions)
    one_for_each(batch, rhs_batching_dimensions=rhs_batching_dimensions)
    one_for_each(contract, rhs_contracting_dimensions=rhs_contracting_dimensions)
    rows = other_axes(x.rank, [*lhs_batching_dimensions, *lhs_contracting_dimensions])
    columns = other_axes(y.rank, [*rhs_batching_dimensions, *rhs_contracting_dimensions])

    def product(x: Value, y: Value) -> Value:
        x = b.transpose(x, [*lhs_batching_dimensions, *rows, *lhs_contracting_dimensions])
        y = b.transpose(y, [*rhs_batching_dimensions, *rhs_contracting_dimensions, *columns])
        if contract:
            return b.dot(x, y, batch, contract)
        require(x.shape[:batch] == y.shape[:batch], f"{x} and {y} differ in their batch")
        spread = (*[slice(None)] * batch, *[None] * len(rows))
        return x[(..., *[None] * len(columns))] * y[spread]

    return _summed_as(b, result.dtype, x, y, product)


@rule("dot")
def dot(b: OpBuilder, x: Value, y: Value, *, result: TensorType) -> Value:
    return _summed_as(b, result.dtype, x, y, b.dot)


@rule("einsum", "unary_einsum")
def einsum_by_equation(b: OpBuilder, *inputs: Value, einsum_config: str) -> Value:
    return einsum(b, list(inputs), equation=einsum_config)


@rule("convolution", "dynamic_conv")
def convolution(
    b: OpBuilder,
    x: Value,
    filters: Value,
    amounts: Value | None = None,
    *,
    input_batch_dimension: int,
    input_feature_dimension: int,
    input_spatial_dimensions: Ints,
    kernel_input_feature_dimension: int,
    kernel_output_feature_dimension: int,
    kernel_spatial_dimensions: Ints,
    output_batch_dimension: int,
    output_feature_dimension: int,
    output_spatial_dimensions: Ints,
    window_strides: Ints,
    lhs_dilation: Ints,
    rhs_dilation: Ints,
    feature_group_count: int,
    batch_group_count: int,
    window_reversal: Ints = (),
    padding: Ints = (),
    result: TensorType,
) -> Value:
    rank = len(input_spatial_dimensions)
    kernel_features = kernel_input_feature_dimension, kernel_output_feature_dimension
    x = b.transpose(x, [input_batch_dimension, *input_spatial_dimensions, input_feature_dimension])
    filters = b.transpose(filters, [*kernel_spatial_dimensions, *kernel_features])
    places = [output_batch_dimension, *output_spatial_dimensions, output_feature_dimension]
    require(filters.rank == x.rank and not other_axes(x.rank, places), "its ranks differ")
    given: Sequence[Size] = padding if amounts is None else size_vector(b, amounts)
    margins = given or (0,) * 2 * rank
    strides, gaps, dilations = (
        n or (1,) * rank for n in (window_strides, lhs_dilation, rhs_dilation)
    )
    one_for_each(rank, strides=strides, lhs_dilation=gaps, rhs_dilation=dilations)
    one_for_each(2 * rank, padding=margins)
    groups = feature_group_count * batch_group_count
    least = min(feature_group_count, batch_group_count, *strides, *gaps, *dilations)
    require(least > 0, "its strides, dilations and counts of groups must be positive")
    filters = b.reverse(filters, [axis for axis, flips in enumerate(window_reversal) if flips])
    if batch_group_count > 1:  # each part of the batch becomes a group of features
        shape = (x.shape[0] // batch_group_count, *x.shape[1:])
        parts = b.move_axis(b.reshape(x, (batch_group_count, *shape)), 0, -2)
        x = b.reshape(parts, (*shape[:-1], batch_group_count * shape[-1]))
    if x.shape[-1] != groups * filters.shape[-2] or filters.shape[-1] % groups != 0:
        require(False, f"filters {filters} in {groups} groups do not fit {x}")

    def product(x: Value, filters: Value) -> Value:
        if not rank:
            return b.conv(x[:, None], filters[None], [1], [1])[:, 0]
        return _convolved(b, x, filters, margins, tuple(strides), tuple(gaps), tuple(dilations))

    y = _summed_as(b, result.dtype, x, filters, product)
    return b.transpose(y, map(places.index, range(y.rank)))


def _convolved(
    b: OpBuilder,
    x: Value,
    filters: Value,
    margins: Sequence[Size],
    strides: tuple[int, ...],
    gaps: tuple[int, ...],
    dilations: tuple[int, ...],
) -> Value:
    """With channels last. The cells of `x` lie `gaps` apart."""
    low, high, size = margins[::2], margins[1::2], filters.shape[:-2]
    interior = [gap - 1 for gap in gaps]
    image = tuple(map(primitives.padded_size, x.shape[1:-1], low, high, interior))
    counts = primitives.window_counts(image, size, strides, dilations)
    if any(sizes.same(n, 0) for n in (*x.shape, *filters.shape, *counts)):
        return b.zeros((x.shape[0], *counts, filters.shape[-1]), x.dtype)
    overhangs = tuple((n - 1) * step - margin for n, step, margin in zip(size, dilations, low))
    is_transposed = 1 < sizes.product(gaps) <= _MOST_PHASES and set(strides) == {1}
    if is_transposed and sizes.is_static(size) and min(map(sizes.low, overhangs)) >= 0:
        # It is the gradient of a strided convolution, whose lowering multiplies no gaps.
        groups = int(x.shape[-1] // filters.shape[-2])
        split = b.reshape(b.reverse(filters, range(len(size))), (*filters.shape[:-1], groups, -1))
        swapped = b.transpose(split, [*range(len(size)), -1, -2, -3])
        forward = b.reshape(swapped, (*swapped.shape[:-2], x.shape[-1]))
        window = Window(counts, size, gaps, dilations, overhangs, overhangs, x.shape[1:-1])
        return transposed(b, x, forward, window, groups)
    x = padded(b, x, b.const(0, x.dtype), (0, *low, 0), (0, *high, 0), (0, *interior, 0))
    return b.conv(x, filters, strides, dilations)
