"""Generates the function that checks a call's sizes and works out the memory that it needs.

It tests the guards, and works out where the temporaries lie and what shapes the results have.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from headrace.backends.cpu.codegen.assembler import Function, Module, Reg
from headrace.backends.cpu.codegen.convention import MAX_BYTES, OUT_OF_MEMORY, Result, SizeTable
from headrace.backends.cpu.codegen.frame import Frame
from headrace.backends.cpu.codegen.python import Builtin
from headrace.backends.cpu.schedule.arena import Arena
from headrace.backends.cpu.schedule.loops import Buffer
from headrace.errors import InternalError
from headrace.ir import sizes
from headrace.ir.core import Program
from headrace.ir.guards import Guard
from headrace.ir.sizes import Atom, Size

_MAX_EXACT = 2.0**62
_TESTS = {"==": "eq", "!=": "ne", ">=": "ge"}


def export_admission(
    module: Module, name: str, program: Program, arena: Arena, routine_count: int
) -> SizeTable:
    frame = _Admission(module, program.symbols)
    table = frame.emit(program, arena, len(program.symbols) + routine_count)
    module.export(name, frame.f)
    return table


def export_python_admission(module: Module, name: str, admission: str) -> None:
    """It takes the table as an array."""
    f = Builtin(module)
    f.export(name, f.value(f"call i64 @{admission}({f.elements(0)})", "i64"))


class _Admission(Frame):
    def __init__(self, module: Module, symbols: Sequence[str]) -> None:
        super().__init__(f := Function(module, ["ptr"], "i64"))
        self.indices = {
            name: f.load_on_entry(f.parameters[0], i, "i64") for i, name in enumerate(symbols)
        }

    def _outside_pointer(self, buffer: Buffer) -> Reg:
        raise InternalError("only a program has buffers")

    def _outside_symbol(self, name: str) -> Reg:
        raise InternalError(f"no input gives the size {name}")

    def emit(self, program: Program, arena: Arena, first: int) -> SizeTable:
        f, rooms = self.f, arena.rooms()
        for number, guard in enumerate(program.guards, 1):
            self._test(guard, number)

        # A size that wrapped around would make a buffer too small, so bound them in floats.
        known = [x for x in program.body.results if not sizes.computed_in(x.shape)]
        lengths = [*rooms, *(x.size * x.dtype.itemsize for x in known)]
        total = functools.reduce(Reg.__add__, map(self._bound, lengths), f.const(0, "double"))
        with f.when(~(total <= MAX_BYTES)):
            self._put(0, total)
            self._leave(OUT_OF_MEMORY)

        words, results = [f.const(0)], []
        for room in rooms:
            words.append(words[-1] + self.size(room))
        for x in program.body.results:
            is_known = not sizes.computed_in(x.shape)
            results.append(Result(x.dtype, x.rank, first + len(words) if is_known else None))
            words += map(self.size, x.shape if is_known else ())
        for position, word in enumerate(words, first):
            self._put(position, word)
        f.do("ret i64 0")
        return SizeTable(first + len(words), first + len(rooms), results)

    def _test(self, guard: Guard, number: int) -> None:
        f = self.f
        with f.when(~(self._bound(guard.size) < _MAX_EXACT)):
            if not guard.node:  # the limit on sizes, which no other program lifts
                self._put(0, self._bound(guard.size))
            self._leave(number if guard.node else OUT_OF_MEMORY)
        with f.when(~f.compare(_TESTS[guard.relation], self.size(guard.size), 0)):
            self._leave(number)

    def _put(self, position: int, value: Reg) -> None:
        self.f.store(value, self.f.at(self.f.parameters[0], "i64", position))

    def _leave(self, status: int) -> None:
        self.f.do(f"ret i64 {status}")
        self.f.start(self.f.fresh("unreached"))

    def _bound(self, size: Size) -> Reg:
        """No less than its magnitude."""
        total = self.f.const(0, "double")
        for monomial, factor in sizes.terms_of(size).items():
            start = self.f.const(abs(factor), "double")
            total += functools.reduce(Reg.__mul__, map(self._atom_bound, monomial), start)
        return total

    def _atom_bound(self, atom: Atom) -> Reg:
        """Its own magnitude, unless an argument may have wrapped around."""
        f = self.f
        exact = f.intrinsic("fabs", f.cast("sitofp", self._atom(atom, None), "double"))
        if not atom.function:
            return exact
        a, b = map(self._bound, atom.arguments)
        is_least = atom.function == "min" and all(sizes.low(x) >= 0 for x in atom.arguments)
        loose = b if atom.function == "mod" else f.select(a < b if is_least else a > b, a, b)
        return f.select((a < _MAX_EXACT) & (b < _MAX_EXACT), exact, loose)
