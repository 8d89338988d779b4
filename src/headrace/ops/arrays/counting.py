"""Counting values into bins."""

from __future__ import annotations

from headrace import dtypes
from headrace.dtypes import DType
from headrace.errors import InvalidArgumentError
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ops.arrays.checks import count_of, require_shape
from headrace.ops.arrays.combining import scatter_into
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering


def has_weights(values: Value, weights: Value) -> bool:
    """With no values it makes no difference, so their count need not be known."""
    return (
        sizes.same(weights.size, values.size) and sizes.high(values.size) > 0
    ) or weights.size > 0


def _count(
    b: OpBuilder, values: Value, size: Value, weights: Value, *, by_row: bool, binary: bool
) -> Value:
    """Values of `size` or more are left out. Empty weights mean 1 for each value."""
    is_weighted = has_weights(values, weights)
    if is_weighted:
        require_shape(weights.shape, values.shape, "weights")
    least = b.reduce("min", values)
    b.check(least >= 0, "cannot count the negative value {}", least)
    rows = [b.positions(values.shape, 0, values.dtype)] if by_row else []
    shape = *values.shape[: len(rows)], count_of(b, size, "size")
    amounts = weights if is_weighted and not binary else b.const(1, weights.dtype)
    return scatter_into(b, "set" if binary else "add", shape, 0, amounts, *rows, values)


@lowering("Bincount")
def bincount(b: OpBuilder, values: Value, size: Value, weights: Value) -> Value:
    if has_weights(values, weights):
        weights = b.reshape(weights, values.shape)
    return _count(b, values, size, weights, by_row=False, binary=False)


@lowering("DenseBincount")
def dense_bincount(
    b: OpBuilder, values: Value, size: Value, weights: Value, *, binary_output: bool
) -> Value:
    if values.rank > 2:
        raise InvalidArgumentError(f"the input must have rank 2 or less, but is {values}")
    return _count(b, values, size, weights, by_row=values.rank == 2, binary=binary_output)


@lowering("HistogramFixedWidth")
def histogram(
    b: OpBuilder, values: Value, value_range: Value, nbins: Value, *, dtype: DType
) -> Value:
    require_shape(value_range.shape, [2], "value_range")
    count = count_of(b, nbins, "nbins")
    if count < 1:
        raise InvalidArgumentError("nbins must be positive")
    x, low, high = (b.convert(v, dtypes.FLOAT64) for v in (values, value_range[0], value_range[1]))
    b.check(low < high, "the range from {} to {} is empty", low, high)
    b.check(b.all(b.equal(x, x)), "the values must not hold NaN")
    width = high / count - low / count
    bins = b.convert(b.minimum((b.maximum(x, low) - low) / width, count - 1), dtypes.INT32)
    return b.scatter("add", b.zeros([count], dtype), b.const(1, dtype), bins)
