"""Checks and cuts the tensors from which lists and arrays are filled."""

from __future__ import annotations

from typing import Any

import numpy as np

from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError
from headrace.ir import sizes
from headrace.ir.core import NotCompilable, Value
from headrace.ir.sizes import Shape, Size
from headrace.ops.arrays.checks import require_rank
from headrace.ops.builder import OpBuilder
from headrace.ops.flow import variants


def length_from(b: OpBuilder, x: Value) -> Size:
    length = b.size(require_rank(x, 0, "the length"))
    if length < 0:
        raise InvalidArgumentError(f"the length must not be negative, but is {length}")
    return length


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
    return counts_up and indices.size == size


def _piece_sizes(b: OpBuilder, tensor: Value, lengths: Value) -> list[Size]:
    counts = b.sizes(lengths)
    if lengths.rank != 1 or any(n < 0 for n in counts) or sizes.total(counts) != tensor.shape[0]:
        raise InvalidArgumentError(f"cannot split {tensor.shape[0]} rows into {counts}")
    return counts


def pieces(b: OpBuilder, tensor: Value, lengths: Value) -> list[Array]:
    """On the host: `tensor` cut along its first axis."""
    ends = np.cumsum(np.array(_piece_sizes(b, tensor, lengths), np.int64))
    return np.split(b.array(tensor), ends)[:-1]


def equal_pieces(b: OpBuilder, tensor: Value, lengths: Value) -> Value:
    """In a program: the same pieces, stacked."""
    counts = _piece_sizes(b, tensor, lengths)
    if not counts or any(n != counts[0] for n in counts):
        raise NotCompilable("its pieces differ in size")
    return b.reshape(tensor, [len(counts), counts[0], *tensor.shape[1:]])
