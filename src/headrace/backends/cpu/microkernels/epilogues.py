"""Epilogues: the elementwise work that is fused into a matrix multiplication's kernel."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

from headrace.backends.cpu.codegen.assembler import Reg
from headrace.backends.cpu.codegen.conversions import memory_kind
from headrace.backends.cpu.codegen.expressions import Vector
from headrace.backends.cpu.codegen.frame import Frame
from headrace.backends.cpu.codegen.nests import NestEmitter
from headrace.backends.cpu.codegen.reductions import Elements
from headrace.backends.cpu.microkernels.tiles import Tiling
from headrace.backends.cpu.schedule import vectorize
from headrace.backends.cpu.schedule.loops import Expr, Nest, iterations, transform, walk
from headrace.ir import primitives, sizes

_SHORT_DEPTH, _FEW_STEPS = 256, 7
_NOT_WORTH_SKIPPING = 48  # terms


class Block(NamedTuple):
    """One task's part of the result."""

    first_row: Reg
    end_row: Reg
    first_panel: Reg
    end_panel: Reg


def epilogue_for(frame: Frame, nest: Nest, tiling: Tiling, depth: int) -> Epilogue:
    """Registers pay where the sums are so short that a second pass would be felt."""
    assert nest.matmul
    column, width = nest.loops[-1], nest.matmul.lane.extent
    steps = [x.op for x in walk(nest.roots) if x.operands]
    in_registers = (
        depth <= _SHORT_DEPTH
        and row_condition(nest) is None
        and len(steps) <= _FEW_STEPS
        and primitives.TRANSCENDENTAL.isdisjoint(steps)
        and tiling.panels == 1
        and sizes.same(sizes.mod(column.extent, width), 0)
        and all(vectorize.is_unit(x.stride(column.name)) for x in walk(nest.roots) if x.buffer)
    )
    return (_InRegisters if in_registers else _OnStack)(frame, nest, tiling)


def row_condition(nest: Nest) -> Expr | None:
    """Which rows of the matmul matter, if all that reads it is one `select` of whole rows."""
    assert nest.matmul
    if sizes.high(iterations(nest.matmul.contracted)) <= _NOT_WORTH_SKIPPING:
        return None
    tile = nest.matmul.tile
    readers = [x for x in walk(nest.roots) if any(y.buffer is tile for y in x.operands)]
    if len(readers) != 1 or readers[0].op != "select" or any(x.buffer is tile for x in nest.values):
        return None
    condition, _, otherwise = readers[0].operands
    is_by_row = nest.loops[-1].name not in condition.names and otherwise.buffer is not tile
    return condition if is_by_row else None


class Epilogue(ABC):
    def __init__(self, frame: Frame, nest: Nest, tiling: Tiling) -> None:
        assert nest.matmul
        self._frame, self._f, self._tiling = frame, frame.f, tiling
        self._tile, self._width = nest.matmul.tile, int(nest.matmul.lane.extent)
        self._lanes, self._column = frame.f.target.lanes(self._tile.dtype), nest.loops[-1]
        self._rows, roots = vectorize.joined(nest.loops[nest.matmul.batch : -1], nest.roots)
        self._extents = [loop.extent for loop in self._rows]
        self._nest = replace(nest.rewritten([self._column], roots), matmul=None)

    @abstractmethod
    def begin(self, block: Block) -> None: ...

    @abstractmethod
    def take(self, block: Block, row: Reg, panel: Reg, sums: list[list[Reg]]) -> None:
        """A register tile's sums, row by row. `row` counts from the block's first."""

    @abstractmethod
    def end(self, block: Block) -> None: ...


class _OnStack(Epilogue):
    """Tiles fill a block, which is still in the first cache when an ordinary nest reads it."""

    @property
    def _stride(self) -> int:
        return self._tiling.block_panels * self._width

    def begin(self, block: Block) -> None:
        self._tile.size = self._tiling.block_rows * self._stride
        self._frame.allocate(self._tile)

    def take(self, block: Block, row: Reg, panel: Reg, sums: list[list[Reg]]) -> None:
        f, kind = self._f, memory_kind(self._tile.dtype)
        offset = row * self._stride + (panel - block.first_panel) * self._width
        corner = f.at(self._frame.pointer(self._tile), kind, offset)
        for i, totals in enumerate(sums):
            for j, total in enumerate(totals):
                f.store(total, f.at(corner, kind, i * self._stride + j * self._lanes))

    def end(self, block: Block) -> None:
        frame, f, column, stride = self._frame, self._f, self._column, self._stride
        corner = sizes.symbol("corner", 0)

        def in_block(x: Expr) -> Expr:
            return replace(x, offset=x.offset + corner) if x.buffer is self._tile else x

        nest = self._nest.rewritten([column], transform(self._nest.roots, in_block))
        plan = vectorize.vectorization(nest, f.target, only=column)
        # The width divides the block's, so that only the last block can have a remainder.
        widths = (w for w in (4 * self._lanes, self._width, 2 * self._lanes) if stride % w == 0)
        plan.lanes = next((w for w in widths if w <= 3 * plan.lanes // 2), self._lanes)
        is_whole = isinstance(column.extent, int) and column.extent <= stride
        start = block.first_panel * self._width
        stop = f.intrinsic("smin", block.end_panel * self._width, frame.size(column.extent))
        with frame.odometer(self._extents, block.first_row, block.end_row) as (row, digits):
            indices = {loop.name: digit for loop, digit in zip(self._rows, digits)}
            with frame.binding(indices | {"corner": (row - block.first_row) * stride - start}):
                NestEmitter(frame, nest, plan).emit(
                    {} if is_whole else {column.name: (start, stop)}
                )


class _InRegisters(Epilogue):
    """Each tile is finished at once, while the next one's multiplications already run."""

    def begin(self, block: Block) -> None:
        f = self._f
        self._indices: list[Reg] = []
        """A table for each of several row loops."""
        if len(self._rows) > 1:
            self._indices = [f.alloca("i64", self._tiling.block_rows) for _ in self._rows]
            with self._frame.odometer(self._extents, block.first_row, block.end_row) as (
                row,
                digits,
            ):
                for table, digit in zip(self._indices, digits):
                    f.store(digit, f.at(table, "i64", row - block.first_row))

    def take(self, block: Block, row: Reg, panel: Reg, sums: list[list[Reg]]) -> None:
        f, elements, column = self._f, Elements(self._frame), self._column.name
        is_whole = sizes.same(sizes.mod(sizes.product(self._extents), self._tiling.rows), 0)
        uses = [x for x in self._nest.expressions() if x.buffer is self._tile]
        shifts = [((column, start),) for start in range(0, self._width, self._lanes)]
        tables = [f.at(table, "i64", row) for table in self._indices]
        for i, totals in enumerate(sums):
            position = block.first_row + row + i
            with nullcontext() if is_whole or not i else f.when(position < block.end_row):
                digits = [f.load(f.at(table, "i64", i), "i64") for table in tables] or [position]
                with (
                    self._frame.binding({loop.name: x for loop, x in zip(self._rows, digits)}),
                    elements.along(Vector(column, self._lanes), panel * self._width),
                ):
                    f.known |= {(x, at): total for x in uses for at, total in zip(shifts, totals)}
                    elements.assign(self._nest, shifts)

    def end(self, block: Block) -> None:
        """Nothing is left."""
