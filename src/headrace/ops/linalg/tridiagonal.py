"""Products and solves with tridiagonal matrices, in time linear in their order."""

from __future__ import annotations

import numpy as np

from headrace import dtypes
from headrace.errors import InvalidArgumentError
from headrace.ir.builder import Builder
from headrace.ir.core import Value
from headrace.ops.builder import OpBuilder
from headrace.ops.linalg.matrices import (
    at,
    flattened,
    not_a_number,
    put,
    repeat,
    require_matrix,
    require_system,
    unflattened,
)
from headrace.ops.registry import lowering


@lowering("TridiagonalMatMul")
def tridiagonal_matmul(b: OpBuilder, above: Value, main: Value, below: Value, rhs: Value) -> Value:
    require_matrix(rhs)
    batch, order = rhs.shape[:-2], rhs.shape[-2]
    for band in above, main, below:
        if band.shape != (*batch, 1, order):
            raise InvalidArgumentError(f"a diagonal {band} does not fit right-hand sides {rhs}")
    if order == 0:
        return rhs
    above, main, below = (b.move_axis(flattened(b, x), 1, 2) for x in (above, main, below))
    x, one, none = flattened(b, rhs), [0, 1, 0], [0, 0, 0]
    from_next = b.pad(above[:, :-1] * x[:, 1:], none, one)
    from_previous = b.pad(below[:, 1:] * x[:, :-1], one, none)
    return unflattened(b, main * x + from_next + from_previous, batch, rhs.dtype)


def _check_attrs(*, partial_pivoting: bool, perturb_singular: bool) -> None:
    if perturb_singular and not partial_pivoting:
        raise InvalidArgumentError("perturb_singular needs partial_pivoting")


@lowering("TridiagonalSolve", validate=_check_attrs)
def tridiagonal_solve(
    b: OpBuilder, diagonals: Value, rhs: Value, *, partial_pivoting: bool, perturb_singular: bool
) -> Value:
    batch = require_system(diagonals, rhs, rows_axis=-1)
    if diagonals.shape[-2] != 3:
        raise InvalidArgumentError(f"there must be 3 diagonals, but they are {diagonals}")
    if (order := rhs.shape[-2]) == 0:
        return rhs
    bands = b.move_axis(flattened(b, diagonals), 1, 2)
    above = b.pad(bands[:, :-1, :1], [0, 0, 0], [0, 1, 0])
    equations = b.concat([bands[:, :, 2:], bands[:, :, 1:2], above, flattened(b, rhs)], 2)
    upper = _eliminated(b, equations, partial_pivoting)
    largest = b.reduce("max", b.abs(upper[:, :, :3]), [1, 2], keep_dims=True)

    def step(k: Value, x: Value) -> list[Value]:
        i = order - 1 - k
        row, later = at(b, upper, i, 1), at(b, x, i + 1, 1, 2)
        rest = row[:, :, 3:] - row[:, :, 1:2] * later[:, :1] - row[:, :, 2:3] * later[:, 1:]
        pivot = _perturbed(b, row[:, :, :1], rest, largest) if perturb_singular else row[:, :, :1]
        return [put(b, x, i, 1, rest / pivot)]

    (x,) = repeat(b, order, step, b.zeros([upper.shape[0], order + 2, rhs.shape[-1]], upper.dtype))
    x = x[:, :order]
    if not perturb_singular:
        is_singular = b.reduce("or", b.equal(upper[:, :, :1], 0), [1], keep_dims=True)
        x = b.select(is_singular, not_a_number(x.dtype), x)
    return unflattened(b, x, batch, rhs.dtype)


def _eliminated(b: Builder, equations: Value, may_swap: bool) -> Value:
    """An equation is three neighbouring coefficients and then its right-hand sides.

    Those of the input start left of the diagonal, and those of the result on it.
    """
    following = b.pad(equations[:, 1:], [0, 0, 0], [0, 1, 0])

    def shifted(row: Value) -> Value:
        return b.concat([b.pad(row[:, :, 1:3], [0, 0, 0], [0, 0, 1]), row[:, :, 3:]], 2)

    def step(i: Value, upper: Value, top: Value) -> list[Value]:
        other = at(b, following, i, 1)
        if may_swap:
            swaps = b.abs(top[:, :, :1]) < b.abs(other[:, :, :1])
            top, other = b.select(swaps, other, top), b.select(swaps, top, other)
        factor = b.select(b.equal(top[:, :, :1], 0), 0, other[:, :, :1] / top[:, :, :1])
        return [put(b, upper, i, 1, top), shifted(other - factor * top)]

    blank = b.zeros(equations.shape, equations.dtype)
    return repeat(b, equations.shape[1], step, blank, shifted(equations[:, :1]))[0]


def _perturbed(b: Builder, pivot: Value, row: Value, largest: Value) -> Value:
    """A pivot by which `row` can be divided with no overflow, for inverse iteration."""
    limits = np.finfo(dtypes.real_part(pivot.dtype))
    least = b.maximum(b.reduce("max", b.abs(row), [2], keep_dims=True), 1) * float(limits.tiny)
    nudge = b.maximum(largest * float(limits.eps), least)
    nudge = b.convert(b.select(b.real(pivot) < 0, -nudge, nudge), pivot.dtype)
    return b.select(b.abs(pivot) < least, pivot + nudge, pivot)
