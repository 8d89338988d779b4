"""Finds the loops that are quicker on one thread, because their data would keep changing cores."""

from __future__ import annotations

from headrace.backends.cpu.schedule.cutting import nests_of
from headrace.backends.cpu.schedule.loops import Expr, Nest, Rows, While, accesses, all_steps, walk
from headrace.ir import sizes

_SMALL_BYTES = 192 << 10  # two such matrices stay in one core's cache


def keeps_to_one_thread(loop: While) -> bool:
    """Whether it makes a small matrix and then reduces its columns, as Sinkhorn's iteration does.

    Threads would make it by rows and read it by columns.
    """
    steps = [step for step in all_steps(loop.body) if isinstance(step, Nest | Rows)]
    nests = [nest for step in steps for nest in nests_of(step)]
    reads, writes = accesses(loop)
    if any(x.matmul for x in nests) or any(_is_large(x.bytes) for x in (*reads, *writes)):
        return False
    reductions = (x for nest in nests for x in nest.expressions() if x.op == "reduce")
    return any(
        load.op == "load" and load.memory in writes and _runs_down(reduction, load)
        for reduction in reductions
        for load in walk(reduction.operands)
    )


def _is_large(size: sizes.Size) -> bool:
    return sizes.high(size) > _SMALL_BYTES


def _runs_down(reduction: Expr, load: Expr) -> bool:
    """Whether it steps along the first of several axes."""
    for loop in reduction.loops[:1]:
        if (stride := load.stride(loop.name)) is not None and not sizes.same(stride, 1):
            return sizes.same(stride * loop.extent, load.memory.size)
    return False
