"""Segment reductions whose result has as many rows as the ids call for."""

from __future__ import annotations

import functools

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError
from headrace.ops.arrays.checks import require_shape
from headrace.ops.arrays.segments import WEIGHTINGS
from headrace.ops.host_arrays import require_below, widened
from headrace.ops.registry import host_kernel
from headrace.ops.routines import Routines

_COMBINE: dict[str, np.ufunc] = {"Prod": np.multiply, "Max": np.maximum, "Min": np.minimum}


def _weighted(word: str, rows: Array, lengths: Array) -> Array:
    """Each row divided by its segment's length, or by the root of that."""
    if word not in ("Mean", "SqrtN"):
        return rows
    divisor = lengths.astype(rows.dtype).reshape(-1, *[1] * (rows.ndim - 1))
    if dtypes.is_integer(rows.dtype):
        return np.asarray((rows - np.fmod(rows, divisor)) // divisor)
    return np.asarray(rows / (np.sqrt(divisor) if word == "SqrtN" else divisor))


def _require_indices(indices: Array, limit: int, name: str) -> None:
    if indices.ndim != 1:
        raise InvalidArgumentError(f"expected a vector, but got shape {list(indices.shape)}")
    require_below(limit, indices, name)


def _row_count(data: Array) -> int:
    if not data.ndim:
        raise InvalidArgumentError("the data must not be a scalar")
    return len(data)


def reduce_segments(word: str, data: Array, ids: Array) -> Array:
    require_shape(ids.shape, [_row_count(data)], "segment_ids")
    steps = np.diff(ids, prepend=-1)
    if ids.size and (ids[0] < 0 or steps.min() < 0):
        raise InvalidArgumentError("the segment ids must be sorted and not negative")
    starts = np.flatnonzero(steps)
    rows = widened(data)
    reduced = _COMBINE.get(word, np.add).reduceat(rows, starts, dtype=rows.dtype)
    shape = int(ids.max(initial=-1)) + 1, *data.shape[1:]
    result = np.full(shape, word == "Prod", data.dtype)
    result[ids[starts]] = _weighted(word, reduced, np.diff(starts, append=len(ids)))
    return result


def reduce_sparse_segments(
    word: str, data: Array, indices: Array, ids: Array, *, routines: Routines | None
) -> Array:
    if routines and (sums := routines.sum_segments(data, indices, ids, word)) is not None:
        return sums
    _require_indices(indices, _row_count(data), "index")
    return reduce_segments(word, data.take(indices, 0), ids)


def sparse_gradient(
    word: str, grad: Array, indices: Array, ids: Array, dense_rows: Array
) -> tuple[Array, Array]:
    """The rows of the gradient that are not zero, and which they are."""
    require_shape(dense_rows.shape, [], "dense_output_dim0")
    require_shape(ids.shape, indices.shape, "segment_ids")
    _require_indices(indices, int(dense_rows), "index")
    _require_indices(ids, _row_count(grad), "segment id")
    order = np.argsort(indices, kind="stable")
    rows = _weighted(word, widened(grad[ids[order]]), np.bincount(ids)[ids[order]])
    touched, starts = np.unique(indices[order], return_index=True)
    return np.add.reduceat(rows, starts).astype(grad.dtype), touched


for _word in "Sum", "Mean", *_COMBINE:
    host_kernel(f"Segment{_word}")(functools.partial(reduce_segments, _word))
for _word in WEIGHTINGS:
    host_kernel(f"SparseSegment{_word}")(functools.partial(reduce_sparse_segments, _word))
    host_kernel(f"SparseSegment{_word}GradV2")(functools.partial(sparse_gradient, _word))
