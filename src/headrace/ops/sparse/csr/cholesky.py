"""The Cholesky factor of a CSR matrix, and an order of rows that keeps it sparse."""

from __future__ import annotations

import heapq
from typing import Any

import numpy as np

from headrace.dtypes import FLOAT64, INT32, INT64, Array, DType
from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value
from headrace.ir.routine import Span, Vector, routine, sqrt
from headrace.ir.sizes import Size
from headrace.ops.arrays.checks import require_shape
from headrace.ops.builder import OpBuilder
from headrace.ops.context import Context
from headrace.ops.registry import host_kernel, lowering
from headrace.ops.sparse.csr.matrix import Matrix, entries, row_splits, stacked_rows
from headrace.ops.sparse.entries import Sparse, ordered


def _square(b: OpBuilder, x: Sparse) -> list[Size]:
    """The shape, without the number of columns."""
    b.check(b.equal(x.shape[-1], x.shape[-2]), "the matrix must be square")
    return b.sizes(x.shape)[:-1]


def _reach(
    row: int, column: int, parents: Vector[int], marks: Vector[int], out: Vector[int]
) -> None:
    """Appends the new part of a path up the elimination tree, from its top down."""
    first = len(out)
    while marks[column] != row:
        marks[column] = row
        out.append(column)
        if parents[column] < 0:
            parents[column] = row
        column = parents[column]
    for i in range((len(out) - first) // 2):
        out[first + i], out[len(out) - 1 - i] = out[len(out) - 1 - i], out[first + i]


@routine
def _factor(
    splits: Span[int],
    columns: Span[int],
    given: Span[float],
    rows_out: Vector[int],
    columns_out: Vector[int],
    found: Vector[float],
) -> None:
    """Row by row, from the lower triangle. A number is its real and its imaginary part.

    A row's entries are the paths up the elimination tree from those of the matrix (Liu, 1986).
    """
    count = len(splits) - 1
    parents: Vector[int] = Vector(INT64)
    marks: Vector[int] = Vector(INT64)
    pattern: Vector[int] = Vector(INT64)
    starts: Vector[int] = Vector(INT64)
    work: Vector[float] = Vector(FLOAT64)
    parents.resize(count, -1)
    marks.resize(count, -1)
    work.resize(2 * count, 0.0)
    starts.append(0)
    for row in range(count):
        marks[row] = row
        pattern.clear()
        for entry in range(splits[row], splits[row + 1]):
            work[2 * columns[entry]] += given[2 * entry]
            work[2 * columns[entry] + 1] += given[2 * entry + 1]
            _reach(row, columns[entry], parents, marks, pattern)
        diagonal = work[2 * row]
        for from_end in range(len(pattern)):
            column = pattern[len(pattern) - 1 - from_end]
            real, imaginary, last = work[2 * column], work[2 * column + 1], starts[column + 1] - 1
            for entry in range(starts[column], last):
                x, y = work[2 * columns_out[entry]], work[2 * columns_out[entry] + 1]
                real -= x * found[2 * entry] + y * found[2 * entry + 1]
                imaginary -= y * found[2 * entry] - x * found[2 * entry + 1]
            real, imaginary = real / found[2 * last], imaginary / found[2 * last]
            work[2 * column], work[2 * column + 1] = real, imaginary
            diagonal -= real * real + imaginary * imaginary
            columns_out.append(column)
        if diagonal <= 0:
            raise InvalidArgumentError("the matrix is not positive definite")
        work[2 * row], work[2 * row + 1] = sqrt(diagonal), 0.0
        columns_out.append(row)
        for entry in range(starts[row], len(columns_out)):
            for part in range(2 * columns_out[entry], 2 * columns_out[entry] + 2):
                found.append(work[part])
                work[part] = 0.0
        starts.append(len(columns_out))
        rows_out.resize(len(columns_out), row)


@lowering("SparseMatrixSparseCholesky")
def cholesky(b: OpBuilder, matrix: Any, permutation: Value, *, type: DType) -> Matrix:
    """A batch is one matrix with its members along the diagonal."""
    x = entries(matrix, type)
    require_shape(permutation.shape, shape := _square(b, x), "the permutation")
    (rows, count), columns, size = stacked_rows(b, x), stacked_rows(b, x, -1)[0], shape[-1]
    places = b.argsort(permutation)
    is_sound = b.equal(b.take_along_axis(permutation, places, -1), b.iota(size))
    b.check(b.all(is_sound), "the permutation must hold each row once")
    firsts = b.positions(shape, 0, INT64) * size if x.rank == 3 else 0
    places = b.reshape(b.convert(places, INT64) + firsts, [count])
    i, j = b.gather(places, rows), b.gather(places, columns)
    moved = b.stack([b.maximum(i, j), b.minimum(i, j)], 1)
    x_moved = Sparse(moved, b.select(i < j, b.conj(x.values), x.values), x.shape)
    lower = ordered(b, x_moved.take(b.nonzero(rows >= columns)))
    numbers = b.convert(b.stack([b.real(lower.values), b.imag(lower.values)], 1), FLOAT64)
    splits = row_splits(b, lower.indices[:, 0], count)
    rows, columns, numbers = b.routine(_factor, splits, lower.indices[:, 1], numbers)
    numbers = b.shaped(numbers, (rows.size, 2))
    values = b.convert(b.complex(numbers[:, 0], numbers[:, 1]), type)
    first = rows // size * size
    at = [rows // size, rows - first, b.shaped(columns, rows.shape) - first][-x.rank :]
    return Matrix.of(b, ordered(b, Sparse(b.stack(at, 1), values, x.shape)))


def _minimum_degree(context: Context, count: int, edges: list[list[int]]) -> list[int]:
    """Always eliminates the row with the fewest neighbours, which then all become neighbours."""
    neighbours: dict[int, set[int]] = {row: set() for row in range(count)}
    for i, j in edges:
        if i > j:
            neighbours[i].add(j)
            neighbours[j].add(i)
    order, heap = [], sorted((len(others), row) for row, others in neighbours.items())
    while heap:
        degree, row = heapq.heappop(heap)
        if row not in neighbours or degree != len(neighbours[row]):
            continue
        context.host.check_deadline()
        order.append(row)
        for other in (others := neighbours.pop(row)):
            neighbours[other] |= others
            neighbours[other] -= {row, other}
            heapq.heappush(heap, (len(neighbours[other]), other))
    return order


def _order_shape(b: OpBuilder, matrix: Any) -> list[Size] | None:
    return _square(b, entries(matrix)) if isinstance(matrix, Matrix) else None


@host_kernel("SparseMatrixOrderingAMD", shapes=_order_shape, harmless=True)
def ordering(context: Context, matrix: Any) -> Array:
    b, x = OpBuilder(context), entries(matrix)
    shape, indices = [int(size) for size in _square(b, x)], b.array(x.indices)
    members = [indices]
    if x.rank == 3:
        members = np.split(indices[:, 1:], indices[:, 0].searchsorted(np.arange(1, shape[0])))
    orders = [_minimum_degree(context, shape[-1], each.tolist()) for each in members]
    return np.array(orders, INT32)[: shape[0] if x.rank == 3 else 1].reshape(shape)
