"""The kinds of value, and the variables, of a routine that is being translated."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from headrace.backends.cpu.codegen.assembler import Function, Reg
from headrace.backends.cpu.codegen.conversions import constant
from headrace.backends.cpu.routines.code import Cell
from headrace.ir.routine.scalars import DTYPES, HIGHEST, LOWEST, float32, uint64


class OutsideSubset(Exception):
    """The translator adds the file and the line."""


class Value(ABC):
    @property
    @abstractmethod
    def type(self) -> str:
        """For messages."""

    @property
    def registers(self) -> list[Reg]:
        """The part that may change while the routine runs."""
        return []

    def holding(self, registers: Sequence[Reg]) -> Value:
        """A value like this one, with other registers."""
        return self

    def is_like(self, other: Value) -> bool:
        """Whether only their registers differ."""
        return other is self


@dataclass(eq=False)
class Scalar(Value):
    kind: Any
    x: Reg

    @property
    def type(self) -> str:
        return str(self.kind.__name__)

    @property
    def registers(self) -> list[Reg]:
        return [self.x]

    def holding(self, registers: Sequence[Reg]) -> Value:
        return Scalar(self.kind, *registers)

    def is_like(self, other: Value) -> bool:
        return isinstance(other, Scalar) and other.kind is self.kind


@dataclass(eq=False)
class Literal(Value):
    """An int or a float in the source. As in NumPy, it takes the type of the other operand."""

    f: Function
    number: int | float

    @property
    def type(self) -> str:
        return type(self.number).__name__

    def typed(self, kind: Any = None) -> Scalar:
        number, kind = self.number, kind or type(self.number)
        if isinstance(number, float):
            fits = kind in (float, float32)
        elif kind in (float, float32):
            fits = float(number) == number
        else:
            lowest, highest = (0, (1 << 64) - 1) if kind is uint64 else (LOWEST, HIGHEST)
            fits = kind is not bool and lowest <= number <= highest
        if not fits:
            raise OutsideSubset(f"{number} does not fit the type {kind.__name__}")
        return Scalar(kind, constant(self.f, number, DTYPES[kind]))


@dataclass(eq=False)
class Static(Value):
    """A Python object that is known while translating: a function, class, dtype, str or None."""

    object: Any

    @property
    def type(self) -> str:
        return getattr(self.object, "__name__", None) or repr(self.object)

    def is_like(self, other: Value) -> bool:
        return isinstance(other, Static) and other.object is self.object


@dataclass(eq=False)
class Tuple(Value):
    items: list[Value]
    fields: tuple[str, ...] = ()
    """Those of a NamedTuple."""

    @property
    def type(self) -> str:
        return f"tuple[{', '.join(item.type for item in self.items)}]"

    @property
    def registers(self) -> list[Reg]:
        return [x for item in self.items for x in item.registers]

    def holding(self, registers: Sequence[Reg]) -> Value:
        rest = iter(registers)
        items = [item.holding([next(rest) for _ in item.registers]) for item in self.items]
        return Tuple(items, self.fields)

    def is_like(self, other: Value) -> bool:
        return (
            isinstance(other, Tuple)
            and (other.fields, len(other.items)) == (self.fields, len(self.items))
            and all(a.is_like(b) for a, b in zip(self.items, other.items))
        )


def settled(value: Value) -> Value:
    """A literal that meets no other operand is an `int` or a `float`."""
    return value.typed() if isinstance(value, Literal) else value


def scalar(value: Value, kind: Any = None) -> Scalar:
    """It must be of the type `kind`, if one is given."""
    if isinstance(value, Literal):
        return value.typed(kind)
    if not isinstance(value, Scalar) or kind not in (None, value.kind):
        raise OutsideSubset(f"expected {kind.__name__ if kind else 'a scalar'}, not {value.type}")
    return value


class Variable:
    """Its first value decides its type."""

    def __init__(self, f: Function, name: str) -> None:
        self._f, self._name = f, name
        self._first: Value | None = None
        self._cells: list[Cell] = []

    def set(self, value: Value) -> None:
        value = settled(value)
        if self._first is None:
            self._first, self._cells = value, [Cell(self._f, x.kind) for x in value.registers]
        elif not self._first.is_like(value):
            other = "another one" if value.type == self._first.type else value.type
            raise OutsideSubset(f"{self._name} is {self._first.type}, and cannot also be {other}")
        for cell, x in zip(self._cells, value.registers):
            cell.set(x)

    def get(self) -> Value:
        if self._first is None:
            return Static(None)
        return self._first.holding([cell.get() for cell in self._cells])
