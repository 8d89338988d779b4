"""Ragged tensors inside variants, as lists and datasets carry them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.dtypes import INT64, Array, DType
from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value
from headrace.ir.sizes import Size
from headrace.ops.arrays.checks import count_of
from headrace.ops.builder import OpBuilder
from headrace.ops.flow import variants
from headrace.ops.host_arrays import elements, require_rank, row_lengths, splits_of
from headrace.ops.registry import host_kernel


@dataclass(frozen=True, eq=False)
class Ragged(variants.Summable):
    nested_splits: Sequence[Array]
    values: Array

    def zeros_like(self, b: OpBuilder) -> Ragged:
        return Ragged(self.nested_splits, dtypes.zeros(self.values.shape, self.values.dtype))

    def plus(self, b: OpBuilder, other: Ragged) -> Ragged:
        ours, theirs = ([*map(elements, x.nested_splits), x.values.shape] for x in (self, other))
        if ours != theirs:
            raise InvalidArgumentError("cannot add ragged tensors of different shapes")
        return Ragged(self.nested_splits, self.values + other.values)

    def row(self, index: int) -> Ragged:
        start, end = self.nested_splits[0][index : index + 2]
        inner = []
        for splits in self.nested_splits[1:]:
            inner.append(splits[start : end + 1] - splits[start])
            start, end = splits[start], splits[end]
        return Ragged(inner, self.values[start:end])

    @property
    def row_count(self) -> int:
        return len(self.nested_splits[0]) - 1 if self.nested_splits else len(self.values)


def _require_ragged(nested_splits: Sequence[Array], values: Array) -> None:
    if not values.ndim:
        raise InvalidArgumentError("the values must have at least one axis")
    counts = [splits.size - 1 for splits in nested_splits[1:]] + [len(values)]
    for splits, count in zip(nested_splits, counts):
        row_lengths(splits, count)


def _unpacked_shapes(b: OpBuilder, encoded: Any, *, output_ragged_rank: int) -> tuple[Any, None]:
    """Only the variants know the rank of the values."""
    return [(None,)] * output_ragged_rank, None


def _gradient_shape(b: OpBuilder, gradients: Any, splits: Value, shape: Value) -> list[Size]:
    return [count_of(b, shape[axis], "a size") for axis in range(shape.size)]


@host_kernel("RaggedTensorToVariant", shapes=lambda b, *_: None)
def to_variant(nested_splits: list[Array], values: Array, *, batched_input: bool) -> Any:
    whole = Ragged([splits.copy() for splits in nested_splits], values.copy())
    if nested_splits or batched_input:
        _require_ragged(nested_splits, values)
    if not batched_input:
        return whole
    if nested_splits:
        rows = [whole.row(index) for index in range(whole.row_count)]
    else:
        rows = [Ragged((), row) for row in variants.rows_of(whole.values)]
    return variants.tensor_of(rows, (len(rows),))


@host_kernel("RaggedTensorFromVariant", shapes=_unpacked_shapes)
def from_variant(
    encoded: Any, *, input_ragged_rank: int, output_ragged_rank: int, Tvalues: DType, Tsplits: DType
) -> tuple[list[Array], Array]:
    shape, parts = tuple(map(int, variants.shape_of(encoded))), variants.elements_of(encoded)
    rank = max(output_ragged_rank - len(shape), 0) if input_ragged_rank < 0 else input_ragged_rank
    stacks_dense = output_ragged_rank == rank == 0
    if not stacks_dense and output_ragged_rank != rank + len(shape):
        ranks = f"{rank} in a tensor of rank {len(shape)} do not give {output_ragged_rank}"
        raise InvalidArgumentError(f"elements of ragged rank {ranks}")
    for part in parts:
        if not (
            isinstance(part, Ragged)
            and part.values.dtype == Tvalues
            and [splits.dtype for splits in part.nested_splits] == [Tsplits] * rank
        ):
            wanted = f"{dtypes.name(Tvalues)} with {rank} splits of {dtypes.name(Tsplits)}"
            raise InvalidArgumentError(f"a variant does not hold a ragged tensor of {wanted}")
    if not shape:
        return [splits.copy() for splits in encoded.nested_splits], encoded.values.copy()
    if stacks_dense:
        values = np.stack([part.values for part in parts])
        return [], values.reshape(*shape, *values.shape[1:])
    row_counts = itertools.accumulate(shape, lambda count, size: count * size)
    levels = [np.full(count, size) for count, size in zip(row_counts, shape[1:])]
    levels.append(np.array([part.row_count for part in parts], INT64))
    for level in range(rank):
        lengths = [np.diff(part.nested_splits[level]) for part in parts]
        levels.append(np.concatenate([np.zeros(0, INT64), *lengths]))
    filled = [part.values for part in parts if len(part.values)] or [p.values for p in parts[:1]]
    values = np.concatenate(filled) if parts else dtypes.zeros((0,), Tvalues)
    return [splits_of(lengths, Tsplits) for lengths in levels], values


@host_kernel("RaggedTensorToVariantGradient", shapes=_gradient_shape)
def to_variant_gradient(gradients: Any, splits: Array, shape: Array, *, Tvalues: DType) -> Array:
    require_rank(1, dense_values_shape=shape)
    pieces = [dtypes.zeros((0,), Tvalues)]
    for index, part in enumerate(variants.elements_of(gradients)):
        if isinstance(part, Ragged):
            pieces.append(part.values.ravel())
        else:  # a row that the loss does not depend on
            length = splits[index + 1] - splits[index] if splits.ndim else shape[0]
            pieces.append(dtypes.zeros((length * shape[1:].prod(),), Tvalues))
    return np.concatenate(pieces).reshape(shape)
