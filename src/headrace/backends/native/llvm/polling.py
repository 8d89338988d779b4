"""How a loop learns that it is to stop: from a timeout's flag, or from Python's signal handlers.

Python runs a handler only when its main thread asks, so loops call a *watch* now and then. They
reach it through the context, which has none in a shipped library.
"""

from __future__ import annotations

import time
from enum import IntEnum

from headrace.backends.native.llvm.assembler import Function, Module, Reg
from headrace.backends.native.llvm.convention import Context, keeping_subnormals

WATCH = "headrace_watch"
PYTHON_FUNCTIONS = "PyGILState_Ensure", "PyErr_CheckSignals", "PyErr_Fetch", "PyGILState_Release"

_CYCLES_BETWEEN_CALLS = 200_000  # a call reads the clock, which takes some fifty
_NANOSECONDS_BETWEEN_LOOKS = 10**8  # a look may wait 5 ms for the GIL


class Watch(IntEnum):
    """The 8-byte fields of the process's one record."""

    FUNCTION = 0  # void(ptr context)
    MAIN_THREAD = 1
    NEXT_LOOK = 2
    PYTHON = 3  # the addresses of `PYTHON_FUNCTIONS` follow


def _field(base: Reg, position: int) -> Reg:
    return base.f.at(base, "i64", int(position))


def has_raised(context: Reg) -> Reg:
    f, kind = context.f, _field(context, Context.RAISED)
    return f.compare("ne", f.value(f"load atomic i64, {kind} monotonic, align 8", "i64"), 0)


def call_watch(context: Reg) -> None:
    f = context.f
    record = f.load(_field(context, Context.WATCH), "ptr")
    with f.when(f.value(f"icmp ne {record}, null", "i1")):
        f.do(f"call void {f.load(record, 'ptr').name}({context}) cold")


class Poller:
    """For all the loops of one function. Make it before the first."""

    def __init__(self, context: Reg) -> None:
        self._f, self._context = context.f, context
        self._spent = self._f.alloca("i64", 1)
        self._f.store(self._f.const(0), self._spent)

    def spend(self, cycles: Reg) -> None:
        """Counting cycles and not turns serves slow turns as well as quick ones."""
        self._f.store(self._f.load(self._spent, "i64") + cycles + 1, self._spent)

    def is_due(self) -> Reg:
        spent = self._f.load(self._spent, "i64")
        return self._f.compare("gt", spent, _CYCLES_BETWEEN_CALLS, signed=False)

    def look(self) -> Reg:
        """Whether a signal's handler has raised."""
        self._f.store(self._f.const(0), self._spent)
        call_watch(self._context)
        return has_raised(self._context)


def emit_watch(module: Module) -> None:
    """On the main thread it runs the handlers that are due, and keeps what one of them raises."""
    f = Function(module, ["ptr"])
    (context,) = f.parameters
    record, clock = f.load(_field(context, Context.WATCH), "ptr"), f.alloca("i64", 2)
    main = f.load(_field(record, Watch.MAIN_THREAD), "i64")
    with f.when(f.compare("eq", f.call("pthread_self", "i64", []), main) & ~has_raised(context)):
        f.call("clock_gettime", "i32", [f"i32 {time.CLOCK_MONOTONIC}", clock])
        now = f.load(clock, "i64") * 10**9 + f.load(_field(clock, 1), "i64")
        with f.when(now >= f.load(_field(record, Watch.NEXT_LOOK), "i64")):
            f.store(now + _NANOSECONDS_BETWEEN_LOOKS, _field(record, Watch.NEXT_LOOK))
            with keeping_subnormals(f):
                _run_handlers(context, record)
    f.do("ret void")
    module.export(WATCH, f)


def _run_handlers(context: Reg, record: Reg) -> None:
    f = context.f
    ensure, check, fetch, release = (
        f.load(_field(record, Watch.PYTHON + i), "ptr").name for i in range(len(PYTHON_FUNCTIONS))
    )
    state = f.value(f"call i32 {ensure}()", "i32")
    with f.when(f.value(f"call i32 {check}()", "i32") < 0):
        parts = (str(_field(context, Context.RAISED + i)) for i in range(3))
        f.do(f"call void {fetch}({', '.join(parts)})")
    f.do(f"call void {release}({state})")
