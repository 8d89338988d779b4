"""Ops that tell a tensor's shape, compute with shapes, or view a tensor in another."""

from __future__ import annotations

from typing import Any

from headrace import dtypes
from headrace.dtypes import DType
from headrace.errors import InvalidArgumentError
from headrace.graph.model import PartialShape
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.shaping import broadcast_shapes
from headrace.ir.sizes import Shape, Size
from headrace.ops.arrays.checks import check_range, require_rank
from headrace.ops.builder import OpBuilder
from headrace.ops.flow.variants import shape_of
from headrace.ops.maths.unbroadcast import stretched_axes
from headrace.ops.registry import lowering


def shape_input(b: OpBuilder, shape: Value) -> list[Size]:
    """The sizes in a vector. Old graphs give a scalar for a vector of one."""
    return b.sizes(require_rank(shape, 1, "the shape") if shape.rank else shape)


@lowering("Shape")
def shape(b: OpBuilder, x: Any, *, out_type: DType) -> Value:
    return b.from_sizes(shape_of(x), out_type)


@lowering("ShapeN")
def shape_n(b: OpBuilder, inputs: list[Any], *, out_type: DType) -> list[Value]:
    return [shape(b, x, out_type=out_type) for x in inputs]


@lowering("Size")
def size(b: OpBuilder, x: Any, *, out_type: DType) -> Value:
    return b.const(sizes.product(shape_of(x)), out_type)


@lowering("Rank")
def rank(b: OpBuilder, x: Any) -> Value:
    return b.const(len(shape_of(x)), dtypes.INT32)


@lowering("EnsureShape")
def ensure_shape(b: OpBuilder, x: Any, *, shape: PartialShape) -> Any:
    actual = shape_of(x)
    if shape is not None and (
        len(shape) != len(actual)
        or any(wanted is not None and have != wanted for have, wanted in zip(actual, shape))
    ):
        raise InvalidArgumentError(f"shape {list(actual)} is not compatible with {list(shape)}")
    return x


@lowering("Reshape")
def reshape(b: OpBuilder, x: Value, shape: Value) -> Value:
    return b.reshape(x, shape_input(b, shape))


@lowering("ExpandDims")
def expand_dims(b: OpBuilder, x: Value, axis: Value) -> Value:
    return b.expand_dims(x, b.integer(axis))


@lowering("Squeeze")
def squeeze(b: OpBuilder, x: Value, *, squeeze_dims: list[int]) -> Value:
    return b.squeeze(x, squeeze_dims or [axis for axis, n in enumerate(x.shape) if n == 1])


@lowering("Transpose")
def transpose(b: OpBuilder, x: Value, perm: Value) -> Value:
    return b.transpose(x, b.integers(require_rank(perm, 1, "perm")))


@lowering("ConjugateTranspose")
def conjugate_transpose(b: OpBuilder, x: Value, perm: Value) -> Value:
    return b.conj(transpose(b, x, perm))


@lowering("BroadcastTo")
def broadcast_to(b: OpBuilder, x: Value, shape: Value) -> Value:
    return b.broadcast_to(x, shape_input(b, shape))


@lowering("Tile")
def tile(b: OpBuilder, x: Value, multiples: Value) -> Value:
    counts = b.sizes(require_rank(multiples, 1, "multiples"))
    if len(counts) != x.rank or any(count < 0 for count in counts):
        raise InvalidArgumentError(f"cannot tile shape {list(x.shape)} by {counts}")
    spaced = b.reshape(x, [size for n in x.shape for size in (1, n)])
    copies = b.broadcast_to(spaced, [size for pair in zip(counts, x.shape) for size in pair])
    return b.reshape(copies, [count * n for count, n in zip(counts, x.shape)])


@lowering("UnravelIndex")
def unravel_index(b: OpBuilder, indices: Value, dims: Value) -> Value:
    if indices.rank > 1 or indices.size < 1:
        raise InvalidArgumentError(f"indices must be a scalar or a filled vector, not {indices}")
    b.check(b.all(require_rank(dims, 1, "dims") > 0), "dims must be positive")
    wide = b.convert(dims, dtypes.INT64)
    count = b.reduce("mul", wide)
    b.check(count <= dtypes.highest(dims.dtype), "{} elements are too many to index", count)
    check_range(b, indices, count)
    strides = b.convert(count / b.cumulative("mul", wide, 0), dims.dtype)
    column = (*dims.shape, *(1,) * indices.rank)
    return b.rem(indices / b.reshape(strides, column), b.reshape(dims, column))


def _two_shapes(b: OpBuilder, s0: Value, s1: Value) -> list[Shape]:
    return [tuple(b.sizes(require_rank(s, 1, "a shape"))) for s in (s0, s1)]


@lowering("BroadcastArgs")
def broadcast_args(b: OpBuilder, s0: Value, s1: Value) -> Value:
    return b.from_sizes(broadcast_shapes(*_two_shapes(b, s0, s1)), s0.dtype)


@lowering("BroadcastGradientArgs")
def broadcast_gradient_args(b: OpBuilder, s0: Value, s1: Value) -> tuple[Value, Value]:
    left, right = _two_shapes(b, s0, s1)
    if sizes.computed_in((left, right)):
        first, second = stretched_axes(b, left, right, s0.dtype)
        return first, second
    rank = len(broadcast_shapes(left, right))
    alike = len(left) == len(right) and left == right

    def summed_axes(shape: Shape) -> Value:
        padded = () if alike else (1,) * (rank - len(shape)) + shape
        return b.from_sizes([axis for axis, n in enumerate(padded) if n == 1], s0.dtype)

    return summed_axes(left), summed_axes(right)
