"""The kernel for matrix multiplications and convolutions: register tiles, then an epilogue.

Rows are found through a table of offsets, so the left operand may be any view, such as the windows
of an image. The right operand lies in panels of a few vectors' width.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

from headrace.backends.cpu.codegen.assembler import Module, Reg
from headrace.backends.cpu.codegen.conversions import memory_kind
from headrace.backends.cpu.codegen.frame import ITERATION, Kernel, KernelFrame
from headrace.backends.cpu.codegen.reductions import Elements
from headrace.backends.cpu.microkernels.epilogues import Block, epilogue_for, row_condition
from headrace.backends.cpu.microkernels.instructions import multiply_add
from headrace.backends.cpu.microkernels.tiles import tiling
from headrace.backends.cpu.microkernels.totals import BLOCK, Totals
from headrace.backends.cpu.schedule import vectorize
from headrace.backends.cpu.schedule.loops import Expr, Loop, Nest, iterations, stride_of
from headrace.ir import sizes

_LINE = 64
_PREFETCHED_BYTES = 256 * 1024  # smaller weights stay in the second cache
_STREAM_DISTANCE = 4096  # the processor does not prefetch across pages by itself
_EPILOGUE_CYCLES = 16  # for a vector that is likely to be in another core's cache


def matmul_kernel(module: Module, nest: Nest) -> Kernel:
    return _MatmulEmitter(module, nest).emit()


class _Pointers(NamedTuple):
    rows: list[Reg]
    panels: list[Reg]
    ahead: Reg | None
    """What to prefetch."""
    is_streamed: bool = False
    """Whether each panel is prefetched a little ahead of where it is read."""


class _MatmulEmitter:
    def __init__(self, module: Module, nest: Nest) -> None:
        assert nest.matmul
        self._matmul = matmul = nest.matmul
        self._frame = KernelFrame(module)
        self._f, self._dtype = self._frame.f, matmul.tile.dtype
        self._kind, self._lanes = memory_kind(self._dtype), module.target.lanes(self._dtype)
        types = matmul.left.dtype, matmul.right.dtype, self._dtype
        self._instruction = multiply_add(*types, module.target)
        self._batch = nest.loops[: matmul.batch]
        self._depth, operands = vectorize.joined(matmul.contracted, [matmul.left, matmul.right])
        self._left, self._right = operands
        # The left operand and the epilogue may each be able to join different row loops.
        rows = nest.loops[matmul.batch : -1]
        self._left_rows, (self._left,) = vectorize.joined(rows, [self._left])
        self._rows, self._condition = rows, row_condition(nest)
        self._row_count, self._width = iterations(rows), int(matmul.lane.extent)
        self._step = self._width * self._instruction.group
        """The elements of a panel that one step takes."""
        self._step_bytes = self._step * self._right.dtype.itemsize
        self._rows_lead = not self._batch or (
            all(_outermost(x, nest.loops[:-1]) in rows for x in (matmul.left, nest.targets[0]))
        )
        self._tiling = tiling(
            self._row_count,
            matmul.panel.extent,
            1 if self._condition else _likely(self._depth),  # then blocks should suit the epilogue
            self._width,
            self._left_bytes(),
            _likely(self._batch),
            self._instruction,
            module,
            has_weights=matmul.right.memory.home is None,
            rows_lead=self._rows_lead,
        )
        self._epilogue = epilogue_for(self._frame, nest, self._tiling, _likely(self._depth))

    def _left_bytes(self) -> int:
        assert self._left.buffer
        rows = _likely(self._left_rows)
        stored = sizes.hint(self._left.buffer.size) * rows // max(sizes.hint(self._row_count), 1)
        terms = _likely(self._depth) * self._instruction.group
        return min(rows * terms, stored) * self._left.dtype.itemsize

    def emit(self) -> Kernel:
        frame, f, tile, matmul = self._frame, self._f, self._tiling, self._matmul
        blocks = [
            sizes.ceildiv(self._row_count, tile.block_rows),
            sizes.ceildiv(matmul.panel.extent, tile.block_panels),
        ]
        extents = [*blocks, *(loop.extent for loop in self._batch)]
        batch = list(range(2, len(extents)))
        order = (
            [*batch, 1, 0]
            if tile.columns_outermost
            else [0, *batch, 1]
            if self._rows_lead
            else [*batch, 0, 1]
        )
        counts = [extents[position] for position in order]
        with frame.odometer(counts, frame.first_task, frame.end_task) as (_, in_order):
            row_block, panel_block, *digits = (in_order[order.index(i)] for i in range(len(order)))
            if isinstance(blocks[1], int) and self._just_outgrows_caches():
                panel_block = self._back_and_forth(panel_block, blocks[1])
            first_row, first_panel = row_block * tile.block_rows, panel_block * tile.block_panels
            end_row = f.intrinsic("smin", first_row + tile.block_rows, frame.size(self._row_count))
            panels = frame.size(matmul.panel.extent)
            end_panel = f.intrinsic("smin", first_panel + tile.block_panels, panels)
            with frame.binding({loop.name: digit for loop, digit in zip(self._batch, digits)}):
                block = Block(first_row, end_row, first_panel, end_panel)
                self._epilogue.begin(block)
                if self._condition:
                    wanted, is_any = self._wanted_rows(self._condition, block)
                    with f.when(is_any):
                        self._multiply(block, wanted)
                else:
                    self._multiply(block)
                self._epilogue.end(block)
        vectors = sizes.product([iterations(self._batch), self._row_count, matmul.panel.extent])
        cycles = vectors * (iterations(self._depth) + 8) * max(self._width // self._lanes // 2, 1)
        if self._condition:  # few rows are likely to be wanted
            cycles = vectors * _EPILOGUE_CYCLES * (self._width // self._lanes)
        is_thin = isinstance(self._row_count, int) and self._row_count < 3  # loads set its pace
        return frame.finish("matmul", sizes.product(counts), cycles * (2 if is_thin else 1))

    def _just_outgrows_caches(self) -> bool:
        """Whether it reads each weight once, and the threads' caches hold much of them."""
        module, weights = self._f.module, self._matmul.right.memory
        if self._batch or not sizes.same(self._row_count, self._tiling.rows):
            return False
        room = module.threads * module.target.caches[1]
        return room // 2 < sizes.hint(weights.bytes) <= 4 * room

    def _back_and_forth(self, block: Reg, count: int) -> Reg:
        """On every other iteration of a loop, each thread starts with what it read last."""
        f, threads = self._f, min(self._f.module.threads, count)
        owner = f.binary("udiv", (block + 1) * threads - 1, count)
        start, end = (f.binary("udiv", x * count, threads) for x in (owner, owner + 1))
        is_odd = f.compare("ne", self._frame.symbol(ITERATION) & 1, 0)
        return f.select(is_odd, start + end - 1 - block, block)

    def _start(self, operand: Expr, zero: Sequence[Loop]) -> Reg:
        assert operand.buffer
        offset = sizes.substitute(operand.offset, {loop.name: 0 for loop in zero})
        return _at(self._frame.pointer(operand.buffer), operand, self._frame.size(offset))

    def _row_table(self, first_row: Reg, end_row: Reg) -> Reg:
        """Where each row starts. The last is repeated, to fill the last tile."""
        frame, f, rows = self._frame, self._f, self._left_rows
        table = f.alloca("ptr", self._tiling.block_rows + self._tiling.rows)
        with (
            frame.odometer([loop.extent for loop in rows], first_row, end_row) as (row, digits),
            frame.binding({loop.name: digit for loop, digit in zip(rows, digits)}),
        ):
            f.store(self._start(self._left, self._depth), f.at(table, "ptr", row - first_row))
        if not sizes.same(sizes.mod(self._row_count, self._tiling.rows), 0):
            end = f.at(table, "ptr", end_row - first_row)
            last = f.load(f.at(end, "ptr", -1), "ptr")
            for position in range(self._tiling.rows - 1):
                f.store(last, f.at(end, "ptr", position))
        return table

    def _wanted_rows(self, condition: Expr, block: Block) -> tuple[Reg, Reg]:
        """A table that says for each row whether the epilogue reads its sums, and if any is."""
        frame, f, first = self._frame, self._f, block.first_row
        rows, (condition,) = vectorize.joined(self._rows, [condition])
        table, found = f.alloca("i1", self._tiling.block_rows), f.alloca("i1", 1)
        f.store(f.const(0, "i1"), found)
        with (
            frame.odometer([loop.extent for loop in rows], first, block.end_row) as (row, digits),
            frame.binding({loop.name: digit for loop, digit in zip(rows, digits)}),
        ):
            is_wanted = Elements(frame).value(condition)
            f.store(is_wanted, f.at(table, "i1", row - first))
            with f.when(is_wanted):
                f.store(is_wanted, found)
        return table, f.load(found, "i1")

    def _is_tile_wanted(self, wanted: Reg, row: Reg, last: Reg) -> Reg:
        f = self._f
        rows = (f.intrinsic("smin", row + i, last) for i in range(self._tiling.rows))
        return functools.reduce(operator.or_, (f.load(f.at(wanted, "i1", x), "i1") for x in rows))

    def _multiply(self, block: Block, wanted: Reg | None = None) -> None:
        f, tile, matmul = self._f, self._tiling, self._matmul
        first_row, end_row, first_panel, end_panel = block
        table = self._row_table(first_row, end_row)
        with f.loop(first_panel, end_panel, tile.panels) as panel:
            panels = []
            for position in range(tile.panels):
                index = f.intrinsic("smin", panel.index + position, end_panel - 1)
                with self._frame.binding({matmul.panel.name: index if position else panel.index}):
                    panels.append(self._start(self._right, [*self._depth, matmul.lane]))
            with (
                f.loop(0, end_row - first_row, tile.rows) as row,
                f.when(self._is_tile_wanted(wanted, row.index, end_row - first_row - 1))
                if wanted
                else nullcontext(),
            ):
                if half := self._half_tile():
                    is_short = end_row - first_row - row.index <= half
                    with f.when(is_short):
                        self._tile(block, table, row.index, panel.index, panels, half)
                with f.when(~is_short) if half else nullcontext():
                    self._tile(block, table, row.index, panel.index, panels, tile.rows)

    def _half_tile(self) -> int:
        """The rows of a lower tile, for where an open batch may leave a whole one half empty."""
        count = self._row_count
        fewest = sizes.evaluate(count, dict.fromkeys(sizes.names(count), 1))
        return 0 if isinstance(count, int) or fewest > self._tiling.rows else self._tiling.rows // 2

    def _tile(
        self, block: Block, table: Reg, row: Reg, panel: Reg, panels: list[Reg], height: int
    ) -> None:
        f, tile = self._f, self._tiling
        rows = [f.load(f.at(table, "ptr", row + i), "ptr") for i in range(height)]
        at = _Pointers(rows, panels, None)
        if size := self._prefetched_panel():
            has_several = height == tile.rows and tile.block_rows >= 2 * tile.rows
            if has_several:
                # While a panel's tiles run, each asks for its share of the next panel.
                share = self._prefetch_step() * (size // self._step) // tile.rows
                at = at._replace(ahead=f.at(_at(panels[0], self._right, size), "i8", row * share))
            # A tile that may be alone has no such help. In the lowest, loads run ahead anyway.
            is_alone = self._half_tile() > 0 or (height > 2 and not has_several)
            at = at._replace(is_streamed=is_alone)
        count = tile.panels * self._width // self._lanes
        sums = self._sums(at, [f.const(0, self._kind, self._lanes)] * (height * count))
        by_row = [sums[i * count : (i + 1) * count] for i in range(height)]
        self._epilogue.take(block, row, panel, by_row)

    def _prefetched_panel(self) -> int:
        """The elements in a panel, if the right operand is packed and too large for the cache."""
        size, panel = iterations(self._depth) * self._step, self._matmul.panel
        if not (isinstance(size, int) and sizes.same(_stride(self._right, panel), size)):
            return 0
        whole = size * panel.likely_extent * self._right.dtype.itemsize
        return size if whole >= _PREFETCHED_BYTES else 0

    def _prefetch_step(self) -> int:
        tiles = max(self._tiling.block_rows // self._tiling.rows, 1)
        return min(-(-self._step_bytes // tiles), _LINE)

    def _sums(self, at: _Pointers, zeros: list[Reg]) -> list[Reg]:
        terms = iterations(self._depth)
        if sizes.high(terms) <= 2 * BLOCK or not zeros[0].is_float:
            return self._accumulate(self._depth, at, zeros)
        totals = Totals(zeros, self._frame.size(terms))
        return totals.finish(self._in_blocks(self._depth, at, zeros, totals))

    def _in_blocks(
        self, depth: list[Loop], at: _Pointers, sums: list[Reg], totals: Totals
    ) -> list[Reg]:
        """Cuts the outermost loop of which one step fits in a block."""
        f, extent, each = self._f, self._frame.size(depth[0].extent), iterations(depth[1:])
        if not isinstance(each, int) or each > BLOCK:
            with f.loop(0, extent, 1, sums) as loop:
                here = self._moved(at, depth, loop.index)
                loop.values = self._in_blocks(depth[1:], here, loop.values, totals)
            return loop.values
        steps = BLOCK // max(each, 1)
        with f.loop(0, extent, steps, sums) as block:
            stop = f.intrinsic("smin", block.index + steps, extent)
            sums = totals.make_room(block.values, (stop - block.index) * each)
            block.values = self._accumulate(depth, at, sums, (block.index, stop))
        return block.values

    def _accumulate(
        self, depth: list[Loop], at: _Pointers, sums: list[Reg], part: tuple[Reg, Reg] | None = None
    ) -> list[Reg]:
        """`part` is a range of the first loop. If that is the last, it starts at a whole block."""
        if not depth:
            return self._outer_product(at, sums)
        f, frame, extent = self._f, self._frame, depth[0].extent
        unroll = 1
        # Elsewhere LLVM's scheduler is on, and would gather the loads of several steps and spill.
        if len(depth) == 1 and len(at.rows) > 2 and f.target.is_x86:
            exact = (n for n in ((4,) if part else (4, 3)) if sizes.same(sizes.mod(extent, n), 0))
            unroll = next(exact, 4 if depth[0].likely_extent >= 16 else 1)
        rest = sizes.mod(extent, unroll)
        first, end = part or (f.const(0), frame.size(extent))
        whole = frame.size(extent - rest)
        if part:
            whole = end if sizes.same(rest, 0) else f.intrinsic("smin", whole, end)
        per_line = _LINE // self._prefetch_step()
        for start, stop, step in (first, whole, unroll), (whole, end, 1):
            if start.name == stop.name:
                continue
            with f.loop(start, stop, step, sums) as loop:
                here = self._moved(at, depth, loop.index)
                for i in range(step):
                    there = self._moved(here, depth, f.const(i))
                    there = there._replace(ahead=None) if i % per_line else there
                    loop.values = self._accumulate(depth[1:], there, loop.values)
            sums = loop.values
        return sums

    def _moved(self, at: _Pointers, depth: list[Loop], steps: Reg) -> _Pointers:
        f = self._f
        strides = (_stride(x, depth[0]) for x in (self._left, self._right))
        left, right = (steps * self._frame.size(stride) for stride in strides)
        return _Pointers(
            [_at(row, self._left, left) for row in at.rows],
            [_at(panel, self._right, right) for panel in at.panels],
            at.ahead and f.at(at.ahead, "i8", steps * (self._prefetch_step() * _likely(depth[1:]))),
            at.is_streamed,
        )

    def _prefetch(self, address: Reg, *, cache: int) -> None:
        self._f.call("llvm.prefetch.p0", "void", [address, "i32 0", f"i32 {4 - cache}", "i32 1"])

    def _outer_product(self, at: _Pointers, sums: list[Reg]) -> list[Reg]:
        f, instruction, lanes = self._f, self._instruction, self._lanes
        if at.ahead:
            self._prefetch(at.ahead, cache=2)
        for panel in at.panels if at.is_streamed else ():
            for line in range(0, self._step_bytes, _LINE):
                self._prefetch(f.at(panel, "i8", _STREAM_DISTANCE + line), cache=1)
        offsets = range(0, self._step, lanes * instruction.group)
        starts = (_at(panel, self._right, j) for panel in at.panels for j in offsets)
        columns = [instruction.columns(start, lanes) for start in starts]
        totals = iter(sums)
        rows = (instruction.row(row, lanes) for row in at.rows)
        return [instruction.apply(x, column, next(totals)) for x in rows for column in columns]


def _at(pointer: Reg, operand: Expr, elements: Reg | int) -> Reg:
    return pointer.f.at(pointer, memory_kind(operand.dtype), elements)


def _stride(access: Expr, loop: Loop) -> sizes.Size:
    stride = stride_of(access.offset, loop.name)
    return 0 if stride is None else stride


def _outermost(access: Expr, loops: Sequence[Loop]) -> Loop:
    return max(loops, key=lambda loop: sizes.hint(_stride(access, loop)))


def _likely(loops: Sequence[Loop]) -> int:
    return max(sizes.hint(iterations(loops)), 1)
