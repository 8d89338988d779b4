"""Arithmetic that has to match or group the entries of sparse tensors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError
from headrace.ir.shaping import normalize_axis
from headrace.ops.host_arrays import elements, require_rank
from headrace.ops.registry import host_kernel
from headrace.ops.sparse.coordinates import Sparse, checked, distinct, union
from headrace.ops.sparse.structure import gradient_at


def _aligned(parts: Sequence[Array]) -> tuple[Sparse, Sparse, Array]:
    """Two tensors with zeros added so that they have the same entries, and which both had."""
    a, b = checked(*parts[:3]).require_inside(), checked(*parts[3:]).require_inside()
    if a.shape.tolist() != b.shape.tolist() or not a.shape.size:
        shapes = f"{a.shape.tolist()} and {b.shape.tolist()}"
        raise InvalidArgumentError(f"cannot combine sparse tensors of shapes {shapes}")
    indices, places = _merge(a.indices, b.indices)
    values = np.zeros((2, len(indices)), a.values.dtype)
    values[0, places[0]], values[1, places[1]] = a.values, b.values
    in_both = np.bincount(np.concatenate(places), minlength=len(indices)) == 2
    return Sparse(indices, values[0], a.shape), Sparse(indices, values[1], a.shape), in_both


def _merge(first: Array, second: Array) -> tuple[Array, list[Array]]:
    """Like `union`. Indices that repeat or are out of order merge as if they were in order."""
    indices, places = union(first, second)
    if all((np.diff(at) > 0).all() for at in places):
        return indices, places
    merged: list[int] = []
    left, right = ([*at.tolist(), len(indices)] for at in places)
    taken: tuple[list[int], list[int]] = [], []
    while (least := min(heads := (left[len(taken[0])], right[len(taken[1])]))) < len(indices):
        for head, positions in zip(heads, taken):
            if head == least:
                positions.append(len(merged))
        merged.append(least)
    return indices[merged], [np.array(positions, dtypes.INT64) for positions in taken]


@host_kernel("SparseAdd")
def add(*inputs: Array) -> Sparse:
    *parts, threshold = inputs
    require_rank(0, thresh=threshold)
    a, b, in_both = _aligned(parts)
    total = a._replace(values=a.values + b.values)
    return total.take(~in_both | (np.abs(total.values) >= threshold))


@host_kernel("SparseAddGrad")
def add_gradient(
    gradient: Array, a_indices: Array, b_indices: Array, sum_indices: Array
) -> tuple[Array, Array]:
    require_rank(1, backprop_val_grad=gradient)
    require_rank(2, a_indices=a_indices, b_indices=b_indices, sum_indices=sum_indices)
    if gradient.size != len(sum_indices):
        raise InvalidArgumentError("the gradient does not suit the sum's indices")
    return gradient_at(a_indices, sum_indices, gradient), gradient_at(
        b_indices, sum_indices, gradient
    )


@host_kernel("SparseSparseMaximum")
def maximum(*parts: Array) -> tuple[Array, Array]:
    a, b, _ = _aligned(parts)
    return a.indices, np.maximum(a.values, b.values)


@host_kernel("SparseSparseMinimum")
def minimum(*parts: Array) -> tuple[Array, Array]:
    a, b, _ = _aligned(parts)
    return a.indices, np.minimum(a.values, b.values)


def _grouped(x: Sparse, kept_axes: Sequence[int]) -> tuple[Array, Array, Array]:
    """The different indices along some axes, the values by group, and where each group starts."""
    indices, groups = distinct(x.indices[:, kept_axes])
    order = groups.argsort(kind="stable")
    values = x.values[order].astype(
        dtypes.FLOAT32 if dtypes.is_half(x.values.dtype) else x.values.dtype
    )
    return indices, values, groups[order].searchsorted(np.arange(len(indices)))


def _reduce(combine: np.ufunc, x: Sparse, axes: Array, keep_dims: bool) -> Sparse:
    reduced = {normalize_axis(axis, x.shape.size) for axis in elements(axes)}
    kept = [axis for axis in range(x.shape.size) if axis not in reduced]
    indices, values, starts = _grouped(x, kept)
    values = combine.reduceat(values, starts).astype(x.values.dtype)
    if not keep_dims:
        return Sparse(indices, values, x.shape[kept])
    full = Sparse(
        np.zeros((len(indices), x.shape.size), dtypes.INT64), values, np.ones_like(x.shape)
    )
    full.indices[:, kept], full.shape[kept] = indices, x.shape[kept]
    return full


@host_kernel("SparseReduceSumSparse")
def reduce_sum(
    indices: Array, values: Array, shape: Array, axes: Array, *, keep_dims: bool
) -> Sparse:
    return _reduce(np.add, checked(indices, values, shape), axes, keep_dims)


@host_kernel("SparseReduceMaxSparse")
def reduce_max(
    indices: Array, values: Array, shape: Array, axes: Array, *, keep_dims: bool
) -> Sparse:
    return _reduce(np.maximum, checked(indices, values, shape), axes, keep_dims)


@host_kernel("SparseSoftmax")
def softmax(indices: Array, values: Array, shape: Array) -> Array:
    """The result is in row-major order, whatever the input's order."""
    x = checked(indices, values, shape).ordered()
    if shape.size < 2:
        raise InvalidArgumentError(f"the input needs two axes or more, but has {shape.size}")
    _, logits, starts = _grouped(x, range(shape.size - 1))
    counts = np.diff(starts, append=len(logits))
    powers = np.exp(logits - np.maximum.reduceat(logits, starts).repeat(counts))
    shares: Array = powers / np.add.reduceat(powers, starts).repeat(counts)
    return shares.astype(values.dtype)
