"""Writing elements by index."""

from __future__ import annotations

from headrace import dtypes
from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value
from headrace.ops.arrays.checks import (
    check_range,
    coordinates,
    is_empty,
    preceding,
    require_min_rank,
    require_rank,
    require_shape,
    validate_policy,
)
from headrace.ops.arrays.combining import scatter
from headrace.ops.arrays.selection import flat_positions
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering

_KINDS = {"Update": "set", "Add": "add", "Sub": "sub", "Mul": "mul", "Div": "div"}
_KINDS |= {"Max": "max", "Min": "min"}


def kind_of(b: OpBuilder) -> str:
    """How the node combines old and new elements, which the end of its op's name says."""
    return next(kind for word, kind in _KINDS.items() if b.node_op.endswith(word))


def combine(
    b: OpBuilder, kind: str, x: Value, updates: Value, *indices: Value, in_range: bool = False
) -> Value:
    if kind in ("max", "min") and dtypes.is_float(x.dtype):
        # A NaN that is already there stays, but one among the updates loses.
        loser = dtypes.lowest(x.dtype) if kind == "max" else dtypes.highest(x.dtype)
        updates = b.select(b.is_nan(updates), loser, updates)
    return scatter(b, kind, x, updates, *indices, in_range=in_range)


def scatter_at_coordinates(
    b: OpBuilder, kind: str, x: Value, indices: Value, updates: Value, policy: str
) -> Value:
    """The last axis of `indices` holds coordinates on the first axes of `x`."""
    depth = int(require_min_rank(indices, 2, "indices").shape[-1])
    if not 1 <= depth <= x.rank:
        raise InvalidArgumentError(f"cannot index shape {list(x.shape)} by {depth} coordinates")
    require_shape(updates.shape, indices.shape[:-1] + x.shape[depth:], "updates")
    b.check(~is_empty(b, x.size) | is_empty(b, indices.size), "cannot scatter into an empty tensor")
    at = coordinates(b, indices)
    if policy != "IGNORE":
        for axis, index in enumerate(at):
            check_range(b, index, x.shape[axis], f"along axis {axis}, index")
    return combine(b, kind, x, updates, *at, in_range=True)  # or there is an element to clamp to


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
    if (flat := flat_positions(b, indices, dense)) is None:
        flat = b.zeros(indices.shape[:1], dtypes.INT64)
        for axis, index in enumerate(coordinates(b, indices)):
            check_range(b, index, dense.shape[axis], f"along axis {axis}, index")
            flat = flat * dense.shape[axis] + b.convert(index, dtypes.INT64)
        if validate_indices:
            b.check(
                b.all(preceding(b, flat, -1) < flat), "the indices are out of order or repeated"
            )
    result = b.scatter("set", b.reshape(dense, [dense.size]), values, flat, in_range=True)
    return b.reshape(result, dense.shape)
