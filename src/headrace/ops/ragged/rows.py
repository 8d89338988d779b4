"""Making and selecting ragged rows."""

from __future__ import annotations

import numpy as np

from headrace import dtypes
from headrace.dtypes import INT64, UINT64, Array, DType
from headrace.errors import InvalidArgumentError
from headrace.ops.host_arrays import ranges, require_below, row_lengths, splits_of
from headrace.ops.registry import host_kernel


@host_kernel("RaggedRange")
def ragged_range(
    starts: Array, limits: Array, deltas: Array, *, Tsplits: DType
) -> tuple[Array, Array]:
    shapes = {x.shape for x in (starts, limits, deltas) if x.ndim} or {(1,)}
    if len(shapes) > 1 or len(shape := shapes.pop()) > 1:
        raise InvalidArgumentError("the inputs must be scalars, or vectors of one length")
    starts, limits, deltas = (np.broadcast_to(x, shape) for x in (starts, limits, deltas))
    if (deltas == 0).any():
        raise InvalidArgumentError("a delta is zero")
    lengths = _range_lengths(starts, limits, deltas)
    if not lengths.sum(dtype=dtypes.FLOAT64) <= np.iinfo(Tsplits).max:
        raise InvalidArgumentError(f"the ranges are too long for splits of {Tsplits.name}")
    lengths = lengths.astype(INT64)
    if dtypes.is_integer(starts.dtype):
        values = starts.repeat(lengths) + ranges(0, lengths) * deltas.repeat(lengths)
    else:
        values = _running_sums(starts, deltas, lengths)
    return splits_of(lengths, Tsplits), values.astype(starts.dtype, copy=False)


def _range_lengths(starts: Array, limits: Array, deltas: Array) -> Array:
    is_empty = np.where(deltas > 0, limits <= starts, limits >= starts)
    if not dtypes.is_integer(starts.dtype):
        return np.where(is_empty, 0, np.ceil(np.abs((limits - starts) / deltas).astype(float)))
    # Unsigned, since the distance between two int64 need not be one.
    spans = np.maximum(starts, limits).astype(UINT64) - np.minimum(starts, limits).astype(UINT64)
    return np.where(is_empty, 0, (spans - 1) // np.abs(deltas.astype(INT64)).view(UINT64) + 1)


def _running_sums(starts: Array, deltas: Array, lengths: Array) -> Array:
    """TensorFlow adds the delta again and again, and its rounding errors pile up."""
    values, firsts = deltas.repeat(lengths), splits_of(lengths)[:-1]
    for length in np.unique(lengths[lengths > 0]):
        rows = np.flatnonzero(lengths == length)
        values[firsts[rows]] = starts[rows]
        at = firsts[rows, None] + np.arange(length)
        values[at] = values[at].cumsum(axis=1, dtype=values.dtype)
    return values


@host_kernel("RaggedGather")
def ragged_gather(
    nested_splits: list[Array], values: Array, indices: Array, *, Tsplits: DType
) -> tuple[list[Array], Array]:
    if not values.ndim:
        raise InvalidArgumentError("the values must have at least one axis")
    result, row_count = [], 1
    for outer, inner in zip(indices.shape, indices.shape[1:]):
        row_count *= outer
        result.append(np.arange(row_count + 1, dtype=Tsplits) * inner)
    rows = indices.ravel()
    for splits in nested_splits:
        require_below(splits.size - 1, rows, "row")
        lengths = row_lengths(splits - splits[:1])[rows]
        result.append(splits_of(lengths, Tsplits))
        rows = ranges(splits[rows], lengths)
    require_below(len(values), rows, "value index")
    return result if indices.ndim else result[1:], values[rows]
