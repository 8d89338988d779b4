"""Emits loop nests: as kernels that threads can share, or in line where they are tiny."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from headrace.backends.cpu.codegen.assembler import Module, Reg
from headrace.backends.cpu.codegen.expressions import Shift, Vector
from headrace.backends.cpu.codegen.frame import Frame, Kernel, KernelFrame
from headrace.backends.cpu.codegen.reductions import Elements
from headrace.backends.cpu.schedule import vectorize
from headrace.backends.cpu.schedule.loop_fission import STRETCH_START, stages_of
from headrace.backends.cpu.schedule.loops import Loop, Nest, Rows
from headrace.backends.cpu.schedule.vectorize import Vectorization
from headrace.ir import sizes
from headrace.ir.sizes import Size

Ranges = Mapping[str, tuple[Reg, Reg]]
"""The part of a loop that one task covers. It starts at a multiple of the loop's step."""

PARALLEL_CYCLES = 8000
"""Below this, a second thread costs more than it saves. Half of it is the pool's *grain*."""

# Half of a buffer this large is in another core's cache, where one thread alone reaches it slowly.
SPREAD_BYTES, _REMOTE_COST = 128 * 1024, 8

_TINY = 4
_CYCLES_PER_CHUNK = 2000
_STEPS_PER_STRETCH = 8


def is_tiny(nest: Nest) -> bool:
    count = sizes.product(loop.extent for loop in nest.loops)
    terms = (sizes.product(loop.extent for loop in x.loops) for x in nest.expressions())
    return (
        not nest.matmul
        and not nest.is_ordered
        and isinstance(count, int)
        and count <= _TINY
        and all(isinstance(n, int) and n <= vectorize.UNROLLED_TERMS for n in terms)
    )


def emit_in_line(frame: Frame, nest: Nest) -> None:
    """With constant addresses, so that LLVM keeps small state in registers."""
    elements = Elements(frame)
    for position in itertools.product(*(range(int(loop.extent)) for loop in nest.loops)):
        with frame.binding({loop.name: frame.f.const(i) for loop, i in zip(nest.loops, position)}):
            elements.assign(nest, [()])


def nest_kernel(module: Module, nest: Nest) -> Kernel:
    frame = KernelFrame(module)
    emitter = NestEmitter(frame, _in_order_of_source(vectorize.with_simple_loops(nest)))
    cycles = emitter.cycles
    if sizes.hint(nest.targets[0].memory.bytes) > SPREAD_BYTES:
        cycles *= _REMOTE_COST
    if isinstance(cycles, int) and cycles < PARALLEL_CYCLES:
        emitter.emit()
        return frame.finish("loops", 1, cycles)
    chunks = emitter.chunks()
    counts = [sizes.ceildiv(loop.extent, chunk) for loop, chunk in chunks]
    with frame.odometer(counts, frame.first_task, frame.end_task) as (_, digits):
        fixed, ranges = {}, {}
        for (loop, chunk), digit in zip(chunks, digits):
            if chunk == 1:
                fixed[loop.name] = digit
            else:
                stop = frame.f.intrinsic("smin", (digit + 1) * chunk, frame.size(loop.extent))
                ranges[loop.name] = digit * chunk, stop
        with frame.binding(fixed):
            emitter.emit(ranges)
    return frame.finish("loops", sizes.product(counts), cycles)


def _in_order_of_source(nest: Nest) -> Nest:
    """Packing copies whole cache lines. Then loads gain more from being in order than stores."""
    source, *others = nest.values
    if others or source.op != "load" or source.lookups or len(nest.loops) < 3 or nest.is_ordered:
        return nest
    *outer, first, second, inner = nest.loops
    strides = [source.stride(loop.name) for loop in (first, second, inner)]
    is_whole_lines = isinstance(inner.extent, int) and inner.extent * source.dtype.itemsize >= 64
    if not (is_whole_lines and all(isinstance(x, int) for x in strides)) or nest.targets[0].lookups:
        return nest
    is_packing = strides[0] == inner.extent and strides[2] == 1
    return replace(nest, loops=[*outer, second, first, inner]) if is_packing else nest


def rows_kernel(module: Module, rows: Rows) -> Kernel:
    frame = KernelFrame(module)
    for buffer in rows.private:
        frame.allocate(buffer)
    loops, roots = vectorize.joined(rows.loops, [x for nest in rows.nests for x in nest.roots])
    remaining = iter(roots)
    nests = [
        nest.rewritten(nest.loops, [next(remaining) for _ in nest.roots]) for nest in rows.nests
    ]
    emitters = [NestEmitter(frame, vectorize.with_simple_loops(nest)) for nest in nests]
    extents = [loop.extent for loop in loops]
    with frame.odometer(extents, frame.first_task, frame.end_task) as (_, digits):
        for emitter in emitters:
            with frame.binding({loop.name: digit for loop, digit in zip(loops, digits)}):
                emitter.emit()
    count = sizes.product(extents)
    return frame.finish("rows", count, count * sizes.total(e.cycles for e in emitters))


class NestEmitter:
    def __init__(self, frame: Frame, nest: Nest, plan: Vectorization | None = None) -> None:
        self._frame, self._f, self._nest = frame, frame.f, nest
        self._plan = plan = plan or vectorize.vectorization(nest, frame.f.target)
        self._loops = sorted(nest.loops, key=lambda loop: loop is plan.loop)
        self._jammed = self._loops[-2] if plan.jam > 1 else None
        self._elements = Elements(frame, nest.targets[0].memory if nest.is_ordered else None)
        self._elements.pair_extremes(nest.roots)

    @property
    def cycles(self) -> Size:
        count = sizes.product(loop.extent for loop in self._loops)
        return sizes.floordiv(count * math.ceil(16 * self._plan.cycles), 16)

    def chunks(self) -> list[tuple[Loop, int]]:
        """The outer loops that tasks divide, each with the iterations that one task takes."""
        chunks, count = [], 1
        for loop in self._loops:
            if loop.is_ordered or count >= self._f.module.enough_tasks:
                break
            chunk = self._plan.jam if loop is self._jammed else 1
            if loop is self._jammed and sizes.same(loop.extent, chunk):
                continue
            if loop is self._plan.loop:
                lanes = self._plan.lanes
                chunk = lanes * math.ceil(_CYCLES_PER_CHUNK / (self._plan.cycles * lanes))
                if isinstance(loop.extent, int) and loop.extent <= chunk:
                    break
            chunks.append((loop, chunk))
            count *= -(-loop.extent // chunk) if isinstance(loop.extent, int) else 1
        return chunks

    def emit(self, ranges: Ranges | None = None) -> None:
        """Loops whose index the frame has bound already are left out."""
        loops = [loop for loop in self._loops if loop.name not in self._frame.indices]
        self._emit(loops, [()], ranges or {})

    def _in_stages(self, loop: Loop, start: Reg, stop: Reg) -> bool:
        frame, f, length = self._frame, self._f, _STEPS_PER_STRETCH * self._plan.lanes
        if loop.likely_extent < 2 * self._plan.lanes:
            return False
        if not (stages := stages_of(self._nest, loop, length)):
            return False
        for target in (target for stage in stages[:-1] for target in stage.targets):
            frame.allocate(target.memory)
        with f.loop(start, stop, length) as stretch, frame.binding({STRETCH_START: stretch.index}):
            ranges = {loop.name: (stretch.index, f.intrinsic("smin", stretch.index + length, stop))}
            for stage in stages:
                NestEmitter(frame, stage, replace(self._plan, jam=1)).emit(ranges)
        return True

    def _emit(self, loops: list[Loop], shifts: Sequence[Shift], ranges: Ranges) -> None:
        nest, f, elements = self._nest, self._f, self._elements
        if not loops:
            elements.assign(nest, shifts)
            return
        loop, inner = loops[0], loops[1:]
        lookups = (x for target in nest.targets for x in target.operands)
        elements.hoist([*nest.values, *lookups], shifts, {x.name for x in loops})
        extent = self._frame.size(loop.extent)
        start, stop = ranges.get(loop.name, (f.const(0), extent))
        is_vector = loop is self._plan.loop
        if is_vector and len(shifts) == 1 and self._in_stages(loop, start, stop):
            return
        step = self._plan.lanes if is_vector else self._plan.jam if loop is self._jammed else 1
        rest = self._frame.size(sizes.mod(loop.extent, step))
        whole = extent - rest

        def body(index: Reg, count: int, mask: Reg | None = None) -> None:
            if is_vector:
                with elements.along(Vector(loop.name, count, mask), index):
                    self._emit(inner, shifts, ranges)
            else:
                copies = [((loop.name, i),) for i in range(count)] if count > 1 else shifts
                if loop is self._jammed:
                    elements.copies = loop.name, count
                with self._frame.binding({loop.name: index}):
                    self._emit(inner, copies, ranges)

        if whole.number != 0:
            is_cut = loop.name in ranges
            end = (
                f.intrinsic("smin", stop, whole)
                if is_cut and rest.number != 0
                else stop
                if is_cut
                else whole
            )
            with f.loop(start, end, step) as steps:
                body(steps.index, step)
        if rest.number == 0:
            return
        if rest.number is None and not is_vector:
            with f.loop(whole, stop) as singles:
                body(singles.index, 1)
            return
        with f.when(stop > whole):
            if rest.number is None:
                body(whole, step, elements.mask(step, rest))
            else:
                body(whole, rest.number)
