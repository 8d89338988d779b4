"""Sparse ops whose results' sizes follow from shapes alone, so that they compile."""

from __future__ import annotations

from collections.abc import Sequence

from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value
from headrace.ir.sizes import Size
from headrace.ops.builder import OpBuilder
from headrace.ops.host_arrays import require_rank
from headrace.ops.registry import lowering


def _dense_shape(b: OpBuilder, indices: Value, values: Value, shape: Value) -> list[Size]:
    require_rank(2, indices=indices)
    require_rank(1, values=values, shape=shape)
    if indices.shape != (values.shape[0], shape.shape[0]):
        raise InvalidArgumentError(f"{indices}, {values} and {shape} are not one sparse tensor")
    sizes = b.sizes(shape)
    if any(size < 0 for size in sizes):
        raise InvalidArgumentError(f"the shape {sizes} has a negative size")
    return sizes


def _checked_columns(b: OpBuilder, indices: Value, shape: Sequence[Size]) -> list[Value]:
    inside = (indices >= 0) & (indices < b.from_sizes(shape, indices.dtype))
    b.check(b.all(inside), "an index of the sparse tensor is outside its shape")
    return [indices[:, axis] for axis in range(len(shape))]


@lowering("SparseTensorDenseMatMul")
def sparse_dense_matmul(
    b: OpBuilder,
    indices: Value,
    values: Value,
    shape: Value,
    dense: Value,
    *,
    adjoint_a: bool,
    adjoint_b: bool,
) -> Value:
    sizes = _dense_shape(b, indices, values, shape)
    require_rank(2, b=dense)
    if len(sizes) != 2:
        raise InvalidArgumentError(f"the sparse tensor must be a matrix, but has shape {sizes}")
    rows, columns = _checked_columns(b, indices, sizes)
    if adjoint_a:
        rows, columns, sizes, values = columns, rows, sizes[::-1], b.conj(values)
    if adjoint_b:
        dense = b.conj(b.transpose(dense, (1, 0)))
    if sizes[1] != dense.shape[0]:
        raise InvalidArgumentError(f"cannot multiply shapes {sizes} and {list(dense.shape)}")
    terms = b.widen(values)[:, None] * b.widen(b.gather(dense, columns))
    product = b.scatter("add", b.zeros((sizes[0], dense.shape[1]), terms.dtype), terms, rows)
    return b.convert(product, values.dtype)
