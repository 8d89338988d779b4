"""Ragged tensors as sparse and as padded ones."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from headrace.dtypes import INT64, Array
from headrace.errors import InvalidArgumentError
from headrace.ops.host_arrays import (
    coordinates_of,
    elements,
    ranges,
    require_below,
    require_rank,
    row_lengths,
    scalar,
)
from headrace.ops.registry import host_kernel
from headrace.ops.routines import Routines


def nested_lengths(nested_splits: Sequence[Array], values: Array) -> list[Array]:
    """The row lengths at each level, outermost first, checked against the level below."""
    if not values.ndim:
        raise InvalidArgumentError("the values must have at least one axis")
    counts = [splits.size - 1 for splits in nested_splits[1:]] + [len(values)]
    return [row_lengths(splits, count) for splits, count in zip(nested_splits, counts)]


def _coordinates(levels: Sequence[Array]) -> list[Array]:
    """Along each ragged axis and the first, the position of every value."""
    columns = [np.arange(len(levels[0]))]
    for lengths in levels:
        columns = [*(column.repeat(lengths) for column in columns), ranges(0, lengths)]
    return columns


@host_kernel("RaggedTensorToSparse")
def to_sparse(nested_splits: list[Array], values: Array) -> tuple[Array, Array, Array]:
    levels = nested_lengths(nested_splits, values)
    shape = [len(levels[0]), *(lengths.max(initial=0) for lengths in levels), *values.shape[1:]]
    for size in values.shape[1:]:
        levels.append(np.full(levels[-1].sum(), size))
    return np.stack(_coordinates(levels), axis=1), values.ravel(), np.array(shape, INT64)


def _partition(
    kind: str, partition: Array, row_count: int, routines: Routines | None
) -> tuple[Array, Array, int]:
    """Each item's row and its position there, and the length of the longest row."""
    require_rank(1, row_partition=partition)
    if kind == "ROW_SPLITS":
        lengths = row_lengths(partition)
        if len(lengths) > row_count:
            raise InvalidArgumentError(f"there are splits for {len(lengths)} of {row_count} rows")
        indices, longest = coordinates_of(lengths, routines)
        return indices[:, 0], indices[:, 1], longest
    if kind != "VALUE_ROWIDS":
        raise InvalidArgumentError(f"a row partition cannot be of type {kind} here")
    require_below(row_count, partition, "row id")
    is_bound = np.ones(len(partition) + 1, bool)
    np.not_equal(partition[1:], partition[:-1], out=is_bound[1:-1])
    (bounds,) = is_bound.nonzero()
    indices, longest = coordinates_of(bounds[1:] - bounds[:-1], routines)
    return partition, indices[:, 1], longest


@host_kernel("RaggedTensorToTensor")
def to_tensor(
    shape: Array,
    values: Array,
    default: Array,
    partitions: list[Array],
    *,
    row_partition_types: Sequence[str],
    routines: Routines | None,
) -> Array:
    if len(row_partition_types) != len(partitions):
        raise InvalidArgumentError("there must be one type for each row partition")
    levels = list(zip(row_partition_types, partitions))
    if levels[0][0] == "FIRST_DIM_SIZE":
        row_count = scalar(levels.pop(0)[1], "the first dimension's size")
    elif levels[0][0] == "ROW_SPLITS":
        row_count = partitions[0].size - 1
    else:
        raise InvalidArgumentError(f"the first row partition cannot be of type {levels[0][0]}")
    if not levels or not values.ndim or row_count < 0:
        raise InvalidArgumentError("the inputs do not make a ragged tensor")
    columns, natural = [np.arange(row_count)], [row_count]
    for kind, partition in levels:
        rows, positions, longest = _partition(kind, partition, len(columns[0]), routines)
        columns = [*(column[rows] for column in columns), positions]
        natural.append(longest)
    if len(columns[0]) > len(values):
        raise InvalidArgumentError(f"the rows hold {len(columns[0])} of {len(values)} values")
    sizes = _padded_shape(shape, natural, values.shape[1:])
    if default.ndim >= values.ndim:
        raise InvalidArgumentError("the default value must have fewer axes than the values")
    if any(n not in (1, wanted) for n, wanted in zip(default.shape[::-1], values.shape[::-1])):
        shapes = f"{list(default.shape)} does not broadcast to {list(values.shape[1:])}"
        raise InvalidArgumentError(f"the default value's shape {shapes}")
    result = np.empty(sizes, values.dtype)
    result[...] = default
    values = values[: len(columns[0])]
    if any(size < needed for size, needed in zip(sizes, natural)):
        fits = np.logical_and.reduce([column < size for column, size in zip(columns, sizes)])
        columns, values = [column[fits] for column in columns], values[fits]
    result[tuple(columns)] = values
    return result


def _padded_shape(shape: Array, outer: list[int], inner: tuple[int, ...]) -> list[int]:
    """A scalar stands for an unknown shape, and -1 for an unknown size."""
    natural, wanted = [*outer, *inner], elements(shape)
    if not shape.ndim and wanted == [-1]:
        return natural
    sizes = [need if size == -1 else size for size, need in zip(wanted, natural)]
    if shape.shape != (len(natural),) or min(sizes) < 0 or tuple(sizes[len(outer) :]) != inner:
        raise InvalidArgumentError(f"shape {wanted} does not suit a ragged tensor of {natural}")
    return sizes
