"""Reductions over the rows that share a segment id."""

from __future__ import annotations

from typing import Any

import numpy as np

from headrace import dtypes
from headrace.dtypes import DType
from headrace.ir.core import Value
from headrace.ir.sizes import Size
from headrace.ops.arrays.checks import as_indices, count_of, require_shape
from headrace.ops.arrays.combining import scatter
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering

_KINDS = {"Sum": "add", "Prod": "mul", "Max": "max", "Min": "min"}


def _kind(b: OpBuilder) -> str:
    return next(kind for word, kind in _KINDS.items() if word in b.node_op)


def _largest_finite(dtype: DType) -> Any:
    if dtype.kind == "f":
        return np.finfo(dtype).max
    return float.fromhex("0x1.fep127") if dtypes.is_half(dtype) else dtypes.highest(dtype)


def _empty_value(kind: str, dtype: DType) -> Any:
    if kind == "max":
        return -_largest_finite(dtype) if dtypes.is_float(dtype) else dtypes.lowest(dtype)
    return _largest_finite(dtype) if kind == "min" else int(kind == "mul")


def _reduce(b: OpBuilder, kind: str, data: Value, ids: Value, count: Size, start: Any) -> Value:
    return scatter(b, kind, b.full((count, *data.shape[ids.rank :]), start, data.dtype), data, ids)


@lowering(*(f"UnsortedSegment{word}" for word in _KINDS))
def unsorted_segments(b: OpBuilder, data: Value, ids: Value, num_segments: Value) -> Value:
    require_shape(ids.shape, data.shape[: ids.rank], "segment_ids")
    count, ids, kind = count_of(b, num_segments, "num_segments"), as_indices(b, ids), _kind(b)
    # Rows with a negative id are left out.
    most, limit = b.convert(b.reduce("max", ids), dtypes.INT64), b.const(count, dtypes.INT64)
    b.check(most < limit, "segment id {} is not in [0, {})", most, limit)
    return _reduce(b, kind, data, ids, count, _empty_value(kind, data.dtype))
