"""Constants, and the ops that move elements by fixed or polymorphic shapes."""

from __future__ import annotations

from collections.abc import Sequence

from headrace import dtypes
from headrace.dtypes import Array
from headrace.errors import UnimplementedError
from headrace.formats.stablehlo.model import TensorType, Unsupported
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.sizes import Size
from headrace.ops.arrays.checks import require_rank
from headrace.ops.builder import OpBuilder
from headrace.ops.xla.rules import (
    Ints,
    as_indices,
    custom_call,
    fixed_shape,
    one_for_each,
    other_axes,
    require,
    rule,
)


def size_vector(b: OpBuilder, x: Value) -> list[Size]:
    """The elements of an operand that has one or two for each axis."""
    require(x.size <= 128, f"{x} is too long for a shape")
    return b.sizes(x)


def shape_in(b: OpBuilder, x: Value) -> list[Size]:
    shape = size_vector(b, require_rank(x, 1, "a shape"))
    require(not any(size < 0 for size in shape), f"the shape {shape} has a negative size")
    return shape


@rule("constant")
def constant(b: OpBuilder, *, value: Array | Unsupported) -> Value:
    if isinstance(value, Unsupported):
        raise UnimplementedError(f"headrace does not support {value.what}")
    return b.constant(value)


@custom_call("AllocateBuffer")
def uninitialized(b: OpBuilder, *, result: TensorType, result_shapes: list[Value]) -> Value:
    return b.zeros(result_shape(b, result, result_shapes), result.dtype)


def result_shape(b: OpBuilder, result: TensorType, shapes: Sequence[Value]) -> Sequence[Size]:
    """Of a custom call's first result."""
    is_given = shapes and isinstance(shapes[0], Value)
    return shape_in(b, shapes[0]) if is_given else fixed_shape(result)


@rule("iota", "dynamic_iota")
def iota(
    b: OpBuilder, shape: Value | None = None, *, iota_dimension: int, result: TensorType
) -> Value:
    extents = fixed_shape(result) if shape is None else shape_in(b, shape)
    return b.positions(extents, iota_dimension, result.dtype)


@rule("get_dimension_size")
def dimension_size(b: OpBuilder, x: Value, *, dimension: int) -> Value:
    other_axes(x.rank, [dimension])
    return b.const(x.shape[dimension], dtypes.INT32)


@rule("set_dimension_size")
def set_dimension_size(b: OpBuilder, x: Value, size: Value, *, dimension: int) -> Value:
    other_axes(x.rank, [dimension])
    return b.slice_axis(x, dimension, 0, b.size(size))


@rule("reshape", "dynamic_reshape")
def reshape(b: OpBuilder, x: Value, shape: Value | None = None, *, result: TensorType) -> Value:
    return b.reshape(x, fixed_shape(result) if shape is None else shape_in(b, shape))


@rule("transpose")
def transpose(b: OpBuilder, x: Value, *, permutation: Ints) -> Value:
    return b.transpose(x, permutation)


@rule("reverse")
def reverse(b: OpBuilder, x: Value, *, dimensions: Ints) -> Value:
    return b.reverse(x, dimensions)


@rule("concatenate")
def concatenate(b: OpBuilder, first: Value, *rest: Value, dimension: int) -> Value:
    return b.concat([first, *rest], dimension)


def aligned(b: OpBuilder, x: Value, axes: Ints, rank: int) -> Value:
    """With its axes at these places among `rank`, and sizes of 1 between them."""
    one_for_each(x.rank, broadcast_dimensions=axes)
    other_axes(rank, axes)
    extents = dict(zip(axes, x.shape))
    x = b.transpose(x, sorted(range(x.rank), key=axes.__getitem__))
    return b.emit("reshape", [x], shape=tuple(extents.get(axis, 1) for axis in range(rank)))


@rule("broadcast_in_dim", "dynamic_broadcast_in_dim")
def broadcast_in_dim(
    b: OpBuilder,
    x: Value,
    shape: Value | None = None,
    *,
    broadcast_dimensions: Ints,
    result: TensorType,
) -> Value:
    extents = fixed_shape(result) if shape is None else shape_in(b, shape)
    return b.broadcast_to(aligned(b, x, broadcast_dimensions, len(extents)), extents)


@rule("broadcast")
def broadcast(b: OpBuilder, x: Value, *, broadcast_sizes: Ints) -> Value:
    return b.broadcast_to(x, (*broadcast_sizes, *x.shape))


@rule("slice")
def strided_slice(
    b: OpBuilder,
    x: Value,
    *,
    start_indices: Sequence[Size],
    limit_indices: Sequence[Size],
    strides: Ints,
) -> Value:
    one_for_each(x.rank, starts=start_indices, limits=limit_indices, strides=strides)
    require(min(strides, default=1) > 0, "its strides must be positive")
    counts = [
        sizes.ceildiv(z - a, step) for a, z, step in zip(start_indices, limit_indices, strides)
    ]
    return b.slice(x, start_indices, counts, strides)


def _difference(b: OpBuilder, limit: Value, start: Value) -> Value | None:
    """`limit - start`, if `limit` was built as `start` plus that."""
    shape = limit.shape
    if limit.op == start.op == "broadcast":
        limit, start = limit.operands[0], start.operands[0]
    if limit.op != "add" or start not in limit.operands:
        return None
    return b.broadcast_to(limit.operands[limit.operands[0] is start], shape)


@rule("real_dynamic_slice")
def real_dynamic_slice(b: OpBuilder, x: Value, start: Value, limit: Value, steps: Value) -> Value:
    """JAX also writes a `dynamic_slice` like this, if its sizes are polymorphic."""
    require(start.shape == limit.shape == steps.shape == (x.rank,), "it needs bounds for each axis")
    strides = b.integers(steps)
    lengths = _difference(b, limit, start) if set(strides) == {1} else None
    if lengths is not None and b.peek(start) is None:
        starts = [as_indices(b, start[axis]) for axis in range(x.rank)]
        return b.dynamic_slice(x, starts, b.sizes(lengths))
    first, last = b.sizes(start), b.sizes(limit)
    return strided_slice(b, x, start_indices=first, limit_indices=last, strides=strides)


@rule("dynamic_slice")
def dynamic_slice(b: OpBuilder, x: Value, *starts: Value, slice_sizes: Ints) -> Value:
    return b.dynamic_slice(x, [as_indices(b, start) for start in starts], slice_sizes)


@rule("dynamic_update_slice")
def dynamic_update_slice(b: OpBuilder, x: Value, update: Value, *starts: Value) -> Value:
    return b.dynamic_update_slice(x, update, [as_indices(b, start) for start in starts])


def padded(
    b: OpBuilder, x: Value, fill: Value, low: Sequence[Size], high: Sequence[Size], interior: Ints
) -> Value:
    """A negative amount removes elements."""
    one_for_each(x.rank, low_padding=low, high_padding=high, interior_padding=interior)
    before, after = ([sizes.maximum(n, 0) for n in side] for side in (low, high))
    x = b.pad(x, before, after, fill, interior)
    starts = [n - amount for n, amount in zip(before, low)]
    shape = [n - start - (z - end) for n, start, z, end in zip(x.shape, starts, after, high)]
    return x if sizes.same_shape(shape, x.shape) else b.slice(x, starts, shape)


@rule("pad")
def pad(
    b: OpBuilder,
    x: Value,
    fill: Value,
    *,
    edge_padding_low: Ints,
    edge_padding_high: Ints,
    interior_padding: Ints,
) -> Value:
    return padded(b, x, fill, edge_padding_low, edge_padding_high, interior_padding)


@rule("dynamic_pad")
def dynamic_pad(b: OpBuilder, x: Value, fill: Value, low: Value, high: Value, gaps: Value) -> Value:
    interior = [int(gap) for gap in size_vector(b, gaps)]
    return padded(b, x, fill, size_vector(b, low), size_vector(b, high), interior)
