"""Sets and sequences that lie along the last axis of a tensor."""

from __future__ import annotations

import itertools

import numpy as np

from headrace import dtypes
from headrace.dtypes import INT64, Array
from headrace.errors import InvalidArgumentError, OpInternalError
from headrace.ops.host_arrays import elements, ranges, splits_of
from headrace.ops.registry import host_kernel
from headrace.ops.sparse.coordinates import Sparse, checked, distinct, union

_OPERATIONS = {
    "a-b": lambda in_a, in_b: in_a & ~in_b,
    "b-a": lambda in_a, in_b: in_b & ~in_a,
    "intersection": lambda in_a, in_b: in_a & in_b,
    "union": lambda in_a, in_b: in_a | in_b,
}


def _check_operation(*, set_operation: str) -> None:
    if set_operation.lower() not in _OPERATIONS:
        raise InvalidArgumentError(f"{set_operation!r} is not one of {list(_OPERATIONS)}")


def _all_entries(dense: Array) -> Sparse:
    indices = np.indices(dense.shape, INT64).reshape(dense.ndim, dense.size).T
    return Sparse(indices, dense.ravel(), np.array(dense.shape, INT64))


def _sparse_sets(indices: Array, values: Array, shape: Array, validate: bool) -> Sparse:
    sets = checked(indices, values, shape).require_inside()
    return sets.require_ordered() if validate else sets


def _require_same_groups(a: Sparse, b: Sparse) -> None:
    if min(a.shape.size, b.shape.size) < 2 or a.shape[:-1].tolist() != b.shape[:-1].tolist():
        shapes = f"{a.shape.tolist()} and {b.shape.tolist()}"
        raise InvalidArgumentError(f"shapes {shapes} need 2 axes, and may differ only in the last")


def _combine(a: Sparse, b: Sparse, operation: str) -> Sparse:
    _require_same_groups(a, b)
    alphabet, letters = np.unique(np.concatenate([a.values, b.values]), return_inverse=True)
    members = np.column_stack([np.concatenate([a.indices, b.indices])[:, :-1], letters])
    members, places = distinct(members)
    in_a, in_b = np.zeros((2, len(members)), bool)
    in_a[places[: len(a.values)]] = in_b[places[len(a.values) :]] = True
    indices = members[_OPERATIONS[operation.lower()](in_a, in_b)]
    values, counts = alphabet[indices[:, -1]], np.bincount(distinct(indices[:, :-1])[1])
    indices[:, -1] = ranges(0, counts)
    return Sparse(indices, values, np.append(a.shape[:-1], counts.max(initial=0)))


@host_kernel("DenseToDenseSetOperation", validate=_check_operation)
def dense_with_dense(a: Array, b: Array, *, set_operation: str) -> Sparse:
    return _combine(_all_entries(a), _all_entries(b), set_operation)


@host_kernel("DenseToSparseSetOperation", validate=_check_operation)
def dense_with_sparse(
    a: Array,
    indices: Array,
    values: Array,
    shape: Array,
    *,
    set_operation: str,
    validate_indices: bool,
) -> Sparse:
    b = _sparse_sets(indices, values, shape, validate_indices)
    return _combine(_all_entries(a), b, set_operation)


@host_kernel("SparseToSparseSetOperation", validate=_check_operation)
def sparse_with_sparse(*parts: Array, set_operation: str, validate_indices: bool) -> Sparse:
    a, b = (_sparse_sets(parts[i], parts[i + 1], parts[i + 2], validate_indices) for i in (0, 3))
    return _combine(a, b, set_operation)


@host_kernel("SetSize")
def set_size(indices: Array, values: Array, shape: Array, *, validate_indices: bool) -> Array:
    sets = _sparse_sets(indices, values, shape, validate_indices)
    members = _combine(sets, sets, "union")
    sizes = np.zeros(shape[:-1], dtypes.INT32)
    np.add.at(sizes, tuple(members.indices[:, :-1].T), 1)
    return sizes


def _levenshtein(first: Array, second: Array) -> int:
    shorter, longer = sorted((first, second), key=len)
    # Each row of the table less its column numbers, which makes insertions a running minimum.
    row = np.zeros(len(longer) + 1, INT64)
    for position in range(len(shorter)):
        substituted = row[:-1] - (longer == shorter[position : position + 1])
        row += 1
        np.minimum(row[1:], substituted, out=row[1:])
        np.minimum.accumulate(row, out=row)
    return int(row[-1]) + len(longer)


@host_kernel("EditDistance")
def edit_distance(*parts: Array, normalize: bool) -> Array:
    hypothesis, truth = checked(*parts[:3]), checked(*parts[3:])
    if not 2 <= truth.shape.size == hypothesis.shape.size:
        raise InvalidArgumentError("hypothesis and truth must have one rank, of 2 or more")
    shape = np.maximum(hypothesis.shape, truth.shape)[:-1]
    indices, places = union(hypothesis.indices[:, :-1], truth.indices[:, :-1])
    if ((indices < 0) | (indices >= shape)).any():
        raise OpInternalError(f"a sequence lies outside shape {shape.tolist()}")

    def sequences(x: Sparse, groups: Array) -> list[Array]:
        values = x.values[groups.argsort(kind="stable")]
        splits = splits_of(np.bincount(groups, minlength=len(indices)))
        return [values[start:end] for start, end in itertools.pairwise(elements(splits))]

    guesses, truths = map(sequences, (hypothesis, truth), places)
    distances = np.array(list(map(_levenshtein, guesses, truths)), dtypes.FLOAT32)
    if normalize:
        distances /= np.array(list(map(len, truths)), dtypes.FLOAT32)
    result = np.zeros(shape, dtypes.FLOAT32)
    result[tuple(indices.T)] = distances
    return result
