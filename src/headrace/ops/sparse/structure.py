"""Moving the entries of sparse tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from headrace import dtypes
from headrace.dtypes import INT64, Array
from headrace.errors import InvalidArgumentError, OpInternalError
from headrace.ir.shaping import normalize_axis
from headrace.ops.host_arrays import require_below, require_rank, row_ids_of, scalar
from headrace.ops.registry import host_kernel
from headrace.ops.sparse.coordinates import Sparse, checked, strides_of, union


@host_kernel("SparseReshape")
def reshape(indices: Array, shape: Array, new_shape: Array) -> tuple[Array, Array]:
    require_rank(2, indices=indices)
    require_rank(1, shape=shape, new_shape=new_shape)
    old, new = shape.tolist(), new_shape.tolist()
    if indices.shape[1] != len(old):
        raise InvalidArgumentError(f"indices of shape {list(indices.shape)} do not suit {old}")
    if -1 in new and (others := -math.prod(new)) > 0:
        new[new.index(-1)] = math.prod(old) // others
    if min(old + new, default=0) < 0 or math.prod(old) != math.prod(new):
        raise InvalidArgumentError(f"cannot reshape {old} to {new_shape.tolist()}")
    if old != new:
        if any(math.prod(filter(None, sizes)) >> 63 for sizes in (old, new)):
            raise InvalidArgumentError(f"the sizes of {old} or {new} multiply beyond int64")
        if len(indices) and 0 in new:
            raise InvalidArgumentError(f"a tensor of shape {old} can have no entries")
        offsets = indices @ strides_of(old)
        indices = offsets[:, None] // strides_of(new)
        indices[:, 1:] %= np.array(new[1:], INT64)
    return indices, np.array(new, INT64)


@host_kernel("SparseReorder")
def reorder(indices: Array, values: Array, shape: Array) -> tuple[Array, Array]:
    return checked(indices, values, shape).ordered()[:2]


def _is_every_row_in_order(rows: Array, row_count: int) -> bool:
    if not len(rows) or rows.item(0) != 0 or rows.item(-1) != row_count - 1:
        return False
    return not np.count_nonzero((rows[1:] - rows[:-1]) >> 1)  # each step is 0 or 1


def _fill_empty_rows(
    indices: Array, values: Array, row_count: int, default: Array
) -> tuple[Array, Array, Array, Array]:
    require_rank(0, default_value=default)
    rows = indices[:, 0]
    if _is_every_row_in_order(rows, row_count):
        return indices, values, np.zeros(row_count, bool), np.arange(len(rows))
    require_below(row_count, rows, "row")
    counts = np.bincount(rows, minlength=row_count)
    is_empty = counts == 0
    order = rows.argsort(kind="stable")
    destinations = np.empty(len(rows), INT64)
    destinations[order] = np.arange(len(rows))
    destinations += is_empty.cumsum()[rows]
    new_rows = row_ids_of(counts + is_empty)
    new_indices = np.zeros((len(new_rows), indices.shape[1]), INT64)
    new_indices[:, 0], new_indices[destinations] = new_rows, indices
    new_values = default.repeat(len(new_rows))
    new_values[destinations] = values
    return new_indices, new_values, is_empty, destinations


@host_kernel("SparseFillEmptyRows")
def fill_empty_rows(
    indices: Array, values: Array, shape: Array, default: Array
) -> tuple[Array, Array, Array, Array]:
    checked(indices, values, shape)
    if not shape.size:
        raise InvalidArgumentError("a sparse scalar has no rows")
    return _fill_empty_rows(indices, values, int(shape[0]), default)


@host_kernel("RaggedFillEmptyRows")
def ragged_fill_empty_rows(
    row_ids: Array, values: Array, nrows: Array, default: Array
) -> tuple[Array, ...]:
    require_rank(1, value_rowids=row_ids)
    row_count = scalar(nrows, "nrows")
    checked(row_ids[:, None], values, nrows[None])
    indices, *rest = _fill_empty_rows(row_ids[:, None], values, row_count, default)
    return indices[:, 0], *rest


@host_kernel("SparseConcat")
def concat(
    indices: list[Array], values: list[Array], shapes: list[Array], *, concat_dim: int
) -> Sparse:
    parts = list(map(checked, indices, values, shapes))
    axis = normalize_axis(concat_dim, shapes[0].size)
    if len({(shape.size, *np.delete(shape, axis).tolist()) for shape in shapes}) > 1:
        listed = [shape.tolist() for shape in shapes]
        raise InvalidArgumentError(f"cannot join shapes {listed} along axis {axis}")
    joined, shape = np.concatenate(indices), shapes[0].copy()
    extents = np.array([part.shape[axis] for part in parts])
    joined[:, axis] += (extents.cumsum() - extents).repeat([len(part) for part in indices])
    shape[axis] = extents.sum()
    return Sparse(joined, np.concatenate(values), shape).ordered()


@host_kernel("SparseSlice")
def sparse_slice(indices: Array, values: Array, shape: Array, start: Array, size: Array) -> Sparse:
    whole = checked(indices, values, shape)
    if not shape.shape == start.shape == size.shape:
        raise InvalidArgumentError(f"start and size must each have {shape.size} elements")
    moved = indices - start
    part = whole.take(np.flatnonzero(((moved >= 0) & (moved < size)).all(axis=1)))
    return checked(part.indices - start, part.values, np.minimum(size, (shape - start).clip(0)))


@host_kernel("SparseSliceGrad")
def slice_gradient(gradient: Array, indices: Array, start: Array, kept_indices: Array) -> Array:
    require_rank(1, backprop_val_grad=gradient, input_start=start)
    require_rank(2, input_indices=indices, output_indices=kept_indices)
    if kept_indices.shape != (gradient.size, start.size):
        raise InvalidArgumentError("the gradient does not suit the slice's indices")
    kept, given = union(kept_indices + start, indices)[1]
    if not np.isin(kept, given).all():
        raise OpInternalError("the slice has an entry that its input lacks")
    return gradient_at(indices, kept_indices + start, gradient)


def gradient_at(indices: Array, known_indices: Array, gradient: Array) -> Array:
    """The gradient at each of `indices`, where it is zero outside `known_indices`."""
    merged, (wanted, known) = union(indices, known_indices)
    spread = dtypes.zeros((len(merged),), gradient.dtype)
    spread[known] = gradient
    picked: Array = spread[wanted]
    return picked


@host_kernel("SparseSplit")
def split(
    split_dim: Array, indices: Array, values: Array, shape: Array, *, num_split: int
) -> list[Sequence[Array]]:
    whole = checked(indices, values, shape).require_inside()
    axis = normalize_axis(scalar(split_dim, "split_dim"), shape.size)
    if num_split > shape[axis]:
        raise InvalidArgumentError(f"cannot split a size of {shape[axis]} into {num_split} parts")
    shortest, longer_count = divmod(int(shape[axis]), num_split)
    parts, start, size = [], np.zeros_like(shape), shape.copy()
    for number in range(num_split):
        size[axis] = shortest + (number < longer_count)
        parts.append(sparse_slice(*whole, start, size))
        start[axis] += size[axis]
    return list(zip(*parts))
