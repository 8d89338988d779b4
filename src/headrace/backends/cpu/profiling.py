"""A back end whose programs time their own kernels."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from headrace import dtypes
from headrace.backends.cpu.backend import Compiled, NativeBackend
from headrace.backends.cpu.codegen.launcher import grains_of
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
from headrace.backends.interface import DEFAULT_NUMERICS, Launch, Numerics
from headrace.ir import primitives, sizes
from headrace.ir.core import HostFunction, Program
from headrace.ir.sizes import Size


class Job(NamedTuple):
    tasks: int
    grains: int
    runs: int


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
    jobs: tuple[Job, ...] = ()
    """How threads can share it: by the slabs that it is part of, and then by itself."""


class ProfilingBackend(NativeBackend):
    def __init__(self, threads: int | None = None, numerics: Numerics = DEFAULT_NUMERICS) -> None:
        super().__init__(threads, numerics)
        self.programs: list[Timed] = []
        self.planned_threads = self.threads
        """The tasks are made for so many."""

    def compile(self, program: Program) -> Timed:
        self.programs.append(Timed(self, program))
        return self.programs[-1]


class Timed(Compiled):
    def __init__(self, backend: ProfilingBackend, program: Program) -> None:
        code = generate(
            program, backend.target, backend.numerics, threads=backend.planned_threads, timed=True
        )
        super().__init__(backend, code, TIMES)
        self._name, self._symbols = program.name, dict[str, int]()
        array = ctypes.c_int64 * (2 * len(self._generated.timed))
        self._totals = array.from_address(self._library.address(TIMES))

    def specialize(self, symbols: Mapping[str, int]) -> Launch | int:
        if not isinstance(found := super().specialize(symbols), int):
            self._symbols = {**symbols, SLAB: 0}
        return found

    def take_times(self) -> list[KernelTime]:
        """Since the last time that this was asked. Sizes that vary count as they were last."""
        totals, found = list(self._totals), []
        self._totals[:] = [0] * len(totals)
        steps = self._generated.timed
        seconds = {step: nanoseconds / 1e9 for step, nanoseconds in zip(steps, totals[::2])}
        jobs = {step: self._jobs(step, runs) for step, runs in zip(steps, totals[1::2])}
        for slabs in (step for step in steps if isinstance(step, Slabs) and not step.is_map):
            # Its kernels were timed on every thread, so they divide its time between them.
            parts, whole = [x for x in slabs.steps if x in seconds], seconds.pop(slabs)
            scale = whole / (sum(seconds[x] for x in parts) or 1)
            seconds |= {x: seconds[x] * scale for x in parts}
            jobs |= {x: jobs[slabs] + jobs[x] for x in parts}
        for step, runs in zip(steps, totals[1::2]):
            if runs and step in seconds:
                flops, size = (runs * self._value(x) for x in (_flops(step), _bytes(step)))
                nodes = tuple(dict.fromkeys(n for nest in _nests(step) for n in nest.nodes if n))
                nodes = (step.node,) if isinstance(step, Call) else nodes
                kind, spent = self._kind(step), seconds[step]
                found.append(KernelTime(self._name, nodes, kind, spent, flops, size, jobs[step]))
        return found

    def _jobs(self, step: Step, runs: int) -> tuple[Job, ...]:
        if not (kernel := self._generated.timed[step]):
            return ()
        grains = sizes.hint(grains_of(kernel))
        return (Job(max(sizes.hint(kernel.tasks), 1), grains, runs),)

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
        if step.matmul:
            return f"matmul {extents(step.loops)} over {extents(step.matmul.contracted)}"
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
    """A matmul of selected rows is taken to skip them all, as Winograd's stand-in mostly does."""
    return iterations(nest.matmul.contracted) if nest.matmul and not row_condition(nest) else 0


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
    inner = [*(step.matmul.contracted if step.matmul else ())]
    inner += (loop for expr in step.expressions() for loop in expr.loops)
    reads, _ = accesses(step)
    most = iterations([*step.loops, *inner])
    read = sizes.total(sizes.minimum(b.size, most) * b.dtype.itemsize for b in reads)
    return read + iterations(step.loops) * sum(target.dtype.itemsize for target in step.targets)
