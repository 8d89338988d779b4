"""The one kernel behind matrix products and convolutions: register tiles, then a fused epilogue.

Rows are found through a table of offsets, so the left operand may be any view, such as the windows
of an image. The right operand lies in panels of a few vectors' width. A task fills a small block
on the stack, which is still in the first cache when the epilogue reads it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from headrace.backends.native.llvm.assembler import Module, Reg
from headrace.backends.native.llvm.conversions import memory_kind
from headrace.backends.native.llvm.frame import Kernel, KernelFrame
from headrace.backends.native.llvm.nests import NestEmitter
from headrace.backends.native.plan import shapes
from headrace.backends.native.plan.loops import Expr, Loop, Nest, stride_of, transform
from headrace.backends.native.plan.tiles import tiling
from headrace.ir import sizes
from headrace.ir.sizes import Size

_LINE = 64
_PREFETCHED_BYTES = 256 * 1024  # smaller weights stay in the second cache


def product_kernel(module: Module, nest: Nest) -> Kernel:
    return _ProductEmitter(module, nest).emit()


class _ProductEmitter:
    def __init__(self, module: Module, nest: Nest) -> None:
        assert nest.product
        self._product = product = nest.product
        self._frame = KernelFrame(module)
        self._f, self._dtype = self._frame.f, product.tile.dtype
        self._kind, self._lanes = memory_kind(self._dtype), module.target.lanes(self._dtype)
        self._batch, self._column = nest.loops[: product.batch], nest.loops[-1]
        self._depth, operands = shapes.joined(product.contracted, [product.left, product.right])
        self._left, self._right = operands
        # The left operand and the epilogue may each be able to join different row loops.
        rows = nest.loops[product.batch : -1]
        self._left_rows, (self._left,) = shapes.joined(rows, [self._left])
        self._out_rows, roots = shapes.joined(rows, nest.roots)
        self._epilogue = replace(nest.rewritten([self._column], roots), product=None)
        self._row_count, self._width = _count(rows), int(product.lane.extent)
        self._rows_lead = not self._batch or (
            all(_outermost(x, nest.loops[:-1]) in rows for x in (product.left, nest.targets[0]))
        )
        self._tiling = tiling(
            self._row_count,
            product.panel.extent,
            _likely(self._depth),
            self._width,
            self._left_bytes(),
            _likely(self._batch),
            self._dtype,
            module.target,
            has_weights=product.right.memory.home is None,
            rows_lead=self._rows_lead,
        )

    def _left_bytes(self) -> int:
        assert self._left.buffer
        rows = _likely(self._left_rows)
        stored = sizes.hint(self._left.buffer.size) * rows // max(sizes.hint(self._row_count), 1)
        return min(rows * _likely(self._depth), stored) * self._dtype.itemsize

    def emit(self) -> Kernel:
        frame, f, tile, product = self._frame, self._f, self._tiling, self._product
        product.tile.size = tile.block_rows * tile.block_panels * self._width
        frame.allocate(product.tile)
        blocks = [
            sizes.ceildiv(self._row_count, tile.block_rows),
            sizes.ceildiv(product.panel.extent, tile.block_panels),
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
            first_row, first_panel = row_block * tile.block_rows, panel_block * tile.block_panels
            end_row = f.intrinsic("smin", first_row + tile.block_rows, frame.size(self._row_count))
            panels = frame.size(product.panel.extent)
            end_panel = f.intrinsic("smin", first_panel + tile.block_panels, panels)
            with frame.binding({loop.name: digit for loop, digit in zip(self._batch, digits)}):
                self._multiply(first_row, end_row, first_panel, end_panel)
                self._finish(first_row, end_row, first_panel * self._width, end_panel * self._width)
        vectors = sizes.product([_count(self._batch), self._row_count, product.panel.extent])
        cycles = vectors * (_count(self._depth) + 8) * max(self._width // self._lanes // 2, 1)
        is_thin = isinstance(self._row_count, int) and self._row_count < 3  # loads set its pace
        return frame.finish("product", sizes.product(counts), cycles * (2 if is_thin else 1))

    def _start(self, operand: Expr, zero: Sequence[Loop]) -> Reg:
        assert operand.buffer
        offset = sizes.substitute(operand.offset, {loop.name: 0 for loop in zero})
        return self._f.at(self._frame.pointer(operand.buffer), self._kind, self._frame.size(offset))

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

    def _multiply(self, first_row: Reg, end_row: Reg, first_panel: Reg, end_panel: Reg) -> None:
        f, tile, product = self._f, self._tiling, self._product
        table = self._row_table(first_row, end_row)
        stride = tile.block_panels * self._width
        with f.loop(first_panel, end_panel, tile.panels) as panel:
            panels = []
            for position in range(tile.panels):
                index = f.intrinsic("smin", panel.index + position, end_panel - 1)
                with self._frame.binding({product.panel.name: index if position else panel.index}):
                    panels.append(self._start(self._right, [*self._depth, product.lane]))
            with f.loop(0, end_row - first_row, tile.rows) as row:
                rows = [f.load(f.at(table, "ptr", row.index + i), "ptr") for i in range(tile.rows)]
                count = tile.rows * tile.panels * self._width // self._lanes
                sums = [f.const(0, self._kind, self._lanes)] * count
                ahead = self._prefetch_start(panels[0], row.index)
                sums = self._accumulate(self._depth, rows, panels, ahead, sums)
                corner = row.index * stride + (panel.index - first_panel) * self._width
                block = f.at(self._frame.pointer(product.tile), self._kind, corner)
                for position, total in enumerate(sums):
                    i, j = divmod(position, count // tile.rows)
                    f.store(total, f.at(block, self._kind, i * stride + j * self._lanes))

    def _prefetch_start(self, panel: Reg, row: Reg) -> Reg | None:
        """While a panel's tiles run, each asks for its share of the next panel."""
        tile, size = self._tiling, _count(self._depth) * self._width
        is_packed = sizes.same(stride_of(self._right.offset, self._product.panel.name) or 0, size)
        if not (is_packed and isinstance(size, int) and tile.block_rows >= 2 * tile.rows):
            return None
        if size * self._product.panel.likely_extent * self._dtype.itemsize < _PREFETCHED_BYTES:
            return None
        share = self._prefetch_step() * (size // self._width) // tile.rows
        return self._f.at(self._f.at(panel, self._kind, size), "i8", row * share)

    def _prefetch_step(self) -> int:
        tiles = self._tiling.block_rows // self._tiling.rows
        return min(-(-self._width * self._dtype.itemsize // tiles), _LINE)

    def _accumulate(
        self,
        depth: list[Loop],
        rows: list[Reg],
        panels: list[Reg],
        ahead: Reg | None,
        sums: list[Reg],
    ) -> list[Reg]:
        f, kind, lanes = self._f, self._kind, self._lanes
        if not depth:
            if ahead:
                f.call("llvm.prefetch.p0", "void", [ahead, "i32 0", "i32 2", "i32 1"])
            offsets = range(0, self._width, lanes)
            columns = [f.load(f.at(p, kind, j), kind, lanes) for p in panels for j in offsets]
            totals = iter(sums)
            scalars = (f.splat(f.load(row, kind), lanes) for row in rows)
            return [f.fma(x, column, next(totals)) for x in scalars for column in columns]
        name = depth[0].name
        strides = (stride_of(x.offset, name) for x in (self._left, self._right))
        left, right = (self._frame.size(stride or 0) for stride in strides)
        with f.loop(0, self._frame.size(depth[0].extent), 1, sums) as loop:
            rows = [f.at(row, kind, loop.index * left) for row in rows]
            panels = [f.at(panel, kind, loop.index * right) for panel in panels]
            if ahead:
                ahead = f.at(ahead, "i8", loop.index * (self._prefetch_step() * _likely(depth[1:])))
            loop.values = self._accumulate(depth[1:], rows, panels, ahead, loop.values)
        return loop.values

    def _finish(self, first_row: Reg, end_row: Reg, first_column: Reg, end_column: Reg) -> None:
        frame, f, tile, column = self._frame, self._f, self._product.tile, self._column
        stride = self._tiling.block_panels * self._width
        corner = sizes.symbol("corner", 0)

        def in_block(expr: Expr) -> Expr:
            return replace(expr, offset=expr.offset + corner) if expr.buffer is tile else expr

        epilogue = self._epilogue.rewritten([column], transform(self._epilogue.roots, in_block))
        plan = shapes.vectorization(epilogue, f.target, only=column)
        # The width divides the block's, so that only the last block can have a remainder.
        widths = (w for w in (4 * self._lanes, self._width, 2 * self._lanes) if stride % w == 0)
        plan.lanes = next((w for w in widths if w <= 3 * plan.lanes // 2), self._lanes)
        is_whole = isinstance(column.extent, int) and column.extent <= stride
        stop = f.intrinsic("smin", end_column, frame.size(column.extent))
        extents = [loop.extent for loop in self._out_rows]
        with frame.odometer(extents, first_row, end_row) as (row, digits):
            indices = {loop.name: digit for loop, digit in zip(self._out_rows, digits)}
            with frame.binding(indices | {"corner": (row - first_row) * stride - first_column}):
                ranges = {} if is_whole else {column.name: (first_column, stop)}
                NestEmitter(frame, epilogue, plan).emit(ranges)


def _outermost(access: Expr, loops: Sequence[Loop]) -> Loop:
    return max(loops, key=lambda loop: sizes.hint(stride_of(access.offset, loop.name) or 0))


def _count(loops: Sequence[Loop]) -> Size:
    return sizes.product(loop.extent for loop in loops)


def _likely(loops: Sequence[Loop]) -> int:
    return max(sizes.hint(_count(loops)), 1)
