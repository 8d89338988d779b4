"""Ops that keep some of their input, so that the data decides the result's size."""

from __future__ import annotations

from headrace import dtypes
from headrace.errors import InvalidArgumentError
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ops.arrays.checks import require_shape
from headrace.ops.arrays.grouping import by_group
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering


@lowering("Where")
def where(b: OpBuilder, condition: Value) -> Value:
    if not condition.rank:
        raise InvalidArgumentError("the condition must not be a scalar")
    found = b.nonzero(b.convert(condition, dtypes.BOOL))
    rest, axes = b.convert(found, dtypes.INT64), list[Value]()
    for size in condition.shape[:0:-1]:
        is_one = sizes.same(size, 1)
        axes.insert(0, b.zeros(rest.shape, rest.dtype) if is_one else rest % size)
        rest = rest if is_one else rest // size
    indices = b.stack([rest, *axes], 1)
    b.facts.put(("where", indices), (condition.shape, found))
    return indices


def flat_positions(b: OpBuilder, indices: Value, x: Value) -> Value | None:
    """Where the indices point in the flattened `x`, if `Where` found them in that very shape."""
    shape, found = b.facts.get(("where", indices)) or ((), None)
    return found if sizes.same_shape(shape, x.shape) else None


@lowering("DynamicPartition")
def dynamic_partition(
    b: OpBuilder, data: Value, partitions: Value, *, num_partitions: int
) -> list[Value]:
    require_shape(data.shape[: partitions.rank], partitions.shape, "the start of data")
    rows = b.reshape(data, (partitions.size, *data.shape[partitions.rank :]))
    order, splits = by_group(b, partitions, num_partitions)
    parts = []
    for number in range(num_partitions):
        count = b.as_size(splits[number + 1] - splits[number])
        chosen = b.gather(order, splits[number] + b.iota(count, dtypes.INT64), in_range=True)
        parts.append(b.gather(rows, chosen, in_range=True))
    return parts
