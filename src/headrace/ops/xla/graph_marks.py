"""The graph's ops that tell XLA of devices, and of bounds on sizes."""

from __future__ import annotations

import itertools
import math
from typing import Any

from headrace import dtypes
from headrace.dtypes import DType
from headrace.errors import UnimplementedError
from headrace.formats.stablehlo.dimension_numbers import parse_numbers
from headrace.graph.model import PartialShape
from headrace.ir import primitives, sizes
from headrace.ir.core import Value
from headrace.ops.arrays.checks import require_rank
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering
from headrace.ops.state.variables import assign_variable, read_variable
from headrace.ops.xla.rules import common_shape, one_for_each, other_axes, require
from headrace.ops.xla.sharding import SEVERAL_DEVICES, require_one_device
from headrace.state.resources import Variable

_MAX_LOOK_THROUGH = 8


@lowering("XlaSharding", "XlaOptimizationBarrier", forwards=True)
def mark(b: OpBuilder, x: Any) -> Any:
    return x


@lowering("XlaSpmdFullToShardShape")
def full_to_shard(b: OpBuilder, x: Value, *, manual_sharding: bytes, dim: int) -> Value:
    tiles = parse_numbers("Sharding", manual_sharding)["tile_assignment_dimensions"][: x.rank]
    if any(count > 1 for axis, count in enumerate(tiles) if dim in (-1, axis)):
        raise UnimplementedError(SEVERAL_DEVICES)
    return x


@lowering("XlaSpmdShardToFullShape")
def shard_to_full(b: OpBuilder, x: Value, *, full_shape: PartialShape) -> Value:
    if any(n is not None and size != n for size, n in zip(x.shape, full_shape or ())):
        raise UnimplementedError(SEVERAL_DEVICES)
    return x


@lowering("XlaReplicaId")
def replica_id(b: OpBuilder) -> Value:
    return b.const(0, dtypes.INT32)


@lowering("XlaAllReduce", "XlaReduceScatter")
def collective(b: OpBuilder, x: Value, groups: Value, axis: Value | None = None) -> Value:
    require_one_device(b.array(require_rank(groups, 2, "group_assignment")))
    return x


@lowering("XlaSetBound")
def set_bound(b: OpBuilder, size: Value, bound: Value) -> Value:
    require_rank(bound, 0, "the bound")
    return require_rank(size, 0, "the input")


@lowering("XlaSetDynamicDimensionSize")
def set_size(b: OpBuilder, x: Value, dimension: Value, size: Value) -> Value:
    axis = b.integer(require_rank(dimension, 0, "dim_index"))
    other_axes(x.rank, [axis])
    part = b.slice_axis(x, axis, 0, b.size(require_rank(size, 0, "the size")))
    b.facts.put(("padded", part, axis), x)
    return part


def _with_padding(b: OpBuilder, x: Value, axis: int, depth: int = 0) -> Value | None:
    """What XLA holds behind the size that was set, as far as that is defined."""
    whole: Value | None = b.facts.get(("padded", x, axis))
    if whole is not None or x.op not in primitives.ELEMENTWISE or depth > _MAX_LOOK_THROUGH:
        return whole
    found = [_with_padding(b, operand, axis, depth + 1) for operand in x.operands]
    if (shape := next((each.shape for each in found if each is not None), None)) is None:
        return None
    operands = [
        _padded_to(b, old, axis, shape[axis]) if new is None else new
        for old, new in zip(x.operands, found)
    ]
    return b.emit(x.op, b.broadcast(*operands), **x.attrs)


def _padded_to(b: OpBuilder, x: Value, axis: int, size: sizes.Size) -> Value:
    return b.take(x, b.iota(size), axis)  # the last row goes on


@lowering("XlaRemoveDynamicDimensionSize")
def remove_size(b: OpBuilder, x: Value, dimension: Value) -> Value:
    axis = b.integer(require_rank(dimension, 0, "dim_index"))
    other_axes(x.rank, [axis])
    whole = _with_padding(b, x, axis)
    return x if whole is None else whole


def _checked_grid(rank: int, counts: list[int], paddings: list[int], total: int) -> list[int]:
    """The paddings, for each axis."""
    paddings = paddings or [0] * rank
    one_for_each(rank, counts=counts, paddings=paddings)
    is_valid = min(counts, default=1) > 0 and min(paddings, default=0) >= 0
    require(is_valid and math.prod(counts) == total, f"{counts} do not make {total} parts")
    return paddings


@lowering("XlaSplitND")
def split(
    b: OpBuilder, x: Value, *, N: int, num_splits: list[int], paddings: list[int]
) -> list[Value]:
    paddings = _checked_grid(x.rank, num_splits, paddings, N)
    x = b.pad(x, [0] * x.rank, paddings, b.zeros((), x.dtype))
    is_even = all(size % count == 0 for size, count in zip(x.shape, num_splits))
    require(is_even, f"{x} cannot be cut into {num_splits} equal parts")
    shape = [size // count for size, count in zip(x.shape, num_splits)]
    corners = itertools.product(*map(range, num_splits))
    return [b.slice(x, [i * size for i, size in zip(corner, shape)], shape) for corner in corners]


@lowering("XlaConcatND")
def join(b: OpBuilder, parts: list[Value], *, num_concats: list[int], paddings: list[int]) -> Value:
    rank = len(common_shape(parts))
    paddings = _checked_grid(rank, num_concats, paddings, len(parts))
    for axis, count in reversed(list(enumerate(num_concats))):
        parts = [b.concat(parts[i : i + count], axis) for i in range(0, len(parts), count)]
    return b.slice(parts[0], [0] * rank, [n - extra for n, extra in zip(parts[0].shape, paddings)])


@lowering("ReadVariableXlaSplitND")
def read_split(
    b: OpBuilder,
    variable: Variable,
    *,
    T: DType,
    N: int,
    num_splits: list[int],
    paddings: list[int],
) -> list[Value]:
    x = read_variable(b, variable, dtype=T)
    return split(b, x, N=N, num_splits=num_splits, paddings=paddings)


@lowering("AssignVariableXlaConcatND", writes=True)
def assign_joined(
    b: OpBuilder,
    variable: Variable,
    parts: list[Value],
    *,
    num_concats: list[int],
    paddings: list[int],
) -> None:
    x = join(b, parts, num_concats=num_concats, paddings=paddings)
    assign_variable(b, variable, x, validate_shape=False)
