"""Reads through a pad or a concat, so that a stencil needs no shifted or padded copy.

The reader's range is cut into boxes, in each of which every element comes from one piece.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from headrace.backends.cpu.schedule.indexing import base_of, loops_over
from headrace.backends.cpu.schedule.loops import Buffer, Expr, Loop, Nest, Rows
from headrace.backends.cpu.schedule.tracing import Tracer
from headrace.ir import primitives, sizes
from headrace.ir.core import Block, Value
from headrace.ir.sizes import Shape, Size

_MIN_ELEMENTS = 4096
_MIN_ROW = 32
_MAX_PARTS, _MAX_BOXES = 3, 27


def read_only_in_shifts(body: Block) -> set[Value]:
    """The large pads and concats that nothing reads but elementwise work, on them or on slices."""
    instructions, needed = list(body.walk()), set(body.results)
    needed.update(x for i in instructions for block in i.blocks for x in block.results)
    for instruction in reversed(instructions):
        is_passing = instruction.op in ("slice", "pad", "concat")
        if instruction.op not in primitives.ELEMENTWISE and not (
            is_passing and instruction.results[0] not in needed
        ):
            needed.update(instruction.operands)
    values = (x for instruction in instructions for x in instruction.results)
    return {x for x in values if x not in needed and _has_few_large_pieces(x)}


def _has_few_large_pieces(x: Value) -> bool:
    if x.op not in ("pad", "concat") or sizes.hint(x.size) < _MIN_ELEMENTS:
        return False
    return len(x.operands) <= _MAX_PARTS and not any(x.attrs.get("interior", ()))


def is_only_moved(x: Value, stored: Collection[Value]) -> bool:
    """Whether storing it computes nothing."""
    return all(base in stored or base.op == "constant" for base in map(base_of, x.operands))


class Box(NamedTuple):
    loops: list[Loop]
    position: Shape
    tracer: Tracer
    element: Expr
    band: tuple[tuple[Size, Size], ...]
    """Its start and extent along every axis but the last."""


def boxes_of(
    source: Value, buffers: Mapping[Value, Buffer], assembled: Collection[Value]
) -> list[Box]:
    """The source's elements, read through `assembled` values. None where that does not pay."""
    cuts: dict[int, set[int]] = defaultdict(set)
    while assembled:
        spans = [_spans(size, cuts[axis]) for axis, size in enumerate(source.shape)]
        if math.prod(map(len, spans)) > _MAX_BOXES:
            break
        if cuts[source.rank - 1] and max(int(n) for _, n in spans[-1]) < _MIN_ROW:
            break
        boxes, count = [], sum(map(len, cuts.values()))
        for span in itertools.product(*spans):
            loops, inner = loops_over(tuple(extent for _, extent in span), "i")
            index = tuple(start + i for (start, _), i in zip(span, inner))
            movable = {a: i for a, i in enumerate(index) if isinstance(source.shape[a], int)}
            tracer = _Piecewise(buffers, assembled, movable, cuts)
            boxes.append(Box(loops, index, tracer, tracer.element(source, index), span[:-1]))
        if count == sum(map(len, cuts.values())):
            return boxes
    return []


def _spans(size: Size, cuts: set[int]) -> list[tuple[Size, Size]]:
    return [(start, end - start) for start, end in itertools.pairwise([0, *sorted(cuts), size])]


def by_rows(boxes: Sequence[Box], nests: Sequence[Nest]) -> list[Nest | Rows]:
    """The ends of a row run with its middle, while it is in this thread's cache."""
    steps: list[Nest | Rows] = []
    for _, pairs in itertools.groupby(zip(boxes, nests), lambda pair: str(pair[0].band)):
        (first, *_), band = zip(*pairs)
        count = sum(not sizes.same(extent, 1) for _, extent in first.band)
        if len(band) > 1 and count:
            members = [nest.rewritten(nest.loops[count:], nest.roots) for nest in band]
            steps.append(Rows(first.loops[:count], members, []))
        else:
            steps += band
    return steps


class _Piecewise(Tracer):
    """Where the piece depends on the index, it asks for cuts and reads the stored whole."""

    def __init__(
        self,
        buffers: Mapping[Value, Buffer],
        assembled: Collection[Value],
        movable: Mapping[int, Size],
        cuts: Mapping[int, set[int]],
    ) -> None:
        super().__init__(buffers)
        self._assembled, self._movable, self._cuts = assembled, movable, cuts

    def element(self, value: Value, index: Shape) -> Expr:
        if value not in self._assembled:
            return super().element(value, index)
        if value.op == "concat":
            axis = value.attrs["axis"]
            edges = [0, *itertools.accumulate(part.shape[axis] for part in value.operands)]
            if (piece := self._piece(index[axis], edges[1:-1])) is None:
                return super().element(value, index)
            inside = (*index[:axis], index[axis] - edges[piece], *index[axis + 1 :])
            return self.element(value.operands[piece], inside)
        (source, fill), low = value.operands, value.attrs["low"]
        pieces = [
            1 if sizes.same(n, whole) else self._piece(position, [start, start + n])
            for position, start, n, whole in zip(index, low, source.shape, value.shape)
        ]
        if 0 in pieces or 2 in pieces:
            return self.element(fill, ())
        if None in pieces:
            return super().element(value, index)
        return self.element(source, tuple(i - start for i, start in zip(index, low)))

    def _piece(self, position: Size, edges: Sequence[Size]) -> int | None:
        """How many of the edges lie at or below the position, if that is certain."""
        if not sizes.is_static(edges):
            return None
        low, high = sizes.low(position), sizes.high(position)
        crossed = [int(edge) for edge in edges if low < int(edge) <= high]
        for axis, own in self._movable.items() if crossed else ():
            if isinstance(shift := position - own, int):
                self._cuts[axis].update(edge - shift for edge in crossed)
            elif isinstance(mirror := position + own, int):
                self._cuts[axis].update(mirror - edge + 1 for edge in crossed)
        return None if crossed else sum(int(edge) <= low for edge in edges)
