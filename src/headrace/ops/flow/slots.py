"""The storage of a compiled list's elements, with a column for each of their tensors."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from headrace.ir.core import NotCompilable, Value
from headrace.ir.sizes import Size
from headrace.ops.builder import OpBuilder
from headrace.ops.flow import carry, columns
from headrace.ops.flow.columns import Capacity, Column, Dense, Ragged, Repeated

_DIFFER = "its list's elements differ"


@dataclass(frozen=True, eq=False)
class Slots:
    like: Any
    """A tensor or a composite with the form of every element. Its sizes mean nothing."""
    columns: tuple[Column, ...]
    are_lost: bool = False
    """A write has needed a wider form than the earlier elements had, so none can be read.

    A loop that started with an empty list then starts again, with the wider form.
    """

    @staticmethod
    def of(column: Dense | Ragged, b: OpBuilder) -> Slots:
        like = b.placeholder(column.parts()[0].dtype, (0,) * len(column.shape))
        return Slots(like, (column,))

    @staticmethod
    def zeros(b: OpBuilder, like: Any, capacity: Capacity) -> Slots:
        shapes = ((x.dtype, (0, *x.shape)) for x in carry.parts([like]))
        dense = tuple(Dense(b.placeholder(*each)) for each in shapes)
        return Slots(like, dense).blank(b, capacity)

    @staticmethod
    def for_first(b: OpBuilder, item: Any, capacity: Capacity) -> Slots:
        return Slots(item, tuple(columns.for_first(b, x, capacity) for x in carry.parts([item])))

    def blank(self, b: OpBuilder, capacity: Capacity) -> Slots:
        return Slots(self.like, tuple(columns.blank_like(b, x, capacity) for x in self.columns))

    def form(self) -> Hashable:
        return carry.form(self.like), self.are_lost, *(x.form() for x in self.columns)

    def parts(self) -> list[Value]:
        return [part for column in self.columns for part in column.parts()]

    def with_parts(self, parts: Sequence[Value]) -> Slots:
        rest = iter(parts)
        return self.each(lambda x: x.with_parts([next(rest) for _ in x.parts()]))

    def each(self, change: Callable[[Column], Column]) -> Slots:
        return replace(self, columns=tuple(map(change, self.columns)))

    def widened_to(self, b: OpBuilder, other: Slots, capacity: Capacity) -> Slots:
        if carry.form(self.like) != carry.form(other.like):
            like = carry.widened(carry.blank(b, self.like), other.like, _DIFFER)
            widest = [x for x in (self, other) if carry.form(x.like) == carry.form(like)]
            blank = widest[0].blank(b, capacity) if widest else Slots.zeros(b, like, capacity)
            return replace(blank, are_lost=True)
        pairs = zip(self.columns, other.columns)
        wider = tuple(columns.widened(b, x, y, capacity) for x, y in pairs)
        return Slots(self.like, wider, self.are_lost or other.are_lost)

    def _require_whole(self) -> None:
        if self.are_lost:
            raise NotCompilable(f"{_DIFFER} in form")

    def stored(self, b: OpBuilder, capacity: Capacity) -> Dense | Ragged:
        """The one column of a list of tensors."""
        self._require_whole()
        if not isinstance(self.like, Value):
            raise NotCompilable("it works on a tensor of variants")
        (column,) = self.columns
        return column.stored(b, capacity) if isinstance(column, Repeated) else column

    def read(self, b: OpBuilder, index: Value) -> Any:
        self._require_whole()
        return carry.with_parts([self.like], [x.read(b, index) for x in self.columns])[0]

    def write(
        self,
        b: OpBuilder,
        index: Value,
        item: Any,
        capacity: Capacity,
        room: Callable[[Value], Size] | None = None,
    ) -> Slots:
        """`room` gives the rows that a buffer needs, if the index may be past its end."""
        item = carry.widened(item, self.like, _DIFFER)
        if carry.form(item) != carry.form(self.like):
            wider = Slots.for_first(b, item, capacity).write(b, index, item, capacity, room)
            return replace(wider, are_lost=True)

        def written(column: Column, x: Value) -> Column:
            if isinstance(column, Repeated):
                if x is column.value:
                    return column
                column = column.stored(b, capacity)
            if room:
                column = column.with_room(b, room(column.parts()[-1]))
            return column.write(b, index, x)

        return replace(self, columns=tuple(map(written, self.columns, carry.parts([item]))))
