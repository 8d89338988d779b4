"""Gathers, scatters and table lookups."""

from __future__ import annotations

from headrace import dtypes
from headrace.graph.model import Node
from headrace.vectorizer.batch import Batch, shift
from headrace.vectorizer.registry import rule
from headrace.vectorizer.values import Declined, Tensor, Value


@rule("GatherV2")
def gather(b: Batch, node: Node, x: Value, indices: Value, axis: Value) -> list[Tensor]:
    along, batch_dims = shift(b.known(axis, "axis"), x.rank), node.attrs["batch_dims"]
    if batch_dims < 0:
        batch_dims += indices.rank
    if not indices.is_stacked and not batch_dims:
        return b.ops("GatherV2", x, indices, along)
    if x.is_stacked or batch_dims:
        return b.ops("GatherV2", b.stacked(x), b.stacked(indices), along, batch_dims=batch_dims + 1)
    found, at = b.op("GatherV2", x, indices, along - 1), along - 1
    others = [other for other in range(x.rank + indices.rank) if other != at]
    return b.ops("Transpose", found, [at, *others]) if at else [found]


@rule("ResourceGather")
def resource_gather(b: Batch, node: Node, variable: Value, indices: Value) -> list[Tensor]:
    if node.attrs["batch_dims"]:
        raise Declined("it has batch axes of its own")
    return b.copy(node, variable, indices)


def _with_row_numbers(b: Batch, indices: Value) -> Tensor:
    """Coordinates in the batch, from coordinates in a row."""
    if not indices.rank:
        raise Declined("its indices are a scalar")
    coordinates = b.stacked(indices)
    outer = b.op("StridedSlice", b.op("Shape", coordinates), [0], [-1], [1])
    numbers = b.widened(b.cast(b.row_numbers(), indices.dtype), indices.rank)
    return b.op("ConcatV2", [b.op("BroadcastTo", numbers, b.join(outer, [1])), coordinates], -1)


@rule("GatherNd")
def gather_nd(b: Batch, node: Node, x: Value, indices: Value) -> list[Tensor]:
    return b.copy(
        node, x, _with_row_numbers(b, indices) if x.is_stacked or not indices.rank else indices
    )


def _scatter_indices(b: Batch, indices: Value, updates: Value) -> Tensor:
    if indices.rank < 2 or updates.rank < indices.rank - 1:
        raise Declined("its indices are not a list of coordinates")
    return _with_row_numbers(b, indices)


@rule("ScatterNd")
def scatter_nd(b: Batch, node: Node, indices: Value, updates: Value, shape: Value) -> list[Tensor]:
    whole = b.batch_shape(b.shared(shape, "shape"))
    return b.copy(node, _scatter_indices(b, indices, updates), b.stacked(updates), whole)


@rule(*(f"TensorScatter{kind}" for kind in ("Update", "Add", "Sub", "Min", "Max")))
def tensor_scatter(b: Batch, node: Node, x: Value, indices: Value, updates: Value) -> list[Tensor]:
    return b.copy(node, b.stacked(x), _scatter_indices(b, indices, updates), b.stacked(updates))


@rule(*(f"UnsortedSegment{kind}" for kind in ("Sum", "Prod", "Min", "Max")))
def unsorted_segments(b: Batch, node: Node, x: Value, ids: Value, segments: Value) -> Tensor:
    """Each row gets segments of its own. A negative id still drops its value."""
    count = b.cast(b.shared(segments, "number of segments"), dtypes.INT64)
    given = b.cast(b.stacked(ids), dtypes.INT64)
    b.check(b.op("Less", given, count), "a segment id is out of range")
    offsets = b.widened(b.op("Mul", b.row_numbers(dtypes.INT64), count), ids.rank)
    moved = b.op("SelectV2", b.op("Less", given, 0), given, b.op("AddV2", given, offsets))
    flat = b.op(node.op, b.stacked(x), moved, b.op("Mul", count, b.count(dtypes.INT64)))
    row = b.join(b.op("Pack", [count]), b.sizes_from(flat, 1, dtypes.INT64))
    return b.op("Reshape", flat, b.batch_shape(row))


@rule("LookupTableFindV2")
def lookup(b: Batch, node: Node, table: Value, keys: Value, default: Value) -> list[Tensor]:
    if default.rank and keys.shape != ():
        raise Declined("its default may be one for each key")
    return b.copy(node, table, keys, b.shared(default, "default"))
