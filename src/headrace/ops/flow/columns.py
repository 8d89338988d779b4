"""The storage of one tensor of each element of a compiled list.

A column starts in the cheapest form that can hold what is written to it, and a write that does not
fit gives a more general one: `Repeated`, then `Dense`, then `Ragged`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import numpy as np

from headrace import dtypes
from headrace.dtypes import DType
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.sizes import Shape, Size
from headrace.ops.builder import OpBuilder
from headrace.ops.flow import carry
from headrace.ops.flow.buffers import row_of, with_room, with_row, with_rows

Column: TypeAlias = "Repeated | Dense | Ragged"
Partial: TypeAlias = "tuple[Size | None, ...]"
"""Sizes that all elements share, with None for those that vary."""
Capacity: TypeAlias = Callable[[Size], Size]
"""How many rows a new buffer needs, given the size of one."""

_MAX_RANK = 8  # of a shape that is stored as an element


@dataclass(frozen=True, eq=False)
class Repeated:
    """Every element is one value of the program's outermost block, so nothing is stored.

    The gradient of a loop saves shapes and axes in lists, and needs to know them when it reads.
    """

    value: Value

    def form(self) -> Hashable:
        return self.value

    def parts(self) -> list[Value]:
        return []

    def with_parts(self, parts: Sequence[Value]) -> Self:
        return self

    def stored(self, b: OpBuilder, capacity: Capacity) -> Dense:
        shape = capacity(self.value.size), *self.value.shape
        return Dense(b.broadcast_to(self.value, shape), _as_shape(b, self.value))

    def read(self, b: OpBuilder, index: Value) -> Value:
        return self.value


@dataclass(frozen=True, eq=False)
class Dense:
    buffer: Value
    """[capacity, *element]"""
    known: Partial | None = None
    """If every element is a shape, the sizes in it."""

    @property
    def shape(self) -> Shape:
        return self.buffer.shape[1:]

    def form(self) -> Hashable:
        return Dense, self.buffer.dtype, self.buffer.rank, str(self.known)

    def parts(self) -> list[Value]:
        return [self.buffer]

    def with_parts(self, parts: Sequence[Value]) -> Self:
        return replace(self, buffer=parts[0])

    def has_shape(self, b: OpBuilder, shape: Partial) -> bool:
        pairs = zip(self.shape, shape, strict=True)
        return all(n is None or carry.are_alike(b, m, n) for m, n in pairs)

    def with_room(self, b: OpBuilder, count: Size) -> Dense:
        return replace(self, buffer=with_room(b, self.buffer, count))

    def cleared(self, b: OpBuilder, start: Size, count: Size) -> Dense:
        zeros = b.zeros((count, *self.shape), self.buffer.dtype)
        return Dense(with_rows(b, self.buffer, start, zeros))

    def zeros_like(self, b: OpBuilder) -> Dense:
        return Dense(b.zeros(self.buffer.shape, self.buffer.dtype))

    def read(self, b: OpBuilder, index: Value) -> Value:
        row = row_of(b, self.buffer, index)
        if self.known is None:
            return row
        most = np.iinfo(row.dtype).max
        found = [b.as_size(row[i], high=most) if n is None else n for i, n in enumerate(self.known)]
        return b.from_sizes(found, row.dtype)

    def write(self, b: OpBuilder, index: Value, x: Value) -> Dense | Ragged:
        if not self.has_shape(b, x.shape):
            return self.as_ragged(b).write(b, index, x)
        known = _shared(self.known, self.known and _as_shape(b, x))
        return Dense(with_row(b, self.buffer, index, x), known)

    def scatter(self, b: OpBuilder, indices: Value, rows: Value) -> Dense | Ragged:
        if not self.has_shape(b, rows.shape[1:]):
            return self.as_ragged(b).scatter(b, indices, rows)
        return Dense(b.scatter("set", self.buffer, rows, indices, in_range=True))

    def as_ragged(self, b: OpBuilder) -> Ragged:
        return Ragged.of(b, self.buffer, _each(b, self.buffer), _fixed(self.shape))


@dataclass(frozen=True, eq=False)
class Ragged:
    """Elements of any sizes, flat in one vector."""

    data: Value
    """Never empty, so that an index can be clamped into it."""
    end: Value
    """Where the unused part of `data` starts."""
    table: Value
    """For each element: where it starts, how much room it has there, and its shape."""
    shape: Partial

    @staticmethod
    def blank(b: OpBuilder, dtype: DType, shape: Partial, capacity: Size) -> Ragged:
        table = b.zeros((capacity, 2 + len(shape)), dtypes.INT64)
        return Ragged(b.zeros([1], dtype), b.const(0, dtypes.INT64), table, _fixed(shape))

    @staticmethod
    def of(b: OpBuilder, joined: Value, shapes: Value, shape: Partial) -> Ragged:
        """`joined` is the elements one after another, and `shapes` has a row for each."""
        data = b.concat([_flat(b, joined), b.zeros([1], joined.dtype)])
        end = b.const(joined.size, dtypes.INT64)
        return Ragged(data, end, _packed(b, shapes, 0), _fixed(shape))

    def form(self) -> Hashable:
        return Ragged, self.data.dtype, str(self.shape)

    def parts(self) -> list[Value]:
        return [self.data, self.end, self.table]

    def with_parts(self, parts: Sequence[Value]) -> Self:
        return replace(self, data=parts[0], end=parts[1], table=parts[2])

    def with_room(self, b: OpBuilder, count: Size) -> Ragged:
        return replace(self, table=with_room(b, self.table, count))

    def cleared(self, b: OpBuilder, start: Size, count: Size) -> Ragged:
        """Its list tells which elements are set, and reads no others."""
        return self

    def zeros_like(self, b: OpBuilder) -> Ragged:
        return replace(self, data=b.zeros(self.data.shape, self.data.dtype))

    def as_ragged(self, b: OpBuilder) -> Ragged:
        return self

    def read(self, b: OpBuilder, index: Value) -> Value:
        entry = row_of(b, self.table, index)
        shape = tuple(
            b.as_size(entry[2 + axis], hint=16) if n is None else n
            for axis, n in enumerate(self.shape)
        )
        flat = b.emit("dynamic_slice", [self.data, entry[0]], shape=(sizes.product(shape),))
        return b.emit("reshape", [flat], shape=shape)

    def write(self, b: OpBuilder, index: Value, x: Value) -> Ragged:
        """An element that outgrows its room gets twice its size, which bounds what is wasted."""
        entry, size = row_of(b, self.table, index), b.const(x.size, dtypes.INT64)
        fits = size <= entry[1]
        start = b.select(fits, entry[0], self.end)
        room = b.select(fits, entry[1], b.select(entry[1] > 0, 2 * size, size))
        end = b.select(fits, self.end, start + room)
        needed = sizes.maximum(b.as_size(end), x.size)
        data = with_rows(b, with_room(b, self.data, needed), start, _flat(b, x))
        entry = b.concat([b.stack([start, room]), b.from_sizes(x.shape, dtypes.INT64)])
        return Ragged(data, end, with_row(b, self.table, index, entry), self._with(b, x.shape))

    def scatter(self, b: OpBuilder, indices: Value, rows: Value) -> Ragged:
        end = self.end + rows.size
        data = with_room(b, self.data, sizes.maximum(b.as_size(end), rows.size))
        entries = _packed(b, _each(b, rows), self.end)
        table = b.scatter("set", self.table, entries, indices, in_range=True)
        data = with_rows(b, data, self.end, _flat(b, rows))
        return Ragged(data, end, table, self._with(b, rows.shape[1:]))

    def _with(self, b: OpBuilder, shape: Shape) -> Partial:
        pairs = zip(self.shape, map(b.facts.refined, shape), strict=True)
        return tuple(m if m is not None and sizes.same(m, n) else None for m, n in pairs)

    def runs(self, b: OpBuilder, starts: Value, are_set: Value, shape: Shape) -> Value:
        """A tensor of this shape from each of `starts` on, or zeros where it is not set."""
        whole = *starts.shape, sizes.product(shape)
        at = b.expand_dims(starts, 1) + b.positions(whole, 1, dtypes.INT64)
        taken = b.gather(self.data, at, in_range=True)
        taken = b.select(b.expand_dims(are_set, 1), taken, b.zeros((), taken.dtype))
        return b.emit("reshape", [taken], shape=(*starts.shape, *shape))


def blank_like(b: OpBuilder, column: Column, capacity: Capacity) -> Column:
    """One of that form, with nothing written. `column` may be from a block that has ended."""
    if isinstance(column, Repeated):
        return column
    if isinstance(column, Ragged):
        return Ragged.blank(b, column.data.dtype, column.shape, capacity(2 + len(column.shape)))
    dtype, shape = column.buffer.dtype, column.shape
    if not b.defines(sizes.computed_in(shape)):  # each iteration or branch has its own sizes
        return Ragged.blank(b, dtype, shape, capacity(2 + len(shape)))
    shape = tuple(map(b.as_defined, shape))
    return Dense(b.zeros((capacity(sizes.product(shape)), *shape), dtype), column.known)


def widened(b: OpBuilder, column: Column, other: Column, capacity: Capacity) -> Column:
    """`column`, in a form that can also hold what `other` does."""
    if isinstance(column, Repeated):
        if isinstance(other, Repeated) and other.value is column.value:
            return column
        column = column.stored(b, capacity)
    if isinstance(other, Repeated):
        other = other.stored(b, lambda _: 0)
    if isinstance(column, Dense) and isinstance(other, Dense):
        return replace(column, known=_shared(column.known, other.known))
    ragged = column.as_ragged(b)
    return replace(ragged, shape=_shared(ragged.shape, other.shape) or ())


def for_first(b: OpBuilder, x: Value, capacity: Capacity) -> Column:
    """The column of a list that has no unset elements, before `x` is its first."""
    if x.depth == 0:
        return Repeated(x)
    return Dense(b.zeros((capacity(x.size), *x.shape), x.dtype), _as_shape(b, x))


def _as_shape(b: OpBuilder, x: Value) -> Partial | None:
    """Its elements, if it is plainly a vector of sizes."""
    is_short = x.rank == 1 and sizes.is_static(x.shape) and 0 < x.size <= _MAX_RANK
    if not (is_short and x.dtype.kind == "i" and b.computes_sizes):
        return None
    if (elements := b.peek(x)) is None or any(sizes.low(n) < 0 for n in elements.tolist()):
        return None
    return _fixed(tuple(elements.tolist()))


def _fixed(shape: Partial) -> Partial:
    return tuple(None if n is None or sizes.computed(n) else n for n in shape)


def _shared(these: Partial | None, those: Partial | None) -> Partial | None:
    if these is None or those is None or len(these) != len(those):
        return None
    return tuple(m if str(m) == str(n) else None for m, n in zip(these, those))


def _flat(b: OpBuilder, x: Value) -> Value:
    return b.emit("reshape", [x], shape=(x.size,))


def _each(b: OpBuilder, rows: Value) -> Value:
    """The shape of each row."""
    count, *shape = rows.shape
    return b.broadcast_to(b.from_sizes(shape, dtypes.INT64), (count, len(shape)))


def _packed(b: OpBuilder, shapes: Value, start: Value | int) -> Value:
    """The table for elements of these shapes that follow each other."""
    counts = b.reduce("mul", shapes, [1], keep_dims=True)
    return b.concat([b.cumulative("add", counts, 0) - counts + start, counts, shapes], 1)
