"""A CSR matrix, or a batch of them, held as a sparse tensor whose rows are in order."""

from __future__ import annotations

from typing import Any

from headrace import dtypes
from headrace.dtypes import INT32, INT64, DType
from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value
from headrace.ir.sizes import Size, product
from headrace.ops.arrays.checks import check_range, coordinates, require_rank
from headrace.ops.arrays.segments import reduce_rows
from headrace.ops.builder import OpBuilder
from headrace.ops.flow import variants
from headrace.ops.flow.composites import Packed
from headrace.ops.registry import lowering
from headrace.ops.sparse import arithmetic
from headrace.ops.sparse.entries import Sparse, grouped, ordered, sparse_tensor


class Matrix(Packed, variants.Summable):
    @staticmethod
    def of(b: OpBuilder, x: Sparse) -> Matrix:
        if x.rank not in (2, 3):
            raise InvalidArgumentError(f"a sparse matrix has rank 2 or 3, not {x.rank}")
        return Matrix(b.top_node, (0, (x.values.dtype,)), tuple(x))

    def zeros_like(self, b: OpBuilder) -> Matrix:
        return zeros(b, self.items[2], type=self.items[1].dtype)

    def plus(self, b: OpBuilder, other: Matrix) -> Matrix:
        x = entries(self)
        return Matrix.of(b, summed(b, x, entries(other, x.values.dtype)))


def entries(x: Any, dtype: DType | None = None) -> Sparse:
    if not isinstance(x, Matrix):
        raise InvalidArgumentError("its input is not a sparse matrix")
    if dtype is not None and x.items[1].dtype != dtype:
        types = f"{dtypes.name(x.items[1].dtype)}, not {dtypes.name(dtype)}"
        raise InvalidArgumentError(f"the sparse matrix holds {types}")
    return Sparse(*x.items)


def summed(b: OpBuilder, x: Sparse, y: Sparse) -> Sparse:
    """An entry stays even if its sum is zero."""
    indices, xs, ys, _ = arithmetic.aligned(b, [*x, *y])
    return Sparse(indices, xs + ys, x.shape)


def swapped(b: OpBuilder, x: Sparse) -> Sparse:
    """The transpose, with its entries out of order."""
    order = b.const([*range(x.rank - 2), x.rank - 1, x.rank - 2], INT32)
    return Sparse(b.take(x.indices, order, 1), x.values, b.gather(x.shape, order))


def stacked_rows(b: OpBuilder, x: Sparse, axis: int = -2) -> tuple[Value, Size]:
    """Each entry's row, if the batch's matrices were one below another, and the number of rows."""
    shape = b.sizes(x.shape)
    rows = x.indices[:, axis] + x.indices[:, 0] * shape[axis] if x.rank == 3 else x.indices[:, axis]
    return rows, product(shape[:-2]) * shape[axis]


def row_splits(b: OpBuilder, rows: Value, count: Size) -> Value:
    lengths = reduce_rows(b, "add", b.full(rows.shape, 1, INT64), rows, count)
    return b.pad(b.cumulative("add", lengths, 0), [1], [0])


@lowering("SparseTensorToCSRSparseMatrix")
def from_sparse(b: OpBuilder, indices: Value, values: Value, shape: Value) -> Matrix:
    """TensorFlow counts the entries of each row, and takes the columns and values as they come."""
    sparse_tensor(b, indices, values, shape).require_inside()
    rows = b.gather(indices[:, :-1], grouped(b, indices[:, :-1]).order, in_range=True)
    return Matrix.of(b, Sparse(b.concat([rows, indices[:, -1:]], 1), values, shape))


@lowering("DenseToCSRSparseMatrix")
def from_dense(b: OpBuilder, dense: Value, indices: Value) -> Matrix:
    if require_rank(indices, 2, "indices").shape[1] != dense.rank or dense.rank < 2:
        raise InvalidArgumentError(f"indices {indices} do not suit a matrix {dense}")
    values = b.gather(dense, *coordinates(b, indices))
    return from_sparse(b, indices, values, b.from_sizes(dense.shape, INT64))


@lowering("SparseMatrixZeros")
def zeros(b: OpBuilder, shape: Value, *, type: DType) -> Matrix:
    nothing = b.zeros([0, shape.size], INT64), b.zeros([0], type)
    return Matrix.of(b, sparse_tensor(b, *nothing, shape))


@lowering("CSRSparseMatrixToSparseTensor")
def to_sparse(b: OpBuilder, matrix: Any, *, type: DType) -> Sparse:
    return entries(matrix, type)


@lowering("CSRSparseMatrixToDense")
def to_dense(b: OpBuilder, matrix: Any, *, type: DType) -> Value:
    x = entries(matrix, type)
    at = coordinates(b, x.indices)
    return b.scatter("set", b.zeros(b.sizes(x.shape), type), x.values, *at, in_range=True)


@lowering("CSRSparseMatrixComponents")
def components(b: OpBuilder, matrix: Any, index: Value, *, type: DType) -> tuple[Value, ...]:
    x = entries(matrix, type)
    check_range(b, require_rank(index, 0, "index"), x.shape[0] if x.rank == 3 else 1)
    if x.rank == 3:
        x = x.take(b.nonzero(b.equal(x.indices[:, 0], b.convert(index, INT64))))
    splits = row_splits(b, x.indices[:, -2], b.sizes(x.shape)[-2])
    return b.convert(splits, INT32), b.convert(x.indices[:, -1], INT32), x.values


@lowering("SparseMatrixNNZ")
def count_entries(b: OpBuilder, matrix: Any) -> Value:
    x = entries(matrix)
    if x.rank == 2:
        return b.const(x.values.size, INT32)
    ones = b.full(x.values.shape, 1, INT32)
    return reduce_rows(b, "add", ones, x.indices[:, 0], b.sizes(x.shape)[0])


@lowering("Conj", types=variants.VARIANTS)
def conjugated(b: OpBuilder, matrix: Any) -> Matrix:
    x = entries(matrix)
    return Matrix.of(b, x._replace(values=b.conj(x.values)))


@lowering("SparseMatrixTranspose")
def transpose(b: OpBuilder, matrix: Any, *, conjugate: bool, type: DType) -> Matrix:
    result = Matrix.of(b, ordered(b, swapped(b, entries(matrix, type))))
    return conjugated(b, result) if conjugate else result
