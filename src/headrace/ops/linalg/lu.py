"""Gaussian elimination with partial pivoting: LU factors, inverses, solves and determinants."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.errors import InvalidArgumentError
from headrace.ir.builder import Builder
from headrace.ir.core import Value
from headrace.ops import host_shapes
from headrace.ops.builder import OpBuilder
from headrace.ops.host_arrays import widened
from headrace.ops.linalg.matrices import (
    HEAVY,
    SINGULAR,
    at,
    column_numbers,
    diagonal,
    flattened,
    host_adjoint,
    identity,
    repeat,
    require_small,
    require_square,
    require_system,
    row_numbers,
    unflattened,
)
from headrace.ops.linalg.triangular import substitute, substitute_in_place
from headrace.ops.maths.common import adjoint_of
from headrace.ops.registry import host_kernel, lowering


class Factors(NamedTuple):
    lu: Value
    order: Value
    """[batch, rows]: which row of the input each row of the factors stands for."""
    is_odd: Value
    """[batch]: whether that took an odd number of swaps."""


def eliminate_column(b: Builder, a: Value, order: Value, k: Value) -> tuple[Value, Value, Value]:
    """Step `k` on [batch, rows, columns]. Also gives the rows' new order, and the pivot's row."""
    rows, columns, places = row_numbers(b, a), column_numbers(b, a), b.iota(a.shape[1])
    size = b.abs(at(b, a, k, 2))
    # As in TensorFlow, a NaN is the pivot only if it is in place already.
    size = b.select(b.is_nan(size) & b.equal(rows, k), np.inf, size)
    best = b.reduce("argmax", b.select(rows >= k, size, -1), [1])
    swap = b.select(b.equal(places, k), best, b.select(b.equal(places, best), k, places))
    a, order = (b.gather(x, b.iota(a.shape[0])[:, None], swap) for x in (a, order))
    row, column = at(b, a, k, 1), at(b, a, k, 2)
    pivot = at(b, row, k, 2)
    factor = column / b.select(b.equal(pivot, 0), 1, pivot)
    below = b.select(columns > k, a - factor * row, b.select(columns < k, a, factor))
    return b.select(rows > k, below, a), order, best


def _factor(b: Builder, matrix: Value) -> Factors:
    require_square(matrix)
    require_small(matrix)
    start = flattened(b, matrix)
    batch, n, _ = start.shape

    def step(k: Value, a: Value, order: Value, is_odd: Value) -> list[Value]:
        a, order, best = eliminate_column(b, a, order, k)
        return [a, order, is_odd ^ b.not_equal(best[:, 0], k)]

    state = start, b.positions([batch, n], 1), b.zeros([batch], dtypes.BOOL)
    return Factors(*repeat(b, n, step, *state))


def _invertible(b: Builder, matrix: Value) -> Factors:
    factors = _factor(b, matrix)
    pivots = diagonal(b, factors.lu)
    # TensorFlow's search for the least pivot sees a NaN only in the first place.
    is_first_nan = b.is_nan(pivots) & b.equal(b.iota(pivots.shape[1]), 0)
    b.check(b.all(b.not_equal(pivots, 0) & ~is_first_nan), SINGULAR)
    return factors


def _solve(b: Builder, matrix: Value, rhs: Value, adjoint: bool) -> Value:
    lu, order, _ = _invertible(b, adjoint_of(b, matrix) if adjoint else matrix)
    x = b.gather(flattened(b, rhs), b.iota(lu.shape[0])[:, None], order)
    x = substitute(b, lu, substitute(b, lu, x, lower=True, unit_diagonal=True), lower=False)
    return unflattened(b, x, rhs.shape[:-2], rhs.dtype)


def _with_lapack(function: Callable[..., Array], matrix: Array, *rest: Array) -> Array:
    try:
        if not np.isnan(widened(matrix[..., :1, :1])).any():
            return function(*map(widened, (matrix, *rest))).astype(matrix.dtype, copy=False)
    except np.linalg.LinAlgError:
        pass
    raise InvalidArgumentError(SINGULAR)


@lowering("Lu")
def lu(b: OpBuilder, matrix: Value, *, output_idx_type: DType) -> tuple[Value, Value]:
    (factors, order, _), batch = _invertible(b, matrix), matrix.shape[:-2]
    return (
        unflattened(b, factors, batch, matrix.dtype),
        unflattened(b, order, batch, output_idx_type),
    )


def _factor_in_place(a: Array, order: Array, start: int, stop: int) -> None:
    """Eliminate these columns of one matrix, by halves. NumPy does not expose LAPACK's."""
    if stop - start == 1:
        best = start + int(np.argmax(np.abs(a[start:, start])))
        for x in a, order:
            x[[start, best]] = x[[best, start]]
        if a[start, start] == 0 or np.isnan(a[0, 0]):
            raise InvalidArgumentError(SINGULAR)
        a[stop:, start] /= a[start, start]
        return
    middle = (start + stop) // 2
    left, right = slice(start, middle), slice(middle, stop)
    _factor_in_place(a, order, start, middle)
    substitute_in_place(a[left, left], a[left, right], unit_diagonal=True)
    a[middle:, right] -= a[middle:, left] @ a[left, right]
    _factor_in_place(a, order, middle, stop)


@host_kernel("Lu")
def lu_on_host(matrix: Array, *, output_idx_type: DType) -> tuple[Array, Array]:
    require_square(matrix)
    factors, n = widened(matrix).copy(), matrix.shape[-1]
    order = np.broadcast_to(np.arange(n, dtype=output_idx_type), matrix.shape[:-1]).copy()
    for index in np.ndindex(matrix.shape[:-2]) if n else ():
        _factor_in_place(factors[index], order[index], 0, n)
    return factors.astype(matrix.dtype, copy=False), order


@lowering("MatrixInverse", "BatchMatrixInverse")
def inverse(b: OpBuilder, matrix: Value, *, adjoint: bool) -> Value:
    require_square(matrix)
    return _solve(b, matrix, identity(b, matrix.shape, matrix.dtype), adjoint)


@host_kernel("MatrixInverse", "BatchMatrixInverse", shapes=host_shapes.like_first, heavy_from=HEAVY)
def inverse_on_host(matrix: Array, *, adjoint: bool) -> Array:
    require_square(matrix)
    return _with_lapack(np.linalg.inv, host_adjoint(matrix) if adjoint else matrix)


@lowering("MatrixSolve", "BatchMatrixSolve")
def solve(b: OpBuilder, matrix: Value, rhs: Value, *, adjoint: bool) -> Value:
    require_square(matrix)
    require_system(matrix, rhs)
    return rhs if rhs.shape[-1] == 0 else _solve(b, matrix, rhs, adjoint)


@host_kernel("MatrixSolve", "BatchMatrixSolve", heavy_from=HEAVY)
def solve_on_host(matrix: Array, rhs: Array, *, adjoint: bool) -> Array:
    require_square(matrix)
    require_system(matrix, rhs)
    if not rhs.size:
        return rhs
    return _with_lapack(np.linalg.solve, host_adjoint(matrix) if adjoint else matrix, rhs)


def _log_determinant(b: Builder, matrix: Value) -> tuple[Value, Value]:
    """The sign and the logarithm of the magnitude, for a flat batch."""
    factors, _, is_odd = _factor(b, matrix)
    pivots = diagonal(b, factors)
    magnitudes = b.abs(pivots)
    if dtypes.is_complex(pivots.dtype):
        angle = b.sum(b.atan2(b.imag(pivots), b.real(pivots)), [1])
        is_singular = b.reduce("or", b.equal(magnitudes, 0), [1])
        sign = b.select(is_singular, 0, b.complex(b.cos(angle), b.sin(angle)))
    else:
        sign = b.reduce("mul", b.select(pivots > 0, 1, b.select(pivots < 0, -1, pivots)), [1])
    return b.select(is_odd, -sign, sign), b.sum(b.log(magnitudes), [1])


@lowering("LogMatrixDeterminant")
def log_determinant(b: OpBuilder, matrix: Value) -> tuple[Value, ...]:
    parts = _log_determinant(b, matrix)
    return tuple(unflattened(b, x, matrix.shape[:-2], matrix.dtype) for x in parts)


@lowering("MatrixDeterminant", "BatchMatrixDeterminant")
def determinant(b: OpBuilder, matrix: Value) -> Value:
    # Through the logarithm, since the product of the pivots may overflow on its way.
    sign, logarithm = _log_determinant(b, matrix)
    result = sign * b.convert(b.exp(logarithm), sign.dtype)
    return unflattened(b, result, matrix.shape[:-2], matrix.dtype)


@host_kernel("LogMatrixDeterminant")
def log_determinant_on_host(matrix: Array) -> tuple[Array, Array]:
    require_square(matrix)
    sign, logarithm = np.linalg.slogdet(widened(matrix))
    sign = np.where(np.isnan(logarithm), np.nan, sign)
    return sign.astype(matrix.dtype), np.asarray(logarithm).astype(matrix.dtype)


@host_kernel("MatrixDeterminant", "BatchMatrixDeterminant")
def determinant_on_host(matrix: Array) -> Array:
    require_square(matrix)
    return np.asarray(np.linalg.det(widened(matrix))).astype(matrix.dtype)
