"""Matrix products, the cross product, and biases."""

from __future__ import annotations

from headrace import dtypes
from headrace.dtypes import DType
from headrace.errors import FailedPreconditionError, InvalidArgumentError
from headrace.ir.core import Value
from headrace.ops.arrays.checks import require_rank
from headrace.ops.builder import OpBuilder
from headrace.ops.maths.common import adjoint_of, along, require_same_shape
from headrace.ops.registry import lowering


@lowering("MatMul")
def matmul(b: OpBuilder, x: Value, y: Value, *, transpose_a: bool, transpose_b: bool) -> Value:
    require_rank(x, 2, "the left operand")
    require_rank(y, 2, "the right operand")
    left = b.transpose(x, (1, 0)) if transpose_a else x
    return b.dot(left, b.transpose(y, (1, 0)) if transpose_b else y)


@lowering("SparseMatMul")
def sparse_matmul(
    b: OpBuilder, x: Value, y: Value, *, transpose_a: bool, transpose_b: bool
) -> Value:
    """Both operands are dense tensors; that they hold many zeros is only a hint."""
    x, y = b.convert(x, dtypes.FLOAT32), b.convert(y, dtypes.FLOAT32)
    return matmul(b, x, y, transpose_a=transpose_a, transpose_b=transpose_b)


@lowering("BatchMatMulV2")
def batch_matmul_v2(b: OpBuilder, x: Value, y: Value, *, adj_x: bool, adj_y: bool) -> Value:
    return b.matmul(adjoint_of(b, x) if adj_x else x, adjoint_of(b, y) if adj_y else y)


@lowering("BatchMatMul")
def batch_matmul(b: OpBuilder, x: Value, y: Value, *, adj_x: bool, adj_y: bool) -> Value:
    if x.shape[:-2] != y.shape[:-2]:
        raise InvalidArgumentError(f"shapes {list(x.shape)} and {list(y.shape)} differ in batch")
    return batch_matmul_v2(b, x, y, adj_x=adj_x, adj_y=adj_y)


@lowering("BatchMatMulV3")
def batch_matmul_v3(
    b: OpBuilder, x: Value, y: Value, *, adj_x: bool, adj_y: bool, Tout: DType
) -> Value:
    return batch_matmul_v2(b, b.convert(x, Tout), b.convert(y, Tout), adj_x=adj_x, adj_y=adj_y)


@lowering("Cross")
def cross(b: OpBuilder, x: Value, y: Value) -> Value:
    require_same_shape(x, y)
    if not x.rank or x.shape[-1] != 3:
        raise FailedPreconditionError(f"the last axis of shape {list(x.shape)} must have size 3")
    pairs = (1, 2), (2, 0), (0, 1)
    return b.stack([x[..., i] * y[..., j] - x[..., j] * y[..., i] for i, j in pairs], -1)


def _channel_axis(x: Value, data_format: str) -> int:
    if x.rank < 2:
        raise InvalidArgumentError(f"the input must have rank 2 or more, not shape {list(x.shape)}")
    return 1 if data_format == "NCHW" else x.rank - 1


@lowering("BiasAdd", "BiasAddV1")
def bias_add(b: OpBuilder, value: Value, bias: Value, *, data_format: str = "NHWC") -> Value:
    axis = _channel_axis(value, data_format)
    if bias.shape != (value.shape[axis],):
        shapes = f"{list(bias.shape)} does not fit axis {axis} of shape {list(value.shape)}"
        raise InvalidArgumentError(f"a bias of shape {shapes}")
    return value + along(b, bias, axis, value.rank)


@lowering("BiasAddGrad")
def bias_add_grad(b: OpBuilder, out_backprop: Value, *, data_format: str) -> Value:
    channels = _channel_axis(out_backprop, data_format)
    return b.sum(out_backprop, [axis for axis in range(out_backprop.rank) if axis != channels])
