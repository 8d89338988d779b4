"""Cuts a long elementwise expression into stages, which take turns on a short stretch of a loop.

A processor overlaps only about a hundred instructions. A chain of several transcendentals is longer
than that, so it runs at the pace of its latency, while the iterations of a short stage overlap.
"""

from __future__ import annotations

from dataclasses import replace

from headrace.backends.cpu.schedule.loops import Buffer, Expr, Loop, Nest, transform, walk
from headrace.ir import primitives, sizes

STRETCH_START = "stretch"
"""The symbol for the loop's index where the current stretch starts."""

_MAX_CROSSING = 24


def stages_of(nest: Nest, loop: Loop, length: int) -> list[Nest]:
    """Nests over `loop` alone, which hand on buffers of `length` elements. None if one will do."""
    if nest.is_ordered or any(x.op == "reduce" and loop.name in x.names for x in walk(nest.roots)):
        return []
    stage_of = _assigned(nest, loop)
    last = max(stage_of.values(), default=0)
    if not last:
        return []
    wanted = [(x, stage_of[user]) for user in stage_of for x in user.operands]
    wanted += ((x, last) for x in (*nest.values, *(x for t in nest.targets for x in t.operands)))
    place = loop.index - sizes.symbol(STRETCH_START, 0)
    handed = {
        x: Expr("load", x.dtype, buffer=Buffer(x.dtype, length), offset=place)
        for x, stage in wanted
        if stage_of.get(x, stage) < stage
    }
    if len(handed) > _MAX_CROSSING:
        return []
    # Each expression as its own stage computes it.
    local: dict[Expr, Expr] = {}

    def seen_from(stage: int, x: Expr) -> Expr:
        return handed[x] if stage_of.get(x, stage) < stage else local.get(x, x)

    for x, stage in stage_of.items():
        local[x] = replace(x, operands=tuple(seen_from(stage, y) for y in x.operands))
    stages = []
    for stage in range(last):
        made = [x for x in handed if stage_of[x] == stage]
        stages.append(Nest([loop], [handed[x] for x in made], [local[x] for x in made], ()))
    targets = [
        replace(x, operands=tuple(seen_from(last, y) for y in x.operands)) for x in nest.targets
    ]
    return [*stages, Nest([loop], targets, [seen_from(last, x) for x in nest.values], ())]


def _assigned(nest: Nest, loop: Loop) -> dict[Expr, int]:
    """The stage of all that is computed along the loop, operands first."""
    stage_of: dict[Expr, int] = {}
    stage, is_full = 0, False

    def assign(x: Expr) -> Expr:
        nonlocal stage, is_full
        if x.operands and loop.name in x.names and x not in nest.targets:
            if x.op in primitives.TRANSCENDENTAL:
                stage, is_full = stage + is_full, True
            stage_of[x] = stage
        return x

    transform(nest.roots, assign)
    return stage_of
