"""A TF1 TensorArray in a compiled program: the flow carries the contents.

That equals a mutable array only while each op's flow has passed through every write before it.
The handle keeps a record of the ops lowered so far, and refuses any other use.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from headrace import dtypes
from headrace.dtypes import DType
from headrace.ir import sizes
from headrace.ir.core import NotCompilable, Value
from headrace.ops.builder import OpBuilder
from headrace.ops.context import Context
from headrace.ops.flow.buffer_list import BufferList
from headrace.ops.flow.element_shapes import Declared, compatible, complete, merged
from headrace.ops.flow.pieces import counts_up_to, equal_pieces
from headrace.ops.flow.slots import row_of, with_row
from headrace.ops.flow.tensor_array import NOT_WRITTEN, WRITTEN_TWICE, TensorArray
from headrace.ops.flow.variants import shape_of
from headrace.ops.flow.windows import never_repeats
from headrace.ops.resources import Bundle

_READ_TWICE = "an index cannot be read twice, unless clear_after_read is false"


@dataclass(frozen=True, eq=False)
class Flow(Bundle):
    origin: str
    array: BufferArray
    items: BufferList
    written: Value
    """A bool for each index. A write also sets those that were read before it."""
    writers: frozenset[Context]
    """The nodes whose writes it includes."""
    depth: int
    """Of the block in which it was last written or carried."""

    def parts(self) -> list[Value]:
        return [self.written, *self.items.parts()]

    def with_parts(self, parts: Sequence[Value]) -> Self:
        items = self.items.with_parts(parts[1:])
        return replace(self, written=parts[0], items=items, depth=parts[0].depth)

    def widened_to(self, other: Bundle) -> Self:
        if not isinstance(other, Flow) or other.array is not self.array:
            raise NotCompilable("one array takes the place of another")
        items = self.items.widened_to(other.items)
        if items is self.items and other.writers <= self.writers:
            return self
        return replace(self, items=items, writers=self.writers | other.writers)


class _Read(NamedTuple):
    indices: Value
    flow: Flow
    depth: int


@dataclass(eq=False)
class BufferArray(TensorArray, Bundle):
    origin: str
    dtype: DType
    clears: bool
    is_uniform: bool
    depth: int
    """Of the block that made it."""
    _writers: set[Context] = field(default_factory=set)
    _readers: dict[Context, Value | None] = field(default_factory=dict)
    """The indices that each has read, or None if it did so in a loop or a branch."""
    _unmarked: dict[Context, _Read] = field(default_factory=dict)
    """The reads that no flow records yet. An index that was read can no longer be written."""
    _is_closed: bool = False

    def parts(self) -> list[Value]:
        return []

    def with_parts(self, parts: Sequence[Value]) -> Self:
        # Calls that share their lowering would share this record of what was done to the array.
        raise NotCompilable("it passes the handle of an array out of a function")

    def widened_to(self, other: Bundle) -> Self:
        if other is not self:
            raise NotCompilable("one array takes the place of another")
        return self

    def first_flow(self, b: OpBuilder, items: BufferList) -> Flow:
        written = b.zeros([items.capacity], dtypes.BOOL)
        return Flow(self.origin, self, items, written, frozenset(), b.depth)

    def _current(self, b: OpBuilder, flow: Any) -> Flow:
        if not isinstance(flow, Flow) or flow.array is not self or self._is_closed:
            raise NotCompilable("its flow is not that of an open array")
        if not self._writers <= flow.writers | {b.context}:
            raise NotCompilable("its flow passes by a write to the array")
        return flow

    def _to_write(self, b: OpBuilder, flow: Any, shape: sizes.Shape) -> Flow:
        current = self._current(b, flow)
        if any(depth > current.depth for depth in b.loop_depths):
            raise NotCompilable("its loop does not carry the flow that it writes to")
        merged(current.items.declared, shape)
        self._writers.add(b.context)
        written, writers = self._with_reads(b, current), current.writers | {b.context}
        return replace(current, written=written, writers=writers, depth=b.depth)

    def _with_reads(self, b: OpBuilder, flow: Flow) -> Value:
        written = flow.written
        for reader, read in list(self._unmarked.items()):
            if read.flow.written is flow.written and read.depth == flow.depth == b.depth:
                del self._unmarked[reader]
            elif read.depth != self.depth:
                raise NotCompilable("it may write to an element that was read in another block")
            if read.indices.rank:
                written = written | (_uses(b, read.indices, written.shape[0]) > 0)
            else:
                written = with_row(b, written, read.indices, b.const(True))
        return written

    def _to_read(self, b: OpBuilder, flow: Any, indices: Value) -> Flow:
        """A read gives no flow, so only the handle can tell what earlier reads have cleared."""
        if self.clears:
            loops = [depth for depth in b.loop_depths if depth > self.depth]
            is_single = len(loops) == 1 and not indices.rank
            may_repeat = bool(loops) and not (is_single and never_repeats(b, indices, loops[0]))
            for earlier in (at for reader, at in self._readers.items() if reader is not b.context):
                if earlier is None or (earlier.rank and indices.rank):
                    may_repeat = True
                else:
                    b.check(b.all(b.not_equal(indices, earlier)), _READ_TWICE)
            if may_repeat:
                raise NotCompilable("it may read an element that an earlier read has cleared")
            self._readers[b.context] = indices if b.depth == self.depth else None
        current = self._current(b, flow)
        if not self._needs_a_write(current.items.declared):
            self._unmarked[b.context] = _Read(indices, current, b.depth)
        return current

    def _needs_a_write(self, shape: Declared) -> bool:
        """Whether an element has to be written for its shape to be known."""
        return complete(shape) is None and not self.is_uniform

    def count(self, b: OpBuilder, flow: Any) -> Value:
        return self._current(b, flow).items.count(b)

    def read(self, b: OpBuilder, flow: Any, index: Value) -> Any:
        current = self._to_read(b, flow, index)
        item = current.items.get(b, index, None)
        if self._needs_a_write(current.items.declared):
            b.check(row_of(b, current.written, index), NOT_WRITTEN, index)
        return item

    def write(self, b: OpBuilder, flow: Any, index: Value, item: Any) -> Flow:
        current = self._to_write(b, flow, shape_of(item))
        items = current.items.set(b, index, item)
        b.check(~row_of(b, current.written, index), WRITTEN_TWICE, index)
        written = with_row(b, current.written, index, b.const(True))
        return replace(current, items=items, written=written)

    def gather(self, b: OpBuilder, flow: Any, indices: Value, shape: Declared) -> Value:
        current = self._to_read(b, flow, indices)
        shape, length = merged(current.items.declared, shape), current.items.capacity
        if complete(shape) is None and indices.size == 0:
            raise NotCompilable("it gathers nothing, of a shape that is not fully known")
        if counts_up_to(indices, length):
            rows = current.items.stack(b, shape)
        else:
            rows = current.items.gather(b, indices, shape)
            if self.clears:
                b.check(b.all(_uses(b, indices, length) <= 1), _READ_TWICE)
        if self._needs_a_write(shape):
            _check_each(b, b.gather(current.written, indices), NOT_WRITTEN, indices)
        return rows

    def scatter(self, b: OpBuilder, flow: Any, indices: Value, rows: Any) -> Flow:
        current = self._to_write(b, flow, rows.shape[1:])
        items, length = current.items.scatter(b, indices, rows), current.items.capacity
        uses = _uses(b, indices, length) + b.convert(current.written, dtypes.INT32)
        _check_each(b, uses <= 1, WRITTEN_TWICE, b.iota(length))
        return replace(current, items=items, written=uses > 0)

    def concat(self, b: OpBuilder, flow: Any, row: Declared) -> tuple[Value, Value]:
        items = self._current(b, flow).items
        if items.capacity == 0:
            raise NotCompilable("its array is empty")
        rows = self.gather(b, flow, b.iota(items.capacity), None)
        if rows.rank < 2 or not compatible(row, rows.shape[2:]):
            raise NotCompilable("its array's elements are not of the stated shape")
        return BufferList.of(b, None, rows).concat(b, None)

    def split(self, b: OpBuilder, flow: Any, tensor: Value, lengths: Value) -> Flow:
        rows = equal_pieces(b, tensor, lengths)
        if rows.shape[0] != self._current(b, flow).items.capacity:
            raise NotCompilable("its pieces do not fill the array")
        return self.scatter(b, flow, b.iota(rows.shape[0]), rows)

    def close(self, b: OpBuilder) -> None:
        if b.depth:
            raise NotCompilable("it closes an array in a loop or a branch")
        self._is_closed = True


def _uses(b: OpBuilder, indices: Value, length: sizes.Size) -> Value:
    """How often each index occurs."""
    if counts_up_to(indices, length):
        return b.full([length], 1, dtypes.INT32)
    return b.scatter("add", b.zeros([length], dtypes.INT32), b.const(1, dtypes.INT32), indices)


def _check_each(b: OpBuilder, holds: Value, message: str, indices: Value) -> None:
    at_fault = b.reduce("max", b.select(holds, -1, indices))
    b.check(at_fault < 0, message, at_fault)
