"""A TensorList of known bound in a compiled program, where writes are in place."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from headrace import dtypes
from headrace.dtypes import DType
from headrace.ir import sizes
from headrace.ir.core import NotCompilable, Value
from headrace.ir.sizes import Size
from headrace.ops.arrays.checks import require_countable
from headrace.ops.builder import OpBuilder
from headrace.ops.flow import carry, variants
from headrace.ops.flow.element_shapes import (
    Declared,
    compatible,
    complete,
    describe,
    identical,
    merged,
    without_first,
)
from headrace.ops.flow.pieces import counts_up_to
from headrace.ops.flow.slots import Slots, sum_of
from headrace.ops.flow.tensor_list import BAD_INDEX, EMPTY, FULL, TensorList
from headrace.ops.resources import Bundle

MAX_SPARE_ELEMENTS = 1 << 24
"""For a list that is pushed to, whose bound may be far above what it ever holds."""


@dataclass(frozen=True, eq=False)
class BufferList(TensorList, Bundle):
    b: OpBuilder
    origin: str
    capacity: Size
    length: Size | Value
    slots: Slots | None = None
    """None until a write shows what the elements are like."""
    any_set: Value | None = None
    """Kept if the shape of unset elements may be unknown, as reading one is then an error."""

    @staticmethod
    def empty(b: OpBuilder, dtype: DType, declared: Declared, limit: Size | None) -> BufferList:
        if limit is None:
            raise NotCompilable("its list has no bound")
        return BufferList(_compilable(dtype), declared, limit, b, b.top_node, limit, 0)

    @staticmethod
    def reserved(b: OpBuilder, dtype: DType, declared: Declared, length: Size) -> BufferList:
        made = BufferList(_compilable(dtype), declared, None, b, b.top_node, length, length)
        if dtype == dtypes.VARIANT:
            raise NotCompilable("it reserves a list of variants")
        if (shape := complete(declared)) is None:
            return replace(made, any_set=b.const(False))
        return replace(made, slots=Slots.zeros(b, b.zeros(shape, dtype), length))

    @staticmethod
    def of(b: OpBuilder, declared: Declared, rows: Value) -> BufferList:
        dtype, length = _compilable(rows.dtype), rows.shape[0]
        return BufferList(dtype, declared, None, b, b.top_node, length, length, Slots.of(b, rows))

    def parts(self) -> list[Value]:
        scalars = [x for x in (self.length, self.any_set) if isinstance(x, Value)]
        return scalars + (self.slots.parts() if self.slots else [])

    def with_parts(self, parts: Sequence[Value]) -> Self:
        rest = list(parts)
        length = rest.pop(0) if isinstance(self.length, Value) else self.length
        any_set = None if self.any_set is None else rest.pop(0)
        slots = self.slots and self.slots.with_parts(rest)
        return replace(self, length=length, any_set=any_set, slots=slots)

    def widened_to(self, other: Bundle) -> Self:
        if not (
            isinstance(other, BufferList)
            and self.dtype == other.dtype
            and self.capacity == other.capacity
            and (self.limit is None) == (other.limit is None)
        ):
            raise NotCompilable("one list takes the place of another of a different kind")
        changes: dict[str, Any] = {}
        if not identical(self.declared, other.declared):
            # A sum of gradients learns more of its shape. Either list has to be of that shape.
            if not compatible(self.declared, other.declared):
                raise NotCompilable("one list takes the place of another of a different shape")
            if not identical(self.declared, declared := merged(self.declared, other.declared)):
                changes["declared"] = declared
        if not isinstance(self.length, Value) and (
            isinstance(other.length, Value) or not sizes.same(self.length, other.length)
        ):
            changes["length"] = self.count(self.b)
        if self.any_set is None and other.any_set is not None:
            changes["any_set"] = self.b.const(True)
        if other.slots and (slots := self._slots_for(other.slots)) is not self.slots:
            changes["slots"] = slots
        widened = replace(self, **changes) if changes else self
        if widened.slots and not compatible(
            widened.declared, variants.shape_of(widened.slots.like)
        ):
            raise NotCompilable("one list takes the place of another of a different shape")
        return widened

    def _slots_for(self, other: Slots) -> Slots:
        if self.slots:
            return self.slots.widened_to(self.b, other, self.capacity)
        if other.buffers is None and self.limit is not None:
            return other
        return Slots.zeros(self.b, other.like, self.capacity)

    def count(self, b: OpBuilder) -> Value:
        return b.operand(self.length, dtypes.INT32)

    def _known_length(self, b: OpBuilder) -> Size:
        if not isinstance(self.length, Value):
            return self.length
        if (length := b.peek(self.length)) is None:
            raise NotCompilable("the length of its list depends on data")
        known: Size = length.item()
        return known

    def _check_index(self, b: OpBuilder, index: Value) -> None:
        count = self.count(b)
        inside = b.bitcast(index, dtypes.UINT32) < b.bitcast(count, dtypes.UINT32)
        b.check(inside, BAD_INDEX, index, count)

    def _check_indices(self, b: OpBuilder, indices: Value) -> None:
        least, most, count = b.reduce("min", indices), b.reduce("max", indices), self.count(b)
        b.check((least >= 0) & (most < count), BAD_INDEX, b.select(least < 0, least, most), count)

    def _readable(self, b: OpBuilder, shape: Declared) -> Slots:
        """The slots, for a reader that takes the elements to be of `shape`."""
        whole = complete(shape)
        if self.slots is None:
            if whole is None or self.dtype == dtypes.VARIANT:
                raise NotCompilable("it reads a list before a write has shown its shape")
            return Slots.zeros(b, b.zeros(whole, self.dtype), self.capacity)
        if not compatible(shape, variants.shape_of(self.slots.like)):
            raise NotCompilable("it reads a list as if of another shape")
        if whole is None and self.any_set is not None:
            unknown = f"the element shape {describe(shape)} is not fully known"
            b.check(self.any_set, f"no element is set, and {unknown}")
        return self.slots

    def _read(self, b: OpBuilder, index: Value, element_shape: Value | None) -> Any:
        needs_shape = self.slots is None or self.any_set is not None
        shape = self.narrowed(b, element_shape if needs_shape else None)
        return self._readable(b, shape).read(b, index)

    def _buffer(self, b: OpBuilder, slots: Slots) -> Value:
        if self.dtype == dtypes.VARIANT:
            raise NotCompilable("it works on a tensor of variants")
        return slots.stored(b, self.capacity)[0]

    def _rows(self, b: OpBuilder, shape: Declared, count: Size) -> Slots:
        """Like `_readable`, for `count` elements at once."""
        if complete(shape) is None:
            unknown = f"the element shape {describe(shape)} is not fully known"
            b.check(b.const(count, dtypes.INT64) > 0, f"there is no element, and {unknown}")
        return self._readable(b, shape)

    def _written(self, b: OpBuilder, index: Value, item: Any) -> Self:
        if not isinstance(item, Value | Bundle):
            raise NotCompilable("its element lives on the host")
        slots = (self.slots or Slots.zeros(b, item, self.capacity)).write(
            b, index, item, self.capacity
        )
        return replace(self, slots=slots, any_set=None if self.any_set is None else b.const(True))

    def get(self, b: OpBuilder, index: Value, element_shape: Value | None) -> Any:
        self._check_index(b, index)
        return self._read(b, index, element_shape)

    def set(self, b: OpBuilder, index: Value, item: Any) -> Self:
        self._check_index(b, index)
        return self._written(b, index, item)

    def push(self, b: OpBuilder, item: Any) -> Self:
        if self.limit is None:
            raise NotCompilable("it pushes to a list that has no bound")
        if self.limit * sizes.total(x.size for x in carry.parts([item])) > MAX_SPARE_ELEMENTS:
            raise NotCompilable("the bound of its list is too high to allocate")
        count, limit = self.count(b), b.const(self.limit, dtypes.INT32)
        b.check(count < limit, FULL, limit)
        longer = replace(self, length=self.length + 1)
        if self.slots is None and isinstance(item, Value) and item.depth == 0:
            return replace(longer, slots=Slots(item, None))
        return longer._written(b, count, item)

    def pop(self, b: OpBuilder, element_shape: Value) -> tuple[Self, Any]:
        if self.any_set is not None:
            raise NotCompilable("it pops an element that may not be set")
        if not isinstance(self.length, Value) and self.length == 0:
            raise NotCompilable(EMPTY)
        b.check(self.count(b) > 0, EMPTY)
        shorter = replace(self, length=self.length - 1)
        return shorter, self._read(b, shorter.count(b), element_shape)

    def stack(self, b: OpBuilder, shape: Declared, expected: int | None = None) -> Value:
        length = self._known_length(b) if expected is None else expected
        count, length = self.count(b), require_countable(length, "elements")
        b.check(b.equal(count, length), f"the list has {{}} elements, not {expected}", count)
        return b.slice_axis(self._buffer(b, self._rows(b, shape, length)), 0, 0, length)

    def gather(self, b: OpBuilder, indices: Value, shape: Declared) -> Value:
        self._check_indices(b, indices)
        return b.gather(self._buffer(b, self._rows(b, shape, indices.size)), indices)

    def scatter(self, b: OpBuilder, indices: Value, rows: Any) -> Self:
        new = Slots.of(b, rows)
        buffer = self._buffer(b, self._slots_for(new))
        if self.length is self.capacity and counts_up_to(indices, self.capacity):
            buffer = rows
        else:
            self._check_indices(b, indices)
            buffer = b.scatter("set", buffer, rows, indices)
        any_set = self.any_set
        if any_set is not None:
            any_set |= b.const(indices.size, dtypes.INT64) > 0
        return replace(self, slots=new.with_parts([buffer]), any_set=any_set)

    def concat(
        self, b: OpBuilder, shape: Declared, leading: Value | None = None
    ) -> tuple[Value, Value]:
        rest = complete(without_first(shape))
        if rest is not None and self._known_length(b) == 0:
            return b.zeros((0, *rest), self.dtype), b.zeros([0], dtypes.INT64)
        if leading is not None and self.limit is None and leading.size != 0:
            stated = b.sizes(leading)
            like = variants.shape_of(self.slots.like) if self.slots else ()
            if not like or any(size != like[0] for size in stated):
                raise NotCompilable("its list's elements may differ in size")
        rows = self.stack(b, shape)
        without_first(rows.shape[1:])
        count, size, *row = rows.shape
        return b.reshape(rows, [count * size, *row]), b.full([count], size, dtypes.INT64)

    def resized(self, b: OpBuilder, length: Size) -> Self:
        if length != self._known_length(b):
            raise NotCompilable("it resizes a list")
        return self

    def zeros_like(self, b: OpBuilder) -> Self:
        slots = self.slots and Slots.zeros(b, self.slots.like, self.capacity)
        if self.slots and self.dtype == dtypes.VARIANT:
            raise NotCompilable("it takes the zeros of a list of variants")
        return replace(self, limit=None, slots=slots)

    def plus(self, b: OpBuilder, other: Self) -> Self:
        declared = merged(self.declared, other.require_dtype(self.dtype).declared)
        if self.capacity != other.capacity:
            raise NotCompilable("it adds lists of different bounds")
        counts = self.count(b), other.count(b)
        b.check(b.equal(*counts), "cannot add lists of {} and {}", *counts)
        slots = self.slots or other.slots
        if self.slots and other.slots:
            self.slots.widened_to(b, other.slots, self.capacity)
            total = sum_of(b, self._buffer(b, self.slots), self._buffer(b, other.slots))
            slots = Slots.of(b, total)
        any_set = None
        if self.any_set is not None and other.any_set is not None:
            any_set = self.any_set | other.any_set
        return replace(self, declared=declared, limit=None, slots=slots, any_set=any_set)


def _compilable(dtype: DType) -> DType:
    if dtype == dtypes.RESOURCE:
        raise NotCompilable("its list holds resources")
    return dtype
