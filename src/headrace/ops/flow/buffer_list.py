"""A TensorList in a compiled program, where writes are in place."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from headrace import dtypes
from headrace.dtypes import DType
from headrace.errors import InvalidArgumentError
from headrace.ir import sizes
from headrace.ir.core import SIZE_LIMIT, NotCompilable, Value
from headrace.ir.simplify import splat
from headrace.ir.sizes import Shape, Size
from headrace.ops.arrays.checks import require_countable
from headrace.ops.builder import OpBuilder
from headrace.ops.flow import carry, loops, variants
from headrace.ops.flow.buffers import first_rows, row_of, with_room, with_row, with_rows
from headrace.ops.flow.columns import Dense, Partial, Ragged
from headrace.ops.flow.element_shapes import (
    Declared,
    complete,
    describe,
    merged,
    require_complete,
    without_first,
)
from headrace.ops.flow.filling import counts_up_to
from headrace.ops.flow.slots import Slots
from headrace.ops.flow.tensor_list import BAD_INDEX, EMPTY, FULL, TensorList
from headrace.ops.flow.uneven import Selection
from headrace.state.resources import CompositeValue

MAX_SPARE_ELEMENTS = 1 << 24
"""A list that is pushed to gets room for its bound at once, unless that takes more than this."""


@dataclass(frozen=True, eq=False)
class BufferList(TensorList, CompositeValue):
    b: OpBuilder
    origin: str
    length: Size | Value
    slots: Slots | None = None
    """None until a write shows what the elements are like."""
    are_set: Value | None = None
    """A bool for each row, if some may be unset and the slots do not hold their zeros."""
    any_set: Value | None = None
    """Goes with `are_set`, which an even list then never needs."""
    writes: tuple[tuple[Value, Any], ...] | None = None
    """If it is only these few elements, added at these indices to a list of unset ones.

    The gradient of a read is such a list, and adding it must not cost a whole list at each step.
    """

    @staticmethod
    def empty(b: OpBuilder, dtype: DType, declared: Declared, limit: Size | None) -> BufferList:
        return BufferList(_compilable(dtype), declared, limit, b, b.top_node, 0)

    @staticmethod
    def reserved(b: OpBuilder, dtype: DType, declared: Declared, length: Size) -> BufferList:
        return replace(BufferList.empty(b, dtype, declared, None).grown(b, length), writes=())

    @staticmethod
    def of(b: OpBuilder, declared: Declared, column: Dense | Ragged) -> BufferList:
        slots, length = Slots.of(column, b), column.parts()[-1].shape[0]
        made = BufferList.empty(b, slots.like.dtype, declared, None)
        return replace(made, length=length, slots=slots)

    def _with(self, **changes: Any) -> Self:
        return replace(self, writes=None, **changes)

    # Carrying it through loops and branches

    def _fields(self) -> list[Size | Value | None]:
        return [self.length, self.any_set, self.are_set, self.limit, *(self.declared or ())]

    def form(self) -> Hashable:
        kinds = tuple(x if x is None else isinstance(x, Value) for x in self._fields())
        return (
            BufferList,
            self.dtype,
            self.declared is None,
            kinds,
            self.slots and self.slots.form(),
        )

    def parts(self) -> list[Value]:
        present = (x for x in self._fields() if x is not None)
        own = [x if isinstance(x, Value) else carry.as_part(self.b, x) for x in present]
        return own + (self.slots.parts() if self.slots else [])

    def with_parts(self, parts: Sequence[Value]) -> Self:
        rest = iter(parts)
        length, any_set, are_set, limit, *declared = (
            x if x is None else next(rest) if isinstance(x, Value) else carry.size_in(next(rest))
            for x in self._fields()
        )
        return self._with(
            length=length,
            any_set=any_set,
            are_set=are_set,
            limit=limit,
            declared=self.declared and tuple(declared),
            slots=self.slots and self.slots.with_parts(list(rest)),
        )

    def widened_to(self, other: CompositeValue) -> Self:
        if not isinstance(other, BufferList) or self.dtype != other.dtype:
            raise NotCompilable("one list takes the place of another of a different kind")
        b, wider = self.b, self._with(declared=self._declared_with(other.declared))
        if self.limit is None and other.limit is not None:
            wider = wider._with(limit=SIZE_LIMIT - 1)
        if other.are_set is not None:
            wider = wider._with_presence(b)
        if other.slots and self._is_blank:
            slots = other.slots.blank(b, wider._capacity)
            if self.slots:  # its form must not get narrower, or a loop would never settle
                slots = replace(slots.widened_to(b, self.slots, wider._capacity), are_lost=False)
            wider = wider._with(slots=slots)
        elif other.slots and self.slots:
            wider = wider._with(slots=self.slots.widened_to(b, other.slots, wider._capacity))
        if isinstance(self.length, Value) or isinstance(other.length, Value):
            return wider._with(length=self.count(b))
        return wider if sizes.same(self.length, other.length) else wider._with(length=self.count(b))

    def _declared_with(self, other: Declared) -> Declared:
        """A sum of gradients learns more of its shape. Either list has to be of that shape."""
        if other is None:
            return self.declared
        own = (None,) * len(other) if self.declared is None else self.declared
        learned = tuple(n if m is None else None for m, n in zip(own, other))
        fits = len(own) == len(other) and self.b.defines(sizes.computed_in(learned))
        if fits and any(n is not None for n in learned) and self.slots and not self._is_blank:
            fits = self.dtype == dtypes.VARIANT or self._even(self.b, learned) is not None
        if not fits:
            raise NotCompilable("one list takes the place of another of a different shape")
        return tuple(n if m is None else m for m, n in zip(own, learned))

    # Its length and its room

    def count(self, b: OpBuilder) -> Value:
        return b.operand(self.length, dtypes.INT32)

    def size(self, b: OpBuilder) -> Size:
        """The length, as a size."""
        if not isinstance(self.length, Value):
            return self.length
        if (known := b.peek(self.length)) is not None:
            return sizes.maximum(known.item(), 0)
        return b.as_size(self.length)

    @property
    def _is_blank(self) -> bool:
        """Whether its slots plainly hold nothing."""
        length = splat(self.length) if isinstance(self.length, Value) else self.length
        is_unset = self.any_set is not None and splat(self.any_set) is False
        return self.slots is None or is_unset or (length is not None and sizes.same(length, 0))

    def _capacity(self, row: Size) -> Size:
        if self.limit is None or self.are_set is not None or sizes.computed_in((self.limit, row)):
            return self.size(self.b)
        is_modest = self.limit * sizes.maximum(row, 1) <= MAX_SPARE_ELEMENTS
        return self.limit if is_modest else self.size(self.b)

    def _with_presence(self, b: OpBuilder) -> Self:
        if self.are_set is not None:
            return self
        are_set = b.full([self.size(b)], True, dtypes.BOOL)
        return self._with(are_set=are_set, any_set=self.count(b) > 0)

    def grown(self, b: OpBuilder, least: Size) -> Self:
        old, grown, least = self.size(b), self, require_countable(least, "elements")
        added = sizes.maximum(least - old, 0)
        length = least if sizes.same(old, 0) else old + added
        if self.dtype == dtypes.VARIANT:
            raise NotCompilable("it leaves elements of a list of variants unset")
        if sizes.same(added, 0) and self.slots:
            return self
        shape, slots = complete(self.declared), self.slots
        if shape is not None and slots is None:
            slots = Slots.of(Dense(b.zeros((length, *shape), self.dtype)), b)
        elif slots:
            column = slots.stored(b, self._capacity).with_room(b, old + added)
            slots = Slots.of(column.cleared(b, old, added), b)
        if shape is None or (slots and isinstance(slots.columns[0], Ragged)):
            grown = self._with_presence(b)
        if (are_set := grown.are_set) is not None:
            unset = b.zeros([added], dtypes.BOOL)
            if not sizes.same(old, 0):
                unset = with_rows(b, with_room(b, are_set, length), old, unset)
            grown = grown._with(are_set=unset)
        return grown._with(length=length, slots=slots)

    def _cut(self, b: OpBuilder, length: Size | Value) -> Self:
        shorter = self._with(length=length)
        if self.are_set is None:
            return shorter
        return shorter._with(any_set=b.reduce("or", first_rows(b, self.are_set, shorter.size(b))))

    def resized(self, b: OpBuilder, length: Size) -> Self:
        if sizes.same(length, self.size(b)):
            return self
        return self.grown(b, length)._cut(b, length)

    # Reading

    def _check_index(self, b: OpBuilder, index: Value) -> None:
        count = self.count(b)
        inside = b.bitcast(index, dtypes.UINT32) < b.bitcast(count, dtypes.UINT32)
        b.check(inside, BAD_INDEX, index, count)

    def _check_indices(self, b: OpBuilder, indices: Value) -> None:
        least, most, count = b.reduce("min", indices), b.reduce("max", indices), self.count(b)
        b.check((least >= 0) & (most < count), BAD_INDEX, b.select(least < 0, least, most), count)

    def column(self, b: OpBuilder, shape: Declared = None) -> Dense | Ragged:
        """For a reader that takes the elements to be of `shape`."""
        if self.slots is None:
            if self.dtype == dtypes.VARIANT:
                raise NotCompilable("it works on a tensor of variants")
            return Dense(b.zeros((self.size(b), *require_complete(shape)), self.dtype))
        column = self.slots.stored(b, self._capacity)
        if shape is not None and len(shape) != len(column.shape):
            raise NotCompilable("it reads a list as if of another rank")
        return column

    def _even(self, b: OpBuilder, shape: Declared) -> Dense | None:
        """Its column, if each row is an element of `shape`."""
        column = self.column(b, shape)
        if isinstance(column, Dense) and (shape is None or column.has_shape(b, shape)):
            return column
        return None

    def _check_shape_is_known(self, b: OpBuilder, shape: Declared, count: Size = 1) -> None:
        if complete(shape) is None:
            unknown = f"the element shape {describe(shape)} is not fully known"
            b.check(b.const(count, dtypes.INT64) > 0, f"there is no element, and {unknown}")
            if self.any_set is not None:
                b.check(self.any_set, f"no element is set, and {unknown}")

    def _selected(self, b: OpBuilder, indices: Value | None = None) -> Selection:
        column, whole = self.column(b).as_ragged(b), self._with_presence(b)
        assert whole.are_set is not None
        entries, are_set = (
            first_rows(b, x, self.size(b))
            if indices is None
            else b.gather(x, indices, in_range=True)
            for x in (column.table, whole.are_set)
        )
        return Selection(b, column, entries, are_set)

    def _of_rank(self, shape: Declared) -> Partial:
        assert self.slots
        return (None,) * self.slots.like.rank if shape is None else shape

    def common_shape(self, b: OpBuilder, shape: Declared) -> Shape:
        """`shape`, completed by the elements that are set."""
        if (whole := complete(shape)) is not None:
            return whole
        if dense := self._even(b, shape):
            self._check_shape_is_known(b, shape)
            return dense.shape
        return self._selected(b).common_shape(self._of_rank(shape))

    def is_set(self, b: OpBuilder, index: Value) -> Value:
        return b.const(True) if self.are_set is None else row_of(b, self.are_set, index)

    def _read(self, b: OpBuilder, index: Value, shape: Declared) -> Any:
        if self.slots and self.are_set is None:
            return self.slots.read(b, index)
        if dense := self._even(b, shape):
            self._check_shape_is_known(b, shape)
            return dense.read(b, index)

        def zeros() -> list[Value]:
            return [b.zeros(self.common_shape(b, shape), self.dtype)]

        is_set = b.convert(self.is_set(b, index), dtypes.INT32)
        return carry.choose(b, is_set, [zeros, lambda: [self.column(b).read(b, index)]])[0]

    def _shape_if_unset(self, b: OpBuilder, element_shape: Value | None) -> Declared:
        may_be_unset = self.slots is None or self.are_set is not None
        return self.narrowed(b, element_shape if may_be_unset else None)

    def get(self, b: OpBuilder, index: Value, element_shape: Value | None) -> Any:
        shape = self._shape_if_unset(b, element_shape)
        self._check_index(b, index)
        return self._read(b, index, shape)

    def pop(self, b: OpBuilder, element_shape: Value | None) -> tuple[Self, Any]:
        is_empty = self.slots is None and self.are_set is None
        if is_empty or (not isinstance(self.length, Value) and self.length == 0):
            raise InvalidArgumentError(EMPTY)
        shape = self._shape_if_unset(b, element_shape)
        b.check(self.count(b) > 0, EMPTY)
        shorter = self._cut(b, self.length - 1)
        if complete(shape) is None:
            unknown = f"the element is not set, and its shape {describe(shape)} is not fully known"
            b.check(self.is_set(b, shorter.count(b)), unknown)
        return shorter, self._read(b, shorter.count(b), shape)

    def stack(self, b: OpBuilder, shape: Declared, expected: int | None = None) -> Value:
        length = self.size(b) if expected is None else expected
        if expected is not None:
            count, length = self.count(b), require_countable(length, "elements")
            b.check(b.equal(count, length), f"the list has {{}} elements, not {expected}", count)
        if dense := self._even(b, shape):
            self._check_shape_is_known(b, shape, length)
            return first_rows(b, dense.buffer, length)
        return self._with(length=length)._selected(b).stacked(self._of_rank(shape))

    def gather(self, b: OpBuilder, indices: Value, shape: Declared) -> Value:
        self._check_indices(b, indices)
        if not (dense := self._even(b, shape)):
            return self._selected(b, indices).stacked(self._of_rank(shape))
        self._check_shape_is_known(b, shape, indices.size)
        if complete(shape) is None and self.are_set is not None:
            any_set = b.reduce("or", b.gather(self.are_set, indices, in_range=True))
            self._with(any_set=any_set)._check_shape_is_known(b, shape)
        return b.gather(dense.buffer, indices, in_range=True)

    def concat(
        self, b: OpBuilder, shape: Declared, leading: Value | None = None
    ) -> tuple[Value, Value]:
        if leading is not None and sizes.same(leading.size, 0):
            leading = None
        if self.slots is None:
            row = require_complete(without_first(shape))
            blank = Ragged.blank(b, self.dtype, (None, *row), self.size(b))
            return self._with(slots=Slots.of(blank, b)).concat(b, shape, leading)
        column, shape = self.column(b, shape), self._of_rank(shape)
        rest = without_first(shape)
        has_zeros = self.are_set is None and complete(self.declared) is not None
        if leading is not None and has_zeros and not _are_all(b, leading, column.shape[0]):
            raise NotCompilable("its list's unset elements may differ in size")
        dense = self._even(b, shape)
        if not dense or (self.are_set is not None and (leading is not None or shape[0] is None)):
            return self._selected(b).joined(shape, leading)
        count, size, row = self.size(b), dense.shape[0], dense.shape[1:]
        self._check_shape_is_known(b, rest, count)
        rows = b.emit("reshape", [first_rows(b, dense.buffer, count)], shape=(count * size, *row))
        return rows, b.full([count], size, dtypes.INT64)

    # Writing

    def written(self, b: OpBuilder, index: Value, item: Any, *, is_push: bool = False) -> Self:
        """`set`, with an index that has been checked."""
        if not isinstance(item, Value | CompositeValue):
            raise NotCompilable("its element lives on the host")

        def room(buffer: Value) -> Size:
            has_all = self.limit is not None and sizes.same(buffer.shape[0], self.limit)
            return 0 if has_all else self.size(b)

        is_first = self.slots is None and self.are_set is None
        slots = self.slots or (Slots.for_first if is_first else Slots.zeros)(
            b, item, self._capacity
        )
        slots = slots.write(b, index, item, self._capacity, room if is_push else None)
        if (are_set := self.are_set) is None:
            return self._with(slots=slots)
        are_set = with_room(b, are_set, room(are_set)) if is_push else are_set
        are_set = with_row(b, are_set, index, b.const(True))
        return self._with(slots=slots, are_set=are_set, any_set=b.const(True))

    def set(self, b: OpBuilder, index: Value, item: Any) -> Self:
        self._check_index(b, index)
        writes = ((index, item),) if self.writes == () else None
        return replace(self.written(b, index, item), writes=writes)

    def push(self, b: OpBuilder, item: Any) -> Self:
        count, limit = self.count(b), SIZE_LIMIT - 1 if self.limit is None else self.limit
        b.check(count < limit, FULL, b.const(limit, dtypes.INT32))
        longer = self._with(length=self.length + 1)
        return longer.written(b, count, item, is_push=True)

    def scatter(self, b: OpBuilder, indices: Value, rows: Any) -> Self:
        if not isinstance(self.length, Value) and counts_up_to(indices, self.length):
            return self._with(slots=Slots.of(Dense(rows), b), are_set=None, any_set=None)
        self._check_indices(b, indices)
        slots = Slots.of(Dense(rows), b).blank(b, self._capacity) if self._is_blank else self.slots
        assert slots
        column = self._with(slots=slots).column(b, rows.shape[1:])
        written = self._with(slots=Slots.of(column.scatter(b, indices, rows), b))
        if self.are_set is None or self.any_set is None:
            return written
        return written._with(
            are_set=b.scatter("set", self.are_set, b.const(True), indices, in_range=True),
            any_set=self.any_set | (b.const(indices.size, dtypes.INT64) > 0),
        )

    # Gradients

    def zeros_like(self, b: OpBuilder) -> Self:
        if self.slots is None:
            return self._with(limit=None)
        return self._with(limit=None, slots=Slots.of(self.column(b).zeros_like(b), b))

    def added_to(self, b: OpBuilder, index: Value, item: Any) -> Self:
        """With `item` added to an element, whose index has been checked."""
        held = self._read(b, index, variants.shape_of(item))
        return self.written(b, index, variants.add(b, held, item))

    def plus(self, b: OpBuilder, other: Self) -> Self:
        declared = merged(self.declared, other.require_dtype(self.dtype).declared)
        counts = self.count(b), other.count(b)
        b.check(b.equal(*counts), "cannot add lists of {} and {}", *counts)
        whole, few = (other, self) if other.writes is None else (self, other)
        total = whole._with(declared=declared, limit=None)
        if few.writes is not None:
            for index, item in few.writes:
                total = total.added_to(b, index, item)
            both = None if whole.writes is None else whole.writes + few.writes
            return replace(total, writes=both)
        if few.slots is None or whole.slots is None:
            return total if few.slots is None else few._with(declared=declared, limit=None)
        return total._plus_even(b, few) or total._plus_each(b, few)

    def _plus_even(self, b: OpBuilder, other: Self) -> Self | None:
        x = None if self.dtype == dtypes.VARIANT else self._even(b, None)
        if not (x and (y := other._even(b, x.shape))):
            return None
        is_alike = self.are_set is None and sizes.same(x.buffer.shape[0], y.buffer.shape[0])
        count = x.buffer.shape[0] if is_alike else self.size(b)
        ours, theirs = (first_rows(b, each.buffer, count) for each in (x, y))
        theirs = b.emit("reshape", [theirs], shape=ours.shape)
        total = ours if splat(theirs) == 0 else theirs if splat(ours) == 0 else ours + theirs
        summed = self._with(slots=Slots.of(Dense(total), b))
        if self.are_set is None or other.are_set is None:
            return summed._with(are_set=None, any_set=None)
        assert self.any_set is not None
        assert other.any_set is not None
        are_set = first_rows(b, self.are_set, count) | first_rows(b, other.are_set, count)
        return summed._with(are_set=are_set, any_set=self.any_set | other.any_set)

    def _plus_each(self, b: OpBuilder, other: Self) -> Self:
        def step(index: Value, total: Self) -> Any:
            def added() -> list[Any]:
                assert other.slots
                return [total.added_to(b, index, other.slots.read(b, index))]

            is_set = b.convert(other.is_set(b, index), dtypes.INT32)
            return carry.choose(b, is_set, [lambda: [total], added])[0]

        return loops.for_each(b, self.count(b), self, step)


def _are_all(b: OpBuilder, x: Value, size: Size | None) -> bool:
    if size is None or (known := b.peek(x)) is None:
        return False
    return all(carry.are_alike(b, n, size) for n in known.ravel().tolist())


def _compilable(dtype: DType) -> DType:
    if dtype == dtypes.RESOURCE:
        raise NotCompilable("its list holds resources")
    return dtype
