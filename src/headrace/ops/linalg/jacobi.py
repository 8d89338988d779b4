"""Eigenvalues and singular values in primitives, by Jacobi rotations of many pairs at once.

Row i of the upper half pairs with row i of the lower half. Between rounds the rows move as the
players of a round-robin tournament do (Brent and Luk, 1985), so a sweep meets every pair once and
ends in the order that it began with. XLA's `Eigh` takes the same path, and so gives the same signs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from headrace import dtypes
from headrace.ir import sizes
from headrace.ir.builder import Builder
from headrace.ir.core import Value
from headrace.ir.real_math import hypot
from headrace.ops.linalg.matrices import (
    column_numbers,
    diagonal,
    identity,
    not_a_number,
    repeat,
    row_numbers,
)
from headrace.ops.linalg.qr import householder, product_of_reflections
from headrace.ops.maths.common import adjoint_of

_MOST_SWEEPS = 40  # convergence is quadratic, and takes about ten


def _epsilon(x: Value) -> float:
    return float(np.finfo(dtypes.real_part(x.dtype)).eps)


def _halves(b: Builder, x: Value) -> tuple[Value, Value]:
    half = x.shape[1] // 2
    return b.slice_axis(x, 1, 0, half), b.slice_axis(x, 1, half, half)


def _rotation(b: Builder, first: Value, between: Value, second: Value) -> Callable[[Value], Value]:
    """What to do to pairs of rows, to clear `between` from [[first, between], [., second]]."""
    size = b.abs(between)
    is_tiny = size <= 0.1 * _epsilon(size) * b.minimum(b.abs(first), b.abs(second))
    if dtypes.is_complex(between.dtype):
        phase = b.select(is_tiny, 1, b.conj(between) / b.convert(size, between.dtype))
    else:
        phase, size = b.const(1, between.dtype), between
    ratio = (second - first) / (2 * size)
    root = hypot(b, ratio, b.full(ratio.shape, 1, ratio.dtype))
    tangent = b.select(is_tiny, 0, 1 / (ratio + b.select(ratio >= 0, root, -root)))
    cosine = 1 / b.sqrt(1 + tangent * tangent)
    c = b.convert(cosine, between.dtype)[..., None]
    s = (b.convert(tangent * cosine, between.dtype) * phase)[..., None]

    def rotate(x: Value) -> Value:
        """And move the rows on to their next partners."""
        top, bottom = _halves(b, x)
        rotated = b.concat([top * c - bottom * b.conj(s), top * s + bottom * c], 1)
        return b.take(rotated, _next_round(b, x.shape[1]), 1, in_range=True)

    return rotate


def _next_round(b: Builder, count: sizes.Size) -> Value:
    """Where each row comes from. Row 0 stays, the upper half moves down and the lower half up."""
    row, half = b.iota(count), count // 2
    upper = b.select(b.equal(row, 1), half, b.maximum(row - 1, 0))
    lower = b.select(b.equal(row, count - 1), b.select(row > 1, half - 1, row), row + 1)
    return b.select(row < half, upper, lower)


def _sweeps(
    b: Builder,
    is_unfinished: Callable[[Value], Value],
    step: Callable[[Value, Value], Sequence[Value]],
    x: Value,
) -> list[Value]:
    """`step` rotates `x`, which has an even number of rows, and the basis that it is in."""
    batch, count, _ = x.shape
    start = [b.const(0, dtypes.INT32), x, identity(b, (batch, count, count), x.dtype)]
    return b.while_loop(
        lambda sweep, x, _: (sweep < _MOST_SWEEPS) & b.reduce("or", is_unfinished(x)),
        lambda sweep, *state: [sweep + 1, *repeat(b, count - 1, lambda _, *y: step(*y), *state)],
        start,
    )[1:]


def _normalized(b: Builder, x: Value) -> tuple[Value, Value]:
    """With magnitudes up to 1, so that squares stay in range, and the factor that undoes it.

    A matrix that is not finite becomes zeros, with a factor of NaN.
    """
    largest = b.reduce("max", b.abs(x), [1, 2], keep_dims=True)
    is_finite, scale = largest < np.inf, b.select(largest > 0, largest, 1)
    scaled = b.select(is_finite, x / b.convert(scale, x.dtype), 0)
    return scaled, b.select(is_finite, scale, np.nan)[:, 0]


def _squares(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    return b.sum(b.real(x * b.conj(x)), axes)


def _rows_in(b: Builder, x: Value, order: Value) -> Value:
    return b.gather(x, b.iota(x.shape[0])[:, None], order, in_range=True)


def _unless_failed(b: Builder, x: Value, scale: Value) -> Value:
    return b.select(b.is_nan(scale)[..., None], not_a_number(x.dtype), x)


def hermitian_eig(b: Builder, matrix: Value) -> tuple[Value, Value]:
    """Ascending values, and vectors as columns, from the lower triangles of [batch, n, n]."""
    batch, n, _ = matrix.shape
    if n == 0:
        return b.zeros([batch, 0], dtypes.real_part(matrix.dtype)), matrix
    rows, columns = row_numbers(b, matrix), column_numbers(b, matrix)
    mirrored = b.select(rows < columns, adjoint_of(b, matrix), matrix)
    a, scale = _normalized(
        b, b.select(b.equal(rows, columns), b.convert(b.real(matrix), matrix.dtype), mirrored)
    )
    half = sizes.ceildiv(n, 2)
    a = b.emit("reshape", [b.pad(a, [0] * 3, [0, n % 2, n % 2])], shape=(batch, 2 * half, 2 * half))
    is_diagonal = b.equal(row_numbers(b, a), column_numbers(b, a))

    def is_unfinished(a: Value) -> Value:
        rest = _squares(b, b.select(is_diagonal, 0, a), [1, 2])
        return rest > _epsilon(a) ** 2 * _squares(b, a, [1, 2])

    def step(a: Value, basis: Value) -> list[Value]:
        first, second = _halves(b, b.real(diagonal(b, a)))
        between = diagonal(b, b.slice(a, [0, 0, half], [batch, half, half]))
        rotate = _rotation(b, first, between, second)
        return [rotate(adjoint_of(b, rotate(a))), rotate(basis)]

    a, basis = _sweeps(b, is_unfinished, step, a)
    values = b.slice_axis(b.real(diagonal(b, a)), 1, 0, n)
    order = b.argsort(values)
    vectors = adjoint_of(b, _rows_in(b, b.slice(basis, [0] * 3, matrix.shape), order))
    return _rows_in(b, values, order) * scale, _unless_failed(b, vectors, scale)


def svd(b: Builder, matrix: Value, *, full: bool) -> list[Value]:
    """Descending values, U and V, of [batch, rows, columns]: columns turn until orthogonal."""
    batch, height, n = matrix.shape
    if height < n:
        values, v, u = svd(b, adjoint_of(b, matrix), full=full)
        return [values, u, v]
    width = height if full else n
    if n == 0:
        sides = [identity(b, (batch, *each), matrix.dtype) for each in ((height, width), (0, 0))]
        return [b.zeros([batch, 0], dtypes.real_part(matrix.dtype)), *sides]
    a, scale = _normalized(b, adjoint_of(b, matrix))
    shape = batch, 2 * sizes.ceildiv(n, 2), height
    a = b.emit("reshape", [b.pad(a, [0] * 3, [0, n % 2, 0])], shape=shape)

    def is_unfinished(a: Value) -> Value:
        overlaps = b.abs(b.dot(a, adjoint_of(b, a), batch=1))
        lengths = b.sqrt(diagonal(b, overlaps))
        limit = 4 * _epsilon(a) * lengths[:, :, None] * lengths[:, None, :] + _epsilon(a) ** 4
        return (overlaps > limit) & (row_numbers(b, overlaps) < column_numbers(b, overlaps))

    def step(a: Value, basis: Value) -> list[Value]:
        top, bottom = _halves(b, a)
        between = b.sum(top * b.conj(bottom), [2])
        rotate = _rotation(b, _squares(b, top, [2]), between, _squares(b, bottom, [2]))
        return [rotate(a), rotate(basis)]

    a, basis = _sweeps(b, is_unfinished, step, a)
    values = b.slice_axis(b.sqrt(_squares(b, a, [2])), 1, 0, n)
    order = b.argsort(-values)
    v = adjoint_of(b, _rows_in(b, b.slice(basis, [0] * 3, [batch, n, n]), order))
    # Reflections normalise the columns, and make up those that a low rank leaves open.
    r, vectors, scales = householder(b, adjoint_of(b, _rows_in(b, a, order)))
    corners = b.real(diagonal(b, b.slice_axis(r, 1, 0, n)))
    is_flipped = b.pad(corners < 0, [0, 0], [0, width - n], False)[:, None]
    q = product_of_reflections(b, vectors, scales, width)
    sides = [_unless_failed(b, x, scale) for x in (b.select(is_flipped, -q, q), v)]
    return [_rows_in(b, values, order) * scale, *sides]
