"""How often each value occurs in each row."""

from __future__ import annotations

import numpy as np

from headrace.dtypes import INT64, Array
from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value
from headrace.ir.sizes import Size
from headrace.ops.builder import OpBuilder
from headrace.ops.host_arrays import require_rank, row_ids_of, row_lengths
from headrace.ops.registry import host_kernel, lowering
from headrace.ops.sparse.coordinates import Sparse, checked, distinct


def _bincount(
    b: OpBuilder,
    rows: Value,
    row_count: Size,
    values: Value,
    size: Value,
    weights: Value,
    binary: bool,
) -> Value:
    require_rank(0, size=size)
    if (bins := b.size(size)) < 0:
        raise InvalidArgumentError(f"size is {bins}, but must not be negative")
    b.check(b.all(values >= 0), "the values must not be negative")
    amounts = b.const(1, weights.dtype)
    if not binary and weights.size != 0:
        amounts = b.reshape(weights, values.shape)
    counts = b.zeros((row_count, bins), weights.dtype)
    return b.scatter("set" if binary else "add", counts, amounts, rows, b.convert(values, INT64))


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
    require_rank(2, indices=indices)
    require_rank(1, values=values, dense_shape=shape)
    if indices.shape != (values.size, shape.size) or shape.size == 0:
        raise InvalidArgumentError(f"{indices}, {values} and {shape} are not one sparse tensor")
    b.check(b.all((indices >= 0) & (indices < shape)), "an index is outside the dense shape")
    if shape.size == 1:
        return _bincount(b, b.const(0, INT64), 1, values, size, weights, binary_output)[0]
    return _bincount(b, indices[:, 0], b.size(shape[0]), values, size, weights, binary_output)


@lowering("RaggedBincount")
def ragged_bincount(
    b: OpBuilder, splits: Value, values: Value, size: Value, weights: Value, *, binary_output: bool
) -> Value:
    splits, values = b.reshape(splits, [splits.size]), b.reshape(values, [values.size])
    if splits.size == 0:
        raise InvalidArgumentError("row splits must start with 0")
    spans_all = b.equal(splits[0], 0) & b.equal(splits[-1], values.size)
    b.check(spans_all & b.all(splits[1:] >= splits[:-1]), "the row splits do not suit the values")
    rows_ending = b.scatter("add", b.zeros(values.shape, INT64), b.const(1, INT64), splits[1:])
    rows = b.cumulative("add", rows_ending, 0)
    return _bincount(b, rows, splits.size - 1, values, size, weights, binary_output)


def _count(
    rows: Array,
    row_count: int,
    values: Array,
    weights: Array,
    bounds: tuple[int, int],
    binary: bool,
) -> Sparse:
    """A sparse matrix. `bounds` are on its width, and -1 where there is none."""
    if weights.size and weights.shape != values.shape:
        shapes = f"{list(weights.shape)}, but the values have {list(values.shape)}"
        raise InvalidArgumentError(f"the weights have shape {shapes}")
    if values.min(initial=0) < 0:
        raise InvalidArgumentError("the values must not be negative")
    least, most = bounds
    pairs = np.stack([rows, values.ravel()], axis=1)
    counted = pairs[:, 1] < most if most >= 0 else slice(None)
    indices, groups = distinct(pairs[counted])
    counts = np.full(len(indices), binary, weights.dtype)
    if not binary:
        np.add.at(counts, groups, weights.ravel()[counted] if weights.size else 1)
    width = most if most >= 0 else max(indices[:, 1].max(initial=0) + 1, least)
    return Sparse(indices, counts, np.array([row_count, width], INT64))


def _only_row(matrix: Sparse) -> Sparse:
    return Sparse(matrix.indices[:, 1:], matrix.values, matrix.shape[1:])


@host_kernel("DenseCountSparseOutput")
def dense_count(
    values: Array, weights: Array, *, minlength: int, maxlength: int, binary_output: bool
) -> Sparse:
    if values.ndim not in (1, 2):
        raise InvalidArgumentError(f"the values must have 1 or 2 axes, not {values.ndim}")
    row_count, length = np.atleast_2d(values).shape
    rows = np.arange(row_count).repeat(length)
    counts = _count(rows, row_count, values, weights, (minlength, maxlength), binary_output)
    return counts if values.ndim == 2 else _only_row(counts)


@host_kernel("SparseCountSparseOutput")
def sparse_count(
    indices: Array,
    values: Array,
    shape: Array,
    weights: Array,
    *,
    minlength: int,
    maxlength: int,
    binary_output: bool,
) -> Sparse:
    checked(indices, values, shape).require_inside()
    if not shape.size:
        raise InvalidArgumentError("the sparse tensor must not be a scalar")
    is_vector = shape.size == 1
    rows = np.zeros(len(values), INT64) if is_vector else indices[:, 0]
    counts = _count(rows, shape[0], values, weights, (minlength, maxlength), binary_output)
    return _only_row(counts) if is_vector else counts


@host_kernel("RaggedCountSparseOutput")
def ragged_count(
    splits: Array,
    values: Array,
    weights: Array,
    *,
    minlength: int,
    maxlength: int,
    binary_output: bool,
) -> Sparse:
    if splits.size < 2:
        raise InvalidArgumentError("there must be at least one row")
    rows = row_ids_of(row_lengths(splits, values.size))
    return _count(rows, splits.size - 1, values, weights, (minlength, maxlength), binary_output)
