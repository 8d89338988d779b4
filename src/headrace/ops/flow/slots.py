"""How a compiled list keeps its elements: a buffer [capacity, *part] for each part of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from headrace.ir import sizes
from headrace.ir.builder import Builder
from headrace.ir.core import NotCompilable, Value
from headrace.ir.simplify import splat
from headrace.ir.sizes import Size
from headrace.ops.flow import carry

_DIFFER = "its list's elements differ"


@dataclass(frozen=True, eq=False)
class Slots:
    like: Any
    """A tensor or a bundle with the form of every element."""
    buffers: tuple[Value, ...] | None
    """None while every element is `like` itself, a value of the program's outermost block.

    The gradient of a loop saves shapes in lists, and needs them back as values that it knows.
    """

    @staticmethod
    def zeros(b: Builder, like: Any, capacity: Size) -> Slots:
        parts = carry.parts([like])
        return Slots(like, tuple(b.zeros((capacity, *x.shape), x.dtype) for x in parts))

    @staticmethod
    def of(b: Builder, rows: Value) -> Slots:
        return Slots(b.zeros(rows.shape[1:], rows.dtype), (rows,))

    def parts(self) -> list[Value]:
        return list(self.buffers or ())

    def with_parts(self, parts: Sequence[Value]) -> Slots:
        return self if self.buffers is None else replace(self, buffers=tuple(parts))

    def stored(self, b: Builder, capacity: Size) -> tuple[Value, ...]:
        if self.buffers is None:
            return (b.broadcast_to(self.like, (capacity, *self.like.shape)),)
        return self.buffers

    def _fitted(self, item: Any) -> Any:
        """`item` in the form of the elements."""
        if carry.widened(self.like, item, _DIFFER) is not self.like:
            raise NotCompilable(f"{_DIFFER} in form")
        for x, y in zip(
            carry.parts([self.like]), carry.parts([carry.widened(item, self.like, _DIFFER)])
        ):
            if not all(carry.are_alike(x.builder, m, n) for m, n in zip(x.shape, y.shape)):
                raise NotCompilable(f"{_DIFFER} in shape: {x} and {y}")
        return carry.widened(item, self.like, _DIFFER)

    def widened_to(self, b: Builder, other: Slots, capacity: Size) -> Slots:
        self._fitted(other.like)
        if self.buffers is None and (other.buffers is not None or other.like is not self.like):
            return Slots(self.like, self.stored(b, capacity))
        return self

    def read(self, b: Builder, index: Value) -> Any:
        if self.buffers is None:
            return self.like
        return carry.with_parts([self.like], [row_of(b, x, index) for x in self.buffers])[0]

    def write(self, b: Builder, index: Value, item: Any, capacity: Size) -> Slots:
        if self.buffers is None and item is self.like:
            return self
        pairs = zip(self.stored(b, capacity), carry.parts([self._fitted(item)]))
        return Slots(self.like, tuple(with_row(b, x, index, row) for x, row in pairs))


def _can_have_a_row(b: Builder, buffer: Value) -> Value:
    """A check has failed by the time that an empty buffer is used, but the code must be valid."""
    if sizes.hint(buffer.shape[0]) or buffer.shape[0] != 0:
        return buffer
    return b.zeros((1, *buffer.shape[1:]), buffer.dtype)


def row_of(b: Builder, buffer: Value, index: Value) -> Value:
    row = buffer.shape[1:]
    taken = b.dynamic_slice(_can_have_a_row(b, buffer), [index, *[0] * len(row)], (1, *row))
    return b.emit("reshape", [taken], shape=row)


def with_row(b: Builder, buffer: Value, index: Value, row: Value) -> Value:
    if _can_have_a_row(b, buffer) is not buffer:
        return buffer
    return b.dynamic_update_slice(buffer, b.expand_dims(row, 0), [index, *[0] * row.rank])


def sum_of(b: Builder, x: Value, y: Value) -> Value:
    """x + y. The gradient of a read adds one row at each step, which must not cost a whole list."""
    for whole, sparse in (x, y), (y, x):
        if splat(sparse) == 0:
            return whole
        if sparse.op == "dynamic_update_slice" and splat(sparse.operands[0]) == 0:
            _, update, *starts = sparse.operands
            total = b.dynamic_slice(whole, starts, update.shape) + update
            return b.dynamic_update_slice(whole, total, starts)
    return x + y
