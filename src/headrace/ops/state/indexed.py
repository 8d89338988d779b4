"""Reading and writing chosen elements of a variable."""

from __future__ import annotations

from headrace import dtypes
from headrace.dtypes import DType
from headrace.ir.core import Value
from headrace.ops.arrays import scatters
from headrace.ops.arrays.checks import check_range, require_min_rank, require_shape, validate_policy
from headrace.ops.arrays.gathers import gather_along, gather_nd
from headrace.ops.arrays.slices import strided_slice_update
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering
from headrace.ops.state.variables import read_variable, variable_of
from headrace.state.resources import Reference, Variable


def _both_kinds(stem: str, *endings: str) -> list[str]:
    """The ops for reference variables and for resource variables."""
    return [prefix + stem + ending for prefix in ("", "Resource") for ending in endings]


@lowering("ResourceGather")
def resource_gather(
    b: OpBuilder, resource: Variable, indices: Value, *, batch_dims: int, dtype: DType
) -> Value:
    batch = batch_dims + indices.rank if batch_dims < 0 else batch_dims
    return gather_along(b, read_variable(b, resource, dtype=dtype), indices, batch, batch)


@lowering("ResourceGatherNd")
def resource_gather_nd(b: OpBuilder, resource: Variable, indices: Value, *, dtype: DType) -> Value:
    return gather_nd(b, read_variable(b, resource, dtype=dtype), indices)


@lowering(*_both_kinds("Scatter", "Update", "Add", "Sub", "Mul", "Div", "Max", "Min"), writes=True)
def scatter_rows(
    b: OpBuilder, handle: Variable | Reference, indices: Value, updates: Value
) -> Variable | Reference:
    variable, kind = variable_of(handle), scatters.kind_of(b)
    x = require_min_rank(read_variable(b, variable, dtype=updates.dtype), 1, "the variable")
    if updates.rank:
        require_shape(updates.shape, indices.shape + x.shape[1:], "updates")
    check_range(b, indices, x.shape[0])
    if kind == "div" and dtypes.is_integer(x.dtype):
        b.check(b.all(b.not_equal(updates, 0)), "integer division by zero")
    b.write(variable, scatters.combine(b, kind, x, updates, indices))
    return handle


@lowering(
    *_both_kinds("ScatterNd", "Update", "Add", "Sub", "Max", "Min"),
    writes=True,
    validate=validate_policy,
)
def scatter_nd(
    b: OpBuilder,
    handle: Variable | Reference,
    indices: Value,
    updates: Value,
    *,
    bad_indices_policy: str,
) -> Variable | Reference:
    variable, kind = variable_of(handle), scatters.kind_of(b)
    x = read_variable(b, variable, dtype=updates.dtype)
    x = scatters.scatter_like_variable(b, kind, x, indices, updates, bad_indices_policy)
    b.write(variable, x)
    return handle


@lowering(*_both_kinds("StridedSlice", "Assign"), writes=True)
def strided_slice_assign(
    b: OpBuilder,
    handle: Variable | Reference,
    begin: Value,
    end: Value,
    strides: Value,
    value: Value,
) -> Variable | Reference:
    variable = variable_of(handle)
    x = read_variable(b, variable, dtype=value.dtype)
    b.write(variable, strided_slice_update(b, x, begin, end, strides, value))
    return handle
