"""Reductions over the rows that share a segment id."""

from __future__ import annotations

from typing import Any

from headrace import dtypes
from headrace.dtypes import DType
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.sizes import Size
from headrace.ops.arrays.checks import (
    as_indices,
    check_range,
    count_above,
    count_of,
    is_empty,
    preceding,
    require_min_rank,
    require_rank,
    require_shape,
)
from headrace.ops.arrays.combining import scatter, scatter_into
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering
from headrace.ops.sparse.entries import grouped

_KINDS = {"Sum": "add", "Prod": "mul", "Max": "max", "Min": "min"}
_LONGEST_CHAIN = 1024
WEIGHTINGS = "Sum", "Mean", "SqrtN"


def _empty_value(kind: str, dtype: DType) -> Any:
    if kind in ("add", "mul"):
        return int(kind == "mul")
    if kind == "max":
        return dtypes.finite_lowest(dtype)
    return dtypes.highest(dtype) if dtypes.is_integer(dtype) else -dtypes.finite_lowest(dtype)


# Only XLA has kernels for the sorted V2 ops, and it does not hold them to their order.
@lowering(*(op for word in _KINDS for op in (f"UnsortedSegment{word}", f"Segment{word}V2")))
def unsorted_segments(b: OpBuilder, data: Value, ids: Value, num_segments: Value) -> Value:
    require_shape(ids.shape, data.shape[: ids.rank], "segment_ids")
    count, ids = count_of(b, num_segments, "num_segments"), as_indices(b, ids)
    # Rows with a negative id are left out.
    most, limit = b.convert(b.reduce("max", ids), dtypes.INT64), b.const(count, dtypes.INT64)
    is_ignored = is_empty(b, data.size)  # then TensorFlow does not look
    b.check((most < limit) | is_ignored, "segment id {} is not in [0, {})", most, limit)
    kind, shape = _kind(b), (count, *data.shape[ids.rank :])
    return scatter_into(b, kind, shape, _empty_value(kind, data.dtype), data, ids)


def _kind(b: OpBuilder) -> str:
    return next((kind for word, kind in _KINDS.items() if word in b.node_op), "add")


def _check_sorted(b: OpBuilder, ids: Value) -> None:
    b.check(b.all(preceding(b, ids, 0) <= ids), "the segment ids must be sorted and not negative")


def _weighted(b: OpBuilder, per_segment: Value, ids: Value) -> Value:
    """Each row divided by its segment's length, or by the root of that, as the op's name says."""
    if "Mean" not in b.node_op and "SqrtN" not in b.node_op:
        return per_segment
    zeros = b.zeros(per_segment.shape[:1], dtypes.INT32)
    lengths = b.maximum(b.scatter("add", zeros, b.const(1, dtypes.INT32), ids, in_range=True), 1)
    divisor = b.convert(lengths, per_segment.dtype)[(..., *[None] * (per_segment.rank - 1))]
    return b.elementwise("div", per_segment, b.sqrt(divisor) if "SqrtN" in b.node_op else divisor)


def reduce_rows(b: OpBuilder, kind: str, rows: Value, at: Value, count: Size) -> Value:
    """Each of `at` is below `count`. A segment with no rows gives 0, or 1 for a product."""
    start = b.full((count, *rows.shape[1:]), int(kind == "mul"), rows.dtype)
    if kind in ("max", "min"):
        start = b.scatter("set", start, rows, at, in_range=True)
    return scatter(b, kind, start, rows, at, in_range=True)


@lowering(*(f"Segment{word}" for word in (*_KINDS, "Mean")))
def sorted_segments(b: OpBuilder, data: Value, ids: Value) -> Value:
    require_shape(ids.shape, require_min_rank(data, 1, "data").shape[:1], "segment_ids")
    _check_sorted(b, ids)
    reduced = reduce_rows(b, _kind(b), b.widen(data), ids, count_above(b, ids))
    return b.convert(_weighted(b, reduced, ids), data.dtype)


@lowering(*(f"SparseSegment{word}{end}" for word in WEIGHTINGS for end in ("", "WithNumSegments")))
def sparse_segments(
    b: OpBuilder, data: Value, indices: Value, ids: Value, num_segments: Value | None = None
) -> Value:
    require_shape(ids.shape, require_rank(indices, 1, "indices").shape, "segment_ids")
    check_range(b, indices, require_min_rank(data, 1, "data").shape[0])
    _check_sorted(b, ids)
    if num_segments is None:
        count = count_above(b, ids)
    else:
        check_range(b, ids, count := count_of(b, num_segments, "num_segments"), "segment id")
    rows = b.widen(b.gather(data, indices, in_range=True))
    if dtypes.is_float(rows.dtype) and sizes.high(ids.size) > _LONGEST_CHAIN:
        rows = b.convert(rows, dtypes.FLOAT64)  # one chain would drift, where TensorFlow has blocks
    sums = reduce_rows(b, "add", rows, ids, count)
    return b.convert(_weighted(b, sums, ids), data.dtype)


@lowering(*(f"SparseSegment{word}Grad{end}" for word in WEIGHTINGS for end in ("", "V2")))
def sparse_segments_grad(
    b: OpBuilder, grad: Value, indices: Value, ids: Value, output_dim0: Value
) -> Value | tuple[Value, Value]:
    """The second version gives only the rows that are touched, and which they are."""
    count = count_of(b, output_dim0, "output_dim0")
    require_shape(ids.shape, require_rank(indices, 1, "indices").shape, "segment_ids")
    check_range(b, indices, count)
    check_range(b, ids, require_min_rank(grad, 1, "grad").shape[0], "segment id")
    rows = b.gather(_weighted(b, b.widen(grad), ids), ids, in_range=True)
    if not b.node_op.endswith("V2"):
        return b.convert(reduce_rows(b, "add", rows, indices, count), grad.dtype)
    _, firsts, groups = grouped(b, b.convert(indices, dtypes.INT64)[:, None])
    sums = reduce_rows(b, "add", rows, groups, firsts.size)
    return b.convert(sums, grad.dtype), b.gather(indices, firsts, in_range=True)
