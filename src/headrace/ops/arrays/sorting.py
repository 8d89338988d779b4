"""The greatest elements of rows, and searches in sorted rows."""

from __future__ import annotations

from headrace import dtypes
from headrace.dtypes import DType
from headrace.ir.core import Value
from headrace.ir.sizes import Size
from headrace.ops.arrays.checks import count_of, require_min_rank
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering


def _extremes(b: OpBuilder, x: Value, count: Size, *, greatest: bool) -> tuple[Value, Value]:
    """The first `count` of each row in order, and their positions. Of equals, the earlier wins."""
    keys = b.widen(require_min_rank(x, 1, "the input"))
    if greatest:
        keys = ~keys if dtypes.is_integer(x.dtype) else -keys
    positions = b.argsort(keys, count)
    return b.take_along_axis(x, positions, -1), positions


@lowering("TopKV2")
def top_k(b: OpBuilder, x: Value, k: Value, *, index_type: DType) -> tuple[Value, Value]:
    values, positions = _extremes(b, x, count_of(b, k, "k"), greatest=True)
    return values, b.convert(positions, index_type)
