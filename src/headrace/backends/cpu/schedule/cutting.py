"""Narrows a kernel to a range of one of its loops."""

from __future__ import annotations

from dataclasses import replace

from headrace.backends.cpu.schedule.loops import Buffer, Expr, Loop, Nest, Rows, transform
from headrace.ir import sizes
from headrace.ir.sizes import Size


def nests_of(step: Nest | Rows) -> list[Nest]:
    return step.nests if isinstance(step, Rows) else [step]


def touched_by(step: Nest | Rows) -> list[Expr]:
    return [x for nest in nests_of(step) for x in (*nest.targets, *nest.loads())]


def ranges_of(name: str, whole: Size, thickness: int) -> tuple[Loop, Size, Size]:
    """A loop over ranges, with the start and the extent of each."""
    loop = Loop(name, sizes.ceildiv(whole, thickness))
    start, is_even = loop.index * thickness, sizes.same(sizes.mod(whole, thickness), 0)
    return loop, start, thickness if is_even else sizes.minimum(thickness, whole - start)


def cut(
    step: Nest | Rows, loop: Loop, start: Size, extent: Size, shrunk: dict[Buffer, Buffer]
) -> Nest | Rows:
    """The step's work on a range of one loop. `shrunk` buffers hold only that range's part."""
    short = Loop(loop.name, extent)
    kept = [] if sizes.same(extent, 1) else [short]
    index = short.index if kept else 0
    loops = [new for old in step.loops for new in (kept if old is loop else [old])]

    def move(expr: Expr) -> Expr:
        if expr.buffer and expr.memory in shrunk:
            offset = sizes.substitute(expr.offset, {loop.name: index})
            return replace(expr, buffer=shrunk[expr.memory], offset=offset)
        offset = sizes.substitute(expr.offset, {loop.name: start + index})
        return expr if offset is expr.offset else replace(expr, offset=offset)

    if isinstance(step, Rows):
        nests = [nest.rewritten(nest.loops, transform(nest.roots, move)) for nest in step.nests]
        return Rows(loops, nests, step.private)
    nest = step.rewritten(loops, transform(step.roots, move))
    if matmul := step.matmul:
        left, right = transform([matmul.left, matmul.right], move)
        lost = len(step.loops) - len(loops) if loop in step.loops[: matmul.batch] else 0
        nest.matmul = replace(matmul, left=left, right=right, batch=matmul.batch - lost)
    return nest
