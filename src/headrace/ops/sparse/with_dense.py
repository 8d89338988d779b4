"""Sparse ops that take or give a dense tensor."""

from __future__ import annotations

from collections.abc import Sequence

from headrace import dtypes
from headrace.errors import InvalidArgumentError, OpInternalError
from headrace.ir.core import Value
from headrace.ir.shaping import normalize_axis
from headrace.ir.sizes import Size, product
from headrace.ops.arrays.segments import reduce_rows
from headrace.ops.builder import OpBuilder
from headrace.ops.host_arrays import require_rank
from headrace.ops.registry import lowering
from headrace.ops.sparse.entries import require_parts

_OUTSIDE = "an index of the sparse tensor is outside its shape"


def _dense_shape(b: OpBuilder, indices: Value, values: Value, shape: Value) -> list[Size]:
    require_parts(indices, values, shape)
    sizes = b.sizes(shape)
    if any(size < 0 for size in sizes):
        raise InvalidArgumentError(f"the shape {sizes} has a negative size")
    return sizes


def _checked_columns(b: OpBuilder, indices: Value, shape: Sequence[Size]) -> list[Value]:
    inside = (indices >= 0) & (indices < b.from_sizes(shape, indices.dtype))
    b.check(b.all(inside), _OUTSIDE)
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
    terms = b.widen(values)[:, None] * b.widen(b.gather(dense, columns, in_range=True))
    return b.convert(reduce_rows(b, "add", terms, rows, sizes[0]), values.dtype)


@lowering("SparseTensorDenseAdd")
def sparse_dense_add(
    b: OpBuilder, indices: Value, values: Value, shape: Value, dense: Value
) -> Value:
    sizes = _dense_shape(b, indices, values, shape)
    if not sizes or tuple(sizes) != dense.shape:
        raise InvalidArgumentError(f"cannot add shapes {sizes} and {list(dense.shape)}")
    return b.scatter("add", dense, values, *_checked_columns(b, indices, sizes), in_range=True)


@lowering("SparseDenseCwiseAdd", "SparseDenseCwiseMul", "SparseDenseCwiseDiv")
def with_dense_entries(
    b: OpBuilder, indices: Value, values: Value, shape: Value, dense: Value
) -> Value:
    sizes = _dense_shape(b, indices, values, shape)
    if not sizes:
        raise InvalidArgumentError("the sparse tensor must have at least one axis")
    others = b.gather(
        b.broadcast_to(dense, sizes), *_checked_columns(b, indices, sizes), in_range=True
    )
    operation = b.node_op.removeprefix("SparseDenseCwise").lower()
    if operation == "div":
        b.check(b.all(b.not_equal(dense, 0)), "the divisor holds a zero")
    return b.elementwise(operation, values, others)


@lowering("SparseReduceSum", "SparseReduceMax")
def reduce_to_dense(
    b: OpBuilder, indices: Value, values: Value, shape: Value, axes: Value, *, keep_dims: bool
) -> Value:
    sizes = _dense_shape(b, indices, values, shape)
    reduced = {normalize_axis(axis, len(sizes)) for axis in b.integers(axes)}
    kept = [axis for axis in range(len(sizes)) if axis not in reduced]
    at, inside = b.zeros(values.shape, dtypes.INT64), b.full(values.shape, True, dtypes.BOOL)
    for axis in kept:
        at = at * sizes[axis] + indices[:, axis]
        inside = inside & (indices[:, axis] >= 0) & (indices[:, axis] < sizes[axis])
    b.check(b.all(inside), _OUTSIDE, error=OpInternalError)
    kind = "add" if "Sum" in b.node_op else "max"  # the zeros between entries do not count
    result = reduce_rows(b, kind, values, at, product(sizes[axis] for axis in kept))
    with_ones = [1 if axis in reduced else size for axis, size in enumerate(sizes)]
    return b.reshape(result, with_ones if keep_dims else [sizes[axis] for axis in kept])


@lowering("SparseFillEmptyRowsGrad", "RaggedFillEmptyRowsGrad")
def fill_empty_rows_gradient(b: OpBuilder, sources: Value, gradient: Value) -> tuple[Value, Value]:
    require_rank(1, reverse_index_map=sources, grad_values=gradient)
    inside = (sources >= 0) & (sources < gradient.size)
    b.check(b.all(inside), "reverse_index_map points outside the gradient")
    of_defaults = b.scatter("set", gradient, b.const(0, gradient.dtype), sources, in_range=True)
    return b.gather(gradient, sources, in_range=True), b.sum(of_defaults)
