"""The function that runs a whole program: its control flow, its checks and its calls of kernels."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from headrace.backends.native.llvm import nests
from headrace.backends.native.llvm.assembler import Function, Module, Reg
from headrace.backends.native.llvm.convention import CANCELLED, Context, flushing_subnormals
from headrace.backends.native.llvm.conversions import from_memory, memory_kind
from headrace.backends.native.llvm.frame import Frame
from headrace.backends.native.llvm.launcher import Launcher
from headrace.backends.native.plan.arena import Arena, is_on_stack
from headrace.backends.native.plan.loops import (
    Buffer,
    Case,
    Check,
    Copy,
    Nest,
    Rows,
    Slabs,
    Sort,
    Step,
    While,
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
        self._launcher = Launcher(self, self._context if use_threads else None)
        self.checks: list[Check] = []
        self.timed: list[Step] | None = [] if timed else None
        """The steps whose nanoseconds and runs add up in the global `TIMES`, two int64 each."""

    @property
    def is_parallel(self) -> bool:
        return self._launcher.is_parallel

    def emit(self, steps: list[Step], name: str) -> None:
        self._steps(steps)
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

    def _scalar(self, buffer: Buffer) -> Reg:
        stored = self.f.load(self.pointer(buffer), memory_kind(buffer.dtype))
        return from_memory(stored, buffer.dtype)

    def _steps(self, steps: list[Step]) -> None:
        for step in steps:
            with self.f.scope(), self._timing(step):
                match step:
                    case Nest() | Rows() | Slabs() | Sort():
                        self._launcher.run(step)
                    case Copy():
                        self._copy(self.pointer(step.target), step.source)
                    case Check():
                        self._check(step)
                    case While():
                        self._while(step)
                    case Case():
                        self._case(step)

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

    def _copy(self, target: Reg, source: Buffer) -> None:
        arguments = target, self.pointer(source), self.size(source.bytes), "i1 0"
        self.f.call("llvm.memcpy.p0.p0.i64", "void", arguments)

    def _return_unless(self, condition: Reg, status: int, details: Sequence[Buffer] = ()) -> None:
        f = self.f
        fine, stop = f.fresh("fine"), f.fresh("stop")
        f.branch(condition, fine, stop)
        f.start(stop)
        with f.scope():
            for position, detail in enumerate(details):
                self._copy(f.at(self._context, "i64", Context.DETAILS + 2 * position), detail)
        f.do(f"ret i32 {status}")
        f.start(fine)

    def _check(self, check: Check) -> None:
        self.checks.append(check)
        self._return_unless(self._scalar(check.condition), len(self.checks), check.details)

    def _while(self, loop: While) -> None:
        f = self.f
        test, body, done = f.fresh("test"), f.fresh("body"), f.fresh("done")
        flag = self._field(self._context, Context.CANCEL_FLAG, "ptr")
        f.jump(test)
        f.start(test)
        self._steps(loop.test)
        f.branch(self._scalar(loop.condition), body, done)
        f.start(body)
        is_cancelled = f.value(f"load atomic i32, {flag} monotonic, align 4", "i32")
        self._return_unless(f.compare("eq", is_cancelled, 0), CANCELLED)
        self._steps(loop.body)
        f.jump(test)
        f.start(done)

    def _case(self, case: Case) -> None:
        f = self.f
        labels, done = [f.fresh("branch") for _ in case.branches], f.fresh("done")
        arms = " ".join(f"i32 {i}, label %{label}" for i, label in enumerate(labels[:-1]))
        f.do(f"switch {self._scalar(case.index)}, label %{labels[-1]} [{arms}]")
        for label, branch in zip(labels, case.branches):
            f.start(label)
            self._steps(branch)
            f.jump(done)
        f.start(done)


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
    f.do(f"ret {status}")
    module.export(name, f)
