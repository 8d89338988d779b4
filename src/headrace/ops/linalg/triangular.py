"""Solves by substitution, with full and banded triangular matrices."""

from __future__ import annotations

import numpy as np

from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError
from headrace.ir.builder import Builder
from headrace.ir.core import NotCompilable, Value
from headrace.ops.builder import OpBuilder
from headrace.ops.host_arrays import widened
from headrace.ops.linalg.matrices import (
    SINGULAR,
    SMALL,
    at,
    column_numbers,
    flattened,
    host_adjoint,
    put,
    repeat,
    require_square,
    require_system,
    row_numbers,
    unflattened,
)
from headrace.ops.maths.common import adjoint_of
from headrace.ops.registry import host_kernel, lowering

_SOLVES = "MatrixTriangularSolve", "BatchMatrixTriangularSolve"


def substitute(
    b: Builder, matrix: Value, rhs: Value, *, lower: bool, unit_diagonal: bool = False
) -> Value:
    """Solve on [batch, rows, columns], reading only one triangle of `matrix`."""
    order, rows, columns = matrix.shape[1], row_numbers(b, matrix), column_numbers(b, matrix)
    strict = b.select(columns < rows if lower else columns > rows, matrix, 0)

    def step(k: Value, x: Value) -> list[Value]:
        i = k if lower else order - 1 - k
        row = at(b, rhs, i, 1) - b.dot(at(b, strict, i, 1), x, batch=1)
        return [put(b, x, i, 1, row if unit_diagonal else row / at(b, at(b, matrix, i, 1), i, 2))]

    return repeat(b, order, step, b.zeros(rhs.shape, rhs.dtype))[0]


@lowering(*_SOLVES)
def triangular_solve(
    b: OpBuilder, matrix: Value, rhs: Value, *, lower: bool, adjoint: bool
) -> Value:
    require_square(matrix)
    batch = require_system(matrix, rhs, broadcasts=True)
    if matrix.shape[-1] > 4 * SMALL and rhs.shape[-1] > SMALL:
        raise NotCompilable("its matrices are large, so its host kernel is faster")
    a = flattened(b, adjoint_of(b, matrix) if adjoint else matrix, batch)
    x = substitute(b, a, flattened(b, rhs, batch), lower=lower != adjoint)
    return unflattened(b, x, batch, rhs.dtype)


def substitute_in_place(lower: Array, x: Array, *, unit_diagonal: bool = False) -> None:
    """By halves, so that most of the work is in matrix products."""
    if half := lower.shape[-1] // 2:
        first, second = x[..., :half, :], x[..., half:, :]
        substitute_in_place(lower[..., :half, :half], first, unit_diagonal=unit_diagonal)
        second -= lower[..., half:, :half] @ first
        substitute_in_place(lower[..., half:, half:], second, unit_diagonal=unit_diagonal)
    elif x.size and not unit_diagonal:
        x /= lower


@host_kernel(*_SOLVES)
def triangular_solve_on_host(matrix: Array, rhs: Array, *, lower: bool, adjoint: bool) -> Array:
    require_square(matrix)
    batch = tuple(map(int, require_system(matrix, rhs, broadcasts=True)))
    a = widened(host_adjoint(matrix) if adjoint else matrix)
    order = slice(None, None, 1 if lower != adjoint else -1)  # upside down, upper is lower
    x = np.array(np.broadcast_to(widened(rhs)[..., order, :], batch + rhs.shape[-2:]), order="C")
    substitute_in_place(np.ascontiguousarray(a[..., order, order]), x)
    return x[..., order, :].astype(rhs.dtype)


@lowering("BandedTriangularSolve")
def banded_solve(b: OpBuilder, bands: Value, rhs: Value, *, lower: bool, adjoint: bool) -> Value:
    batch = require_system(bands, rhs, rows_axis=-1, broadcasts=True)
    if bands.size == 0 or rhs.size == 0:
        raise InvalidArgumentError("neither the bands nor the right-hand sides may be empty")
    a, y = flattened(b, bands, batch), flattened(b, rhs, batch)
    count, order = a.shape[1:]
    distances, equations = row_numbers(b, a), column_numbers(b, a)
    # Reversing both axes turns upper into lower, where a[d, i] is the element at [i, i - d].
    a = a if lower else b.reverse(a, [1, 2])
    if adjoint:
        sources = b.broadcast_to(order - 1 - equations + distances, a.shape)
        a = b.conj(b.take_along_axis(a, sources, 2))
    flipped = [] if lower != adjoint else [1]
    y, a = b.reverse(y, flipped), b.select(equations >= distances, a, 0)
    b.check(b.all(b.not_equal(a[:, 0], 0)), SINGULAR)

    def step(i: Value, x: Value) -> list[Value]:
        terms = b.reverse(at(b, a, i, 2), [1])
        known = b.sum(terms[:, : count - 1] * at(b, x, i, 1, count - 1), [1], keep_dims=True)
        return [put(b, x, i + (count - 1), 1, (at(b, y, i, 1) - known) / terms[:, count - 1 :])]

    (x,) = repeat(b, order, step, b.zeros((y.shape[0], count - 1 + order, y.shape[2]), y.dtype))
    return unflattened(b, b.reverse(x[:, count - 1 :], flipped), batch, rhs.dtype)
