"""The function that runs a whole program: where its buffers are, and how it is called."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from headrace.backends.native.llvm import nests
from headrace.backends.native.llvm.assembler import Function, Module, Reg
from headrace.backends.native.llvm.convention import CANCELLED, Context, flushing_subnormals
from headrace.backends.native.llvm.frame import Frame
from headrace.backends.native.llvm.launcher import Launcher
from headrace.backends.native.llvm.polling import has_raised
from headrace.backends.native.llvm.steps import Findings, StepEmitter
from headrace.backends.native.plan.arena import Arena, is_on_stack
from headrace.backends.native.plan.loops import (
    Buffer,
    Copy,
    Nest,
    Rows,
    Slabs,
    Sort,
    Step,
)

TIMES = "headrace_times"

_PARAMETERS = ["ptr"] * 4


class Entry(Frame):
    def __init__(
        self,
        module: Module,
        weights: Sequence[Buffer],
        arguments: Sequence[Buffer],
        symbols: Sequence[str],
        arena: Arena,
        *,
        use_threads: bool,
        timed: bool,
    ) -> None:
        super().__init__(Function(module, _PARAMETERS, "i32"))
        self._context, weight_table, argument_table, self._sizes = self.f.parameters
        self._tables: Mapping[Buffer, tuple[Reg, int]] = {
            buffer: (table, position)
            for table, buffers in ((weight_table, weights), (argument_table, arguments))
            for position, buffer in enumerate(buffers)
        }
        self._symbols, self._arena = symbols, arena
        self._offsets = arena.offsets({}) if arena.is_static else None
        self._use_threads = use_threads
        self.findings = Findings()
        self.timed: list[Step] | None = [] if timed else None
        """The steps whose nanoseconds and runs add up in the global `TIMES`, two int64 each."""

    def emit(self, steps: list[Step], name: str) -> None:
        launcher = Launcher(self, self._context)
        threads = launcher.field(Context.THREADS, "i64") if self._use_threads else None

        def leave(status: Reg) -> None:
            self.f.do(f"ret {status}")

        StepEmitter(self, launcher, threads, leave, self.findings, self._timing).emit(steps)
        self.f.do("ret i32 0")
        body = self.f.module.add("body", self.f)
        if self.timed is not None:
            count = 2 * len(self.timed) + 1
            self.f.module.declarations.add(f"@{TIMES} = global [{count} x i64] zeroinitializer")
        f = Function(self.f.module, _PARAMETERS, "i32")
        with flushing_subnormals(f):
            status = f.value(f"call i32 {body}({', '.join(map(str, f.parameters))})", "i32")
        f.do(f"ret {status}")
        f.module.export(name, f)

    def _field(self, table: Reg, position: int, kind: str) -> Reg:
        return self.f.load(self.f.at(table, "i64", int(position)), kind)

    def _outside_symbol(self, name: str) -> Reg:
        return self._field(self._sizes, self._symbols.index(name), "i64")

    def _outside_pointer(self, buffer: Buffer) -> Reg:
        if buffer in self._tables:
            return self._field(*self._tables[buffer], "ptr")
        if is_on_stack(buffer):
            return self.allocate(buffer)
        slot = self._arena.slot_of[buffer]
        in_table = len(self._symbols) + slot
        offset = (
            self._offsets[slot] + self._arena.indent(buffer)
            if self._offsets
            else self._field(self._sizes, in_table, "i64")
        )
        return self.f.at(self._field(self._context, Context.ARENA, "ptr"), "i8", offset)

    @contextmanager
    def _timing(self, step: Step) -> Iterator[None]:
        if self.timed is None or not is_worth_timing(step):
            yield
            return
        f, start = self.f, self._now()
        yield
        for position, amount in enumerate(f.alike(self._now() - start, 1), 2 * len(self.timed)):
            total = f.at(Reg(f, f"@{TIMES}", "ptr"), "i64", position)
            f.store(f.load(total, "i64") + amount, total)
        self.timed.append(step)

    def _now(self) -> Reg:
        clock = self.f.alloca("i64", 2)
        self.f.call("clock_gettime", "i32", [f"i32 {time.CLOCK_MONOTONIC}", clock])
        return self._field(clock, 0, "i64") * 10**9 + self._field(clock, 1, "i64")


def is_worth_timing(step: Step) -> bool:
    """Reading the clock takes longer than the rest do."""
    if isinstance(step, Copy):
        return not is_on_stack(step.source)
    return isinstance(step, Rows | Slabs | Sort) or (
        isinstance(step, Nest) and not nests.is_tiny(step)
    )


def export_python_entry(module: Module, name: str, entry: str, count: int) -> None:
    """Like the entry, with a tuple of NumPy arrays for its arguments.

    Asking an array for its address from Python takes longer than a small model does. The address is
    the first field after the object's header, which is part of NumPy's ABI.
    """
    f = Function(module, _PARAMETERS, "i32")
    context, weights, arrays, sizes = f.parameters
    items, table = f.at(arrays, "i8", tuple.__basicsize__), f.alloca("ptr", max(count, 1))
    with f.loop(0, count) as each:
        array = f.load(f.at(items, "ptr", each.index), "ptr")
        f.store(
            f.load(f.at(array, "i8", object.__basicsize__), "ptr"), f.at(table, "ptr", each.index)
        )
    status = f.value(f"call i32 @{entry}({context}, {weights}, {table}, {sizes})", "i32")
    # The workers that a handler's exception should have stopped may have ended without it.
    f.do(f"ret {f.select(has_raised(context), CANCELLED, status)}")
    module.export(name, f)
