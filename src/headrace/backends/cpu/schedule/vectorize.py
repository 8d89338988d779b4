"""Reshapes a nest's loops to suit its memory accesses, and picks the loop to vectorise."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from headrace.backends.cpu.schedule.loops import (
    Expr,
    Loop,
    Nest,
    stride_of,
    substituted,
    transform,
    walk,
)
from headrace.backends.cpu.target import Target
from headrace.dtypes import FLOAT32
from headrace.ir import primitives, sizes
from headrace.ir.sizes import Size

UNROLLED_TERMS = 9
"""A reduction's innermost loops are written out, up to this many terms."""

MAX_SHUFFLED_STRIDE = 4

_MAX_JAM = 7  # sums and the window that slides past them share sixteen registers
_MAX_SPLITS = 6
_DIVISION_CYCLES = 4
_COSTS = dict.fromkeys(primitives.TRANSCENDENTAL, 12) | {"div": 4, "sqrt": 5, "constant": 0}


def simplified(loops: Sequence[Loop], roots: Sequence[Expr]) -> tuple[list[Loop], list[Expr]]:
    """Split loops so that offsets need no division, then join those that move as one."""
    loops, roots = list(loops), list(roots)
    for _ in range(_MAX_SPLITS):
        if (found := _loop_to_split(loops, roots)) is None:
            break
        position, inner_extent = found
        old = loops[position]
        outer = replace(old, name=f"{old.name}a", extent=sizes.floordiv(old.extent, inner_extent))
        inner = replace(old, name=f"{old.name}b", extent=inner_extent)
        loops[position : position + 1] = outer, inner
        roots = substituted(roots, {old.name: outer.index * inner_extent + inner.index})
    return joined(loops, roots)


def _addressed(roots: Iterable[Expr]) -> list[Expr]:
    return [expr for expr in walk(roots) if expr.op in ("load", "index")]


def _loop_to_split(loops: list[Loop], roots: list[Expr]) -> tuple[int, Size] | None:
    for expr in _addressed(roots):
        for monomial in sizes.terms_of(expr.offset):
            for atom in (atom for atom in monomial if atom.function in ("floordiv", "mod")):
                dividend, divisor = atom.arguments
                for position, loop in enumerate(loops):
                    if (
                        sizes.same(dividend, loop.index)
                        and sizes.same(sizes.mod(loop.extent, divisor), 0)
                        and not sizes.same(loop.extent, divisor)
                    ):
                        return position, divisor
    return None


def joined(loops: Sequence[Loop], roots: Sequence[Expr]) -> tuple[list[Loop], list[Expr]]:
    addressed = _addressed(roots)
    groups: list[list[Loop]] = []
    for loop in loops:
        if groups and _move_as_one(groups[-1][-1], loop, addressed):
            groups[-1].append(loop)
        else:
            groups.append([loop])
    merged = [replace(g[-1], extent=sizes.product(loop.extent for loop in g)) for g in groups]
    values: dict[str, Size] = {loop.name: 0 for group in groups for loop in group[:-1]}
    values |= {new.name: new.index for new, group in zip(merged, groups) if len(group) > 1}
    return merged, substituted(roots, values) if values else list(roots)


def _move_as_one(outer: Loop, inner: Loop, addressed: list[Expr]) -> bool:
    if outer.is_ordered or inner.is_ordered:
        return False
    for expr in addressed:
        a, b = (stride_of(expr.offset, loop.name) for loop in (outer, inner))
        if a is None or b is None or not sizes.same(a, b * inner.extent):
            return False
    return True


def with_simple_loops(nest: Nest) -> Nest:
    def tidy(expr: Expr) -> Expr:
        if expr.op != "reduce" or expr.attr in primitives.ARG_REDUCTIONS:
            return expr
        loops, operands = simplified(expr.loops, expr.operands)
        return replace(expr, loops=tuple(loops), operands=tuple(operands))

    return nest.rewritten(*simplified(nest.loops, transform(nest.roots, tidy)))


@dataclass
class Vectorization:
    loop: Loop | None
    """None where each reduction runs its vectors along a loop of its own."""
    lanes: int
    jam: int
    """How many iterations of the next loop out are interleaved, to share their loads."""
    cycles: float
    """A rough cost for one element of the result."""


def terms(reduction: Expr) -> int:
    return sizes.hint(sizes.product(loop.likely_extent for loop in reduction.loops))


def native_lanes(roots: Iterable[Expr], target: Target) -> int:
    """Indices are left out: they are wide, but mostly scalar."""
    data = [x.dtype for x in walk(roots) if x.op == "load" or x.op in primitives.FLOAT_ONLY]
    return min(map(target.lanes, data), default=target.lanes(FLOAT32))


def divisions(expr: Expr, name: str) -> int:
    """How many an offset needs anew at each step of a loop. They have no vector form."""
    atoms = {atom for monomial in sizes.terms_of(expr.offset) for atom in monomial}
    moving = (atom.key for atom in atoms if atom.function and name in atom.names)
    return sum(key.count("floordiv(") + key.count("mod(") for key in moving)


def _step_cost(exprs: Iterable[Expr], name: str, lanes: int) -> float:
    """Cycles for one vector along a loop."""
    cost = 0.0
    for expr in exprs:
        cost += _DIVISION_CYCLES * lanes * divisions(expr, name)
        if expr.op != "load":
            cost += _COSTS.get(expr.op, 0.5)
        elif isinstance(stride := expr.stride(name), int) and -1 <= stride <= MAX_SHUFFLED_STRIDE:
            cost += 0.5 if stride in (0, 1) else 1.5 * abs(stride)
        else:
            cost += 1.5 * lanes
    return cost


def _vectors(loop: Loop, lanes: int) -> float:
    """Vector steps for each iteration of the loop."""
    # A part of a vector is loaded and stored in pieces, so it costs more than a whole one.
    whole, rest = divmod(loop.likely_extent, lanes)
    return (whole + 1.5 * bool(rest)) / max(loop.likely_extent, 1)


def reduction_loop(reduction: Expr, lanes: int) -> tuple[Loop | None, float]:
    """The best of a reduction's own loops to vectorise, if any, and the cycles for its result."""
    body, count = list(walk(reduction.operands)), terms(reduction)
    options: list[tuple[Loop | None, float]] = [(None, count * (_step_cost(body, "", 1) + 1))]
    for loop in reversed(reduction.loops):
        each = (_step_cost(body, loop.name, lanes) + 0.5) * _vectors(loop, lanes)
        options.append((loop, count * each + lanes))
    return min(options, key=lambda option: option[1])


def vectorization(nest: Nest, target: Target, only: Loop | None = None) -> Vectorization:
    roots = nest.roots
    lanes = native_lanes(roots, target)
    outside = list(walk(roots, into_reductions=False))
    reductions = [expr for expr in outside if expr.op == "reduce"]
    if len(nest.loops) > 1 and not (reductions or nest.is_ordered):
        outer, inner = nest.loops[-2:]
        if any(_lies_across(x, inner, outer, lanes) for x in outside):
            return Vectorization(inner, lanes, lanes, _step_cost(outside, "", lanes) / lanes + 0.5)
    bodies = [(terms(r), list(walk(r.operands))) for r in reductions]
    scalar = _step_cost(outside, "", 1) + sum(reduction_loop(r, lanes)[1] for r in reductions)
    options: list[tuple[Loop | None, float]] = [] if only else [(None, scalar)]
    for position, loop in enumerate([only] if only else reversed(nest.loops)):
        if not loop.is_ordered:
            cost = _step_cost(outside, loop.name, lanes)
            cost += sum(n * (_step_cost(body, loop.name, lanes) + 0.5) for n, body in bodies)
            # Moving a loop inwards costs cache misses, unless it only passes a short one.
            is_far = position > (1 if _is_short(nest.loops[-1]) else 0)
            options.append((loop, cost * _vectors(loop, lanes) * (1.5 if is_far else 1)))
    best, cycles = min(options, key=lambda option: option[1])
    if best is None:
        return Vectorization(None, 1, 1, cycles)
    others = [loop for loop in nest.loops if loop is not best]
    if others and others[-1] is nest.loops[-1] and _is_short(others[-1]):
        return Vectorization(best, lanes, int(others[-1].extent), cycles)
    if others and not others[-1].is_ordered and _slides(others[-1], reductions):
        return Vectorization(best, lanes, _jam_factor(others[-1].extent), cycles)
    everything = list(walk(roots))
    is_heavy = _step_cost(everything, best.name, lanes) > 40
    is_strided = any(x.op == "load" and not is_unit(x.stride(best.name)) for x in everything)
    has_latency = not is_heavy if reductions else any(_COSTS.get(x.op) for x in everything)
    most = 1 if is_strided or len(nest.targets) > 4 else 4 if has_latency else 2
    return Vectorization(best, widest(best.extent, lanes, most), 1, cycles)


def _is_short(loop: Loop) -> bool:
    """Such as the coordinates of a point, or the colours of a pixel."""
    return (
        isinstance(loop.extent, int) and loop.extent <= MAX_SHUFFLED_STRIDE and not loop.is_ordered
    )


def _lies_across(access: Expr, inner: Loop, outer: Loop, lanes: int) -> bool:
    """As the source of a transpose does. Square blocks of it are loaded whole, and turned."""
    if access.op != "load" or min(inner.likely_extent, outer.likely_extent) < lanes:
        return False
    stride = access.stride(inner.name)
    is_far = stride is not None and abs(sizes.hint(stride)) > MAX_SHUFFLED_STRIDE
    return is_far and sizes.same(access.stride(outer.name) or 0, 1)


def is_unit(stride: Size | None) -> bool:
    return isinstance(stride, int) and stride in (-1, 0, 1)


def widest(extent: Size, lanes: int, most: int) -> int:
    """Several registers at a time hide latency. A count that leaves no remainder is best."""
    if not isinstance(extent, int):
        return lanes * min(most, 2)
    widths = [lanes * count for count in range(most, 0, -1) if lanes * count <= extent]
    return next((w for w in widths[:2] if extent % w == 0), widths[0] if widths else lanes)


def _slides(loop: Loop, reductions: list[Expr]) -> bool:
    """Whether neighbours along the loop read the same elements, as a convolution's windows do."""
    return not any(divisions(x, loop.name) for x in walk(reductions)) and any(
        r.loops and x.op == "load" and r.loops[-1].name in x.names and loop.name not in x.names
        for r in reductions
        for x in walk(r.operands)
    )


def _jam_factor(extent: Size) -> int:
    if not isinstance(extent, int):
        return 4
    parts = -(-extent // _MAX_JAM)
    return next((count for count in (8, 7, 6) if extent % count == 0), -(-extent // parts))
