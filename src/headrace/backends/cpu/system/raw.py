"""Pointers, atomics and calls of C functions, for the run-time library alone.

An address is an `int`. A *record* is a row of 8-byte fields, which an `IntEnum` numbers.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

from headrace.backends.cpu.codegen.float_mode import flushing_subnormals
from headrace.platforms import system

if TYPE_CHECKING:  # a warm start counts the cores, and writes no code
    from headrace.backends.cpu.codegen.assembler import Function, Reg

# With `int` and None, the annotations of a function that native code calls.
Address: TypeAlias = Annotated[int, "ptr"]
CInt: TypeAlias = Annotated[int, "i32"]


class Intrinsic:
    """`emit` gets each argument as an int64: a str as its address in C's form, a function too."""

    def __init__(self, emit: Callable[..., Reg | None]) -> None:
        self.emit = emit

    def __call__(self, *arguments: Any) -> int:
        raise TypeError("only native code can use addresses and atomics")


class External(Intrinsic):
    """A function of the C library, by its declaration in LLVM. Python can call it too."""

    def __init__(self, declaration: str) -> None:
        super().__init__(self._call)
        self._declaration = declaration
        head, _, listed = declaration.removesuffix(")").partition("(")
        self._returns, self._name = head.split()
        self._kinds = listed.split(", ") if listed else []

    def __call__(self, *arguments: Any) -> int:
        given = (os.fsencode(x) if isinstance(x, str) else ctypes.c_void_p(x) for x in arguments)
        result: int = self._in_process(*given)
        return result

    @functools.cached_property
    def _in_process(self) -> Any:
        function = system.c_function(self._name.removeprefix("@"))
        function.restype = ctypes.c_int32 if self._returns == "i32" else ctypes.c_int64
        # So that ctypes knows where the variadic arguments start. Integers go as addresses do.
        function.argtypes = [ctypes.c_void_p for kind in self._kinds if kind != "..."]
        return function

    def address(self, f: Function) -> Reg:
        f.module.declarations.add(f"declare {self._declaration}")
        return f.address_of(self._name)

    def _call(self, f: Function, *words: Reg) -> Reg | None:
        kinds = [kind for kind in self._kinds if kind != "..."]
        if len(words) < len(kinds) or len(kinds) == len(self._kinds) < len(words):
            raise TypeError(f"{self._declaration} does not take {len(words)} arguments")
        # In a register or on the stack, printf reads an address and an int64 alike.
        listed = ", ".join(map(str, [*map(from_word, words, kinds), *words[len(kinds) :]]))
        call = f"call {self._returns} ({', '.join(self._kinds)}) {self.address(f).name}({listed})"
        if self._returns != "void":
            return f.value(call, self._returns)
        f.do(call)
        return None


class BySystem:
    """A function that each operating system's module defines. Python calls that of its own."""

    def __init__(self, name: str) -> None:
        self._name = name

    def on(self, system_name: str) -> Any:
        return getattr(importlib.import_module(f"{__package__}.{system_name}"), self._name)

    def __call__(self, *arguments: Any) -> int:
        result: int = self.on(system.NAME)(*arguments)
        return result


def to_word(x: Reg) -> Reg:
    return x.f.cast({"ptr": "ptrtoint", "i1": "zext"}.get(x.kind, "sext"), x, "i64")


def from_word(x: Reg, kind: str = "ptr") -> Reg:
    return x.f.cast("inttoptr" if kind == "ptr" else "trunc", x, kind)


def _field(record: Reg, position: Reg) -> Reg:
    return record.f.at(from_word(record), "i64", position)


@Intrinsic
def field(f: Function, record: Reg, position: Reg) -> Reg:
    """Its address."""
    return _field(record, position)


class _Read(Intrinsic):
    def __call__(self, *arguments: Any) -> int:
        record, position = arguments
        return ctypes.c_int64.from_address(record + 8 * position).value


@_Read
def get(f: Function, record: Reg, position: Reg) -> Reg:
    return f.load(_field(record, position), "i64")


@Intrinsic
def put(f: Function, record: Reg, position: Reg, value: Reg) -> None:
    f.store(value, _field(record, position))


@Intrinsic
def get_c_int(f: Function, address: Reg) -> Reg:
    return f.load(from_word(address), "i32")


@Intrinsic
def atomic_get(f: Function, record: Reg, position: Reg) -> Reg:
    return f.value(f"load atomic i64, {_field(record, position)} seq_cst, align 8", "i64")


@Intrinsic
def atomic_put(f: Function, record: Reg, position: Reg, value: Reg) -> None:
    """A release. The other atomics are sequentially consistent."""
    f.do(f"store atomic {value}, {_field(record, position)} release, align 8")


@Intrinsic
def exchange(f: Function, record: Reg, position: Reg, value: Reg) -> Reg:
    """Gives the old value."""
    return f.value(f"atomicrmw xchg {_field(record, position)}, {value} seq_cst", "i64")


@Intrinsic
def atomic_add(f: Function, record: Reg, position: Reg, amount: Reg) -> Reg:
    """Gives the old value."""
    return f.value(f"atomicrmw add {_field(record, position)}, {amount} seq_cst", "i64")


@Intrinsic
def compare_exchange(f: Function, record: Reg, position: Reg, old: Reg, new: Reg) -> Reg:
    """Whether the field was still `old`."""
    pair = f.value(f"cmpxchg {_field(record, position)}, {old}, {new} seq_cst seq_cst", "{i64, i1}")
    return f.value(f"extractvalue {pair}, 1", "i1")


@Intrinsic
def stack(f: Function, fields: Reg) -> Reg:
    """A record that lasts until the outermost function returns. Its length is a constant."""
    return f.alloca("i64", fields.number)


@Intrinsic
def address_of(f: Function, function: Reg) -> Reg:
    return function


@Intrinsic
def call(f: Function, function: Reg, *arguments: Reg) -> None:
    """Of a function that takes addresses and int64s, which every target passes alike."""
    f.do(f"call void {from_word(function).name}({', '.join(map(str, arguments))})")


@Intrinsic
def call_for_status(f: Function, function: Reg, *arguments: Reg) -> Reg:
    return f.value(f"call i32 {from_word(function).name}({', '.join(map(str, arguments))})", "i32")


@Intrinsic
def call_flushing_subnormals(f: Function, function: Reg, *arguments: Reg) -> None:
    with flushing_subnormals(f):
        call.emit(f, function, *arguments)


@Intrinsic
def pause(f: Function) -> None:
    """For each iteration of a loop that waits."""
    if f.target.is_x86:
        f.call("llvm.x86.sse2.pause", "void", [])
    elif f.target.is_arm:
        f.call("llvm.aarch64.isb", "void", ["i32 15"])


@Intrinsic
def prefetch(f: Function, address: Reg) -> None:
    f.call("llvm.prefetch.p0", "void", [from_word(address), "i32 0", "i32 3", "i32 1"])
