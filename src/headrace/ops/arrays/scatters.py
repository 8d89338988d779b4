"""Writing elements by index."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value
from headrace.ops.arrays.checks import (
    check_range,
    coordinates,
    require_min_rank,
    require_rank,
    require_shape,
    validate_policy,
)
from headrace.ops.arrays.combining import scatter
from headrace.ops.builder import OpBuilder
from headrace.ops.host_arrays import flat_positions
from headrace.ops.registry import host_kernel, lowering

_KINDS = {"Update": "set", "Add": "add", "Sub": "sub", "Mul": "mul", "Div": "div"}
_KINDS |= {"Max": "max", "Min": "min"}


def kind_of(b: OpBuilder) -> str:
    """How the node combines old and new elements, which the end of its op's name says."""
    return next(kind for word, kind in _KINDS.items() if b.node_op.endswith(word))


def combine(b: OpBuilder, kind: str, x: Value, updates: Value, *indices: Value) -> Value:
    if kind in ("max", "min") and dtypes.is_float(x.dtype):
        # A NaN that is already there stays, but one among the updates loses.
        loser = dtypes.lowest(x.dtype) if kind == "max" else dtypes.highest(x.dtype)
        updates = b.select(b.is_nan(updates), loser, updates)
    return scatter(b, kind, x, updates, *indices)


def scatter_at_coordinates(
    b: OpBuilder, kind: str, x: Value, indices: Value, updates: Value, policy: str
) -> Value:
    """The last axis of `indices` holds coordinates on the first axes of `x`."""
    depth = int(require_min_rank(indices, 2, "indices").shape[-1])
    if not 1 <= depth <= x.rank:
        raise InvalidArgumentError(f"cannot index shape {list(x.shape)} by {depth} coordinates")
    require_shape(updates.shape, indices.shape[:-1] + x.shape[depth:], "updates")
    if x.size < 1 and indices.size > 0:
        raise InvalidArgumentError(f"cannot scatter into the empty shape {list(x.shape)}")
    at = coordinates(b, indices)
    if policy != "IGNORE":
        for axis, index in enumerate(at):
            check_range(b, index, x.shape[axis], f"along axis {axis}, index")
    return combine(b, kind, x, updates, *at)


def scatter_like_variable(
    b: OpBuilder, kind: str, x: Value, indices: Value, updates: Value, policy: str
) -> Value:
    """The kernels for variables also take a vector of rows, and then update only the first."""
    if indices.rank == 1:
        require_shape(updates.shape[:1], indices.shape, "the first axis of updates")
        indices, updates = indices[:1, None], updates[:1]
    return scatter_at_coordinates(b, kind, x, indices, updates, policy)


@lowering("ScatterNd", validate=validate_policy)
def scatter_nd(
    b: OpBuilder, indices: Value, updates: Value, shape: Value, *, bad_indices_policy: str
) -> Value:
    zeros = b.zeros(b.sizes(require_rank(shape, 1, "shape")), updates.dtype)
    return scatter_at_coordinates(b, "add", zeros, indices, updates, bad_indices_policy)


@lowering(
    *(f"TensorScatter{word}" for word in ("Update", "Add", "Sub", "Max", "Min")),
    validate=validate_policy,
)
def tensor_scatter(
    b: OpBuilder, x: Value, indices: Value, updates: Value, *, bad_indices_policy: str
) -> Value:
    return scatter_at_coordinates(b, kind_of(b), x, indices, updates, bad_indices_policy)


@lowering("ScatterNdNonAliasingAdd", validate=validate_policy)
def non_aliasing_add(
    b: OpBuilder, x: Value, indices: Value, updates: Value, *, bad_indices_policy: str
) -> Value:
    return scatter_like_variable(b, "add", x, indices, updates, bad_indices_policy)


@lowering("InplaceUpdate", "InplaceAdd", "InplaceSub")
def inplace(b: OpBuilder, x: Value, rows: Value, updates: Value) -> Value:
    """Other users of `x` do not see the change, as they might in TensorFlow. Rows wrap around."""
    require_min_rank(x, 1, "x")
    require_shape(updates.shape, require_rank(rows, 1, "i").shape + x.shape[1:], "v")
    return scatter(b, kind_of(b), x, updates, rows % x.shape[0])


@lowering("SparseToDense")
def sparse_to_dense(
    b: OpBuilder,
    indices: Value,
    shape: Value,
    values: Value,
    default: Value,
    *,
    validate_indices: bool,
) -> Value:
    if indices.rank > 2:
        raise InvalidArgumentError(f"sparse_indices must have rank 2 or less, but is {indices}")
    indices = b.reshape(indices, (*indices.shape, 1, 1)[:2])
    require_shape(shape.shape, indices.shape[1:], "output_shape")
    if values.rank:
        require_shape(values.shape, indices.shape[:1], "sparse_values")
    dense = b.broadcast_to(require_rank(default, 0, "default_value"), b.sizes(shape))
    flat = b.zeros(indices.shape[:1], dtypes.INT64)
    for axis, index in enumerate(coordinates(b, indices)):
        check_range(b, index, dense.shape[axis], f"along axis {axis}, index")
        flat = flat * dense.shape[axis] + b.convert(index, dtypes.INT64)
    if validate_indices:
        previous = b.pad(flat, [1], [0], -1)[:-1]
        b.check(b.all(previous < flat), "the indices are out of order or repeated")
    return b.reshape(b.scatter("set", b.reshape(dense, [dense.size]), values, flat), dense.shape)


@host_kernel("SparseToDense")
def usual_sparse_to_dense(indices: Array, shape: Array, values: Array, default: Array) -> Any:
    """Parsed strings come this way, in a number that differs from call to call."""
    if shape.ndim != 1 or default.ndim or values.shape != indices.shape[:1]:
        return NotImplemented
    flat = flat_positions(indices, sizes := shape.tolist())
    if flat is None or np.count_nonzero(flat[1:] <= flat[:-1]):
        return NotImplemented
    dense = default.repeat(math.prod(sizes))
    dense[flat] = values
    return dense.reshape(sizes)
