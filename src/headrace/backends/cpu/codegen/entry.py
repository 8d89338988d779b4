"""Generates a program's entry function, which finds its buffers and runs its steps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from headrace.backends.cpu.codegen.assembler import Function, Module, Reg
from headrace.backends.cpu.codegen.convention import CANCELLED, Block, Context
from headrace.backends.cpu.codegen.float_mode import flushing_subnormals
from headrace.backends.cpu.codegen.frame import Frame
from headrace.backends.cpu.codegen.launcher import Launcher
from headrace.backends.cpu.codegen.polling import has_raised
from headrace.backends.cpu.codegen.python import Builtin
from headrace.backends.cpu.codegen.steps import Findings, StepEmitter
from headrace.backends.cpu.codegen.timing import Timers
from headrace.backends.cpu.schedule.arena import Arena, is_on_stack
from headrace.backends.cpu.schedule.loops import (
    Buffer,
    Step,
    While,
    all_steps,
)

_PARAMETERS = ["ptr"] * 4
_LONG_BODY = 8000  # instructions
_TIGHT_LOOP = 100  # steps


class EntryFunction(Frame):
    def __init__(
        self,
        module: Module,
        weights: Sequence[Buffer],
        arguments: Sequence[Buffer],
        symbols: Sequence[str],
        arena: Arena,
        *,
        timed: bool,
        fits_blocks: bool,
    ) -> None:
        super().__init__(Function(module, _PARAMETERS, "i32"))
        self._context, weight_table, argument_table, self._sizes = self.f.parameters
        self._tables: Mapping[Buffer, tuple[Reg, int]] = {
            buffer: (table, position)
            for table, buffers in ((weight_table, weights), (argument_table, arguments))
            for position, buffer in enumerate(buffers)
        }
        self._symbols, self._arena = symbols, arena
        self._offsets = arena.starts() if arena.is_static else None
        self._variables: dict[str, Reg] = {}
        self.findings = Findings(fits_blocks=fits_blocks)
        self.timers = Timers() if timed else None

    def emit(self, steps: list[Step], name: str) -> None:
        launcher = Launcher(self, self._context)
        self.f.store(self.f.const(0), self.f.at(self._context, "i64", int(Context.IS_LATE)))
        team = launcher.field(Context.THREADS, "i64") if self.f.module.threads > 1 else None

        def leave(status: Reg) -> None:
            self.f.do(f"ret {status}")

        StepEmitter(self, launcher, team, leave, self.findings, self.timers).emit(steps)
        self.f.do("ret i32 0")
        # LLVM's time grows faster than a function's length. This one mostly calls kernels, so it
        # gains little from optimising, unless it has a short loop that may repeat very often.
        loops = (step for step in all_steps(steps) if isinstance(step, While))
        is_tight = any(sum(1 for _ in all_steps(loop.body)) < _TIGHT_LOOP for loop in loops)
        body = self.f.module.add("body", self.f, optimize=is_tight or self.f.length < _LONG_BODY)
        if self.timers:
            self.timers.declare(self.f.module)
        f = Function(self.f.module, _PARAMETERS, "i32")
        with flushing_subnormals(f):
            status = f.value(f"call i32 {body}({', '.join(map(str, f.parameters))})", "i32")
        f.do(f"ret {status}")
        f.module.export(name, f)

    def _field(self, table: Reg, position: int, kind: str) -> Reg:
        return self.f.load(self.f.at(table, "i64", int(position)), kind)

    def block(self, buffer: Buffer) -> Reg:
        blocks = self._field(self._context, Context.BLOCKS, "ptr")
        return self.f.at(blocks, "i64", len(Block) * self._arena.block_of[buffer.root])

    def variable(self, name: str) -> Reg:
        if name not in self._variables:
            self._variables[name] = self.f.variable(self.f.const(0))
        return self._variables[name]

    def _outside_symbol(self, name: str) -> Reg:
        if name not in self._symbols:
            return self.f.load(self.variable(name), "i64")
        return self._field(self._sizes, self._symbols.index(name), "i64")

    def _outside_pointer(self, buffer: Buffer) -> Reg:
        if buffer in self._tables:
            return self._field(*self._tables[buffer], "ptr")
        if buffer.is_on_heap:
            return self._field(self.block(buffer), Block.DATA, "ptr")
        if is_on_stack(buffer):
            return self.allocate(buffer)
        slot = self._arena.slot_of[buffer]
        in_table = len(self._symbols) + slot
        offset = (
            int(self._offsets[slot]) + self._arena.indent(buffer)
            if self._offsets
            else self._field(self._sizes, in_table, "i64")
        )
        return self.f.at(self._field(self._context, Context.ARENA, "ptr"), "i8", offset)


def export_python_entry(module: Module, name: str, entry: str, count: int) -> None:
    """Like the entry, with arrays: the context, the weights, the sizes, and then each argument.

    It refuses an argument that is not a contiguous array.
    """
    f = Builtin(module)
    context, weights, sizes = map(f.elements, range(3))
    table = f.alloca("ptr", max(count, 1))
    with f.loop(0, count) as each:
        array = f.argument(each.index + 3)
        f.require(f.compare("eq", f.type_of(array), f.type_of(f.argument(0))))
        f.require_contiguous(array)
        f.put(table, each.index, f.elements(each.index + 3))
    with f.without_gil():
        status = f.value(f"call i32 @{entry}({context}, {weights}, {table}, {sizes})", "i32")
    # The workers that a handler's exception should have stopped may have ended without it.
    f.export(name, f.cast("sext", f.select(has_raised(context), CANCELLED, status), "i64"))
