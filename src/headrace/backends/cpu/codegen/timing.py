"""Timers around steps, for profiles."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from headrace.backends.cpu.codegen import nests
from headrace.backends.cpu.codegen.assembler import Function, Module, Reg
from headrace.backends.cpu.codegen.frame import Kernel
from headrace.backends.cpu.routines.system import call_system_function
from headrace.backends.cpu.schedule.arena import is_on_stack
from headrace.backends.cpu.schedule.loops import Call, Copy, Nest, Nonzero, Rows, Slabs, Sort, Step
from headrace.backends.cpu.system import readings
from headrace.ir.core import HostFunction

TIMES = "headrace_times"


class Timers:
    def __init__(self) -> None:
        self.steps: dict[Step, Kernel | None] = {}
        """Their nanoseconds and runs add up in the global `TIMES`, two int64 each."""
        self.latest: Kernel | None = None

    @contextmanager
    def around(self, f: Function, step: Step) -> Iterator[None]:
        if not _is_worth_timing(step):
            yield
            return
        start, self.latest = _now(f), None
        yield
        for position, amount in enumerate(f.alike(_now(f) - start, 1), 2 * len(self.steps)):
            total = f.at(Reg(f, f"@{TIMES}", "ptr"), "i64", position)
            f.value(f"atomicrmw add {total}, {amount} monotonic", "i64")
        self.steps[step] = self.latest

    def declare(self, module: Module) -> None:
        count = 2 * len(self.steps) + 1
        module.declarations.add(f"@{TIMES} = global [{count} x i64] zeroinitializer")


def _now(f: Function) -> Reg:
    return call_system_function(f, readings.clock)


def _is_worth_timing(step: Step) -> bool:
    """Reading the clock takes longer than the rest do."""
    if isinstance(step, Copy):
        return not is_on_stack(step.source)
    if isinstance(step, Call):  # a host function is timed in Python
        return not isinstance(step.callee, HostFunction)
    return isinstance(step, Rows | Slabs | Sort | Nonzero) or (
        isinstance(step, Nest) and not nests.is_tiny(step)
    )
