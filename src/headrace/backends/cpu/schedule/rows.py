"""Fuses the loop nests of a softmax or a normalisation row by row, to keep them in cache."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from headrace.backends.cpu.schedule.cutting import touched_by
from headrace.backends.cpu.schedule.loops import (
    Buffer,
    Expr,
    Loop,
    Nest,
    Rows,
    Step,
    blocks_of,
    buffers_of,
    iterations,
    stride_of,
    transform,
)
from headrace.backends.cpu.schedule.vectorize import vectorization
from headrace.backends.cpu.target import Target
from headrace.ir import sizes
from headrace.ir.sizes import Size

_STACK_BYTES = 64 * 1024
_SHORT_ROW, _FEW_ELEMENTS = 128, 1 << 14


def fuse_rows(steps: list[Step], target: Target) -> None:
    for step in steps:
        for block in blocks_of(step):
            fuse_rows(block, target)
    users = Counter(buffer for step in steps for buffer in buffers_of(step))
    fused: list[Step] = []
    position = 0
    while position < len(steps):
        seed, position = steps[position], position + 1
        if not (isinstance(seed, Nest) and _reduces_rows(seed, target)):
            fused.append(seed)
            continue
        group = [seed]
        while fused and _can_join(seed.loops, [fused[-1], *group], target):
            group.insert(0, fused.pop())  # type: ignore[arg-type]
        while position < len(steps) and _can_join(seed.loops, [*group, steps[position]], target):
            group.append(steps[position])  # type: ignore[arg-type]
            position += 1
        fused.append(_rows(seed.loops, group, users, steps) if len(group) > 1 else seed)
    steps[:] = fused


def _reduces_rows(nest: Nest, target: Target) -> bool:
    if nest.matmul or not nest.loops or all(x.op != "reduce" for x in nest.expressions()):
        return False
    return vectorization(nest, target).loop is None and not _is_small(nest)


def _is_small(nest: Nest) -> bool:
    """It stays in cache anyway, and in separate nests the work on its short rows overlaps."""
    length = max(sizes.high(iterations(x.loops)) for x in nest.expressions())
    return length <= _SHORT_ROW and length * sizes.high(iterations(nest.loops)) <= _FEW_ELEMENTS


def _can_join(loops: list[Loop], group: list[Step], target: Target) -> bool:
    """Each row must touch only its own part of whatever the group writes."""
    nests = [step for step in group if isinstance(step, Nest) and not step.matmul]
    extents = [loop.extent for loop in loops]
    if len(nests) < len(group) or not all(
        sizes.same_shape([loop.extent for loop in nest.loops[: len(loops)]], extents)
        and not nest.is_ordered
        for nest in nests
    ):
        return False
    if any(_interleaves_rows(nest, loops, target) for nest in (nests[0], nests[-1])):
        return False
    written = {x.memory for nest in nests for x in nest.targets}
    touched = (x for nest in nests for x in touched_by(nest))
    return all(_stays_in_row(x, loops) for x in touched if x.memory in written)


def _interleaves_rows(nest: Nest, loops: list[Loop], target: Target) -> bool:
    """As a depthwise convolution does, which would be slow on one row at a time."""
    if len(nest.loops) != len(loops) + 1 or all(x.op != "reduce" for x in nest.expressions()):
        return False
    plan = vectorization(nest, target)
    return plan.loop is nest.loops[-1] and plan.jam > 1


def _row_length(buffer: Buffer, loops: list[Loop]) -> Size:
    return sizes.floordiv(buffer.size, sizes.product(loop.extent for loop in loops))


def _stays_in_row(access: Expr, loops: list[Loop]) -> bool:
    """The first and last rows stay in the buffer, so with these strides each stays in its own."""
    expected = _row_length(access.memory, loops)
    for loop in reversed(loops):
        stride = stride_of(access.offset, loop.name)
        if access.lookups or stride is None or not sizes.same(stride, expected):
            return False
        expected *= loop.extent
    return sizes.same(expected, access.memory.size)


def _rows(loops: list[Loop], nests: list[Nest], users: Counter[Buffer], home: list[Step]) -> Rows:
    inside = Counter(buffer for nest in nests for buffer in buffers_of(nest))
    private: dict[Buffer, Buffer] = {}
    room = _STACK_BYTES
    for buffer in (b for b in inside if b.home is home and inside[b] == users[b]):
        row = Buffer(buffer.dtype, _row_length(buffer, loops))
        if isinstance(row.bytes, int) and row.bytes <= room:
            private[buffer], room = row, room - row.bytes
    first_row = {loop.name: 0 for loop in loops}

    def shrink(expr: Expr) -> Expr:
        if expr.buffer is None or expr.buffer.root not in private:
            return expr
        offset = sizes.substitute(expr.offset, first_row)
        return replace(expr, buffer=private[expr.buffer.root], offset=offset)

    members = [n.rewritten(n.loops[len(loops) :], transform(n.roots, shrink)) for n in nests]
    return Rows(loops, members, list(private.values()))
