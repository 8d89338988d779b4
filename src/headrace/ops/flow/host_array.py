"""A TF1 TensorArray on the host. It is mutable, and its flow only orders the ops."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from headrace import dtypes
from headrace.dtypes import DType
from headrace.errors import InvalidArgumentError, UnimplementedError
from headrace.ir.core import Value
from headrace.ir.sizes import Shape
from headrace.ops.builder import OpBuilder
from headrace.ops.flow import variants
from headrace.ops.flow.element_shapes import Declared, complete, describe, merged
from headrace.ops.flow.filling import pieces
from headrace.ops.flow.host_list import HostList
from headrace.ops.flow.tensor_array import NOT_WRITTEN, WRITTEN_TWICE, TensorArray
from headrace.ops.flow.tensor_list import BAD_INDEX


@dataclass(slots=True)
class _Entry:
    shape: Shape
    item: Any = None
    """None for zeros."""
    was_read: bool = False


@dataclass(eq=False)
class HostArray(TensorArray):
    dtype: DType
    declared: Declared
    length: int
    can_grow: bool
    clears: bool
    is_uniform: bool
    """The first write settles the shape of all elements."""
    is_gradient: bool = False
    """Writes to one index add up."""
    filled: int | None = None
    """How many elements a split or an unpack wrote. Its gradient joins as many."""
    _entries: dict[int, _Entry] = field(default_factory=dict)
    _gradients: dict[str, HostArray] = field(default_factory=dict)
    _has_sums: bool = False
    _is_closed: bool = False

    def _require_open(self) -> None:
        if self._is_closed:
            raise InvalidArgumentError("the array has been closed")

    def _require_index(self, index: int, may_grow: bool) -> None:
        self._require_open()
        if index < 0 or (index >= self.length and not may_grow):
            raise InvalidArgumentError(BAD_INDEX.format(index, self.length))

    def _take(self, b: OpBuilder, index: int) -> Any:
        self._require_index(index, self.is_gradient)
        if (entry := self._entries.get(index)) is None:
            if (shape := complete(self.declared)) is None:
                raise InvalidArgumentError(NOT_WRITTEN.format(index))
            entry = self._entries[index] = _Entry(shape)
            self.length = max(self.length, index + 1)
        if entry.was_read and self.clears:
            raise InvalidArgumentError(
                f"index {index} cannot be read twice, unless clear_after_read is false"
            )
        item, entry.was_read = entry.item, True
        if self.clears:
            entry.item = None
        return b.unwrap(variants.zeros(b, entry.shape, self.dtype)) if item is None else item

    def _put(self, b: OpBuilder, index: int, item: Any) -> None:
        self._require_index(index, self.can_grow)
        shape = variants.shape_of(item)
        known = merged(self.declared, shape)
        if (entry := self._entries.get(index)) is not None:
            if entry.was_read:
                raise InvalidArgumentError(f"index {index} has already been read")
            if not self.is_gradient:
                raise InvalidArgumentError(WRITTEN_TWICE.format(index))
            merged(entry.shape, shape)
            if entry.item is not None:
                item = b.unwrap(variants.add(b, b.wrap(entry.item), b.wrap(item)))
                self._has_sums = True
        self._entries[index] = _Entry(shape, item)
        self.length = max(self.length, index + 1)
        if self.is_uniform:
            self.declared = known

    def count(self, b: OpBuilder, flow: Any) -> Value:
        self._require_open()
        return b.const(self.length, dtypes.INT32)

    def count_to_join(self) -> int:
        self._require_open()
        return self.filled if self.is_gradient and self.filled is not None else self.length

    def read(self, b: OpBuilder, flow: Any, index: Value) -> Any:
        return b.wrap(self._take(b, b.integer(index)))

    def write(self, b: OpBuilder, flow: Any, index: Value, item: Any) -> Any:
        self._put(b, b.integer(index), b.unwrap(item))
        return flow

    def gather(self, b: OpBuilder, flow: Any, indices: Value, shape: Declared) -> Any:
        self.declared = merged(self.declared, shape)
        rows = [self._take(b, index) for index in b.integers(indices)]
        if not rows:
            _require_shape_of_nothing(self.declared)
        return HostList.of(self.dtype, None, rows).stack(b, self.declared)

    def scatter(self, b: OpBuilder, flow: Any, indices: Value, rows: Any) -> Any:
        self._require_open()
        for index, row in zip(b.integers(indices), variants.rows_of(b.unwrap(rows))):
            self._put(b, index, row)
        return flow

    def concat(self, b: OpBuilder, flow: Any, row: Declared) -> tuple[Value, Value]:
        items = [self._take(b, index) for index in range(self.count_to_join())]
        if not items:
            _require_shape_of_nothing(row)
        shape = None if row is None else (None, *row)
        return HostList.of(self.dtype, None, items).concat(b, shape)

    def split(self, b: OpBuilder, flow: Any, tensor: Value, lengths: Value) -> Any:
        items = pieces(b, tensor, lengths)
        self.fill(len(items))
        for index, item in enumerate(items):
            self._put(b, index, item)
        return flow

    def fill(self, count: int) -> None:
        """Get ready for a write of all `count` elements."""
        self._require_open()
        if count < self.length or (count > self.length and not self.can_grow):
            raise InvalidArgumentError(f"the array has {self.length} elements, not {count}")
        if not self.is_gradient:
            self.filled = count

    def close(self, b: OpBuilder) -> None:
        self._entries, self._is_closed = {}, True

    def gradient(self, b: OpBuilder, source: str, prefix: Shape) -> HostArray:
        self._require_open()
        self.can_grow = False
        if self._has_sums:
            raise InvalidArgumentError("an array whose writes have added up has no gradient")
        if source not in self._gradients:
            self._gradients[source] = replace(
                self,
                declared=None if self.declared is None else (*prefix, *self.declared),
                clears=True,
                is_gradient=True,
                _entries={i: _Entry((*prefix, *x.shape)) for i, x in self._entries.items()},
                _gradients={},
            )
        return self._gradients[source]


def _require_shape_of_nothing(shape: Declared) -> None:
    if complete(shape) is None:  # the class is TensorFlow's
        raise UnimplementedError(
            f"there is no element, and the element shape {describe(shape)} is not fully known"
        )
