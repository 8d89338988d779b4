"""Generates functions that Python can call directly, as it does its built-in ones.

A call through ctypes takes longer than a small model does, and so does asking an array for its
address. The fields read here are part of CPython's and NumPy's ABIs.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from headrace.backends.cpu.codegen.assembler import Function, Module, Number, Reg
from headrace.backends.cpu.codegen.convention import REFUSED

_HEADER = object.__basicsize__
_TYPE = _HEADER - 8
_ARRAY_DATA, _ARRAY_FLAGS = _HEADER, _HEADER + 48
_C_CONTIGUOUS = 1


class Builtin(Function):
    """It trusts its caller for the number and the kinds of its arguments."""

    def __init__(self, module: Module) -> None:
        super().__init__(module, ["ptr", "ptr", "i64"], "ptr")

    def export(self, name: str, result: Number = 0) -> None:
        """`result` is an integer, or a new reference to an object."""
        (number,) = self.alike(result)
        self._return(number)
        self.start("refused")
        self._return(self.const(REFUSED))
        self.module.export(name, self)

    def _return(self, x: Reg) -> None:
        self.do(f"ret {x if x.kind == 'ptr' else self.call('PyLong_FromSsize_t', 'ptr', [x])}")

    def require(self, condition: Reg) -> None:
        self.branch(condition, label := self.fresh("holds"), "refused")
        self.start(label)

    @contextmanager
    def without_gil(self) -> Iterator[None]:
        state = self.call("PyEval_SaveThread", "ptr", [])
        yield
        self.call("PyEval_RestoreThread", "void", [state])

    def get(self, items: Reg, kind: str, position: Number) -> Reg:
        return self.load(self.at(items, kind, position), kind)

    def put(self, items: Reg, position: Number, value: Number) -> None:
        (x,) = self.alike(value)
        self.store(x, self.at(items, x.kind, position))

    def argument(self, position: Number) -> Reg:
        return self.get(self.parameters[1], "ptr", position)

    def elements(self, position: Number) -> Reg:
        """Of an argument that is a contiguous array."""
        return self._field(self.argument(position), _ARRAY_DATA, "ptr")

    def type_of(self, item: Reg) -> Reg:
        return self._field(item, _TYPE, "ptr")

    def require_contiguous(self, array: Reg) -> None:
        self.require(self.compare("ne", self._field(array, _ARRAY_FLAGS, "i32") & _C_CONTIGUOUS, 0))

    def _field(self, item: Reg, offset: int, kind: str) -> Reg:
        return self.load(self.at(item, "i8", offset), kind)
