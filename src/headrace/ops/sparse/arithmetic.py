"""Arithmetic that has to match or group the entries of sparse tensors."""

from __future__ import annotations

from collections.abc import Sequence

from headrace import dtypes
from headrace.dtypes import INT64
from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value
from headrace.ir.routine import Span, Vector, routine
from headrace.ir.shaping import normalize_axis
from headrace.ops.arrays.segments import reduce_rows
from headrace.ops.builder import OpBuilder
from headrace.ops.host_arrays import require_rank
from headrace.ops.registry import lowering
from headrace.ops.sparse.entries import (
    Sparse,
    compare_indices,
    grouped,
    index_at,
    ordered,
    sparse_tensor,
)
from headrace.ops.sparse.structure import values_at


@routine
def _merge(
    first: Span[int],
    second: Span[int],
    rank: int,
    merged: Vector[int],
    left: Vector[int],
    right: Vector[int],
) -> None:
    """The indices of both, and each one's entry in either, or else the count of its entries.

    Indices that repeat or are out of order merge as if they were in order.
    """
    i, j, first_count, second_count = 0, 0, len(first) // rank, len(second) // rank
    while i < first_count or j < second_count:
        order = 1 if i == first_count else -1
        if i < first_count and j < second_count:
            order = compare_indices(index_at(first, rank, i), index_at(second, rank, j))
        merged.extend(index_at(first, rank, i) if order <= 0 else index_at(second, rank, j))
        left.append(i if order <= 0 else first_count)
        right.append(j if order >= 0 else second_count)
        i, j = i + int(order <= 0), j + int(order >= 0)


def aligned(b: OpBuilder, parts: Sequence[Value]) -> tuple[Value, Value, Value, Value]:
    """The indices of two tensors together, each one's elements there, and which both had."""
    x, y = (sparse_tensor(b, *each).require_inside() for each in (parts[:3], parts[3:]))
    if not 0 < x.rank == y.rank:
        raise InvalidArgumentError(f"cannot combine ranks {x.rank} and {y.rank}")
    b.check(b.all(b.equal(x.shape, y.shape)), "the sparse tensors must have the same shape")
    merged, left, right = b.routine(_merge, x.indices, y.indices, b.const(x.rank, INT64))
    right = b.shaped(right, left.shape)
    xs, ys = (b.gather(b.pad(z.values, [0], [1]), at) for z, at in ((x, left), (y, right)))
    in_both = (left < x.values.size) & (right < y.values.size)
    return b.shaped(merged, [left.size, x.rank]), xs, ys, in_both


@lowering("SparseAdd")
def add(b: OpBuilder, *inputs: Value) -> Sparse:
    *parts, threshold = inputs
    require_rank(0, thresh=threshold)
    indices, xs, ys, in_both = aligned(b, parts)
    total = xs + ys
    size = b.abs(total) if total.dtype.kind != "u" else total
    return Sparse(indices, total, parts[2]).take(b.nonzero(~in_both | (size >= threshold)))


@lowering("SparseAddGrad")
def add_gradient(
    b: OpBuilder, gradient: Value, a_indices: Value, b_indices: Value, sum_indices: Value
) -> list[Value]:
    require_rank(1, backprop_val_grad=gradient)
    require_rank(2, a_indices=a_indices, b_indices=b_indices, sum_indices=sum_indices)
    if gradient.size != sum_indices.shape[0]:
        raise InvalidArgumentError("the gradient does not suit the sum's indices")
    return [values_at(b, indices, sum_indices, gradient) for indices in (a_indices, b_indices)]


@lowering("SparseSparseMaximum", "SparseSparseMinimum")
def extreme(b: OpBuilder, *parts: Value) -> tuple[Value, Value]:
    indices, xs, ys, _ = aligned(b, parts)
    return indices, b.maximum(xs, ys) if "Max" in b.node_op else b.minimum(xs, ys)


@lowering("SparseReduceSumSparse", "SparseReduceMaxSparse")
def reduce_to_sparse(
    b: OpBuilder, indices: Value, values: Value, shape: Value, axes: Value, *, keep_dims: bool
) -> Sparse:
    rank = sparse_tensor(b, indices, values, shape).rank
    reduced = {normalize_axis(axis, rank) for axis in b.integers(axes)}
    if keep_dims:
        is_reduced = b.const([axis in reduced for axis in range(rank)], dtypes.BOOL)
        indices, shape = b.select(is_reduced, 0, indices), b.select(is_reduced, 1, shape)
    else:
        kept = b.const([axis for axis in range(rank) if axis not in reduced], INT64)
        indices, shape = b.take(indices, kept, 1), b.gather(shape, kept)
    _, firsts, groups = grouped(b, indices)
    totals = reduce_rows(b, "add" if "Sum" in b.node_op else "max", values, groups, firsts.size)
    return Sparse(b.gather(indices, firsts, in_range=True), totals, shape)


@lowering("SparseSoftmax")
def softmax(b: OpBuilder, indices: Value, values: Value, shape: Value) -> Value:
    """The result is in row-major order, whatever the input's order."""
    x = sparse_tensor(b, indices, values, shape)
    if x.rank < 2:
        raise InvalidArgumentError(f"the input needs two axes or more, but has {x.rank}")
    x = ordered(b, x)
    _, firsts, groups = grouped(b, x.indices[:, :-1])

    def over_group(kind: str, terms: Value) -> Value:
        return b.gather(reduce_rows(b, kind, terms, groups, firsts.size), groups, in_range=True)

    logits = b.widen(x.values)
    powers = b.exp(logits - over_group("max", logits))
    return b.convert(powers / over_group("add", powers), values.dtype)
