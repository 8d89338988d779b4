"""A back end whose programs time their own kernels."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from headrace import dtypes
from headrace.backends.cpu.backend import Compiled, NativeBackend
from headrace.backends.cpu.codegen.timing import TIMES
from headrace.backends.cpu.compiler import generate
from headrace.backends.cpu.microkernels.epilogues import row_condition
from headrace.backends.cpu.schedule.loops import (
    Call,
    Expr,
    Loop,
    Nest,
    Rows,
    Slabs,
    Step,
    accesses,
    iterations,
    walk,
)
from headrace.backends.cpu.schedule.tile_and_fuse import SLAB
from headrace.backends.interface import Launch
from headrace.ir import primitives, sizes
from headrace.ir.core import HostFunction, Program
from headrace.ir.sizes import Size


@dataclass
class KernelTime:
    """One kernel's totals over a call."""

    function: str
    nodes: tuple[str, ...]
    kind: str
    """What it is, with the extents of its loops."""
    seconds: float
    flops: float = 0
    """Floating-point operations in the code as compiled. A transcendental counts as one."""
    bytes: float = 0
    """Read and written, each buffer counted once for each run."""


class ProfilingBackend(NativeBackend):
    def __init__(self, threads: int | None = None, *, exact: bool = False) -> None:
        super().__init__(threads, exact=exact)
        self.programs: list[Timed] = []

    def compile(self, program: Program) -> Timed:
        self.programs.append(Timed(self, program))
        return self.programs[-1]


class Timed(Compiled):
    def __init__(self, backend: NativeBackend, program: Program) -> None:
        exact, use_threads = backend.exact, backend.threads > 1
        code = generate(program, backend.target, exact=exact, use_threads=use_threads, timed=True)
        super().__init__(backend, code, TIMES)
        self._name, self._symbols = program.name, dict[str, int]()
        array = ctypes.c_int64 * (2 * len(self._generated.timed))
        self._totals = array.from_address(self._library.address(TIMES))

    def specialize(self, symbols: Mapping[str, int]) -> Launch:
        self._symbols = {**symbols, SLAB: 0}
        return super().specialize(symbols)

    def take_times(self) -> list[KernelTime]:
        """Since the last time that this was asked. Sizes that vary count as they were last."""
        totals, found = list(self._totals), []
        self._totals[:] = [0] * len(totals)
        steps = self._generated.timed
        seconds = {step: nanoseconds / 1e9 for step, nanoseconds in zip(steps, totals[::2])}
        for slabs in (step for step in steps if isinstance(step, Slabs) and not step.is_map):
            # Its kernels were timed on every thread, so they divide its time between them.
            parts, whole = [x for x in slabs.steps if x in seconds], seconds.pop(slabs)
            scale = whole / (sum(seconds[x] for x in parts) or 1)
            seconds |= {x: seconds[x] * scale for x in parts}
        for step, runs in zip(steps, totals[1::2]):
            if runs and step in seconds:
                work = (runs * self._value(x) for x in (_flops(step), _bytes(step)))
                nodes = tuple(dict.fromkeys(n for nest in _nests(step) for n in nest.nodes if n))
                nodes = (step.node,) if isinstance(step, Call) else nodes
                found.append(KernelTime(self._name, nodes, self._kind(step), seconds[step], *work))
        return found

    def _value(self, size: Size) -> int:
        """0 for one that is computed at run time, so that no rate is made up."""
        return 0 if sizes.computed(size) else sizes.evaluate(size, self._symbols)

    def _kind(self, step: Step) -> str:
        def extents(loops: list[Loop]) -> str:
            shown = ("?" if sizes.computed(x.extent) else self._value(x.extent) for x in loops)
            return "x".join(map(str, shown)) or "1"

        if isinstance(step, Slabs):
            return f"map of {extents([step.loop])}"
        if isinstance(step, Rows):
            return f"rows {extents(step.loops)}"
        if isinstance(step, Call) and not isinstance(step.callee, HostFunction):
            return step.callee.symbol
        if not isinstance(step, Nest):
            return type(step).__name__.lower()
        if step.product:
            return f"product {extents(step.loops)} over {extents(step.product.contracted)}"
        reduced = [loop for expr in step.expressions() for loop in expr.loops]
        return f"loops {extents(step.loops)}" + (f" over {extents(reduced)}" if reduced else "")


def _nests(step: Step) -> list[Nest]:
    if isinstance(step, Slabs):
        return [nest for inner in step.steps for nest in _nests(inner)]
    return step.nests if isinstance(step, Rows) else [step] if isinstance(step, Nest) else []


def _flops_of(values: Sequence[Expr]) -> Size:
    return sizes.total(
        iterations(x.loops) * (1 + _flops_of(x.operands))
        if x.op == "reduce"
        else (2 if x.op == "fma" else x.op in primitives.ARITHMETIC) * dtypes.is_float(x.dtype)
        for x in walk(values, into_reductions=False)
    )


def _depth(nest: Nest) -> Size:
    """A product of selected rows is taken to skip them all, as Winograd's stand-in mostly does."""
    return iterations(nest.product.contracted) if nest.product and not row_condition(nest) else 0


def _flops(step: Step) -> Size:
    if isinstance(step, Slabs):
        return step.loop.extent * sizes.total(map(_flops, step.steps))
    each = (
        iterations(nest.loops) * (_flops_of(nest.values) + 2 * _depth(nest))
        for nest in _nests(step)
    )
    return sizes.total(each) * (iterations(step.loops) if isinstance(step, Rows) else 1)


def _bytes(step: Step) -> Size:
    """A nest that touches only a part of a buffer is not charged for all of it."""
    buffers = [buffer for side in accesses(step) for buffer in side]
    buffers = [x for x in buffers if not (isinstance(step, Slabs) and x is step.scratch)]
    if not isinstance(step, Nest):
        return sizes.total(buffer.bytes for buffer in buffers)
    inner = [*(step.product.contracted if step.product else ())]
    inner += (loop for expr in step.expressions() for loop in expr.loops)
    reads, _ = accesses(step)
    most = iterations([*step.loops, *inner])
    read = sizes.total(sizes.minimum(b.size, most) * b.dtype.itemsize for b in reads)
    return read + iterations(step.loops) * sum(target.dtype.itemsize for target in step.targets)
