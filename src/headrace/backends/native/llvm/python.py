"""Generated functions that Python calls as it does its own built-in ones.

A call through ctypes takes longer than a small model does, and so does asking an array for its
address. The fields read here are part of CPython's and NumPy's ABIs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from headrace.backends.native.llvm.assembler import Function, Module, Number, Reg

_HEADER = object.__basicsize__
_TYPE = _HEADER - 8
_ARRAY_DATA, _ARRAY_SHAPE, _ARRAY_FLAGS = _HEADER, _HEADER + 16, _HEADER + 48
_BYTES_LENGTH, _BYTES_DATA = _HEADER, bytes.__basicsize__ - 1
_C_CONTIGUOUS = 1

REFUSED = -2
"""What a function returns when it meets input that it leaves to Python."""


class Builtin(Function):
    """It trusts its caller for the number and the kinds of its arguments, and returns an int."""

    def __init__(self, module: Module) -> None:
        super().__init__(module, ["ptr", "ptr", "i64"], "ptr")

    def export(self, name: str, result: Number = 0) -> None:
        (number,) = self.alike(result)
        self._return(number)
        self.start("refused")
        self._return(self.const(REFUSED))
        self.start("raised")
        self.do("ret ptr null")
        self.module.export(name, self)

    def _return(self, number: Reg) -> None:
        self.do(f"ret {self.call('PyLong_FromSsize_t', 'ptr', [number])}")

    def require(self, condition: Reg) -> None:
        self.branch(condition, label := self.fresh("holds"), "refused")
        self.start(label)

    def new(self, function: str, *arguments: Reg) -> Reg:
        """An object from one of CPython's functions, which may run out of memory."""
        made = self.call(function, "ptr", arguments)
        self.branch(self.is_null(made), "raised", label := self.fresh("made"))
        self.start(label)
        return made

    def release(self, item: Reg) -> None:
        self.call("Py_DecRef", "void", [item])

    @contextmanager
    def without_gil(self) -> Iterator[None]:
        state = self.call("PyEval_SaveThread", "ptr", [])
        yield
        self.call("PyEval_RestoreThread", "void", [state])

    @contextmanager
    def number_in(self, numbers: Reg, key: Reg) -> Iterator[Reg]:
        """For code that runs if a dict of ints has the key."""
        found = self.call("PyDict_GetItem", "ptr", [numbers, key])
        with self.when(~self.is_null(found)):
            yield self.call("PyLong_AsSsize_t", "i64", [found])

    def is_null(self, pointer: Reg) -> Reg:
        return self.pure(f"icmp eq {pointer}, null", "i1")

    def get(self, items: Reg, kind: str, position: Number) -> Reg:
        return self.load(self.at(items, kind, position), kind)

    def put(self, items: Reg, position: Number, value: Number) -> None:
        (x,) = self.alike(value)
        self.store(x, self.at(items, x.kind, position))

    def argument(self, position: Number) -> Reg:
        return self.get(self.parameters[1], "ptr", position)

    def integer(self, position: int) -> Reg:
        """The low 64 bits of an argument."""
        return self.call("PyLong_AsUnsignedLongLongMask", "i64", [self.argument(position)])

    def elements(self, position: Number) -> Reg:
        """Of an argument that is a contiguous array."""
        return self._field(self.argument(position), _ARRAY_DATA, "ptr")

    def size(self, position: int, axis: int = 0) -> Reg:
        return self.get(self._field(self.argument(position), _ARRAY_SHAPE, "ptr"), "i64", axis)

    def type_of(self, item: Reg) -> Reg:
        return self._field(item, _TYPE, "ptr")

    def require_contiguous(self, array: Reg) -> None:
        self.require(self.compare("ne", self._field(array, _ARRAY_FLAGS, "i32") & _C_CONTIGUOUS, 0))

    def content(self, item: Reg) -> tuple[Reg, Reg]:
        """The data and the length of a `bytes`. Any other object is refused."""
        self.require(~self.is_null(item))
        self.module.declarations.add("@PyBytes_Type = external global i8")
        self.require(self.compare("eq", self.type_of(item), Reg(self, "@PyBytes_Type", "ptr")))
        return self.at(item, "i8", _BYTES_DATA), self._field(item, _BYTES_LENGTH, "i64")

    def _field(self, item: Reg, offset: int, kind: str) -> Reg:
        return self.load(self.at(item, "i8", offset), kind)


class Cell:
    """A variable. LLVM puts it in a register."""

    def __init__(self, f: Function, initial: Number) -> None:
        (first,) = f.alike(initial)
        self._f, self._kind, self._place = f, first.kind, f.alloca(first.kind, 1)
        self.set(first)

    def get(self) -> Reg:
        return self._f.load(self._place, self._kind)

    def set(self, value: Number) -> None:
        self._f.store(self._f.alike(value)[0], self._place)


@contextmanager
def repeat(f: Function, goes_on: Callable[[], Reg]) -> Iterator[None]:
    test, body, done = f.fresh("test"), f.fresh("body"), f.fresh("done")
    f.jump(test)
    f.start(test)
    f.branch(goes_on(), body, done)
    f.start(body)
    with f.scope():
        yield
    f.jump(test)
    f.start(done)
