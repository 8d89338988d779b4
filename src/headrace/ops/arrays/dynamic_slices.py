"""XLA's slices as graph ops, which Hugging Face's `generate` keeps its cache with.

A start is clamped so that the slice fits, and is never an error.
"""

from __future__ import annotations

from headrace.ir.core import Value
from headrace.ops.arrays.checks import require_shape
from headrace.ops.arrays.slices import element_of
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering


def _starts(b: OpBuilder, x: Value, indices: Value) -> list[Value]:
    require_shape(indices.shape, [x.rank], "the start indices")
    return [element_of(b, indices, axis) for axis in range(x.rank)]


@lowering("XlaDynamicSlice")
def dynamic_slice(b: OpBuilder, x: Value, start_indices: Value, size_indices: Value) -> Value:
    require_shape(size_indices.shape, [x.rank], "size_indices")
    return b.dynamic_slice(x, _starts(b, x, start_indices), b.sizes(size_indices))


@lowering("XlaDynamicUpdateSlice")
def dynamic_update_slice(b: OpBuilder, x: Value, update: Value, indices: Value) -> Value:
    return b.dynamic_update_slice(x, update, _starts(b, x, indices))
