"""A TensorList on the host, of any length and with elements of any shapes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from headrace import dtypes
from headrace.dtypes import DType
from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value
from headrace.ir.sizes import Size
from headrace.ops.builder import OpBuilder
from headrace.ops.flow import variants
from headrace.ops.flow.element_shapes import (
    Declared,
    complete,
    merged,
    require_complete,
    without_first,
)
from headrace.ops.flow.sparse_vector import SparseVector
from headrace.ops.flow.tensor_list import BAD_INDEX, EMPTY, FULL, TensorList


@dataclass(frozen=True, eq=False)
class HostList(TensorList):
    length: int
    items: SparseVector = SparseVector()  # noqa: RUF009 (it is immutable)

    @staticmethod
    def of(dtype: DType, declared: Declared, items: Sequence[Any]) -> HostList:
        return HostList(dtype, declared, None, len(items), SparseVector.of(enumerate(items)))

    def _in_range(self, index: int) -> int:
        if not 0 <= index < self.length:
            raise InvalidArgumentError(BAD_INDEX.format(index, self.length))
        return index

    def _all(self) -> list[Any]:
        items = [None] * self.length
        for index, item in self.items.entries():
            items[index] = item
        return items

    def with_item(self, index: int, item: Any) -> Self:
        """It grows to have the index."""
        length, items = max(self.length, index + 1), self.items.put(index, item)
        return type(self)(self.dtype, self.declared, self.limit, length, items)

    def without_last(self) -> Self:
        last = self.length - 1
        return type(self)(self.dtype, self.declared, self.limit, last, self.items.put(last, None))

    def count(self, b: OpBuilder) -> Value:
        return b.const(self.length, dtypes.INT32)

    def get(self, b: OpBuilder, index: Value, element_shape: Value | None) -> Any:
        item = self.items.get(self._in_range(b.integer(index)))
        if item is not None:
            return _lent(b, item)
        shape = self.narrowed(b, element_shape)
        if complete(shape) is None:
            shape = _common_shape(shape, self._all())
        return variants.zeros(b, require_complete(shape), self.dtype)

    def set(self, b: OpBuilder, index: Value, item: Any) -> Self:
        return self.with_item(self._in_range(b.integer(index)), b.unwrap(item))

    def push(self, b: OpBuilder, item: Any) -> Self:
        if self.limit is not None and self.length >= self.limit:
            raise InvalidArgumentError(FULL.format(self.limit))
        return self.with_item(self.length, b.unwrap(item))

    def pop(self, b: OpBuilder, element_shape: Value | None) -> tuple[Self, Any]:
        if not self.length:
            raise InvalidArgumentError(EMPTY)
        rest = self.without_last()
        if (item := self.items.get(rest.length)) is not None:
            return rest, _lent(b, item)
        shape = require_complete(self.narrowed(b, element_shape))
        return rest, variants.zeros(b, shape, self.dtype)

    def stack(self, b: OpBuilder, shape: Declared, expected: int | None = None) -> Any:
        if expected not in (None, self.length):
            raise InvalidArgumentError(f"the list has {self.length} elements, not {expected}")
        return self._stacked(b, self._all(), shape)

    def gather(self, b: OpBuilder, indices: Value, shape: Declared) -> Any:
        rows = [self.items.get(self._in_range(i)) for i in b.integers(indices)]
        return self._stacked(b, rows, shape)

    def _stacked(self, b: OpBuilder, rows: list[Any], shape: Declared) -> Any:
        whole = require_complete(_common_shape(shape, rows))
        return b.wrap(variants.stacked(rows, whole, self.dtype))

    def scatter(self, b: OpBuilder, indices: Value, rows: Any) -> Self:
        at = map(self._in_range, b.integers(indices))
        new = SparseVector.of(zip(at, variants.rows_of(b.unwrap(rows))))
        return replace(self, items=self.items.merge(new, lambda _, row: row))

    def concat(
        self, b: OpBuilder, shape: Declared, leading: Value | None = None
    ) -> tuple[Value, Value]:
        items, rest = self._all(), without_first(shape)
        present = [item for item in items if item is not None]
        for item in present:
            merged(shape, item.shape)
            rest = merged(rest, without_first(item.shape))
        row = tuple(map(int, require_complete(rest)))
        usual = {len(item) for item in present} if not shape or shape[0] is None else {shape[0]}
        stated = [] if leading is None else b.integers(leading)
        for index in (i for i, item in enumerate(items) if item is None):
            if index >= len(stated) and len(usual) != 1:
                raise InvalidArgumentError(f"element {index} is not set, and its size is unknown")
            size = stated[index] if index < len(stated) else int(next(iter(usual)))
            items[index] = dtypes.zeros((size, *row), self.dtype)
        joined = np.concatenate(items) if items else dtypes.zeros((0, *row), self.dtype)
        return b.constant(joined), b.const([len(item) for item in items], dtypes.INT64)

    def grown(self, b: OpBuilder, least: Size) -> Self:
        return replace(self, length=max(self.length, int(least)))

    def resized(self, b: OpBuilder, length: Size) -> Self:
        items = self.items
        if length == self.length - 1:  # at each step of the gradient of a list that grew
            items = items.put(int(length), None)
        elif length < self.length:
            items = SparseVector.of(entry for entry in items.entries() if entry[0] < length)
        return replace(self, length=int(length), items=items)

    def joined(self, other: Self) -> Self:
        items = self._all() + other._all()
        return replace(self, length=len(items), items=SparseVector.of(enumerate(items)))

    def zeros_like(self, b: OpBuilder) -> Self:
        zeros = ((i, b.unwrap(variants.zeros_like(b, b.wrap(x)))) for i, x in self.items.entries())
        return replace(self, limit=None, items=SparseVector.of(zeros))

    def plus(self, b: OpBuilder, other: Self) -> Self:
        declared = merged(self.declared, other.require_dtype(self.dtype).declared)
        if self.length != other.length:
            raise InvalidArgumentError(f"cannot add lists of {self.length} and {other.length}")
        items = self.items.merge(
            other.items, lambda x, y: b.unwrap(variants.add(b, b.wrap(x), b.wrap(y)))
        )
        return replace(self, declared=declared, limit=None, items=items)


def _lent(b: OpBuilder, item: Any) -> Any:
    """A view, so that the runtime copies it before the caller gets it to keep."""
    return b.constant(item.view()) if isinstance(item, np.ndarray) else item


def _common_shape(shape: Declared, items: Iterable[Any]) -> Declared:
    for found in {variants.shape_of(item) for item in items if item is not None}:
        shape = merged(shape, found)
    return shape
