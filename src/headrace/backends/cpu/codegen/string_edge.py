"""Generates the conversions between Python's `bytes` objects and a program's string tensors."""

from __future__ import annotations

from headrace.backends.cpu.codegen.assembler import Module, Reg
from headrace.backends.cpu.codegen.python import Builtin
from headrace.ir.core import SIZE_LIMIT

ENCODE, DECODE = "headrace_encode_strings", "headrace_decode_strings"


def emit_string_edge(module: Module) -> None:
    _emit_encode(Builtin(module))
    _emit_decode(Builtin(module))


def _integer(f: Builtin, position: int) -> Reg:
    return f.call("PyLong_AsSsize_t", "i64", [f.argument(position)])


def _raise_if(f: Builtin, has_failed: Reg) -> None:
    """Python has set the exception."""
    f.branch(has_failed, failure := f.fresh("fails"), success := f.fresh("goes_on"))
    f.start(failure)
    f.do("ret ptr null")
    f.start(success)


def _is_null(f: Builtin, pointer: Reg) -> Reg:
    return f.value(f"icmp eq {pointer}, null", "i1")


def _emit_encode(f: Builtin) -> None:
    """(strings, spans, count) fills the spans, and gives the bytes, or an int if they are too many.

    It holds the GIL throughout, so no element changes between the two passes.
    """
    strings, spans, count = f.elements(0), f.elements(1), _integer(f, 2)
    text, length = f.alloca("ptr", 1), f.alloca("i64", 1)

    def read(index: Reg) -> Reg:
        item = f.get(strings, "ptr", index)
        item = f.select(_is_null(f, item), f.argument(0), item)  # NumPy allows null for None
        return f.call("PyBytes_AsStringAndSize", "i32", [item, text, length])

    with f.loop(0, count, carried=[f.const(0)]) as measuring:
        _raise_if(f, read(measuring.index) < 0)
        (total,), size = measuring.values, f.load(length, "i64")
        f.require(total + size < SIZE_LIMIT)
        f.put(spans, measuring.index, total | (size << 32))
        measuring.values = [total + size]
    joined = f.call("PyBytes_FromStringAndSize", "ptr", ["ptr null", measuring.values[0]])
    _raise_if(f, _is_null(f, joined))
    data = f.call("PyBytes_AsString", "ptr", [joined])
    with f.loop(0, count) as copying:
        read(copying.index)
        start = f.at(data, "i8", f.get(spans, "i64", copying.index) & 0xFFFFFFFF)
        f.call("memcpy", "ptr", [start, f.load(text, "ptr"), f.load(length, "i64")])
    f.export(ENCODE, joined)


def _emit_decode(f: Builtin) -> None:
    """(strings, spans, count, data, size of the data) replaces each element of the strings."""
    strings, spans, count = f.elements(0), f.elements(1), _integer(f, 2)
    data, size = f.elements(3), _integer(f, 4)
    with f.loop(0, count) as loop:
        span = f.get(spans, "i64", loop.index)
        start = f.intrinsic("umin", span & 0xFFFFFFFF, size)
        length = f.intrinsic("umin", span >> 32, size - start)
        item = f.call("PyBytes_FromStringAndSize", "ptr", [f.at(data, "i8", start), length])
        _raise_if(f, _is_null(f, item))
        f.call("Py_DecRef", "void", [f.get(strings, "ptr", loop.index)])
        f.put(strings, loop.index, item)
    f.export(DECODE)
