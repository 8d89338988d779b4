"""Builds the loop nests that compute one stored value into its buffer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np

from headrace import dtypes
from headrace.backends.cpu.microkernels.instructions import multiply_add
from headrace.backends.cpu.microkernels.tiles import panel_width
from headrace.backends.cpu.schedule import indexing, pad_concat_elision
from headrace.backends.cpu.schedule.fusion import Fusion, Part
from headrace.backends.cpu.schedule.indexing import flatten, loops_over
from headrace.backends.cpu.schedule.loops import (
    Bind,
    Buffer,
    Copy,
    Loop,
    Matmul,
    Nest,
    Nonzero,
    Rows,
    Sort,
    Step,
)
from headrace.backends.cpu.schedule.strands import APART, Place
from headrace.backends.cpu.schedule.tracing import Tracer, apply, as_int64, weighted_sum
from headrace.backends.cpu.target import Target
from headrace.ir import primitives, sizes
from headrace.ir.core import Block, Instruction, Value
from headrace.ir.sizes import Shape, Size


class Stores:
    def __init__(self, body: Block, target: Target, places: Mapping[Instruction, Place]) -> None:
        self._instruction_places = places
        self.places: dict[Step, Place] = {}
        self._fusion, self._target = Fusion(body), target
        self._buffers: dict[Value, Buffer] = {}
        self._steps: list[Step] = []
        self._shared_results: dict[Value, Buffer] = {}
        """Those that all iterations of a map write to."""
        self._shifted = pad_concat_elision.read_only_in_shifts(body)
        self._assembled: set[Value] = set()  # those of them that this block need not store
        self._names, self._is_in_map = 0, False

    @contextmanager
    def _placed_with(self, instruction: Instruction | None) -> Iterator[None]:
        """The steps that are added meanwhile get its place, unless they have one."""
        steps, count = self._steps, len(self._steps)
        yield
        if instruction and (place := self._instruction_places.get(instruction)):
            for step in steps[count:]:
                self.places.setdefault(step, place)

    def _temporary(self, like: Value) -> Buffer:
        return Buffer(like.dtype, like.size, self._steps)

    def _copy_of(self, value: Value) -> Buffer:
        buffer = self._temporary(value)
        self._steps.append(Copy(self._buffers[value], buffer))
        return buffer

    def _store(self, value: Value) -> None:
        op, operands = value.op, value.operands
        if op == "reshape":
            self._buffers[value] = self._buffers[operands[0]]
            return
        if (buffer := self._shared_results.get(value)) is None:
            is_update = op in primitives.UPDATES
            buffer = self._copy_of(operands[0]) if is_update else self._temporary(value)
        if op == "concat":
            self._concat(value, buffer)
        elif op == "pad":
            self._pad(value, buffer)
        elif op == "dynamic_update_slice":
            tracer = Tracer(self._buffers)
            starts = tracer.starts(operands[2:], value.shape, operands[1].shape)
            self._move((value, 0), operands[1], buffer, _shifted(starts), tracer)
        elif op == "scatter":
            self._scatter(value, buffer)
        elif op == "cumulative":
            self._cumulative(value, buffer)
        elif op == "mix":
            self._mix(value, buffer)
        elif op == "argsort":
            self._sort(value, buffer)
        elif op == "nonzero":
            self._steps.append(Nonzero(self._buffers[operands[0]], buffer, value.size))
        else:
            self._move((value, 0), value, buffer, lambda index: index)
        self._buffers[value] = buffer
        if value in self._shifted and pad_concat_elision.is_only_moved(value, self._buffers):
            self._assembled.add(value)

    def _move(
        self,
        part: Part,
        source: Value,
        buffer: Buffer,
        place: Callable[[Shape], Shape],
        tracer: Tracer | None = None,
    ) -> None:
        """Compute `source` into the buffer of the part's value, each element at `place(index)`."""
        if sizes.same(source.size, 0):
            return
        if not tracer and part not in self._fusion.matmuls:
            boxes = pad_concat_elision.boxes_of(source, self._buffers, self._assembled)
            nests = []
            for loops, index, piecewise, element, _ in boxes:
                target = piecewise.load(buffer, flatten(place(index), part[0].shape))
                whole = buffer if part[0].op == "concat" or len(boxes) > 1 else None
                nodes = _nodes(part[0], piecewise)
                nests.append(Nest(loops, [target], [element], nodes, part_of=whole))
            if nests:
                self._steps += pad_concat_elision.by_rows(boxes, nests)
                return
        tracer, matmul = tracer or Tracer(self._buffers), None
        if part in self._fusion.matmuls:
            dot, path = self._fusion.matmuls[part]
            loops, index, matmul = self._matmul(dot, tracer)
            for view in reversed(path):
                index = indexing.view_index(view, index)
        else:
            loops, index = loops_over(source.shape, "i")
        target = tracer.load(buffer, flatten(place(index), part[0].shape))
        element, whole = tracer.element(source, index), buffer if part[0].op == "concat" else None
        self._steps.append(Nest(loops, [target], [element], _nodes(part[0], tracer), matmul, whole))

    def _matmul(self, dot: Value, tracer: Tracer) -> tuple[list[Loop], Shape, Matmul]:
        left, right = dot.operands
        batch, count = dot.attrs["batch"], dot.attrs["contract"]
        loops, index = loops_over(dot.shape[:-1], "i")
        column = Loop("column", dot.shape[-1])
        group = multiply_add(left.dtype, right.dtype, dot.dtype, self._target).group
        steps = [group if axis == left.rank - 1 else 1 for axis in range(left.rank)[dot.rank - 1 :]]
        extents = tuple(map(sizes.floordiv, left.shape[left.rank - count :], steps))
        contracted, taken = loops_over(extents, "k")
        depth = [position * step for position, step in zip(taken, steps)]
        width = panel_width(column.extent, dot.dtype, self._target)
        panel, lane = Loop("panel", sizes.ceildiv(column.extent, width)), Loop("lane", width)
        in_panel = (*index[:batch], *depth, panel.index * width + lane.index)
        located = indexing.locate(left, (*index, *depth)), indexing.locate(right, in_panel)
        a, b = (tracer.load(self._buffers[base], offset) for base, offset in located)
        tracer.nodes += _nodes(dot, tracer)
        tile = Buffer(dot.dtype, 0)
        tracer.given[dot] = tracer.load(tile, column.index)
        batch_loops = sum(not sizes.same(size, 1) for size in dot.shape[:batch])
        matmul = Matmul(a, b, contracted, batch_loops, panel, lane, tile)
        return [*loops, column], (*index, column.index), matmul

    def _concat(self, value: Value, buffer: Buffer) -> None:
        starts: list[Size] = [0] * value.rank
        axis = value.attrs["axis"]
        for position, part in enumerate(value.operands):
            with self._placed_with(self._strand_that_writes(part, value)):
                self._move((value, position), part, buffer, _shifted(starts))
            starts[axis] = self._short(starts[axis] + part.shape[axis])

    def _strand_that_writes(self, part: Value, concat: Value) -> Instruction | None:
        """A strand puts its part in place itself, if the memory is there when it starts."""
        place = self._instruction_places.get(part.producer) if part.producer else None
        is_ready = not concat.depth and not sizes.computed_in(concat.shape)
        return part.producer if is_ready and place and place.strand > APART else None

    def _short(self, size: Size) -> Size:
        """A running sum of run-time sizes gets a name, so that equal parts have equal kernels."""
        if len(sizes.computed(size)) < 2 or self._is_in_map:
            return size
        self._names += 1
        name = sizes.computed_symbol(
            f"at{self._names}", sizes.hint(size), None, 0, sizes.high(size)
        )
        self._steps.append(Bind((name,), (size,)))
        return name

    def _pad(self, value: Value, buffer: Buffer) -> None:
        source, low, gaps = value.operands[0], value.attrs["low"], value.attrs["interior"]
        for shape, place in (
            [(value.shape, _shifted([0] * value.rank))] if any(gaps) else _borders(value)
        ):
            if not sizes.same(sizes.product(shape), 0):
                tracer, (loops, index) = Tracer(self._buffers), loops_over(shape, "i")
                target = tracer.load(buffer, flatten(place(index), value.shape))
                fill = tracer.element(value.operands[1], ())
                self._steps.append(Nest(loops, [target], [fill], _nodes(value, tracer)))

        def inside(index: Shape) -> Shape:
            return tuple(a + i * (gap + 1) for a, i, gap in zip(low, index, gaps))

        self._move((value, 0), source, buffer, inside)

    def _scatter(self, value: Value, buffer: Buffer) -> None:
        updates, indices, kind = value.operands[1], value.operands[2:], value.attrs["kind"]
        if sizes.same(updates.size, 0):
            return
        tracer, count = Tracer(self._buffers), indices[0].rank
        loops, index = loops_over(updates.shape, "i", ordered=range(count))
        found = [as_int64(tracer.element(x, index[:count])) for x in indices]
        at = (*map(tracer.clamped, found, value.shape), *index[count:])
        old = tracer.load(buffer, flatten(at, value.shape))
        new = tracer.element(updates, index)
        new = new if kind == "set" else apply(kind, old, new)
        for wanted, reached in zip(found, at):
            new = apply("select", apply("eq", wanted, tracer.index(reached)), new, old)
        self._steps.append(Nest(loops, [old], [new], _nodes(value, tracer)))

    def _mix(self, value: Value, buffer: Buffer) -> None:
        """All results of one small block at once, an axis at a time, with the zeros left out."""
        if sizes.same(value.size, 0):
            return
        tracer, source = Tracer(self._buffers), value.operands[0]
        axes = list(dict.fromkeys(value.attrs["axes"]))
        loops, index = loops_over(
            tuple(1 if a in axes else n for a, n in enumerate(value.shape)), "i"
        )

        def at(position: tuple[int, ...]) -> Shape:
            return tuple(position[axes.index(a)] if a in axes else i for a, i in enumerate(index))

        positions = np.ndindex(*(int(source.shape[axis]) for axis in axes))
        block = {position: tracer.element(source, at(position)) for position in positions}
        for k, matrix in zip(map(axes.index, value.attrs["axes"]), value.attrs["matrices"]):
            block = {
                (*p[:k], i, *p[k + 1 :]): weighted_sum(
                    row, [block[(*p[:k], j, *p[k + 1 :])] for j in range(len(row))]
                )
                for p in block
                if p[k] == 0
                for i, row in enumerate(matrix)
            }
        targets = [tracer.load(buffer, flatten(at(position), value.shape)) for position in block]
        self._steps.append(Nest(loops, targets, list(block.values()), _nodes(value, tracer)))

    def _sort(self, value: Value, buffer: Buffer) -> None:
        (keys,), rows, count = value.operands, sizes.product(value.shape[:-1]), value.shape[-1]
        length, likely = keys.shape[-1], sizes.hint(keys.shape[-1])
        is_long = likely >= 16 * keys.dtype.itemsize and 16 * sizes.hint(count) >= likely
        scratch = Buffer(dtypes.INT32, 2 * keys.size, self._steps) if is_long else None
        self._steps.append(Sort(self._buffers[keys], buffer, rows, length, count, scratch))

    def _cumulative(self, value: Value, buffer: Buffer) -> None:
        if sizes.same(value.size, 0):
            return
        tracer, axis = Tracer(self._buffers), value.attrs["axis"]
        loops, index = loops_over(value.shape, "i", ordered=[axis])
        before = (*index[:axis], sizes.maximum(index[axis] - 1, 0), *index[axis + 1 :])
        element = tracer.element(value.operands[0], index)
        is_one_row = len(loops) == 1 and loops[0].is_ordered
        in_register = Buffer(value.dtype, 1) if is_one_row else None
        last = (
            tracer.load(in_register, 0)
            if in_register
            else tracer.load(buffer, flatten(before, value.shape))
        )
        is_first = apply("eq", tracer.index(index[axis], dtypes.INT64), tracer.index(0))
        target = tracer.load(buffer, flatten(index, value.shape))
        result = apply("select", is_first, element, apply(value.attrs["kind"], last, element))
        nodes = _nodes(value, tracer)
        if in_register:
            row = Nest(loops, [last, target], [result, result], nodes)
            self._steps.append(Rows([], [row], [in_register]))
        else:
            self._steps.append(Nest(loops, [target], [result], nodes))


def _nodes(root: Value, tracer: Tracer) -> tuple[str, ...]:
    assert root.producer
    return tuple(dict.fromkeys([*tracer.nodes, root.producer.node]))


def _shifted(starts: Sequence[Size]) -> Callable[[Shape], Shape]:
    return lambda index: tuple(start + position for start, position in zip(starts, index))


def _borders(padded: Value) -> Iterable[tuple[Shape, Callable[[Shape], Shape]]]:
    """The shapes of the strips around the operand, and where their elements go."""
    inside, low, high = padded.operands[0].shape, padded.attrs["low"], padded.attrs["high"]
    for axis in range(padded.rank):
        after, far = padded.shape[axis + 1 :], low[axis] + inside[axis]
        if sizes.same(low[axis], high[axis]):  # one nest for both sides
            yield (*inside[:axis], 2, low[axis], *after), partial(_on_side, low[:axis], far)
            continue
        for start, count in (0, low[axis]), (far, high[axis]):
            yield (*inside[:axis], count, *after), _shifted((*low[:axis], start, *[0] * len(after)))


def _on_side(starts: Shape, far: Size, index: Shape) -> Shape:
    side, position, *rest = index[len(starts) :]
    return (*_shifted(starts)(index), side * far + position, *rest)
