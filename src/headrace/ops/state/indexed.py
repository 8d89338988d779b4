"""Reading and writing chosen elements of a variable."""

from __future__ import annotations

from headrace.dtypes import DType
from headrace.ir.core import Value
from headrace.ops.arrays.gathers import gather_along, gather_nd
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering
from headrace.ops.resources import Variable
from headrace.ops.state.variables import read_variable


@lowering("ResourceGather")
def resource_gather(
    b: OpBuilder, resource: Variable, indices: Value, *, batch_dims: int, dtype: DType
) -> Value:
    batch = batch_dims + indices.rank if batch_dims < 0 else batch_dims
    return gather_along(b, read_variable(b, resource, dtype=dtype), indices, batch, batch)


@lowering("ResourceGatherNd")
def resource_gather_nd(b: OpBuilder, resource: Variable, indices: Value, *, dtype: DType) -> Value:
    return gather_nd(b, read_variable(b, resource, dtype=dtype), indices)
