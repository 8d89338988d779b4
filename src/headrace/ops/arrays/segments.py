"""Reductions over the rows that share a segment id, where an input gives the count of segments."""

from __future__ import annotations

from typing import Any

from headrace import dtypes
from headrace.dtypes import DType
from headrace.ir.core import Value
from headrace.ir.sizes import Size
from headrace.ops.arrays.checks import (
    as_indices,
    check_range,
    count_of,
    require_min_rank,
    require_rank,
    require_shape,
)
from headrace.ops.arrays.combining import scatter
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering

_KINDS = {"Sum": "add", "Prod": "mul", "Max": "max", "Min": "min"}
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
    is_empty = b.equal(b.const(data.size, dtypes.INT64), 0)  # then TensorFlow does not look
    b.check((most < limit) | is_empty, "segment id {} is not in [0, {})", most, limit)
    kind = next(kind for word, kind in _KINDS.items() if word in b.node_op)
    start = b.full((count, *data.shape[ids.rank :]), _empty_value(kind, data.dtype), data.dtype)
    return scatter(b, kind, start, data, ids)


def _check_pairs(b: OpBuilder, indices: Value, rows: Size, ids: Value, segments: Size) -> None:
    require_shape(ids.shape, require_rank(indices, 1, "indices").shape, "segment_ids")
    check_range(b, indices, rows)
    check_range(b, ids, segments, "segment id")


def _weighted(b: OpBuilder, per_segment: Value, ids: Value) -> Value:
    """Each row divided by its segment's length, or by the root of that, as the op's name says."""
    if "Sum" in b.node_op:
        return per_segment
    zeros = b.zeros(per_segment.shape[:1], dtypes.INT32)
    lengths = b.maximum(b.scatter("add", zeros, b.const(1, dtypes.INT32), ids), 1)
    divisor = b.convert(lengths, per_segment.dtype)[(..., *[None] * (per_segment.rank - 1))]
    return per_segment / (b.sqrt(divisor) if "SqrtN" in b.node_op else divisor)


def _sum_rows(b: OpBuilder, rows: Value, at: Value, count: Size) -> Value:
    return b.scatter("add", b.zeros((count, *rows.shape[1:]), rows.dtype), rows, at)


@lowering(*(f"SparseSegment{word}WithNumSegments" for word in WEIGHTINGS))
def sparse_segments(
    b: OpBuilder, data: Value, indices: Value, ids: Value, num_segments: Value
) -> Value:
    count = count_of(b, num_segments, "num_segments")
    _check_pairs(b, indices, require_min_rank(data, 1, "data").shape[0], ids, count)
    b.check(b.all(b.pad(ids, [1], [0])[:-1] <= ids), "the segment ids are not sorted")
    sums = _sum_rows(b, b.widen(b.gather(data, indices)), ids, count)
    return b.convert(_weighted(b, sums, ids), data.dtype)


@lowering(*(f"SparseSegment{word}Grad" for word in WEIGHTINGS))
def sparse_segments_grad(
    b: OpBuilder, grad: Value, indices: Value, ids: Value, output_dim0: Value
) -> Value:
    count = count_of(b, output_dim0, "output_dim0")
    _check_pairs(b, indices, count, ids, require_min_rank(grad, 1, "grad").shape[0])
    rows = b.gather(_weighted(b, b.widen(grad), ids), ids)
    return b.convert(_sum_rows(b, rows, indices, count), grad.dtype)
