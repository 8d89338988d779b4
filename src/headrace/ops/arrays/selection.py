"""Ops that keep some of their input, so that the data decides the result's size."""

from __future__ import annotations

import math

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value
from headrace.ir.shaping import normalize_axis
from headrace.ops.builder import OpBuilder
from headrace.ops.host_arrays import require_below, require_rank, widened
from headrace.ops.registry import host_kernel, lowering
from headrace.ops.routines import Routines


@lowering("Where")
def where(b: OpBuilder, condition: Value) -> Value:
    if not condition.rank:
        raise InvalidArgumentError("the condition must not be a scalar")
    rest = b.convert(b.nonzero(b.convert(condition, dtypes.BOOL)), dtypes.INT64)
    axes: list[Value] = []
    for size in condition.shape[:0:-1]:
        axes.insert(0, rest % size)
        rest //= size
    return b.stack([rest, *axes], 1)


def _comparable(x: Array) -> Array:
    """Numbers that are equal where the elements are, in a type that NumPy sorts quickly."""
    if x.dtype == dtypes.STRING:
        first_seen: dict[bytes, int] = {}
        labels = map(first_seen.setdefault, x.ravel().tolist(), range(x.size))
        return np.fromiter(labels, np.int64, x.size).reshape(x.shape)
    return widened(x)


def _groups(x: Array) -> tuple[Array, Array, Array]:
    """For equal rows, in order of appearance: the first of each, each row's group, the counts."""
    keys = _comparable(x).reshape(len(x), math.prod(x.shape[1:]))
    order = np.lexsort(keys.T) if keys.size else np.arange(len(x))
    ordered = keys[order]
    opens = np.ones(len(x), bool)
    opens[1:] = (ordered[1:] != ordered[:-1]).any(axis=1)  # so no NaN equals another
    leaders = order[opens]
    is_first = np.zeros(len(x), bool)
    is_first[leaders] = True
    group = np.empty(len(x), np.int64)
    group[order] = (np.cumsum(is_first) - 1)[leaders][np.cumsum(opens) - 1]
    return np.flatnonzero(is_first), group, np.bincount(group)


@host_kernel("UniqueWithCounts", "UniqueWithCountsV2")
def unique_with_counts(
    x: Array, axis: Array | None = None, *, out_idx: DType
) -> tuple[Array, Array, Array]:
    along = 0
    if axis is not None and (axis.ndim != 1 or axis.size > 1):
        raise InvalidArgumentError(f"axis must be a vector of at most one, but is {axis.tolist()}")
    if axis is not None and axis.size:
        along = normalize_axis(axis.item(), x.ndim)
    else:
        require_rank(1, x=x)
    firsts, group, counts = _groups(np.moveaxis(x, along, 0))
    return x.take(firsts, along), group.astype(out_idx), counts.astype(out_idx)


@host_kernel("Unique", "UniqueV2")
def unique(
    x: Array, axis: Array | None = None, *, out_idx: DType, routines: Routines | None
) -> tuple[Array, Array]:
    if routines and axis is None and x.ndim == 1 and (found := routines.unique(x)):
        return found[0], found[1].astype(out_idx, copy=False)
    return unique_with_counts(x, axis, out_idx=out_idx)[:2]


@host_kernel("ListDiff")
def list_diff(x: Array, y: Array, *, out_idx: DType) -> tuple[Array, Array]:
    require_rank(1, x=x, y=y)
    keys = _comparable(np.concatenate([x, y]))
    kept = np.flatnonzero(np.isin(keys[: len(x)], keys[len(x) :], invert=True))
    return x[kept], kept.astype(out_idx)


@host_kernel("DynamicPartition")
def dynamic_partition(data: Array, partitions: Array, *, num_partitions: int) -> list[Array]:
    if data.shape[: partitions.ndim] != partitions.shape:
        shapes = f"{list(data.shape)} must start with that of partitions, {list(partitions.shape)}"
        raise InvalidArgumentError(f"the data's shape {shapes}")
    owners = partitions.ravel()
    require_below(num_partitions, owners, "partition")
    rows = data.reshape(owners.size, *data.shape[partitions.ndim :])
    ends = np.cumsum(np.bincount(owners, minlength=num_partitions))
    return np.split(rows[np.argsort(owners, kind="stable")], ends[:-1])
