"""Turns a program into steps over buffers. Each value gets its own; `copies` then merges them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from headrace import dtypes
from headrace.backends.native.plan import indexing, pieces
from headrace.backends.native.plan.fusion import Fusion, Part
from headrace.backends.native.plan.indexing import flatten, loops_over
from headrace.backends.native.plan.loops import (
    Buffer,
    Case,
    Check,
    Copy,
    Loop,
    Map,
    Nest,
    Product,
    Rows,
    Sort,
    Step,
    While,
    accesses,
)
from headrace.backends.native.plan.tiles import panel_width
from headrace.backends.native.plan.tracing import Tracer, apply, as_int64, weighted_sum
from headrace.backends.native.target import Target
from headrace.ir import counting, primitives, sizes
from headrace.ir.core import Block, Instruction, Program, Role, Value
from headrace.ir.sizes import Shape, Size


@dataclass
class Steps:
    steps: list[Step]
    parameters: list[Buffer]
    results: list[Buffer]


def steps_of(program: Program, target: Target) -> Steps:
    """The program may hold no constant but scalars."""
    writer = _Writer(program.body, target)
    parameters = [
        Buffer(value.dtype, value.size, is_state=role is Role.STATE)
        for value, role in zip(program.body.parameters, program.roles)
    ]
    results = [Buffer(value.dtype, value.size) for value in program.body.results]
    return Steps(writer.block(program.body, parameters, results), parameters, results)


class _Writer:
    def __init__(self, body: Block, target: Target) -> None:
        self._fusion, self._target = Fusion(body), target
        self._buffers: dict[Value, Buffer] = {}
        self._steps: list[Step] = []
        self._shared_results: dict[Value, Buffer] = {}  # those that all turns of a map write to
        self._shifted = pieces.read_only_in_shifts(body)
        self._assembled: set[Value] = set()  # those of them that this block need not store

    def block(self, block: Block, state: Sequence[Buffer], results: Sequence[Buffer]) -> list[Step]:
        outer, self._steps = self._steps, []
        self._buffers.update(zip(block.parameters, state))
        self._instructions(block)
        # By way of temporaries, since one result may be the old value of another's buffer.
        held = [self._copy_of(value) for value in block.results]
        self._steps += map(Copy, held, results)
        _drop_unread(self._steps)
        steps, self._steps = self._steps, outer
        return steps

    def _instructions(self, block: Block) -> None:
        outer, self._assembled = self._assembled, set()
        for instruction in block.instructions:
            if instruction.op not in primitives.PURE:
                self._effect(instruction)
            elif instruction.results[0] in self._fusion.stored:
                self._store(instruction.results[0])
        self._assembled = outer

    def _temporary(self, like: Value) -> Buffer:
        return Buffer(like.dtype, like.size, self._steps)

    def _copy_of(self, value: Value) -> Buffer:
        buffer = self._temporary(value)
        self._steps.append(Copy(self._buffers[value], buffer))
        return buffer

    def _effect(self, instruction: Instruction) -> None:
        op, operands = instruction.op, [self._buffers[x] for x in instruction.operands]
        results: list[Buffer] = []
        if op == "check":
            self._steps.append(Check(operands[0], operands[1:], instruction.attrs["failure"]))
        elif op == "read":
            results = [self._copy_of(instruction.operands[0])]
        elif op == "write":
            self._steps.append(Copy(operands[1], operands[0]))
        elif op == "while" and (count := counting.independent_turns(instruction)) is not None:
            results = self._map(instruction, count)
        elif op == "while":
            results = [self._copy_of(value) for value in instruction.operands]
            test, body = instruction.blocks
            condition = self._temporary(test.results[0])
            blocks = self.block(test, results, [condition]), self.block(body, results, results)
            self._steps.append(While(condition, *blocks))
        else:
            results = self._case(instruction, operands[0])
        self._buffers.update(zip(instruction.results, results))

    def _map(self, instruction: Instruction, count: Size) -> list[Buffer]:
        body, counters = instruction.blocks[1], counting.counters(instruction)
        results = [self._copy_of(value) for value in instruction.operands]
        loop, outer = Loop(f"turn{body.parameters[0].depth}", count), self._steps
        self._steps = []
        for position, (now, then) in enumerate(zip(body.parameters, body.results)):
            if position in counters:
                self._buffers[now] = self._temporary(now)
                self._set(self._buffers[now], loop.index)
            else:
                self._shared_results[then] = results[position]
        self._instructions(body)
        _drop_unread(self._steps)
        steps, self._steps = self._steps, outer
        self._steps.append(Map(loop, steps))
        for position in counters:
            self._set(results[position], count)
        return results

    def _set(self, scalar: Buffer, value: Size) -> None:
        tracer = Tracer({})
        self._steps.append(
            Nest([], [tracer.load(scalar, 0)], [tracer.index(value, scalar.dtype)], ())
        )

    def _case(self, instruction: Instruction, index: Buffer) -> list[Buffer]:
        """A result that every branch makes by updating one value starts out as that value."""
        results, before = [], {}
        for position, result in enumerate(instruction.results):
            origins = {_origin(block.results[position]) for block in instruction.blocks}
            origin = origins.pop()
            if origins or origin.depth > result.depth or origin in before:
                results.append(self._temporary(result))
            else:
                results.append(self._copy_of(origin))
                before[origin], self._buffers[origin] = self._buffers[origin], results[-1]
        self._steps.append(Case(index, [self.block(b, (), results) for b in instruction.blocks]))
        self._buffers.update(before)
        return results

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
            rows, length = sizes.product(value.shape[:-1]), operands[0].shape[-1]
            self._steps.append(
                Sort(self._buffers[operands[0]], buffer, rows, length, value.shape[-1])
            )
        else:
            self._move((value, 0), value, buffer, lambda index: index)
        self._buffers[value] = buffer
        if value in self._shifted and pieces.is_only_moved(value, self._buffers):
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
        if not tracer and part not in self._fusion.products:
            boxes = pieces.boxes_of(source, self._buffers, self._assembled)
            nests = []
            for loops, index, piecewise, element, _ in boxes:
                target = piecewise.load(buffer, flatten(place(index), part[0].shape))
                whole = buffer if part[0].op == "concat" or len(boxes) > 1 else None
                nodes = _nodes(part[0], piecewise)
                nests.append(Nest(loops, [target], [element], nodes, part_of=whole))
            if nests:
                self._steps += pieces.by_rows(boxes, nests)
                return
        tracer, product = tracer or Tracer(self._buffers), None
        if part in self._fusion.products:
            dot, path = self._fusion.products[part]
            loops, index, product = self._product(dot, tracer)
            for view in reversed(path):
                index = indexing.view_index(view, index)
        else:
            loops, index = loops_over(source.shape, "i")
        target = tracer.load(buffer, flatten(place(index), part[0].shape))
        element, whole = tracer.element(source, index), buffer if part[0].op == "concat" else None
        self._steps.append(
            Nest(loops, [target], [element], _nodes(part[0], tracer), product, whole)
        )

    def _product(self, dot: Value, tracer: Tracer) -> tuple[list[Loop], Shape, Product]:
        left, right = dot.operands
        batch, count = dot.attrs["batch"], dot.attrs["contract"]
        loops, index = loops_over(dot.shape[:-1], "i")
        column = Loop("column", dot.shape[-1])
        contracted, depth = loops_over(left.shape[left.rank - count :], "k")
        width = panel_width(column.extent, dot.dtype, self._target)
        panel, lane = Loop("panel", sizes.ceildiv(column.extent, width)), Loop("lane", width)
        in_panel = (*index[:batch], *depth, panel.index * width + lane.index)
        located = indexing.locate(left, (*index, *depth)), indexing.locate(right, in_panel)
        a, b = (tracer.load(self._buffers[base], offset) for base, offset in located)
        tracer.nodes += _nodes(dot, tracer)
        tile = Buffer(dot.dtype, 0)
        tracer.given[dot] = tracer.load(tile, column.index)
        batch_loops = sum(not sizes.same(size, 1) for size in dot.shape[:batch])
        product = Product(a, b, contracted, batch_loops, panel, lane, tile)
        return [*loops, column], (*index, column.index), product

    def _concat(self, value: Value, buffer: Buffer) -> None:
        starts: list[Size] = [0] * value.rank
        for position, part in enumerate(value.operands):
            self._move((value, position), part, buffer, _shifted(starts))
            starts[value.attrs["axis"]] += part.shape[value.attrs["axis"]]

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

    def _cumulative(self, value: Value, buffer: Buffer) -> None:
        if sizes.same(value.size, 0):
            return
        tracer, axis = Tracer(self._buffers), value.attrs["axis"]
        loops, index = loops_over(value.shape, "i", ordered=[axis])
        before = (*index[:axis], sizes.maximum(index[axis] - 1, 0), *index[axis + 1 :])
        element = tracer.element(value.operands[0], index)
        running = apply(
            value.attrs["kind"], tracer.load(buffer, flatten(before, value.shape)), element
        )
        is_first = apply("eq", tracer.index(index[axis], dtypes.INT64), tracer.index(0))
        target = tracer.load(buffer, flatten(index, value.shape))
        result = apply("select", is_first, element, running)
        self._steps.append(Nest(loops, [target], [result], _nodes(value, tracer)))


def _drop_unread(steps: list[Step]) -> None:
    read: set[Buffer] = set()
    kept = []
    for step in reversed(steps):
        reads, writes = accesses(step)
        if not isinstance(step, Nest | Rows) or any(
            x.home is not steps or x in read for x in writes
        ):
            read.update(reads)
            kept.append(step)
    steps[:] = reversed(kept)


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


def _origin(value: Value) -> Value:
    """The value that this one is an updated form of."""
    depth = value.depth
    while value.depth == depth and value.op in (*primitives.UPDATES, "while"):
        assert value.producer
        value = value.operands[value.producer.results.index(value)]
    return value
