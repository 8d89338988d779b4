"""A generated function's view of its buffers, symbolic sizes and loop indices."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from headrace.backends.cpu.codegen.assembler import Function, Module, Number, Reg
from headrace.backends.cpu.codegen.conversions import memory_kind
from headrace.backends.cpu.schedule.loops import Buffer
from headrace.errors import InternalError
from headrace.ir import sizes
from headrace.ir.sizes import Atom, Size

ITERATION = "iteration"
"""The symbol for how often the innermost loop around a kernel has run. No result depends on it."""


class Frame(ABC):
    def __init__(self, f: Function) -> None:
        self.f = f
        self.indices: dict[str, Reg] = {}
        """The current values of the loops that are open."""
        self.placed: dict[Buffer, Reg] = {}
        """The buffers that belong to this function."""
        self.recorded: dict[str, tuple[Reg, int]] = {}
        """The table and the field of each run-time size that a strand has computed."""

    @abstractmethod
    def _outside_pointer(self, buffer: Buffer) -> Reg: ...

    @abstractmethod
    def _outside_symbol(self, name: str) -> Reg: ...

    def block(self, buffer: Buffer) -> Reg:
        """The record of a heap buffer. Only a program's own function and strands have them."""
        raise InternalError("a kernel cannot change its buffers' memory")

    def variable(self, name: str) -> Reg:
        """Where a run-time size is kept."""
        raise InternalError("a kernel cannot bind a size")

    def allocate(self, buffer: Buffer) -> Reg:
        self.placed[buffer] = self.f.alloca(memory_kind(buffer.dtype), max(int(buffer.size), 1))
        return self.placed[buffer]

    def pointer(self, buffer: Buffer) -> Reg:
        return self.placed.get(buffer.root) or self._outside_pointer(buffer.root)

    def symbol(self, name: str) -> Reg:
        if name in self.recorded:
            table, position = self.recorded[name]
            return self.f.load(self.f.at(table, "i64", position), "i64")
        return self.indices.get(name) or self._outside_symbol(name)

    def size(self, size: Size, given: Mapping[str, Reg] | None = None) -> Reg:
        """An int64, or a vector of them if `given` has one."""
        result = self.f.const(0)
        for monomial, factor in sorted(sizes.terms_of(size).items(), key=_by_age):
            term = self.f.const(factor)
            for atom in monomial:
                term = self._atom(atom, given) * term
            result = result + term
        return result

    def _atom(self, atom: Atom, given: Mapping[str, Reg] | None) -> Reg:
        f = self.f
        if not atom.function:
            return (given or {}).get(atom.key) or self.symbol(atom.key)
        a, b = (self.size(argument, given) for argument in atom.arguments)
        if a.number is not None and b.number is not None:
            return f.const(sizes.FUNCTIONS[atom.function](a.number, b.number))
        if atom.function in ("max", "min"):
            return f.intrinsic(f"s{atom.function}", a, b)
        divisor = b if b.number is not None else f.intrinsic("smax", b, 1)
        if sizes.low(atom.arguments[0]) >= 0:
            quotient = f.binary("udiv", a, divisor)
        else:
            sign = a >> 63  # flipping the bits of a negative number makes division round down
            quotient = f.binary("udiv", a ^ sign, divisor) ^ sign
        return quotient if atom.function == "floordiv" else a - quotient * divisor

    @contextmanager
    def binding(self, indices: Mapping[str, Reg]) -> Iterator[None]:
        outer, self.indices = self.indices, self.indices | dict(indices)
        with self.f.scope():
            yield
        self.indices = outer

    @contextmanager
    def odometer(
        self, extents: Sequence[Size], start: Number, stop: Number
    ) -> Iterator[tuple[Reg, list[Reg]]]:
        """Loop over a range of flat positions, with each one's digits. It divides only once."""
        f = self.f
        limits = [
            f.intrinsic("smax", self.size(n), 1) if sizes.names(n) else self.size(n)
            for n in extents
        ]
        rest, digits = f.alike(start)[0], []
        for limit in limits[:0:-1]:
            digits.append(f.binary("urem", rest, limit))
            rest = f.binary("udiv", rest, limit)
        with f.loop(start, stop, 1, [rest, *reversed(digits)] if len(extents) > 1 else []) as loop:
            yield loop.index, list(loop.values) if len(extents) != 1 else [loop.index]
            carry = f.const(1)
            for axis in reversed(range(len(loop.values))):
                loop.values[axis] = following = loop.values[axis] + carry
                if axis:
                    wraps = f.compare("eq", following, limits[axis])
                    loop.values[axis], carry = (
                        f.select(wraps, 0, following),
                        f.cast("zext", wraps, "i64"),
                    )


class KernelFrame(Frame):
    """A kernel is `void(ptr arguments, i64 first_task, i64 end_task, i64 thread, i64 team)`.

    The thread's number is below the number of tasks. The team is for the kernels that it calls.
    """

    def __init__(self, module: Module) -> None:
        super().__init__(Function(module, ["ptr", "i64", "i64", "i64", "i64"]))
        self._table, self.first_task, self.end_task, self.thread, self.team = self.f.parameters
        self._arguments: dict[Buffer | str, Reg] = {}

    def _argument(self, item: Buffer | str, kind: str) -> Reg:
        if item not in self._arguments:
            self._arguments[item] = self.f.load_on_entry(self._table, len(self._arguments), kind)
        return self._arguments[item]

    def _outside_pointer(self, buffer: Buffer) -> Reg:
        return self._argument(buffer, "ptr")

    def _outside_symbol(self, name: str) -> Reg:
        return self._argument(name, "i64")

    def finish(self, stem: str, tasks: Size, cycles: Size) -> Kernel:
        self.f.do("ret void")
        return Kernel(self.f.module.add(stem, self.f), list(self._arguments), tasks, cycles)


def _by_age(term: tuple[tuple[Atom, ...], int]) -> list[tuple[int, str]]:
    """Symbols are numbered. With `r9` before `r10`, equal work gives equal text."""
    return [(len(atom.key), atom.key) for atom in term[0]]


@dataclass
class Kernel:
    name: str
    arguments: list[Buffer | str]
    """Buffers, and the names of symbolic sizes."""
    tasks: Size
    """How many parts it has, which may run in any order or at once."""
    cycles: Size
    """A rough cost, to tell whether threads would pay."""
    polls: bool = False
    """Whether it stands for a loop of the program, which may never end."""
    is_nesting: bool = False
    """Whether its tasks call kernels that threads can share."""
