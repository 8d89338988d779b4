"""Fourier transforms and factorisations: StableHLO's, XLA's custom calls, and JAX's of LAPACK.

LAPACK's routines also give a status for each matrix, which JAX turns into NaN.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.errors import UnimplementedError
from headrace.formats.stablehlo.model import TensorType
from headrace.ir import sizes
from headrace.ir.core import NeedsLibrary, Value
from headrace.ops.builder import OpBuilder
from headrace.ops.linalg import jacobi
from headrace.ops.linalg.cholesky import lower_factor
from headrace.ops.linalg.lu import eliminate_column
from headrace.ops.linalg.matrices import (
    column_numbers,
    flattened,
    not_a_number,
    repeat,
    require_matrix,
    require_square,
    require_system,
    row_numbers,
    unflattened,
)
from headrace.ops.linalg.qr import householder, product_of_reflections
from headrace.ops.linalg.triangular import substitute
from headrace.ops.linalg.tridiagonal import tridiagonal_solve
from headrace.ops.maths.common import adjoint_of, is_finite
from headrace.ops.xla.rules import Ints, common_shape, custom_call, require, rule

_TRANSFORMS = {"FFT": "forward", "IFFT": "backward", "RFFT": "from_real", "IRFFT": "to_real"}
_TRANSPOSES = {ord("N"): "NO_TRANSPOSE", ord("T"): "TRANSPOSE", ord("C"): "ADJOINT"}


def _lapack(real: str, complex: str = "") -> list[str]:
    names = [*(kind + real for kind in "sd"), *(kind + (complex or real) for kind in "cz")]
    return [f"lapack_{name}_ffi" for name in names]


def _matrices(b: OpBuilder, x: Value) -> Value:
    require_matrix(x)
    require(dtypes.is_float(dtypes.real_part(x.dtype)), f"it cannot work on {x}")
    return flattened(b, x)


def _like(b: OpBuilder, x: Value, matrix: Value) -> Value:
    """With the batch and the precision of `matrix`."""
    part = dtypes.real_part(matrix.dtype)
    dtype = part if dtypes.is_float(x.dtype) else x.dtype
    return unflattened(b, x, matrix.shape[:-2], dtype)


def _status(b: OpBuilder, has_failed: Value, matrix: Value) -> Value:
    return b.reshape(b.convert(has_failed, dtypes.INT32), matrix.shape[:-2])


def _is_not_finite(b: OpBuilder, flat: Value) -> Value:
    return ~b.reduce("and", is_finite(b, flat), range(1, flat.rank))


@rule("fft")
def fft(b: OpBuilder, x: Value, *, fft_type: str, fft_length: Ints, result: TensorType) -> Value:
    is_real = x.dtype in (dtypes.FLOAT32, dtypes.FLOAT64)
    fits = fft_type in _TRANSFORMS and (is_real if fft_type == "RFFT" else x.dtype.kind == "c")
    require(fits and 0 < len(fft_length) <= x.rank, f"there is no such transform of {x}")
    *others, last = fft_length
    batch, half = x.shape[: -len(fft_length)], last and last // 2 + 1
    given = (*batch, *others, half if fft_type == "IRFFT" else last)
    require(min(fft_length) >= 0 and x.shape == given, f"{x} does not have lengths {fft_length}")
    if not all(fft_length):
        return b.zeros((*batch, *others, half if fft_type == "RFFT" else last), result.dtype)
    x, length = b.emit("reshape", [x], shape=given), last if fft_type == "IRFFT" else 0
    return b.fourier(_TRANSFORMS[fft_type], x, range(len(batch), x.rank), length)


def _cholesky(b: OpBuilder, matrix: Value, lower: bool) -> tuple[Value, Value]:
    require_square(matrix)
    a = _matrices(b, matrix)
    factor, failed = lower_factor(b, a if lower else adjoint_of(b, a))
    failed = failed[:, 0, 0] | b.reduce("or", b.is_nan(factor), [1, 2])
    factor = b.select(failed[:, None, None], not_a_number(a.dtype), factor)
    return _like(b, factor if lower else adjoint_of(b, factor), matrix), failed


@rule("cholesky")
def cholesky(b: OpBuilder, matrix: Value, *, lower: bool) -> Value:
    return _cholesky(b, matrix, lower)[0]


@custom_call(*_lapack("potrf"))
def potrf(b: OpBuilder, matrix: Value, *, uplo: int) -> list[Value]:
    factor, failed = _cholesky(b, matrix, uplo == ord("L"))
    return [factor, _status(b, failed, matrix)]


@rule("triangular_solve")
def triangular_solve(
    b: OpBuilder,
    matrix: Value,
    rhs: Value,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: str,
    unit_diagonal: bool,
) -> Value:
    require_square(matrix)
    require_matrix(rhs)
    require(matrix.dtype == rhs.dtype, f"{matrix} and {rhs} differ in type")
    y = rhs if left_side else b.move_axis(rhs, -1, -2)  # x A = y is Aᵀ xᵀ = yᵀ
    require_system(matrix, y)
    a = _matrices(b, b.conj(matrix) if transpose_a == "ADJOINT" else matrix)
    if (transpose_a != "NO_TRANSPOSE") == left_side:
        a, lower = b.move_axis(a, 1, 2), not lower
    x = substitute(b, a, flattened(b, y), lower=lower, unit_diagonal=unit_diagonal)
    return _like(b, x if left_side else b.move_axis(x, 1, 2), matrix)


@custom_call(*_lapack("trsm"))
def trsm(
    b: OpBuilder,
    matrix: Value,
    rhs: Value,
    scale: Value | None = None,
    *,
    side: int,
    uplo: int,
    trans_x: int,
    diag: int,
) -> Value:
    require(trans_x in _TRANSPOSES, f"there is no transposition {trans_x}")
    return triangular_solve(
        b,
        matrix,
        rhs if scale is None else rhs * scale,
        left_side=side == ord("L"),
        lower=uplo == ord("L"),
        transpose_a=_TRANSPOSES[trans_x],
        unit_diagonal=diag == ord("U"),
    )


@custom_call("LuDecomposition")
def lu(b: OpBuilder, matrix: Value) -> list[Value]:
    """The factors, the row that each step swaps in, and the order of the rows."""
    start = _matrices(b, matrix)
    batch, height, width = start.shape
    count = sizes.minimum(height, width)

    def step(k: Value, a: Value, pivots: Value, order: Value) -> list[Value]:
        a, order, best = eliminate_column(b, a, order, k)
        return [a, b.dynamic_update_slice(pivots, best, [0, k]), order]

    blank = b.zeros([batch, count], dtypes.INT32), b.positions([batch, height], 1)
    return [_like(b, x, matrix) for x in repeat(b, count, step, start, *blank)]


@custom_call(*_lapack("getrf"))
def getrf(b: OpBuilder, matrix: Value) -> list[Value]:
    factors, pivots, _ = lu(b, matrix)
    is_zero = b.equal(factors, 0) & b.equal(row_numbers(b, factors), column_numbers(b, factors))
    return [factors, pivots + 1, _status(b, b.reduce("or", is_zero, [-2, -1]), matrix)]


@custom_call("Qr", *_lapack("geqrf"))
def geqrf(b: OpBuilder, matrix: Value) -> list[Value]:
    """R, with the reflections' vectors below its diagonal, and their scales."""
    r, vectors, scales = householder(b, _matrices(b, matrix))
    vectors = b.pad(vectors, [0, 0, 0], [0, 0, r.shape[2] - vectors.shape[2]])
    packed = b.select(row_numbers(b, r) > column_numbers(b, r), vectors, r)
    return [_like(b, packed, matrix), _like(b, scales[:, 0], matrix)]


@custom_call("ProductOfElementaryHouseholderReflectors", *_lapack("orgqr", "ungqr"))
def orgqr(b: OpBuilder, packed: Value, scales: Value) -> Value:
    a = _matrices(b, packed)
    fits = scales.rank and scales.shape[:-1] == packed.shape[:-2] and scales.dtype == packed.dtype
    require(fits and scales.shape[-1] <= a.shape[2] <= a.shape[1], f"{scales} do not fit {packed}")
    rows, columns = row_numbers(b, a), column_numbers(b, a)
    vectors = b.select(rows > columns, a, b.convert(b.equal(rows, columns), a.dtype))
    q = product_of_reflections(b, vectors, flattened(b, scales[..., None, :]), a.shape[2])
    return _like(b, q, packed)


def hermitian_eig(b: OpBuilder, matrix: Value, lower: bool) -> list[Value]:
    """The vectors, as columns, and the ascending values."""
    require_square(matrix)
    a = _matrices(b, matrix)
    values, vectors = jacobi.hermitian_eig(b, a if lower else adjoint_of(b, a))
    return [_like(b, vectors, matrix), _like(b, values, matrix)]


@custom_call("Eigh")
def eigh(b: OpBuilder, matrix: Value, *, backend_config: str) -> list[Value]:
    return hermitian_eig(b, matrix, lower=backend_config.startswith("1"))


@custom_call(*_lapack("syevd", "heevd"))
def syevd(b: OpBuilder, matrix: Value, *, uplo: int) -> list[Value]:
    vectors, values = hermitian_eig(b, matrix, uplo == ord("L"))
    return [vectors, values, _status(b, b.reduce("or", b.is_nan(values), [-1]), matrix)]


def svd(b: OpBuilder, matrix: Value, *, full: bool) -> list[Value]:
    """The descending values, U and V."""
    return [_like(b, x, matrix) for x in jacobi.svd(b, _matrices(b, matrix), full=full)]


@custom_call(*_lapack("gesdd"), *_lapack("gesvd"))
def gesdd(b: OpBuilder, matrix: Value, *, mode: int, results: Sequence[Any]) -> list[Value]:
    """Without vectors, the results still have room for them, in either form."""
    require_matrix(matrix)
    sides = [x.shape or () for x in results[2:4] if isinstance(x, TensorType)]
    is_square = all(shape[-2:-1] == shape[-1:] for shape in sides)
    values, u, v = svd(b, matrix, full=mode == ord("A") or (mode == ord("N") and is_square))
    if mode == ord("N"):
        u, v = (b.zeros(x.shape, x.dtype) for x in (u, v))
    failed = _is_not_finite(b, flattened(b, matrix))
    return [matrix, values, u, adjoint_of(b, v), _status(b, failed, matrix)]


@custom_call(*_lapack("gtsv"))
def gtsv(b: OpBuilder, below: Value, main: Value, above: Value, rhs: Value) -> list[Value]:
    _matrices(b, rhs)
    require(common_shape([below, main, above]) == rhs.shape[:-1], f"{main} does not fit {rhs}")
    bands = b.stack([above, main, below], -2)
    x = tridiagonal_solve(b, bands, rhs, partial_pivoting=True, perturb_singular=False)
    return [below, main, above, x, b.zeros(rhs.shape[:-2], dtypes.INT32)]


@custom_call(*_lapack("geev"))
def geev(b: OpBuilder, matrix: Value, *, compute_left: int) -> list[Value]:
    """The values (in two parts, of a real matrix), and the left and the right vectors."""
    require_square(matrix)
    if compute_left == ord("V"):
        raise UnimplementedError("headrace does not support left eigenvectors")
    if not b.eager:
        raise NeedsLibrary("eigenvalues of a general matrix need LAPACK")
    flat = _matrices(b, matrix)
    failed = _is_not_finite(b, flat)
    found = np.linalg.eig(b.array(b.select(failed[:, None, None], 0, flat)))
    dtype = np.result_type(flat.dtype, np.complex64)
    values, right = (_like(b, b.const(x, dtype), matrix) for x in found)
    parts = [values] if dtypes.is_complex(matrix.dtype) else [b.real(values), b.imag(values)]
    return [*parts, b.zeros(right.shape, dtype), right, _status(b, failed, matrix)]
