"""Slices. One that starts at another place in each row becomes a gather."""

from __future__ import annotations

from typing import Any

from headrace.graph.model import Node
from headrace.vectorizer.batch import Batch
from headrace.vectorizer.families import SLICE_MASKS
from headrace.vectorizer.registry import rule
from headrace.vectorizer.values import Declined, Tensor, Value


def item(b: Batch, vector: Value, position: int) -> Value:
    if vector.parts:
        return vector.parts[position]
    if vector.is_stacked:
        return Value(b.op("GatherV2", vector, position, 1), (), True)
    bounds = [position], [position + 1], [1]
    return Value(b.op("StridedSlice", vector, *bounds, shrink_axis_mask=1), (), False)


def clamped(b: Batch, index: Tensor, size: Tensor) -> Tensor:
    """A bound of a slice, as Python reads it."""
    return b.op("Minimum", b.op("Maximum", _from_start(b, index, size), 0), size)


def _from_start(b: Batch, index: Tensor, size: Tensor) -> Tensor:
    return b.op("SelectV2", b.op("Less", index, 0), b.op("AddV2", index, size), index)


def _windows(b: Batch, x: Tensor, axis: int, starts: Tensor, length: Any) -> Tensor:
    offsets = b.op("Range", 0, length, 1, Tidx=starts.dtype)
    return b.op("GatherV2", x, b.op("AddV2", b.widened(starts, 1), offsets), axis + 1, batch_dims=1)


@rule("Slice")
def slice_(b: Batch, node: Node, x: Value, begin: Value, size: Value) -> list[Tensor]:
    if not begin.is_stacked:
        return b.copy(node, x, b.join([0], begin), b.join([-1], b.shared(size, "size")))
    sizes = b.known(size, "size")
    if begin.shape != (x.rank,) or len(sizes) != x.rank:
        raise Declined("its start does not match its input's rank")
    starts = [item(b, begin, axis) for axis in range(x.rank)]
    for axis, start in enumerate(starts):
        if sizes[axis] == -1:
            if x.sizes[axis] is None:
                raise Declined("the size of its result is not known")
            sizes[axis] = x.sizes[axis] - b.known(start, "start")
    if min(sizes) < 0:
        raise Declined("a size is negative")
    room = b.op("Sub", b.row_shape(x, begin.dtype), sizes)
    fits = b.op("LogicalAnd", b.op("GreaterEqual", begin, 0), b.op("LessEqual", begin, room))
    b.check(fits, "a slice reaches outside its input")
    result = b.stacked(x)
    for axis, start in enumerate(starts):
        if sizes[axis] != x.sizes[axis]:
            result = _windows(b, result, axis, b.stacked(start), sizes[axis])
    return [b.op("Identity", result)]


@rule("StridedSlice")
def strided_slice(
    b: Batch, node: Node, x: Value, begin: Value, end: Value, strides: Value
) -> list[Tensor]:
    masks = {name: node.attrs[name] for name in SLICE_MASKS}
    if begin.is_stacked or end.is_stacked:
        return [_slice_of_each_row(b, masks, x, begin, end, b.known(strides, "stride"))]
    return [_slice_of_all(b, masks, x.tensor, begin, end, b.shared(strides, "stride"))]


def _slice_of_all(b: Batch, masks: dict[str, int], x: Tensor, *bounds: Any) -> Tensor:
    moved = {name: mask << 1 | (name in SLICE_MASKS[:2]) for name, mask in masks.items()}
    return b.op("StridedSlice", x, *(b.join([n], v) for n, v in zip((0, 0, 1), bounds)), **moved)


def _slice_of_each_row(
    b: Batch, masks: dict[str, int], x: Value, begin: Value, end: Value, strides: list[int]
) -> Tensor:
    if masks["ellipsis_mask"] or masks["new_axis_mask"] or len(strides) > x.rank:
        raise Declined("its bounds differ between elements, and it has an ellipsis or a new axis")
    bounds = [(item(b, begin, axis), item(b, end, axis)) for axis in range(len(strides))]
    varying = [axis for axis, pair in enumerate(bounds) if any(v.is_stacked for v in pair)]
    if any(strides[axis] != 1 for axis in varying):
        raise Declined("its bounds differ between elements, and it has a stride")
    if not x.is_stacked and varying == [0] and len(strides) == 1 and masks["shrink_axis_mask"]:
        index = _from_start(b, b.stacked(bounds[0][0]), b.row_size(x, 0, begin.dtype))
        return b.op("GatherV2", x, index, 0)
    result, rest = b.stacked(x), dict(masks)
    for axis in varying:
        (first, last), size, bit = bounds[axis], b.row_size(x, axis, begin.dtype), 1 << axis
        if masks["shrink_axis_mask"] & bit:
            result = _windows(b, result, axis, _from_start(b, b.stacked(first), size), 1)
            continue
        if not b.uniform_outputs or (masks["begin_mask"] | masks["end_mask"]) & bit:
            raise Declined("the size of its result may differ between elements")
        starts, ends = (clamped(b, b.stacked(bound), size) for bound in (first, last))
        lengths = b.op("Maximum", b.op("Sub", ends, starts), 0)
        length = b.op("Max", lengths, 0)
        b.check(b.op("Equal", lengths, length), "the elements differ in shape")
        result = _windows(b, result, axis, starts, length)
        rest["begin_mask"] |= bit
        rest["end_mask"] |= bit
    zero, one = b.const(0, begin.dtype), b.const(1, begin.dtype)
    pairs = [(zero, one) if axis in varying else pair for axis, pair in enumerate(bounds)]
    shared = [b.op("Pack", list(side)) for side in zip(*pairs)]
    return _slice_of_all(b, rest, result, *shared, b.const(strides, begin.dtype))
