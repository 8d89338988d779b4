"""Checking, ordering and grouping the indices of sparse tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from headrace.dtypes import INT64, Array
from headrace.errors import InvalidArgumentError
from headrace.ops.host_arrays import require_rank


class Sparse(NamedTuple):
    indices: Array
    values: Array
    shape: Array

    def take(self, entries: Array) -> Sparse:
        return Sparse(self.indices[entries], self.values[entries], self.shape)

    def ordered(self) -> Sparse:
        return self.take(row_major_order(self.indices))

    def require_inside(self) -> Sparse:
        if (outside := (self.indices < 0) | (self.indices >= self.shape)).any():
            index = self.indices[outside.any(axis=1)][0].tolist()
            raise InvalidArgumentError(f"index {index} is outside shape {self.shape.tolist()}")
        return self

    def require_ordered(self) -> Sparse:
        if (np.diff(ranks(self.indices)) <= 0).any():
            raise InvalidArgumentError("the indices must be in row-major order, with no repeats")
        return self


def checked(indices: Array, values: Array, shape: Array) -> Sparse:
    """Checks the shapes of the parts, and not the indices themselves."""
    require_rank(2, indices=indices)
    require_rank(1, values=values, shape=shape)
    if indices.shape != (values.size, shape.size):
        parts = f"{values.size} values and shape {shape.tolist()}"
        raise InvalidArgumentError(f"indices of shape {list(indices.shape)} do not suit {parts}")
    if min(shape.tolist(), default=0) < 0:
        raise InvalidArgumentError(f"the shape {shape.tolist()} has a negative size")
    return Sparse(indices, values, shape)


def strides_of(shape: Sequence[int]) -> Array:
    """In elements. Raises OverflowError if they are beyond int64."""
    return np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], INT64)


def ranks(indices: Array) -> Array:
    """A number for each index, which compares as the index does in row-major order."""
    extents = [highest + 1 for highest in indices.max(axis=0, initial=0).tolist()]
    if indices.min(initial=0) >= 0 and math.prod(extents) < 1 << 63:
        return indices @ strides_of(extents)
    return np.unique(indices, axis=0, return_inverse=True)[1].ravel()


def row_major_order(indices: Array) -> Array:
    return ranks(indices).argsort(kind="stable")


def distinct(indices: Array) -> tuple[Array, Array]:
    """The different indices in row-major order, and which of them each given one is."""
    _, firsts, groups = np.unique(ranks(indices), return_index=True, return_inverse=True)
    return indices[firsts], groups


def union(*index_lists: Array) -> tuple[Array, list[Array]]:
    """Like `distinct`, for the indices of several tensors together."""
    if len({part.shape[1] for part in index_lists}) > 1:
        raise InvalidArgumentError("the sparse tensors must have the same rank")
    indices, groups = distinct(np.concatenate(index_lists))
    return indices, np.split(groups, np.cumsum([len(part) for part in index_lists[:-1]]))
