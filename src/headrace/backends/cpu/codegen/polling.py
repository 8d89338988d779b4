"""Polls for deadlines and signals from generated code, and calls back into Python.

Now and then it calls a *watch*, which compares the clock with the call's deadline. On the main
thread that also runs Python's signal handlers, which run only when that thread asks. Programs reach
the watch through the context, which has none in a C library.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from headrace.backends.cpu.codegen.assembler import Function, Module, Reg
from headrace.backends.cpu.codegen.convention import (
    CANCELLED,
    PYTHON_FUNCTIONS,
    TRAMPOLINE,
    WATCH,
    Context,
    Watch,
)
from headrace.backends.cpu.codegen.float_mode import keeping_subnormals
from headrace.backends.cpu.routines.system import call_system_function
from headrace.backends.cpu.system import readings

CYCLES_BETWEEN_POLLS = 200_000  # a poll reads the clock, which takes some fifty
_NANOSECONDS_BETWEEN_LOOKS = 10**8  # a look at the signals may wait 5 ms for the GIL


def _field(base: Reg, position: int) -> Reg:
    return base.f.at(base, "i64", int(position))


def _record(context: Reg) -> Reg:
    return context.f.load(_field(context, Context.WATCH), "ptr")


def _is_set(context: Reg, position: int) -> Reg:
    f, place = context.f, _field(context, position)
    return f.compare("ne", f.value(f"load atomic i64, {place} monotonic, align 8", "i64"), 0)


def has_raised(context: Reg) -> Reg:
    return _is_set(context, Context.RAISED)


def call_watch(context: Reg) -> None:
    f, record = context.f, _record(context)
    with f.when(f.value(f"icmp ne {record}, null", "i1")):
        f.do(f"call void {f.load(record, 'ptr').name}({context}) cold")


def host_trampoline(context: Reg) -> Reg:
    return context.f.load(_field(_record(context), Watch.TRAMPOLINE), "ptr")


class Poller:
    """For all the polls of one function. Make it before the first."""

    def __init__(self, context: Reg) -> None:
        self._f, self._context = context.f, context
        self._spent = self._f.variable(self._f.const(0))

    def spend(self, cycles: Reg) -> None:
        """Counting cycles and not iterations serves slow ones as well as quick ones."""
        self._f.store(self._f.load(self._spent, "i64") + cycles + 1, self._spent)

    def is_due(self) -> Reg:
        spent = self._f.load(self._spent, "i64")
        return self._f.compare("gt", spent, CYCLES_BETWEEN_POLLS, signed=False)

    def look(self) -> Reg:
        """Whether the call is late, or a signal's handler has raised."""
        self._f.store(self._f.const(0), self._spent)
        call_watch(self._context)
        return has_raised(self._context) | _is_set(self._context, Context.IS_LATE)


def emit_support(module: Module) -> None:
    _emit_watch(module)
    _emit_trampoline(module)


def _emit_watch(module: Module) -> None:
    f = Function(module, ["ptr"])
    (context,) = f.parameters
    record, now = _record(context), call_system_function(f, readings.clock)
    with f.when(now >= f.load(f.load(_field(context, Context.DEADLINE), "ptr"), "i64")):
        f.do(f"store atomic i64 1, {_field(context, Context.IS_LATE)} monotonic, align 8")
    main = f.load(_field(record, Watch.MAIN_THREAD), "i64")
    thread = call_system_function(f, readings.this_thread)
    is_main = f.compare("eq", thread, main) & ~has_raised(context)
    with f.when(is_main & (now >= f.load(_field(record, Watch.NEXT_LOOK), "i64"))):
        f.store(now + _NANOSECONDS_BETWEEN_LOOKS, _field(record, Watch.NEXT_LOOK))
        with _in_python(context) as python:
            status = f.value(f"call i32 {python['PyErr_CheckSignals']}()", "i32")
            with f.when(status < 0):
                _keep_exception(context, python)
    f.do("ret void")
    module.export(WATCH, f)


def _emit_trampoline(module: Module) -> None:
    f = Function(module, ["ptr", "ptr"], "i32")
    context, arguments = f.parameters
    f.store(arguments, _field(context, Context.HOST_ARGUMENTS))
    with _in_python(context) as python:
        host = f.load(_field(context, Context.HOST), "ptr")
        result = f.value(f"call ptr {python['PyObject_CallNoArgs']}({host})", "ptr")
        with f.when(f.value(f"icmp eq {result}, null", "i1")):
            _keep_exception(context, python)
        f.do(f"call void {python['Py_DecRef']}({result})")  # it takes null too
    f.do(f"ret {f.select(has_raised(context), f.const(CANCELLED, 'i32'), 0)}")
    module.export(TRAMPOLINE, f)


@contextmanager
def _in_python(context: Reg) -> Iterator[dict[str, str]]:
    """With the GIL, and Python's floating-point mode. Gives `PYTHON_FUNCTIONS` by name."""
    f, record = context.f, _record(context)
    python = {
        name: f.load(_field(record, position), "ptr").name
        for position, name in enumerate(PYTHON_FUNCTIONS, Watch.PYTHON)
    }
    with keeping_subnormals(f):
        state = f.value(f"call i32 {python['PyGILState_Ensure']}()", "i32")
        yield python
        f.do(f"call void {python['PyGILState_Release']}({state})")


def _keep_exception(context: Reg, python: dict[str, str]) -> None:
    parts = (str(_field(context, Context.RAISED + i)) for i in range(3))
    context.f.do(f"call void {python['PyErr_Fetch']}({', '.join(parts)})")
