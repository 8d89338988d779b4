"""Joining tensors and taking them apart."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from headrace import dtypes
from headrace.errors import InvalidArgumentError
from headrace.graph.model import PartialShape
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.shaping import normalize_axis
from headrace.ir.sizes import Size
from headrace.ops.arrays.checks import count_above, require_rank, require_shape
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering


@lowering("Pack")
def pack(b: OpBuilder, values: list[Value], *, axis: int) -> Value:
    return b.stack(values, axis)


@lowering("Unpack")
def unpack(b: OpBuilder, x: Value, *, num: int, axis: int) -> list[Value]:
    axis = normalize_axis(axis, x.rank)
    if x.shape[axis] != num:
        raise InvalidArgumentError(f"axis {axis} of shape {list(x.shape)} must have size {num}")
    return [b.squeeze(part, [axis]) for part in _cut(b, x, axis, [1] * num)]


@lowering("ConcatV2")
def concat(b: OpBuilder, values: list[Value], axis: Value) -> Value:
    return b.concat(values, b.integer(axis))


@lowering("Concat")
def concat_axis_first(b: OpBuilder, axis: Value, values: list[Value]) -> Value:
    return concat(b, values, axis)


@lowering("ParallelConcat")
def parallel_concat(b: OpBuilder, values: list[Value], *, shape: PartialShape) -> Value:
    if shape is None or any(value.shape != (1, *shape[1:]) for value in values):
        raise InvalidArgumentError(f"each value must be one row of shape {shape}")
    return b.concat(values)


@lowering("DynamicStitch", "ParallelDynamicStitch")
def dynamic_stitch(b: OpBuilder, indices: list[Value], data: list[Value]) -> Value:
    """A gather, through which the symbolic sizes in a reduction's gradient can pass."""
    row = data[0].shape[indices[0].rank :]
    for index, part in zip(indices, data):
        require_shape(part.shape, index.shape + row, "data")
    rows = [b.reshape(part, (index.size, *row)) for index, part in zip(indices, data)]
    sources = _last_mentions(b, indices)
    if sources.constant is None or (sources.constant == sum(x.size for x in indices)).any():
        rows.append(b.zeros((1, *row), data[0].dtype))
    return b.gather(b.concat(rows), sources, in_range=True)


def _last_mentions(b: OpBuilder, indices: Sequence[Value]) -> Value:
    """For each row, its last position among all the indices, or else the one after them."""
    known = [index.constant.ravel() for index in indices if index.constant is not None]
    if len(known) == len(indices):  # however many they are, the result's size is then fixed
        targets = np.concatenate(known)
        if targets.min(initial=0) < 0:
            raise InvalidArgumentError(f"index {targets.min()} is negative")
        sources = np.full(int(targets.max(initial=-1)) + 1, len(targets))
        sources[targets] = np.arange(len(targets))
        return b.const(sources, dtypes.INT64)
    joined = b.concat([b.reshape(index, [index.size]) for index in indices])
    b.check((least := b.reduce("min", joined)) >= 0, "index {} is negative", least)
    unset = b.full([count_above(b, joined)], joined.size, dtypes.INT64)
    return b.scatter("set", unset, b.iota(joined.size, dtypes.INT64), joined, in_range=True)


@lowering("ConcatOffset")
def concat_offset(b: OpBuilder, concat_dim: Value, shapes: list[Value]) -> list[Value]:
    parts = [b.sizes(require_rank(shape, 1, "a shape")) for shape in shapes]
    first = parts[0]
    axis = normalize_axis(b.integer(require_rank(concat_dim, 0, "concat_dim")), len(first))
    offsets, start = [], [0 * size for size in first]
    for part in parts:
        length = part[axis : axis + 1] or [first[axis]]
        require_shape(part, [*first[:axis], *length, *first[axis + 1 :]], "a part")
        offsets.append(b.from_sizes(start, shapes[0].dtype))
        start[axis] += part[axis]
    return offsets


def _cut(b: OpBuilder, x: Value, axis: int, lengths: Sequence[Size]) -> list[Value]:
    starts = accumulate(lengths, initial=0)
    return [b.slice_axis(x, axis, start, length) for start, length in zip(starts, lengths)]


@lowering("Split")
def split(b: OpBuilder, split_dim: Value, x: Value, *, num_split: int) -> list[Value]:
    axis = normalize_axis(b.integer(require_rank(split_dim, 0, "split_dim")), x.rank)
    if x.shape[axis] % num_split != 0:
        problem = f"axis {axis} of shape {list(x.shape)} does not split evenly in {num_split}"
        raise InvalidArgumentError(problem)
    return _cut(b, x, axis, [x.shape[axis] // num_split] * num_split)


@lowering("SplitV")
def split_unevenly(
    b: OpBuilder, x: Value, size_splits: Value, split_dim: Value, *, num_split: int
) -> list[Value]:
    axis = normalize_axis(b.integer(split_dim), x.rank)
    require_shape(size_splits.shape, [num_split], "size_splits")
    lengths = b.sizes(size_splits)
    problem = f"cannot split axis {axis} of shape {list(x.shape)} into {lengths}"
    rest = next((i for i, length in enumerate(lengths) if length < 0 and length == -1), None)
    if rest is not None:
        lengths[rest] = x.shape[axis] - sizes.total(lengths[:rest] + lengths[rest + 1 :])
    if any(length < 0 for length in lengths) or sizes.total(lengths) != x.shape[axis]:
        raise InvalidArgumentError(problem)
    return _cut(b, x, axis, lengths)
