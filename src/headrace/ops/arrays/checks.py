"""Checks of shapes and indices that lowerings share."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from headrace import dtypes
from headrace.errors import InvalidArgumentError, ResourceExhaustedError
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.sizes import Size
from headrace.ops.builder import OpBuilder


def require_rank(x: Value, rank: int, name: str) -> Value:
    if x.rank != rank:
        raise InvalidArgumentError(f"{name} must have rank {rank}, but has shape {list(x.shape)}")
    return x


def require_min_rank(x: Value, rank: int, name: str) -> Value:
    if x.rank < rank:
        problem = f"{name} must have rank {rank} or more, but has shape {list(x.shape)}"
        raise InvalidArgumentError(problem)
    return x


def require_shape(shape: Sequence[Size], wanted: Sequence[Size], name: str) -> None:
    if len(shape) != len(wanted) or tuple(shape) != tuple(wanted):
        raise InvalidArgumentError(f"{name} must have shape {list(wanted)}, not {list(shape)}")


def count_of(b: OpBuilder, scalar: Value, name: str) -> Size:
    """A scalar input that becomes a size."""
    count = b.size(require_rank(scalar, 0, name))
    if count < 0:
        raise InvalidArgumentError(f"{name} must not be negative, but is {count}")
    return count


def size_from(b: OpBuilder, count: Value) -> Size:
    """A count that follows from data and is not negative. A vast one fails where it is used."""
    return b.as_size(count, high=2**63 - 1)


def count_above(b: OpBuilder, indices: Value) -> Size:
    """How many rows it takes to hold these indices."""
    most = b.convert(b.reduce("max", indices), dtypes.INT64)
    return size_from(b, b.clip(most, -1, 2**62) + 1)


def is_empty(b: OpBuilder, count: Size) -> Value:
    """For a check, which unlike a comparison of sizes needs no guard and no branch."""
    if sizes.low(count) > 0:
        return b.const(False)
    return b.equal(b.const(count, dtypes.INT64), 0)


def require_countable(count: Size, what: str) -> Size:
    """For a lowering that counts in int32."""
    if isinstance(count, int) and count >= 1 << 31:
        raise ResourceExhaustedError(f"out of memory: there are {count} {what}")
    return count


def as_indices(b: OpBuilder, indices: Value) -> Value:
    """Narrow integers as int32, so that they can be compared with any size."""
    return b.convert(indices, dtypes.INT32) if indices.dtype.itemsize < 4 else indices


def check_range(
    b: OpBuilder, indices: Value, limit: Size | Value, name: str = "index", *, work: Size = 1
) -> None:
    """Fail unless every index is in [0, limit).

    `work` counts the elements that one index moves. Where it is 0, TensorFlow does not look.
    """
    if not isinstance(limit, Value) and _are_positions_in(indices, limit):
        return
    # Without its sign, a negative index is the largest.
    unsigned = b.bitcast(indices, np.dtype(f"u{indices.dtype.itemsize}"))
    worst = b.convert(b.bitcast(b.reduce("max", unsigned), indices.dtype), dtypes.INT64)
    bound = b.operand(limit, dtypes.INT64)
    valid = ((worst >= 0) & (worst < bound)) | is_empty(b, work * indices.size)
    b.check(valid, name + " {} is not in [0, {})", worst, bound)


def _are_positions_in(indices: Value, count: Size) -> bool:
    """Whether `Builder.nonzero` found them in a mask of that size, as in `tf.boolean_mask`."""
    while indices.op == "reshape" or (indices.op, indices.dtype) == ("convert", dtypes.INT64):
        indices = indices.operands[0]
    found = indices.operands[0] if indices.op == "slice" else indices
    return found.op == "nonzero" and sizes.same(found.size, count)


def preceding(b: OpBuilder, x: Value, first: int) -> Value:
    """For each element of a vector, the one before it."""
    return b.slice_axis(b.pad(x, [1], [0], first), 0, 0, x.shape[0])


def coordinates(b: OpBuilder, indices: Value) -> list[Value]:
    """One index tensor per axis, from a tensor whose last axis holds coordinates."""
    return [as_indices(b, indices[..., axis]) for axis in range(indices.shape[-1])]


def validate_policy(*, bad_indices_policy: str = "") -> None:
    if bad_indices_policy not in ("", "DEFAULT", "ERROR", "IGNORE"):
        raise InvalidArgumentError(f"unknown bad_indices_policy {bad_indices_policy!r}")
