"""Emits the call of a kernel: direct, or through the thread pool where that pays."""

from __future__ import annotations

from headrace.backends.cpu.codegen.assembler import Reg
from headrace.backends.cpu.codegen.convention import Context
from headrace.backends.cpu.codegen.frame import Frame, Kernel
from headrace.backends.cpu.codegen.nests import PARALLEL_CYCLES
from headrace.ir import sizes
from headrace.ir.sizes import Size


def grains_of(kernel: Kernel) -> Size:
    """Its work, in the pool's unit."""
    return sizes.floordiv(kernel.cycles, PARALLEL_CYCLES // 2)


class Launcher:
    def __init__(self, frame: Frame, context: Reg) -> None:
        self._frame, self._f, self.context = frame, frame.f, context
        self._tables: dict[int, Reg] = {}

    def field(self, position: int, kind: str) -> Reg:
        return self._f.load(self._f.at(self.context, "i64", int(position)), kind)

    def table(self, arguments: list[Reg]) -> Reg:
        """Of 8-byte fields. It lasts until the next one is made."""
        f, count = self._f, len(arguments)
        if count not in self._tables:
            self._tables[count] = f.alloca("i64", count)
        for position, argument in enumerate(arguments):
            f.store(argument, f.at(self._tables[count], "i64", position))
        return self._tables[count]

    def call(self, kernel: Kernel, team: Reg | None) -> bool:
        """With no `team` it runs on the calling thread. Returns whether it may use the pool."""
        frame, f = self._frame, self._f
        table = self.table(
            [frame.symbol(x) if isinstance(x, str) else frame.pointer(x) for x in kernel.arguments]
        )
        tasks = frame.size(kernel.tasks)
        if not team or tasks.number == 1 or sizes.high(kernel.cycles) < PARALLEL_CYCLES:
            f.do(f"call void {kernel.name}({table}, i64 0, {tasks}, i64 0, {team or 'i64 1'})")
            return False
        pool, run = self.field(Context.POOL, "ptr"), self.field(Context.PARALLEL, "ptr")
        grains = frame.size(grains_of(kernel))
        job = f"ptr {kernel.name}, {table}, {tasks}, {team}, {grains}, i64 {kernel.is_nesting:d}"
        f.do(f"call void {run.name}({pool}, {job}, {self.context if kernel.polls else 'ptr null'})")
        return True
