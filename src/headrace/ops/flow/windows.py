"""Slices that move with a loop's counter, such as `x[i : i + k]`.

One that passed an end of its axis would be shorter, so its length is fixed only if it never does.
The body is lowered on that assumption, and the loop then has to prove it from the counter's range.
If it cannot, the body is lowered again, and the length is computed at run time.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from headrace import dtypes
from headrace.ir import counting, sizes
from headrace.ir.core import Block, NotCompilable, Value
from headrace.ir.sizes import Size
from headrace.ops.builder import OpBuilder, Ranges

_MAX_DEPTH = 8


class _Linear(NamedTuple):
    counter: Value | None
    scale: int
    offset: Size


@contextmanager
def assuming(b: OpBuilder, step: Block) -> Iterator[list[Ranges]]:
    """Gives what lowering the body assumes of each part of the loop's state."""
    assumed: list[Ranges] = [[] for _ in step.parameters]
    outer = b.assumed_ranges
    counters = {
        x: r for x, r in zip(step.parameters, assumed) if not x.shape and x.dtype.kind == "i"
    }
    b.assumed_ranges = outer | counters if b.assumes_ranges else {}
    try:
        yield assumed
    finally:
        b.assumed_ranges = outer


@contextmanager
def not_assuming(b: OpBuilder) -> Iterator[None]:
    outer, b.assumes_ranges = b.assumes_ranges, False
    try:
        yield
    finally:
        b.assumes_ranges = outer


def moving_length(b: OpBuilder, first: Value, last: Value, size: Size) -> Size | None:
    """`last - first`, if both move alike with a loop's state."""
    if not (b.assumed_ranges and first.depth and last.depth):
        return None
    try:
        start, end = _linear(b, first, 0), _linear(b, last, 0)
    except NotCompilable:
        return None
    if sizes.computed_in((start.offset, end.offset, size)):
        return None
    if start.counter is None or start.counter is not end.counter or start.scale != end.scale:
        return None
    if not 0 < end.offset - start.offset <= size:
        return None
    b.assumed_ranges[start.counter].append((start.scale, -start.offset, size - end.offset))
    return end.offset - start.offset


def _linear(b: OpBuilder, x: Value, depth: int) -> _Linear:
    if x in b.assumed_ranges:
        return _Linear(x, 1, 0)
    if x.depth and depth < _MAX_DEPTH:
        if x.op == "convert" and (x.operands[0].dtype, x.dtype) == (dtypes.INT32, dtypes.INT64):
            return _linear(b, x.operands[0], depth + 1)
        if x.op in ("add", "sub", "mul"):
            p, q = (_linear(b, operand, depth + 1) for operand in x.operands)
            if x.op == "mul" and (p.counter is None or q.counter is None):
                moving, factor = (p, int(q.offset)) if q.counter is None else (q, int(p.offset))
                return _Linear(moving.counter, moving.scale * factor, moving.offset * factor)
            if x.op != "mul" and (p.counter is None or q.counter is None):
                sign, counter = (
                    1 if x.op == "add" else -1,
                    q.counter if p.counter is None else p.counter,
                )
                return _Linear(counter, p.scale + sign * q.scale, p.offset + sign * q.offset)
    return _Linear(None, 0, b.size(x))


def are_in_range(
    b: OpBuilder, assumed: list[Ranges], starts: list[Value], test: Block, step: Block
) -> bool:
    for position, ranges in enumerate(assumed):
        try:
            ends = _first_and_last(b, position, starts[position], test, step) if ranges else ()
            if not all(low <= scale * i <= high for scale, low, high in ranges for i in ends):
                return False
        except NotCompilable:
            return False
    return True


def _first_and_last(
    b: OpBuilder, position: int, start: Value, test: Block, step: Block
) -> tuple[Size, Size]:
    tested, stride = test.parameters[position], counting.stride(step, position)
    for part in counting.conjuncts(test.results[0]) if stride else ():
        if part.op in ("lt", "le") and part.operands[stride < 0] is tested:
            first, bound = b.size(start), b.size(part.operands[stride > 0])
            distance = (bound - first) * (1 if stride > 0 else -1) - (part.op == "lt")
            last = first + sizes.maximum(distance, 0) // abs(stride) * stride
            if abs(sizes.hint(last) + stride) < 1 << 8 * start.dtype.itemsize - 1:  # it never wraps
                return first, last
    raise NotCompilable("a slice moves with a value whose range is unknown")
