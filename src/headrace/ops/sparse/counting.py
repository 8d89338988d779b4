"""How often each value occurs in each row."""

from __future__ import annotations

from headrace.dtypes import INT64
from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value
from headrace.ir.sizes import Size
from headrace.ops.arrays.checks import count_of, require_shape
from headrace.ops.arrays.combining import scatter_into
from headrace.ops.arrays.counting import has_weights
from headrace.ops.arrays.segments import reduce_rows
from headrace.ops.builder import OpBuilder
from headrace.ops.ragged.partitions import from_splits
from headrace.ops.registry import lowering
from headrace.ops.sparse.entries import Sparse, grouped, require_parts, sparse_tensor


def _bincount(
    b: OpBuilder,
    rows: Value,
    row_count: Size,
    values: Value,
    size: Value,
    weights: Value,
    binary: bool,
) -> Value:
    shape = row_count, count_of(b, size, "size")
    b.check(b.all(values >= 0), "the values must not be negative")
    amounts = b.const(1, weights.dtype)
    if not binary and has_weights(values, weights):
        amounts = b.reshape(weights, values.shape)
    return scatter_into(
        b, "set" if binary else "add", shape, 0, amounts, rows, b.convert(values, INT64)
    )


@lowering("SparseBincount")
def sparse_bincount(
    b: OpBuilder,
    indices: Value,
    values: Value,
    shape: Value,
    size: Value,
    weights: Value,
    *,
    binary_output: bool,
) -> Value:
    require_parts(indices, values, shape)
    if shape.size == 0:
        raise InvalidArgumentError("the sparse tensor must not be a scalar")
    b.check(b.all((indices >= 0) & (indices < shape)), "an index is outside the dense shape")
    if shape.size == 1:
        return _bincount(b, b.const(0, INT64), 1, values, size, weights, binary_output)[0]
    return _bincount(
        b,
        indices[:, 0],
        count_of(b, shape[0], "the count of rows"),
        values,
        size,
        weights,
        binary_output,
    )


@lowering("RaggedBincount")
def ragged_bincount(
    b: OpBuilder, splits: Value, values: Value, size: Value, weights: Value, *, binary_output: bool
) -> Value:
    splits, values = b.reshape(splits, [splits.size]), b.reshape(values, [values.size])
    if splits.size == 0:
        raise InvalidArgumentError("row splits must start with 0")
    spans_all = b.equal(splits[0], 0) & b.equal(splits[-1], values.size)
    b.check(spans_all & b.all(splits[1:] >= splits[:-1]), "the row splits do not suit the values")
    rows_ending = scatter_into(b, "add", values.shape, 0, b.const(1, INT64), splits[1:])
    rows = b.cumulative("add", rows_ending, 0)
    return _bincount(b, rows, splits.size - 1, values, size, weights, binary_output)


def _count(
    b: OpBuilder,
    rows: Value,
    row_count: Value,
    values: Value,
    weights: Value,
    bounds: tuple[int, int],
    binary: bool,
) -> Sparse:
    """A sparse matrix. `bounds` are on its width, and -1 where there is none."""
    amounts = b.full(values.shape, 1, weights.dtype)
    if has_weights(values, weights):
        require_shape(weights.shape, values.shape, "weights")
        amounts = weights
    b.check(b.all(values >= 0), "the values must not be negative")
    least, most = bounds
    rows, bins, amounts = (b.reshape(x, [values.size]) for x in (rows, values, amounts))
    pairs = b.stack([rows, bins := b.convert(bins, INT64)], 1)
    width = (
        b.const(most, INT64)
        if most >= 0
        else b.maximum(b.reduce("max", bins), max(least - 1, 0)) + 1
    )
    entries = Sparse(pairs, amounts, b.stack([row_count, width]))
    entries = entries.take(b.nonzero(bins < most)) if most >= 0 else entries
    _, firsts, groups = grouped(b, entries.indices)
    counts = (
        b.full(firsts.shape, 1, weights.dtype)
        if binary
        else reduce_rows(b, "add", entries.values, groups, firsts.size)
    )
    return entries.take(firsts)._replace(values=counts)


def _only_row(matrix: Sparse) -> Sparse:
    return Sparse(matrix.indices[:, 1:], matrix.values, matrix.shape[1:])


@lowering("DenseCountSparseOutput")
def dense_count(
    b: OpBuilder,
    values: Value,
    weights: Value,
    *,
    minlength: int,
    maxlength: int,
    binary_output: bool,
) -> Sparse:
    if values.rank not in (1, 2):
        raise InvalidArgumentError(f"the values must have 1 or 2 axes, not {values.rank}")
    shape = (1, *values.shape)[-2:]
    rows, row_count = b.positions(shape, 0, INT64), b.const(shape[0], INT64)
    counts = _count(b, rows, row_count, values, weights, (minlength, maxlength), binary_output)
    return counts if values.rank == 2 else _only_row(counts)


@lowering("SparseCountSparseOutput")
def sparse_count(
    b: OpBuilder,
    indices: Value,
    values: Value,
    shape: Value,
    weights: Value,
    *,
    minlength: int,
    maxlength: int,
    binary_output: bool,
) -> Sparse:
    sparse_tensor(b, indices, values, shape).require_inside()
    if shape.size == 0:
        raise InvalidArgumentError("the sparse tensor must not be a scalar")
    rows = b.zeros(values.shape, INT64) if shape.size == 1 else indices[:, 0]
    counts = _count(b, rows, shape[0], values, weights, (minlength, maxlength), binary_output)
    return _only_row(counts) if shape.size == 1 else counts


@lowering("RaggedCountSparseOutput")
def ragged_count(
    b: OpBuilder,
    splits: Value,
    values: Value,
    weights: Value,
    *,
    minlength: int,
    maxlength: int,
    binary_output: bool,
) -> Sparse:
    if splits.size < 2:
        raise InvalidArgumentError("there must be at least one row")
    rows, row_count = from_splits(b, splits, values.size).rows, b.const(splits.size - 1, INT64)
    return _count(b, rows, row_count, values, weights, (minlength, maxlength), binary_output)
