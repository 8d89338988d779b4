"""Reversals, rotations and permutations."""

from __future__ import annotations

from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value
from headrace.ir.shaping import normalize_axis
from headrace.ops.arrays.checks import require_rank
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering


@lowering("ReverseV2")
def reverse_axes(b: OpBuilder, x: Value, axis: Value) -> Value:
    if not x.rank:
        return x
    axes = [normalize_axis(a, x.rank) for a in b.integers(require_rank(axis, 1, "axis"))]
    if len(set(axes)) < len(axes):
        raise InvalidArgumentError(f"an axis is given more than once in {axes}")
    return b.reverse(x, axes)
