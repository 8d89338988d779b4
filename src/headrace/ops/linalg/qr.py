"""QR by Householder reflections, with the signs that TensorFlow and LAPACK share."""

from __future__ import annotations

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array
from headrace.ir import sizes
from headrace.ir.builder import Builder
from headrace.ir.core import Value
from headrace.ops.builder import OpBuilder
from headrace.ops.host_arrays import widened
from headrace.ops.linalg.matrices import (
    HEAVY,
    at,
    column_numbers,
    flattened,
    identity,
    put,
    repeat,
    require_matrix,
    require_small,
    row_numbers,
    unflattened,
)
from headrace.ops.registry import host_kernel, lowering


def _reflected(b: Builder, x: Value, vector: Value, scale: Value) -> Value:
    """(I - scale v vᴴ) x."""
    return x - vector * (scale * b.sum(b.conj(vector) * x, [1], keep_dims=True))


def _squared(b: Builder, x: Value) -> Value:
    return b.real(x * b.conj(x))


def householder(b: Builder, start: Value) -> list[Value]:
    """R of [batch, rows, columns], and the reflections' vectors and scales, a column for each."""
    (batch, height, width), dtype = start.shape, start.dtype
    count = sizes.minimum(height, width)
    rows, columns = row_numbers(b, start), column_numbers(b, start)
    tiny = float(np.finfo(dtypes.real_part(dtype)).tiny)

    def reduce_column(k: Value, r: Value, vectors: Value, scales: Value) -> list[Value]:
        column = at(b, r, k, 2)
        head, tail = at(b, column, k, 1), b.select(rows > k, column, 0)
        rest = b.sum(_squared(b, tail), [1], keep_dims=True)
        is_done = rest + b.imag(head) * b.imag(head) <= tiny
        norm = b.sqrt(_squared(b, head) + rest)
        corner = b.select(is_done, b.real(head), b.select(b.real(head) >= 0, -norm, norm))
        corner = b.convert(corner, dtype)
        vector = b.select(b.equal(rows, k), 1, b.select(is_done, 0, tail / (head - corner)))
        scale = b.select(is_done, 0, (corner - head) / corner)
        r = b.select(columns > k, _reflected(b, r, vector, b.conj(scale)), r)
        r = b.select(b.equal(columns, k) & (rows >= k), b.select(rows > k, 0, corner), r)
        return [r, put(b, vectors, k, 2, vector), put(b, scales, k, 2, scale)]

    blank = b.zeros([batch, height, count], dtype), b.zeros([batch, 1, count], dtype)
    return repeat(b, count, reduce_column, start, *blank)


def product_of_reflections(b: Builder, vectors: Value, scales: Value, width: sizes.Size) -> Value:
    """The first `width` columns of Q."""
    count = scales.shape[2]

    def reflect(k: Value, q: Value) -> list[Value]:
        return [_reflected(b, q, *(at(b, x, count - 1 - k, 2) for x in (vectors, scales)))]

    return repeat(b, count, reflect, identity(b, (*vectors.shape[:2], width), vectors.dtype))[0]


@lowering("Qr")
def qr(b: OpBuilder, matrix: Value, *, full_matrices: bool) -> tuple[Value, ...]:
    require_matrix(matrix)
    require_small(matrix)
    r, vectors, scales = householder(b, flattened(b, matrix))
    kept = r.shape[1] if full_matrices else scales.shape[2]
    q = product_of_reflections(b, vectors, scales, kept)
    r = b.slice_axis(r, 1, 0, kept)
    return tuple(unflattened(b, x, matrix.shape[:-2], matrix.dtype) for x in (q, r))


@host_kernel("Qr", heavy_from=HEAVY)
def qr_on_host(matrix: Array, *, full_matrices: bool) -> tuple[Array, ...]:
    require_matrix(matrix)
    factors = np.linalg.qr(widened(matrix), "complete" if full_matrices else "reduced")
    return tuple(x.astype(matrix.dtype, copy=False) for x in factors)
