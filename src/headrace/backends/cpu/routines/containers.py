"""Translates a routine's spans and vectors, with their bounds checks and growth."""

from __future__ import annotations

from collections.abc import Sequence

from headrace.backends.cpu.codegen.assembler import Function, Module, Reg
from headrace.backends.cpu.codegen.convention import OUT_OF_MEMORY, Block, Context
from headrace.backends.cpu.codegen.conversions import from_memory, memory_kind, resize, to_memory
from headrace.backends.cpu.routines.code import Cell, Code
from headrace.backends.cpu.routines.values import (
    OutsideSubset,
    Scalar,
    Value,
    scalar,
)
from headrace.dtypes import DType
from headrace.ir.routine.faults import Fault
from headrace.ir.routine.scalars import scalar_type

_LEAST_BYTES = 256
_MOST_ELEMENTS = 1 << 56  # so that no count of bytes overflows


class Container(Value):
    def __init__(self, f: Function, dtype: DType) -> None:
        assert isinstance(f, Code)
        self.f, self.dtype, self.kind = f, dtype, scalar_type(dtype)
        if self.kind is None:
            raise OutsideSubset(f"a routine cannot hold {dtype}")

    @property
    def data(self) -> Reg:
        raise NotImplementedError

    @property
    def length(self) -> Reg:
        raise NotImplementedError

    def address(self, index: Reg) -> Reg:
        return self.f.at(self.data, memory_kind(self.dtype), index)

    def checked(self, index: Reg) -> Reg:
        length = self.length
        self.f.require(
            self.f.compare("lt", index, length, signed=False), Fault.INDEX, index, length
        )
        return self.address(index)

    def get(self, index: Reg) -> Scalar:
        x = from_memory(self.f.load(self.checked(index), memory_kind(self.dtype)), self.dtype)
        is_signed = self.dtype.kind == "i"
        return Scalar(self.kind, resize(x, "i64", signed=is_signed) if self.kind is int else x)

    def equals(self, other: Value) -> Reg:
        if not (
            isinstance(other, Container) and other.dtype == self.dtype and self.dtype.kind in "iu"
        ):
            raise OutsideSubset(f"{self.type} cannot be compared with {other.type}")
        f, length = self.f, self.length
        result = Cell.of(f.compare("eq", length, other.length))
        with f.when(result.get() & (length > 0)):
            order = f.call("memcmp", "i32", [self.data, other.data, length * self.dtype.itemsize])
            result.set(f.compare("eq", order, 0))
        return result.get()


class Changeable(Container):
    def set(self, index: Reg, value: Value) -> None:
        self.f.store(self._stored(value), self.checked(index))

    def _stored(self, value: Value) -> Reg:
        x = scalar(value, self.kind).x
        return (
            self.f.cast("trunc", x, memory_kind(self.dtype)) if self.kind is int else to_memory(x)
        )


class SpanValue(Container):
    def __init__(self, dtype: DType, data: Reg, length: Reg) -> None:
        super().__init__(data.f, dtype)
        self._data, self._length = data, length

    @property
    def type(self) -> str:
        return f"Span[{self.dtype}]"

    @property
    def data(self) -> Reg:
        return self._data

    @property
    def length(self) -> Reg:
        return self._length

    @property
    def registers(self) -> list[Reg]:
        return [self._data, self._length]

    def holding(self, registers: Sequence[Reg]) -> Value:
        return type(self)(self.dtype, *registers)

    def is_like(self, other: Value) -> bool:
        return (
            isinstance(other, SpanValue) and type(other) is type(self) and other.dtype == self.dtype
        )

    def slice(self, start: Reg, stop: Reg) -> SpanValue:
        f, length = self.f, self._length
        fits = f.compare("le", start, stop, signed=False)
        fits &= f.compare("le", stop, length, signed=False)
        f.require(fits, Fault.SLICE, start, stop, length)
        return SpanValue(self.dtype, self.address(start), stop - start)


class MutableSpanValue(SpanValue, Changeable):
    @property
    def type(self) -> str:
        return f"MutableSpan[{self.dtype}]"


class VectorValue(Changeable):
    """Its address, length and capacity are variables. Only growth touches the block's record."""

    METHODS = "append", "extend", "pop", "resize", "clear"

    def __init__(self, f: Code, dtype: DType) -> None:
        super().__init__(f, dtype)
        self._block = f.new_block()
        self._data, self._capacity = Cell(f, "ptr"), Cell(f, "i64")
        self._length = Cell.of(f.const(0))
        self._read_block()

    @property
    def type(self) -> str:
        return f"Vector[{self.dtype}]"

    @property
    def data(self) -> Reg:
        return self._data.get()

    @property
    def length(self) -> Reg:
        return self._length.get()

    def publish(self) -> None:
        self.f.store(self.length, self.f.at(self._block, "i64", Block.LENGTH))

    def append(self, value: Value) -> None:
        x, length = self._stored(value), self.length
        self._set_length(self.f.binary("add nuw nsw", length, 1))
        self.f.store(x, self.address(length))

    def extend(self, elements: Value) -> None:
        if not isinstance(elements, Container) or elements.dtype != self.dtype:
            raise OutsideSubset(f"a {self.type} cannot be extended by {elements.type}")
        length, count = self.length, elements.length
        self._set_length(length + count)
        copy = self.address(length), elements.data, count * self.dtype.itemsize
        self.f.call("llvm.memcpy.p0.p0.i64", "void", [*copy, "i1 false"])

    def pop(self) -> Scalar:
        last = self.length - 1
        value = self.get(last)
        self._length.set(last)
        return value

    def resize(self, length: Value, fill: Value | None = None) -> None:
        f, old, new = self.f, self.length, scalar(length, int).x
        x = f.const(0, memory_kind(self.dtype)) if fill is None else self._stored(fill)
        f.require(new >= 0, Fault.LENGTH, new)
        self._set_length(new)
        with f.loop(old, new) as each:
            f.store(x, self.address(each.index))

    def clear(self) -> None:
        self._length.set(self.f.const(0))

    def _read_block(self) -> None:
        f = self.f
        self._data.set(f.load(f.at(self._block, "i64", Block.DATA), "ptr"))
        capacity = f.load(f.at(self._block, "i64", Block.CAPACITY), "i64")
        self._capacity.set(f.binary("udiv", capacity, self.dtype.itemsize))

    def _set_length(self, length: Reg) -> None:
        f = self.f
        with f.seldom(length > self._capacity.get()):
            grow = f.module.add(f"{f.symbol}.grow", _grow(f.module))
            arguments = f"{f.context}, {self._block}, {length}, i64 {self.dtype.itemsize}"
            with f.seldom(~f.value(f"call i1 {grow}({arguments}) cold noinline", "i1")):
                f.end(f"ret i32 {OUT_OF_MEMORY}")
            self._read_block()
        self._length.set(length)


def _grow(module: Module) -> Function:
    """Whether the block now has room for so many elements. If not, it is as it was."""
    f = Function(module, ["ptr", "ptr", "i64", "i64"], "i1")
    context, block, count, itemsize = f.parameters
    data, capacity = f.at(block, "i64", Block.DATA), f.at(block, "i64", Block.CAPACITY)
    with f.when(count <= _MOST_ELEMENTS):
        size = f.intrinsic("smax", f.load(capacity, "i64") * 2, _LEAST_BYTES)
        size = f.intrinsic("smax", size, count * itemsize)
        reallocate = f.load(f.at(context, "i64", Context.REALLOCATE), "ptr")
        moved = f.value(f"call {reallocate}({f.load(data, 'ptr')}, {size})", "ptr")
        with f.when(f.value(f"icmp ne {moved}, null", "i1")):
            f.store(moved, data)
            f.store(size, capacity)
    f.do(f"ret {(count <= _MOST_ELEMENTS) & (count * itemsize <= f.load(capacity, 'i64'))}")
    return f
