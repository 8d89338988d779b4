"""A TF1 TensorArray in a compiled program: lists in cells, which its ops change in their order."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from headrace import dtypes
from headrace.dtypes import DType
from headrace.errors import UnimplementedError
from headrace.ir.core import NotCompilable, Value
from headrace.ir.sizes import Shape, Size
from headrace.ops.builder import OpBuilder
from headrace.ops.flow import loops
from headrace.ops.flow.buffer_list import BufferList
from headrace.ops.flow.buffers import row_of
from headrace.ops.flow.cells import Cell, Handle
from headrace.ops.flow.columns import Dense, Ragged
from headrace.ops.flow.element_shapes import Declared, complete, describe, merged
from headrace.ops.flow.filling import column_of_pieces, counts_up_to, reach
from headrace.ops.flow.tensor_array import NOT_WRITTEN, WRITTEN_TWICE, TensorArray
from headrace.ops.flow.variants import shape_of

_WRITTEN, _READ = 1, 2
_READ_TWICE = "index {} cannot be read twice, unless clear_after_read is false"
_ALREADY_READ = "index {} has already been read"


@dataclass(eq=False)
class BufferArray(Handle, TensorArray):
    origin: str
    dtype: DType
    can_grow: bool
    clears: bool
    is_uniform: bool
    """The first write settles the shape of all elements."""
    items: Cell
    states: Cell
    """A list that says of each element whether it was written, and whether it was read."""
    latest: Cell
    """The index of an element that was written, or else -1."""
    is_gradient: bool = False
    """Writes to one index add up."""
    _gradients: dict[str, BufferArray] = field(default_factory=dict)
    _was_split: bool = False

    @staticmethod
    def of(b: OpBuilder, items: BufferList, *rules: bool) -> BufferArray:
        states, none = _untouched(b, items), b.const(-1, dtypes.INT32)
        cells = (Cell.holding(b, x) for x in (items, states, none))
        return BufferArray(b.top_node, items.dtype, *rules, *cells)  # type: ignore[arg-type]

    def _lists(self, b: OpBuilder, reached: Value | None = None) -> tuple[BufferList, BufferList]:
        """The items and their states, grown to have these indices."""
        self.require_open()
        items, states = self.items.get(b), self.states.get(b)
        if reached is None:
            return items, states
        length = reach(b, reached)
        return items.grown(b, length), states.grown(b, length)

    def count(self, b: OpBuilder, flow: Any) -> Value:
        return self._lists(b)[0].count(b)

    def _needs_a_write(self, shape: Declared) -> bool:
        """Whether an element has to be written for its shape to be known."""
        return complete(shape) is None and not self.is_uniform

    def read(self, b: OpBuilder, flow: Any, index: Value) -> Any:
        items, states = self._lists(b, index if self.is_gradient else None)
        state = states.get(b, index, None)
        if self._needs_a_write(items.declared):
            b.check(items.is_set(b, index), NOT_WRITTEN, index)
        if self.clears:
            b.check(state < _READ, _READ_TWICE, index)
        item = items.get(b, index, None)
        self.items.set(b, items)
        self.states.set(b, states.set(b, index, state | _READ))
        return item

    def gather(self, b: OpBuilder, flow: Any, indices: Value, shape: Declared) -> Value:
        shape = merged(self._lists(b)[0].declared, shape)
        items, states = self._take(b, indices, shape)
        if complete(shape) is None:
            if items.slots is None:
                raise NotCompilable("it reads an array before a write has shown its shape")
            count, has_shape = b.const(indices.size, dtypes.INT64), b.const(False)
            if self.is_uniform:
                has_shape = b.const(True) if items.any_set is None else items.any_set
            b.check((count > 0) | has_shape, _no_element(shape), error=UnimplementedError)
            if self.is_uniform:
                shape = items.common_shape(b, shape)
        if counts_up_to(indices, items.size(b)):
            rows = items.stack(b, shape)
        else:
            rows = items.gather(b, indices, shape)
        self.states.set(b, states)
        return rows

    def _take(self, b: OpBuilder, indices: Value, shape: Declared) -> tuple[BufferList, BufferList]:
        """Checks that these elements can be read, and marks them."""
        items, states = self._lists(b, indices if self.is_gradient else None)
        found = states.gather(b, indices, ())
        if self._needs_a_write(shape) and items.are_set is not None:
            _check_each(b, b.gather(items.are_set, indices, in_range=True), NOT_WRITTEN, indices)
        if self.clears:
            is_first = (found < _READ) & _occurs_once(b, indices, states.size(b))
            _check_each(b, is_first, _READ_TWICE, indices)
        return items, states.scatter(b, indices, found | _READ)

    def concat(self, b: OpBuilder, flow: Any, row: Declared) -> tuple[Value, Value]:
        if self.is_gradient and self._was_split and self.can_grow:
            raise NotCompilable("its array may have grown since it was split")
        whole = self._lists(b)[0]
        count = whole.size(b)
        items, states = self._take(b, b.iota(count), whole.declared)
        if complete(row) is None:
            if items.slots is None:
                raise NotCompilable("it reads an array before a write has shown its shape")
            b.check(whole.count(b) > 0, _no_element(row), error=UnimplementedError)
        joined = items.concat(b, merged(items.declared, None if row is None else (None, *row)))
        self.states.set(b, states)
        return joined

    def _to_write(
        self, b: OpBuilder, indices: Value, shape: Shape
    ) -> tuple[BufferList, BufferList]:
        if self._gradients:
            raise NotCompilable("it writes to an array that has a gradient")
        merged(self._lists(b)[0].declared, shape)
        return self._lists(b, indices if self.can_grow and not self.is_gradient else None)

    def write(self, b: OpBuilder, flow: Any, index: Value, item: Any) -> Any:
        items, states = self._to_write(b, index, shape_of(item))
        state = states.get(b, index, None)
        b.check(state < _READ, _ALREADY_READ, index)
        if self.is_gradient:
            items = items.added_to(b, index, item)
        else:
            b.check(b.equal(state, 0), WRITTEN_TWICE, index)
            items = items.set(b, index, item)
        self._wrote(b, items, states.set(b, index, b.const(_WRITTEN, state.dtype)), index)
        return flow

    def scatter(self, b: OpBuilder, flow: Any, indices: Value, rows: Any) -> Any:
        items, states = self._to_write(b, indices, rows.shape[1:])

        def add(position: Value, total: BufferList) -> BufferList:
            return total.added_to(b, row_of(b, indices, position), row_of(b, rows, position))

        states = self._marked(b, states, indices)
        if self.is_gradient:
            items = loops.for_each(b, b.const(indices.size, dtypes.INT32), items, add)
        else:
            items = items.scatter(b, indices, rows)
        self._wrote(b, items, states, b.maximum(b.reduce("max", indices), -1))
        return flow

    def split(self, b: OpBuilder, flow: Any, tensor: Value, lengths: Value) -> Any:
        column = column_of_pieces(b, tensor, lengths)
        indices = b.iota(lengths.size)
        declared = merged(self._lists(b)[0].declared, (None, *tensor.shape[1:]))
        is_even = isinstance(column, Dense)
        items, states = self._to_write(b, indices, column.shape)  # type: ignore[arg-type]
        if self.is_uniform and not is_even:
            b.check(b.all(b.equal(lengths, b.reduce("max", lengths))), "the pieces differ in size")
        if declared and declared[0] is not None:
            b.check(b.all(b.equal(lengths, declared[0])), "the pieces are not of the declared size")
        counts = items.count(b), b.const(indices.size, dtypes.INT32)
        b.check(b.equal(*counts), "the array has {} elements, not {}", *counts)
        states, pieces = self._marked(b, states, indices), BufferList.of(b, items.declared, column)
        self._was_split |= not self.is_gradient
        self._wrote(b, items.plus(b, pieces) if self.is_gradient else pieces, states, counts[1] - 1)
        return flow

    def _marked(self, b: OpBuilder, states: BufferList, indices: Value) -> BufferList:
        """Checks that these elements can be written, and marks them."""
        found = states.gather(b, indices, ())
        _check_each(b, found < _READ, _ALREADY_READ, indices)
        if not self.is_gradient:
            is_first = b.equal(found, 0) & _occurs_once(b, indices, states.size(b))
            _check_each(b, is_first, WRITTEN_TWICE, indices)
        return states.scatter(b, indices, b.full(indices.shape, _WRITTEN, found.dtype))

    def _wrote(self, b: OpBuilder, items: BufferList, states: BufferList, index: Value) -> None:
        """`index` is one of those just written, or -1."""
        earlier = self.latest.get(b)
        if self.is_uniform and items.slots and isinstance(column := items.column(b), Ragged):
            x, y = (row_of(b, column.table, i)[2:] for i in (earlier, index))
            agree = (b.minimum(earlier, index) < 0) | b.all(b.equal(x, y))
            b.check(agree, "the shapes of elements {} and {} do not match", earlier, index)
        self.items.set(b, items)
        self.states.set(b, states)
        self.latest.set(b, b.maximum(earlier, index))

    def gradient(self, b: OpBuilder, source: str, prefix: Shape) -> BufferArray:
        self.require_open()
        if prefix or self.is_gradient:
            raise NotCompilable("it takes the gradient of a gradient, or a batch of gradients")
        if source not in self._gradients:
            # It may be asked for in a loop, but it belongs to the block of this array.
            depth = self.items.depth
            self._gradients[source] = replace(
                self,
                clears=True,
                is_gradient=True,
                items=Cell(depth, lambda: self.items.get(b).zeros_like(b)),
                states=Cell(depth, lambda: _untouched(b, self.items.get(b))),
                latest=Cell(depth, lambda: self.latest.get(b)),
                _gradients={},
            )
        return self._gradients[source]


def _untouched(b: OpBuilder, items: BufferList) -> BufferList:
    return BufferList.reserved(b, dtypes.INT8, (), items.size(b))


def _no_element(shape: Declared) -> str:
    return f"there is no element, and the element shape {describe(shape)} is not fully known"


def _occurs_once(b: OpBuilder, indices: Value, length: Size) -> Value:
    if indices.op == "iota":
        return b.const(True)
    none, one = b.zeros([length], dtypes.INT32), b.const(1, dtypes.INT32)
    uses = b.scatter("add", none, one, indices, in_range=True)
    return b.gather(uses, indices, in_range=True) <= 1


def _check_each(b: OpBuilder, holds: Value, message: str, indices: Value) -> None:
    at_fault = b.reduce("max", b.select(holds, -1, indices))
    b.check(at_fault < 0, message, at_fault)
