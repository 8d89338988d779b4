"""Checks and cuts the tensors from which lists and arrays are filled."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.sizes import Shape, Size
from headrace.ops.arrays.checks import require_rank
from headrace.ops.builder import OpBuilder
from headrace.ops.flow import carry, variants
from headrace.ops.flow.columns import Dense, Ragged


def length_from(b: OpBuilder, x: Value) -> Size:
    length = b.size(require_rank(x, 0, "the length"))
    if length < 0:
        raise InvalidArgumentError(f"the length must not be negative, but is {length}")
    return sizes.maximum(length, 0)


def row_shape(tensor: Any, indices: Value | None = None) -> Shape:
    """The shape of a tensor's rows, of which there is one for each of `indices`."""
    if not (shape := variants.shape_of(tensor)):
        raise InvalidArgumentError("the tensor must be at least a vector, but is a scalar")
    if indices is not None and (indices.rank != 1 or indices.size != shape[0]):
        raise InvalidArgumentError(f"indices {indices} do not match {shape[0]} rows")
    return shape[1:]


def counts_up_to(indices: Value, size: Size) -> bool:
    """Whether the indices are plainly 0, 1, ... and so name each of `size` rows in order."""
    if indices.constant is not None:
        counts_up = np.array_equal(indices.constant, np.arange(indices.constant.size))
    else:
        counts_up = indices.op == "iota"
    return counts_up and carry.are_alike(indices.builder, indices.size, size)


def reach(b: OpBuilder, indices: Value) -> Size:
    """The least length that has all these indices."""
    if indices.op == "iota":
        return indices.size
    if (known := b.peek(indices)) is not None:
        elements: list[Size] = [-1, *known.ravel().tolist()]
        return functools.reduce(sizes.maximum, elements) + 1
    return b.as_size(b.maximum(b.convert(b.reduce("max", indices), dtypes.INT64), -1) + 1)


def _piece_sizes(b: OpBuilder, tensor: Value, lengths: Value) -> list[Size]:
    counts = b.sizes(lengths)
    if lengths.rank != 1 or any(n < 0 for n in counts) or sizes.total(counts) != tensor.shape[0]:
        raise InvalidArgumentError(f"cannot split {tensor.shape[0]} rows into {counts}")
    return counts


def pieces(b: OpBuilder, tensor: Value, lengths: Value) -> list[Array]:
    """On the host: `tensor` cut along its first axis."""
    ends = np.cumsum(np.array(_piece_sizes(b, tensor, lengths), np.int64))
    return np.split(b.array(tensor), ends)[:-1]


def column_of_pieces(b: OpBuilder, tensor: Value, lengths: Value) -> Dense | Ragged:
    """In a program: the same pieces."""
    rows, *row = tensor.shape
    require_rank(lengths, 1, "the lengths")
    if not b.computes_sizes or b.peek(lengths) is not None:
        counts = _piece_sizes(b, tensor, lengths)
        if counts and all(carry.are_alike(b, n, counts[0]) for n in counts):
            return Dense(b.reshape(tensor, [len(counts), counts[0], *row]))
    total, count = b.sum(lengths), b.const(rows, dtypes.INT64)
    fits = b.all((lengths >= 0) & (lengths <= count)) & b.equal(total, count)
    b.check(fits, "cannot split {} rows into pieces of {} rows in all", count, total)
    others = b.broadcast_to(b.from_sizes(row, dtypes.INT64), (lengths.size, len(row)))
    return Ragged.of(b, tensor, b.concat([b.expand_dims(lengths, 1), others], 1), (None, *row))
