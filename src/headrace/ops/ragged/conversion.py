"""Ragged tensors as sparse and as padded ones."""

from __future__ import annotations

from collections.abc import Sequence

from headrace.dtypes import INT64
from headrace.errors import InvalidArgumentError
from headrace.ir import sizes
from headrace.ir.core import SIZE_LIMIT, Value
from headrace.ir.sizes import Size
from headrace.ops.arrays.checks import count_of, require_min_rank, size_from
from headrace.ops.arrays.combining import scatter_into
from headrace.ops.builder import OpBuilder
from headrace.ops.ragged.partitions import Level, coordinates, from_row_ids, from_splits
from headrace.ops.registry import lowering


@lowering("RaggedTensorToSparse")
def to_sparse(
    b: OpBuilder, nested_splits: list[Value], values: Value
) -> tuple[Value, Value, Value]:
    require_min_rank(values, 1, "the values")
    if any(splits.size == 0 for splits in nested_splits):
        raise InvalidArgumentError("row splits must start with 0")
    counts = [splits.size - 1 for splits in nested_splits] + [values.shape[0]]
    levels = [from_splits(b, splits, count) for splits, count in zip(nested_splits, counts[1:])]
    along_first = (..., *[None] * (values.rank - 1))
    axes = [b.broadcast_to(axis[along_first], values.shape) for axis in coordinates(b, levels)]
    axes += (b.positions(values.shape, axis, INT64) for axis in range(1, values.rank))
    shape = [counts[0], *(b.as_size(level.longest) for level in levels), *values.shape[1:]]
    indices = b.reshape(b.stack(axes, -1), [values.size, len(axes)])
    return indices, b.reshape(values, [values.size]), b.from_sizes(shape, INT64)


def _levels(
    b: OpBuilder, partitions: Sequence[tuple[str, Value]], row_count: Size, value_count: Size
) -> list[Level]:
    levels: list[Level] = []
    for number, (kind, partition) in enumerate(partitions, 1):
        if kind == "VALUE_ROWIDS":
            level = from_row_ids(b, partition, row_count)
        elif kind != "ROW_SPLITS":
            raise InvalidArgumentError(f"a row partition cannot be of type {kind} here")
        elif partition.size - 1 > row_count:
            raise InvalidArgumentError(f"there are splits for more than {row_count} rows")
        else:
            most = value_count if number == len(partitions) else SIZE_LIMIT - 1
            level = from_splits(b, partition, most, is_exact=False)
        levels.append(level)
        row_count = level.rows.size
    if partitions[-1][0] == "VALUE_ROWIDS" and row_count > value_count:
        raise InvalidArgumentError(f"the rows hold {row_count} of {value_count} values")
    return levels


@lowering("RaggedTensorToTensor")
def to_tensor(
    b: OpBuilder,
    shape: Value,
    values: Value,
    default: Value,
    partitions: list[Value],
    *,
    row_partition_types: Sequence[str],
) -> Value:
    if len(row_partition_types) != len(partitions):
        raise InvalidArgumentError("there must be one type for each row partition")
    typed = list(zip(row_partition_types, partitions))
    if typed[0][0] == "FIRST_DIM_SIZE":
        row_count = count_of(b, typed.pop(0)[1], "the first dimension's size")
    elif typed[0][0] == "ROW_SPLITS":
        row_count = sizes.maximum(partitions[0].size - 1, 0)
    else:
        raise InvalidArgumentError(f"the first row partition cannot be of type {typed[0][0]}")
    if not typed or not values.rank:
        raise InvalidArgumentError("the inputs do not make a ragged tensor")
    if default.rank >= values.rank:
        raise InvalidArgumentError("the default value must have fewer axes than the values")
    levels = _levels(b, typed, row_count, values.shape[0])
    outer = [row_count, *(b.as_size(level.longest) for level in levels)]
    padded = _padded_shape(b, shape, outer, values.shape[1:])
    at, fill = coordinates(b, levels), b.broadcast_to(default, values.shape[1:])
    used = b.gather(values, b.iota(at[0].size), in_range=True)
    if sizes.same_shape(padded[: len(outer)], outer):
        return b.scatter("set", b.broadcast_to(fill, padded), used, *at, in_range=True)
    return scatter_into(b, "set", padded, fill, used, *at)


def _padded_shape(
    b: OpBuilder, shape: Value, outer: list[Size], inner: Sequence[Size]
) -> list[Size]:
    """A scalar stands for an unknown shape, and -1 for an unknown size."""
    natural, wanted = [*outer, *inner], b.sizes(shape)
    if not shape.rank and wanted == [-1]:
        return natural
    problem = f"shape {wanted} does not suit a ragged tensor of {natural}"
    if shape.shape != (len(natural),) or any(size < -1 for size in wanted):
        raise InvalidArgumentError(problem)

    def chosen(size: Size, need: Size) -> Size:
        if not sizes.computed(size) or sizes.low(size) >= 0:
            return need if size < 0 else size
        given = b.const(size, INT64)
        return size_from(b, b.select(given < 0, need, given))

    padded = [*map(chosen, wanted, natural)]
    if padded[len(outer) :] != list(inner):
        raise InvalidArgumentError(problem)
    return [*padded[: len(outer)], *inner]
