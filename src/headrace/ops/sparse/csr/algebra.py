"""Sums, products and the softmax of CSR matrices."""

from __future__ import annotations

from typing import Any

from headrace.dtypes import INT64, DType
from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value
from headrace.ir.routine import Span, Vector, routine
from headrace.ops.arrays.checks import require_rank, require_shape
from headrace.ops.arrays.segments import reduce_rows
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering
from headrace.ops.sparse import arithmetic
from headrace.ops.sparse.csr.matrix import (
    Matrix,
    entries,
    row_splits,
    stacked_rows,
    summed,
    swapped,
)
from headrace.ops.sparse.entries import Sparse, grouped, ordered
from headrace.ops.sparse.structure import values_at
from headrace.ops.sparse.with_dense import sparse_dense_matmul


def _check_flags(*, transpose_a: bool, adjoint_a: bool, transpose_b: bool, adjoint_b: bool) -> None:
    if (transpose_a and adjoint_a) or (transpose_b and adjoint_b):
        raise InvalidArgumentError("an operand cannot be both transposed and adjoint")


def _operand(b: OpBuilder, x: Sparse, transposes: bool, is_adjoint: bool) -> Sparse:
    x = x._replace(values=b.conj(x.values)) if is_adjoint else x
    return swapped(b, x) if transposes or is_adjoint else x


@lowering("SparseMatrixMatMul", validate=_check_flags)
def times_dense(
    b: OpBuilder,
    matrix: Any,
    y: Value,
    *,
    transpose_a: bool,
    transpose_b: bool,
    adjoint_a: bool,
    adjoint_b: bool,
    transpose_output: bool,
    conjugate_output: bool,
) -> Value:
    """A batch is one matrix with its members along the diagonal."""
    x = _operand(b, entries(matrix, y.dtype), transpose_a, adjoint_a)
    y = b.conj(y) if adjoint_b else y
    y = require_rank(y, x.rank, "the dense operand")
    y = b.move_axis(y, -1, -2) if transpose_b or adjoint_b else y
    *batch, height, inner = b.sizes(x.shape)
    require_shape(y.shape[:-1], (*batch, inner), "the dense operand's batch and rows")
    (rows, all_rows), (columns, all_columns) = stacked_rows(b, x), stacked_rows(b, x, -1)
    whole = b.stack([rows, columns], 1), x.values, b.from_sizes([all_rows, all_columns], INT64)
    tall = b.reshape(y, (all_columns, y.shape[-1]))
    z = sparse_dense_matmul(b, *whole, tall, adjoint_a=False, adjoint_b=False)
    z = b.reshape(b.conj(z) if conjugate_output else z, (*batch, height, y.shape[-1]))
    return b.move_axis(z, -1, -2) if transpose_output else z


@routine
def _pairs(rows: Span[int], splits: Span[int], left: Vector[int], right: Vector[int]) -> None:
    """Each entry of the left operand, with each one in its row of the right operand."""
    for entry, row in enumerate(rows):
        for other in range(splits[row], splits[row + 1]):
            left.append(entry)
            right.append(other)


def _repeated(b: OpBuilder, x: Sparse, batch: Value) -> Sparse:
    """As a batch of this size, if it is a single matrix."""
    if x.rank == 2:
        x = Sparse(b.pad(x.indices, [0, 1], [0, 0]), x.values, b.pad(x.shape, [1], [0], 1))
    is_single = b.equal(x.shape[0], 1)
    b.check(
        is_single | b.equal(x.shape[0], batch), "batches of {} and {} differ", x.shape[0], batch
    )
    grid = b.as_size(b.select(is_single, batch, 1)), x.values.size
    copy, entry = (b.reshape(b.positions(grid, i, INT64), [grid[0] * grid[1]]) for i in range(2))
    x = x.take(entry)
    indices = x.indices + b.pad(copy[:, None], [0, 0], [0, 2])
    return Sparse(indices, x.values, b.concat([batch[None], x.shape[1:]]))


@lowering("SparseMatrixSparseMatMul", validate=_check_flags)
def times_sparse(
    b: OpBuilder,
    first: Any,
    second: Any,
    *,
    type: DType,
    transpose_a: bool,
    transpose_b: bool,
    adjoint_a: bool,
    adjoint_b: bool,
) -> Matrix:
    x = _operand(b, entries(first, type), transpose_a, adjoint_a)
    y = ordered(b, _operand(b, entries(second, type), transpose_b, adjoint_b))
    inner = x.shape[-1], y.shape[-2]
    b.check(b.equal(*inner), "cannot multiply {} columns by {} rows", *inner)
    if batches := [z.shape[0] for z in (x, y) if z.rank == 3]:
        x, y = (_repeated(b, z, b.maximum(batches[0], batches[-1])) for z in (x, y))
    splits = row_splits(b, *stacked_rows(b, y))
    left, right = b.routine(_pairs, stacked_rows(b, x, -1)[0], splits)
    x, y = x.take(left), y.take(b.shaped(right, left.shape))
    indices = b.concat([x.indices[:, :-1], y.indices[:, -1:]], 1)
    _, firsts, groups = grouped(b, indices)
    sums = reduce_rows(b, "add", x.values * y.values, groups, firsts.size)
    shape = b.concat([x.shape[:-1], y.shape[-1:]])
    return Matrix.of(b, Sparse(b.gather(indices, firsts, in_range=True), sums, shape))


@lowering("SparseMatrixAdd")
def add(b: OpBuilder, first: Any, second: Any, alpha: Value, beta: Value) -> Matrix:
    x, y = (
        entries(scale(b, matrix, require_rank(factor, 0, "a factor")))
        for matrix, factor in ((first, alpha), (second, beta))
    )
    return Matrix.of(b, summed(b, x, y))


@lowering("SparseMatrixMul")
def scale(b: OpBuilder, matrix: Any, factor: Value) -> Matrix:
    """By one number, or by one for each member of the batch."""
    x = entries(matrix, factor.dtype)
    if factor.rank:
        if x.rank == 2:
            raise InvalidArgumentError("the factor of a single matrix must be a scalar")
        require_shape(factor.shape, (b.sizes(x.shape)[0], 1, 1), "the factor")
        factor = b.gather(factor[:, 0, 0], x.indices[:, 0], in_range=True)
    return Matrix.of(b, x._replace(values=x.values * factor))


@lowering("SparseMatrixSoftmax")
def softmax(b: OpBuilder, matrix: Any, *, type: DType) -> Matrix:
    x = ordered(b, entries(matrix, type))
    return Matrix.of(b, x._replace(values=arithmetic.softmax(b, *x)))


@lowering("SparseMatrixSoftmaxGrad")
def softmax_gradient(b: OpBuilder, result: Any, gradient: Any, *, type: DType) -> Matrix:
    x = entries(result, type)
    indices, xs, ds, _ = arithmetic.aligned(b, [*x, *entries(gradient, type)])
    rows, count = stacked_rows(b, x._replace(indices=indices))
    sums = b.gather(reduce_rows(b, "add", xs * ds, rows, count), rows, in_range=True)
    own = values_at(b, x.indices, indices, (ds - sums) * xs)
    return Matrix.of(b, x._replace(values=own))
