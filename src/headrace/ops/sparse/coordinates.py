"""Checks of the sparse tensors that host kernels take."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError
from headrace.ops.host_arrays import require_rank


class Sparse(NamedTuple):
    indices: Array
    values: Array
    shape: Array

    def require_inside(self) -> Sparse:
        if (outside := (self.indices < 0) | (self.indices >= self.shape)).any():
            index = self.indices[outside.any(axis=1)][0].tolist()
            raise InvalidArgumentError(f"index {index} is outside shape {self.shape.tolist()}")
        return self

    def require_ordered(self) -> Sparse:
        if any(a >= b for a, b in itertools.pairwise(self.indices.tolist())):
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
