"""Ops that keep some of their input, so that the data decides the result's size."""

from __future__ import annotations

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value
from headrace.ops.builder import OpBuilder
from headrace.ops.host_arrays import require_below
from headrace.ops.registry import host_kernel, lowering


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
