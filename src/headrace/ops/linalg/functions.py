"""Square roots, logarithms and exponentials of matrices, on the host and in double precision."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array
from headrace.ops import host_shapes
from headrace.ops.linalg.matrices import each_matrix, host_adjoint, not_a_number, require_square
from headrace.ops.registry import host_kernel

_MOST_ROOTS = 64
_NEAR_IDENTITY = 0.25
_QUADRATURE_POINTS = 8
_TAYLOR_TERMS = 18


def _schur(matrix: Array) -> tuple[Array, Array]:
    """A triangular T and a unitary Q with Q T Qᴴ = matrix. NumPy does not expose LAPACK's.

    Orthogonalised eigenvectors make such a Q, up to the first that depends on the ones before.
    From there it starts again on what is left.
    """
    t, n = matrix.astype(np.complex128), len(matrix)
    q, done = np.eye(n, dtype=np.complex128), 0
    tolerance = 16 * np.finfo(np.float64).eps * np.linalg.norm(t)
    while done < n - 1:
        basis = np.linalg.qr(np.linalg.eig(t[done:, done:]).eigenvectors).Q
        t[done:] = host_adjoint(basis) @ t[done:]
        t[:, done:] = t[:, done:] @ basis
        q[:, done:] = q[:, done:] @ basis
        is_left = np.linalg.norm(np.tril(t, -1), axis=0) > tolerance
        done = next((k for k in range(done + 1, n) if is_left[k]), n)
    return np.triu(t), q


def _triangular_root(t: Array) -> Array:
    """Björck and Hammarling's recurrence, a diagonal at a time."""
    roots = np.sqrt(np.diag(t))
    u = np.diag(roots)
    for distance in range(1, len(t)):
        i = np.arange(len(t) - distance)
        j = i + distance
        rest = t[i, j] - np.einsum("ik,ki->i", u[i], u[:, j])
        u[i, j] = np.where(rest == 0, 0, rest / (roots[i] + roots[j]))
    return u


def _triangular_logarithm(t: Array) -> Array:
    """Roots bring it near I, where log(I + X), the integral of X (I + s X)⁻¹, needs few points."""
    identity = np.eye(len(t))
    for roots in range(_MOST_ROOTS):
        x = t - identity
        if np.linalg.norm(x, 1) < _NEAR_IDENTITY:
            points, weights = np.polynomial.legendre.leggauss(_QUADRATURE_POINTS)
            terms = np.linalg.solve(identity + (points[:, None, None] + 1) / 2 * x, x[None])
            return np.tensordot(weights * 2.0 ** (roots - 1), terms, 1)
        t = _triangular_root(t)
    return np.full_like(t, not_a_number(t.dtype))


def _through_schur(function: Callable[[Array], Array], matrices: Array) -> Array:
    def apply(matrix: Array) -> Array:
        if not np.isfinite(matrix).all():
            return np.full_like(matrix, not_a_number(matrix.dtype))
        t, q = _schur(matrix)
        result: Array = q @ function(t) @ host_adjoint(q)
        if dtypes.is_complex(matrix.dtype):
            return result
        # An eigenvalue that rounding took just below zero does not make the result complex.
        is_real = np.abs(result.imag).max() <= 1e-6 * np.abs(result).max()
        return result.real if is_real else np.full_like(matrix, np.nan)

    require_square(matrices)
    return each_matrix(apply, matrices)


@host_kernel("MatrixSquareRoot", shapes=host_shapes.like_first)
def square_root(matrices: Array) -> Array:
    return _through_schur(_triangular_root, matrices)


@host_kernel("MatrixLogarithm", shapes=host_shapes.like_first)
def logarithm(matrices: Array) -> Array:
    return _through_schur(_triangular_logarithm, matrices)


def _exponential(matrix: Array) -> Array:
    """Taylor's series for a fraction of the matrix, squared back up."""
    x = matrix.astype(np.result_type(matrix.dtype, np.float64))
    squarings = max(int(np.frexp(np.linalg.norm(x, 1))[1]), 0)
    result = identity = np.eye(len(x))
    for k in range(_TAYLOR_TERMS, 0, -1):
        result = identity + x @ result * (0.5**squarings / k)
    for _ in range(squarings):
        result = result @ result
    return result


@host_kernel("MatrixExponential", shapes=host_shapes.like_first)
def exponential(matrices: Array) -> Array:
    require_square(matrices)
    return each_matrix(_exponential, matrices)
