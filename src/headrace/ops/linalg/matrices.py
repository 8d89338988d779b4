"""Shape checks, and the pieces from which algorithms on [batch, rows, columns] are built."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.errors import InvalidArgumentError
from headrace.ir import sizes
from headrace.ir.builder import Builder
from headrace.ir.core import NotCompilable, Operand, Value
from headrace.ir.shaping import broadcast_shapes
from headrace.ir.sizes import Shape, Size

SMALL = 64
"""The largest order that is compiled. Above it, LAPACK's blocked algorithms win."""

SINGULAR = "the matrix is not invertible"
HEAVY = 1 << 14
"""Elements. LAPACK takes long enough over more of them to be worth another thread."""


def require_matrix(x: Value | Array) -> None:
    if len(x.shape) < 2:
        raise InvalidArgumentError(f"expected matrices, but got shape {list(x.shape)}")


def require_square(x: Value | Array) -> None:
    require_matrix(x)
    if x.shape[-1] != x.shape[-2]:
        raise InvalidArgumentError(f"the matrices must be square, but have shape {list(x.shape)}")


def require_system(
    matrix: Value | Array, rhs: Value | Array, rows_axis: int = -2, *, broadcasts: bool = False
) -> Shape:
    """The batch shape, if `rhs` has a row for each equation."""
    require_matrix(matrix)
    require_matrix(rhs)
    batches = matrix.shape[:-2], rhs.shape[:-2]
    if matrix.shape[rows_axis] != rhs.shape[-2] or not (broadcasts or batches[0] == batches[1]):
        shapes = f"{list(rhs.shape)} do not fit matrices of {list(matrix.shape)}"
        raise InvalidArgumentError(f"right-hand sides of shape {shapes}")
    return broadcast_shapes(*batches)


def require_small(x: Value) -> None:
    if x.shape[-1] > SMALL or x.shape[-2] > SMALL:
        raise NotCompilable("its matrices are large, so its host kernel is faster")


def flattened(b: Builder, x: Value, batch: Shape | None = None) -> Value:
    """[batch, rows, columns], in a type that is precise enough to compute with."""
    batch = x.shape[:-2] if batch is None else batch
    x = b.broadcast_to(b.widen(x), (*batch, *x.shape[-2:]))
    return b.reshape(x, [sizes.product(batch), *x.shape[-2:]])


def unflattened(b: Builder, x: Value, batch: Shape, dtype: DType) -> Value:
    return b.convert(b.reshape(x, [*batch, *x.shape[1:]]), dtype)


def row_numbers(b: Builder, x: Value) -> Value:
    return b.iota(x.shape[-2])[:, None]


def column_numbers(b: Builder, x: Value) -> Value:
    return b.iota(x.shape[-1])


def identity(b: Builder, shape: Shape, dtype: DType) -> Value:
    return b.convert(b.equal(b.positions(shape, -2), b.positions(shape, -1)), dtype)


def diagonal(b: Builder, x: Value) -> Value:
    """[batch, order] of square matrices."""
    batch, order, _ = x.shape
    return b.take(b.reshape(x, [batch, order * order]), b.iota(order) * (order + 1), 1)


def at(b: Builder, x: Value, index: Value, axis: int, count: Size = 1) -> Value:
    """`count` rows (axis 1) or columns (axis 2)."""
    shape = [count if i == axis else size for i, size in enumerate(x.shape)]
    return b.dynamic_slice(x, _corner(index, axis), shape)


def put(b: Builder, x: Value, index: Value, axis: int, line: Value) -> Value:
    return b.dynamic_update_slice(x, line, _corner(index, axis))


def _corner(index: Value, axis: int) -> list[Operand]:
    return [index if i == axis else 0 for i in range(3)]


def repeat(
    b: Builder, count: Size, step: Callable[..., Sequence[Value]], *state: Value
) -> list[Value]:
    """`state = step(k, *state)` for k from 0 up to `count`."""
    if count == 0:
        return list(state)
    first = b.const(0, dtypes.INT32)
    return b.while_loop(
        lambda k, *_: k < count, lambda k, *x: [k + 1, *step(k, *x)], [first, *state]
    )[1:]


def not_a_number(dtype: DType) -> complex:
    return complex(np.nan, np.nan) if dtypes.is_complex(dtype) else np.nan


def host_adjoint(x: Array) -> Array:
    return x.swapaxes(-1, -2).conj()


def each_matrix(function: Callable[[Array], Array], x: Array) -> Array:
    """Apply a function that keeps the shape of a matrix."""
    result = np.empty_like(x)
    for index in np.ndindex(x.shape[:-2]) if x.size else ():
        result[index] = function(x[index])
    return result
