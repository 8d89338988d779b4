"""Eigenvalues, singular values and least squares.

Small matrices take TensorFlow's own steps. For the others, the sign or phase of each vector is
LAPACK's choice, which need not be TensorFlow's.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.errors import InvalidArgumentError
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ops.arrays.checks import require_min_rank
from headrace.ops.builder import OpBuilder
from headrace.ops.host_arrays import widened
from headrace.ops.linalg.iterations import hermitian_eig, jacobi_svd, schur_order
from headrace.ops.linalg.matrices import (
    HEAVY,
    host_adjoint,
    require_matrix,
    require_square,
    require_system,
)
from headrace.ops.registry import host_kernel

_SMALL = 16  # TensorFlow's SVD changes its method here, and steps taken in Python grow slow


def _is_small(matrix: Array) -> bool:
    return matrix.size > 0 and max(matrix.shape[-2:]) < _SMALL


def _by_steps(method: Callable[[Array, float], tuple[Array, ...]], x: Array) -> list[Array]:
    parts = method(x.reshape(-1, *x.shape[-2:]), float(np.finfo(x.dtype).eps))
    return [part.reshape(x.shape[:-2] + part.shape[1:]) for part in parts]


def _require_finite(matrix: Array) -> None:
    if not np.isfinite(matrix).all():
        raise InvalidArgumentError("a matrix with a NaN or an infinity has no eigenvalues")


def _unasked(dtype: DType) -> Array:
    """TensorFlow gives a scalar of no meaning."""
    return np.zeros((), dtype)


def _eigen_shapes(b: OpBuilder, matrix: Value, *, compute_v: bool) -> Any:
    return matrix.shape[:-1], matrix.shape if compute_v else ()


@host_kernel("SelfAdjointEigV2", "BatchSelfAdjointEigV2", shapes=_eigen_shapes, heavy_from=HEAVY)
def self_adjoint_eig(matrix: Array, *, compute_v: bool) -> tuple[Array, Array]:
    require_square(matrix)
    x, dtype = np.tril(widened(matrix)), matrix.dtype
    _require_finite(x)
    if not compute_v:
        return np.linalg.eigvalsh(x).astype(dtype), _unasked(dtype)
    values, vectors = _by_steps(hermitian_eig, x) if _is_small(x) else np.linalg.eigh(x)
    return values.astype(dtype), vectors.astype(dtype)


@host_kernel("SelfAdjointEig", "BatchSelfAdjointEig", heavy_from=HEAVY)
def packed_self_adjoint_eig(matrix: Array) -> Array:
    """The values in the first row, each with its vector below it."""
    values, vectors = self_adjoint_eig(matrix, compute_v=True)
    return np.concatenate([values[..., None, :], vectors], -2)


@host_kernel("Eig", shapes=_eigen_shapes, heavy_from=HEAVY)
def eig(matrix: Array, *, compute_v: bool, Tout: DType) -> tuple[Array, Array]:
    require_square(matrix)
    _require_finite(matrix)
    is_arranged = _is_small(matrix) and matrix.dtype.kind == "f"
    if not (compute_v or is_arranged):
        return np.linalg.eigvals(matrix).astype(Tout), _unasked(Tout)
    values, vectors = (part.astype(Tout) for part in np.linalg.eig(matrix))
    for index in np.ndindex(matrix.shape[:-2]) if is_arranged else ():
        _arrange(matrix[index], values[index], vectors[index])
    return values, vectors if compute_v else _unasked(Tout)


def _arrange(matrix: Array, values: Array, vectors: Array) -> None:
    """Gives LAPACK's eigenpairs of a real matrix TensorFlow's order and phases, in place."""
    if (schur := schur_order(matrix, float(np.finfo(matrix.dtype).eps))) is None:
        return
    wanted, basis = schur
    left = list(range(len(values)))
    order = [left.pop(int(np.abs(values[left] - value).argmin())) for value in wanted]
    values[:], vectors[:] = values[order], vectors[:, order]
    # In the Schur basis a real vector ends in a positive number, and a pair's in i and -i.
    ends = (basis[:, np.arange(len(values)) + (wanted.imag > 0)] * vectors).sum(0)
    phases = np.where(wanted.imag, 1j * np.sign(wanted.imag), 1)
    vectors *= np.where(ends, phases * np.abs(ends) / ends, 1)


def _finite_part(matrix: Array) -> tuple[Array, Array]:
    """Zeros in place of the matrices that LAPACK would refuse, and which of them are left."""
    x = widened(matrix)
    is_finite = np.isfinite(x).all((-1, -2), keepdims=True)
    return np.where(is_finite, x, 0), np.asarray(is_finite)


def _empty_svd(x: Array, full_matrices: bool) -> tuple[Array, Array, Array]:
    """NumPy would walk the axes that are not empty, however long they are."""
    *batch, rows, columns = x.shape
    rank = min(rows, columns)
    u, v = (np.zeros((*batch, n, n if full_matrices else rank), x.dtype) for n in (rows, columns))
    for side in u, v:
        np.einsum("...ii->...i", side[..., : side.shape[-1], :])[...] = 1
    return u, np.zeros((*batch, rank)), v.swapaxes(-1, -2)


def _svd_shapes(b: OpBuilder, matrix: Value, *, compute_uv: bool, full_matrices: bool) -> Any:
    *batch, rows, columns = require_min_rank(matrix, 2, "the input").shape
    least = sizes.minimum(rows, columns)
    sides = ((*batch, n, n if full_matrices else least) for n in (rows, columns))
    return (*batch, least), *(sides if compute_uv else [(), ()])


@host_kernel("Svd", "BatchSvd", shapes=_svd_shapes, heavy_from=HEAVY)
def svd(matrix: Array, *, compute_uv: bool, full_matrices: bool) -> tuple[Array, ...]:
    require_matrix(matrix)
    (x, is_finite), dtype = _finite_part(matrix), matrix.dtype
    if compute_uv:
        if _is_small(x) and x.dtype.kind == "f":
            values, *sides = _by_steps(jacobi_svd, x)
            sides = sides if full_matrices else [side[..., : values.shape[-1]] for side in sides]
        else:
            u, values, v = (np.linalg.svd if x.size else _empty_svd)(x, full_matrices)
            sides = [u, host_adjoint(v)]
        vectors = [np.where(is_finite, side, np.nan).astype(dtype) for side in sides]
    else:
        values = np.linalg.svd(x, compute_uv=False) if x.size else _empty_svd(x, False)[1]
        vectors = [_unasked(dtype) for _ in "uv"]
    return np.where(is_finite[..., 0], values, np.nan).astype(dtype), *vectors


def _solution_shape(b: OpBuilder, matrix: Value, rhs: Value, _: Value) -> Any:
    return *matrix.shape[:-2], *matrix.shape[-1:], *rhs.shape[-1:]


@host_kernel("MatrixSolveLs", "BatchMatrixSolveLs", shapes=_solution_shape, heavy_from=HEAVY)
def least_squares(matrix: Array, rhs: Array, regularizer: Array, *, fast: bool) -> Array:
    """The solution of least norm. As in TensorFlow, only the fast way uses the regularizer."""
    require_system(matrix, rhs)
    if regularizer.ndim or not regularizer >= 0:
        raise InvalidArgumentError("the regularizer must be a scalar, and not negative")
    a, y = widened(matrix), widened(rhs)
    rows, columns = a.shape[-2:]
    if not (a.size and y.size):
        return np.zeros((*a.shape[:-2], columns, y.shape[-1]), rhs.dtype)
    if not fast:
        cutoff = np.finfo(dtypes.real_part(a.dtype)).eps * min(rows, columns)
        x = np.linalg.pinv(_finite_part(a)[0], cutoff) @ y
    elif rows >= columns:
        x = _solve_definite(host_adjoint(a) @ a, host_adjoint(a) @ y, float(regularizer))
    else:
        x = host_adjoint(a) @ _solve_definite(a @ host_adjoint(a), y, float(regularizer))
    result: Array = x.astype(rhs.dtype)
    return result


def _solve_definite(gram: Array, rhs: Array, regularizer: float) -> Array:
    gram, is_finite = _finite_part(gram)
    gram += np.eye(gram.shape[-1]) * np.where(is_finite, regularizer, 1)
    try:
        np.linalg.cholesky(gram)
        return np.where(is_finite, np.linalg.solve(gram, rhs), np.nan)
    except np.linalg.LinAlgError:
        raise InvalidArgumentError(
            "the matrix is rank deficient or ill-conditioned; use fast=False or a regularizer"
        ) from None
