"""Cholesky factors. A matrix that is not positive definite gives NaN, and no error."""

from __future__ import annotations

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array
from headrace.ir.core import Value
from headrace.ops import host_shapes
from headrace.ops.builder import OpBuilder
from headrace.ops.host_arrays import widened
from headrace.ops.linalg.matrices import (
    HEAVY,
    at,
    column_numbers,
    each_matrix,
    flattened,
    not_a_number,
    put,
    repeat,
    require_small,
    require_square,
    require_system,
    row_numbers,
    unflattened,
)
from headrace.ops.linalg.triangular import substitute
from headrace.ops.maths.common import adjoint_of
from headrace.ops.registry import host_kernel, lowering


def lower_factor(b: OpBuilder, a: Value) -> list[Value]:
    """Of [batch, n, n], and whether each matrix failed to be positive definite."""
    rows = row_numbers(b, a)

    def step(k: Value, factor: Value, failed: Value) -> list[Value]:
        column = at(b, a, k, 2) - b.sum(factor * b.conj(at(b, factor, k, 1)), [2], keep_dims=True)
        square = b.real(at(b, column, k, 1))
        root = b.convert(b.sqrt(square), a.dtype)
        column = b.select(rows > k, column / root, b.select(rows < k, 0, root))
        return [put(b, factor, k, 2, column), failed | (square <= 0)]

    start = b.zeros(a.shape, a.dtype), b.zeros([a.shape[0], 1, 1], dtypes.BOOL)
    return repeat(b, a.shape[1], step, *start)


@lowering("Cholesky", "BatchCholesky")
def cholesky(b: OpBuilder, matrix: Value) -> Value:
    require_square(matrix)
    require_small(matrix)
    factor, failed = lower_factor(b, flattened(b, matrix))
    is_lower = column_numbers(b, factor) <= row_numbers(b, factor)
    factor = b.select(failed & is_lower, not_a_number(factor.dtype), factor)
    return unflattened(b, factor, matrix.shape[:-2], matrix.dtype)


def _factor_or_nan(matrix: Array) -> Array:
    try:
        return np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        if matrix.ndim > 2:
            return each_matrix(_factor_or_nan, matrix)
        return np.tril(np.full_like(matrix, not_a_number(matrix.dtype)))


@host_kernel("Cholesky", "BatchCholesky", shapes=host_shapes.like_first, heavy_from=HEAVY)
def cholesky_on_host(matrix: Array) -> Array:
    require_square(matrix)
    return _factor_or_nan(widened(matrix)).astype(matrix.dtype, copy=False)


@lowering("CholeskyGrad", "BatchCholeskyGrad")
def cholesky_gradient(b: OpBuilder, factor: Value, gradient: Value) -> Value:
    """L⁻ᵀ S L⁻¹ / 2, where S is the lower triangle of Lᵀ G, mirrored."""
    require_square(factor)
    require_square(gradient)
    batch = require_system(factor, gradient)
    is_lower = column_numbers(b, factor) <= row_numbers(b, factor)
    lower, g = (b.select(is_lower, flattened(b, x), 0) for x in (factor, gradient))
    upper = adjoint_of(b, lower)
    product = b.dot(upper, g, batch=1)
    x = substitute(b, upper, b.select(is_lower, product, adjoint_of(b, product)), lower=False)
    x = substitute(b, upper, adjoint_of(b, x), lower=False)
    return unflattened(b, x * 0.5, batch, factor.dtype)
