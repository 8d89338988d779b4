"""The helpers that vectorisation rules are written with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from headrace import dtypes
from headrace.dtypes import DType
from headrace.graph.model import Library
from headrace.vectorizer.emitter import Emitter
from headrace.vectorizer.values import Declined, Fallback, Tensor, Value, is_complete, is_opaque


class Batch(Emitter):
    """A function of one or more rows. It is never called with none."""

    rows: Tensor
    """Any stacked tensor. Its first size is the number of rows."""

    def __init__(self, name: str, library: Library) -> None:
        super().__init__(name)
        self.library = library
        self.fallbacks: list[Fallback] = []
        self.rules_applied = 0
        self.used_outputs: set[int] = set()
        """Of the node whose rule is running."""
        self.uniform_outputs: set[int] = set()
        """Those of its outputs that must have one shape in all rows, or the batch fails anyway."""

    def adopt(self, inner: Batch) -> None:
        """Take over the record of a branch or a loop body."""
        self.fallbacks += inner.fallbacks
        self.rules_applied += inner.rules_applied

    def cast(self, x: Tensor, dtype: DType) -> Tensor:
        return x if x.dtype == dtype else self.op("Cast", x, DstT=dtype)

    def size(self, x: Tensor, axis: int, dtype: DType = dtypes.INT32) -> Tensor:
        shape = self.op("Shape", x, out_type=dtype)
        return self.op("StridedSlice", shape, [axis], [axis + 1], [1], shrink_axis_mask=1)

    def sizes_from(self, x: Tensor, axis: int, dtype: DType = dtypes.INT32) -> Tensor:
        shape = self.op("Shape", x, out_type=dtype)
        return self.op("StridedSlice", shape, [axis], [0], [1], end_mask=1)

    def count(self, dtype: DType = dtypes.INT32) -> Tensor:
        return self.size(self.rows, 0, dtype)

    def row_numbers(self, dtype: DType = dtypes.INT32) -> Tensor:
        return self.op("Range", 0, self.count(dtype), 1)

    def row_shape(self, x: Value, dtype: DType = dtypes.INT32) -> Tensor:
        if is_complete(x.shape):
            return self.const(x.shape, dtype)
        return self.sizes_from(x.tensor, int(x.is_stacked), dtype)

    def row_size(self, x: Value, axis: int, dtype: DType = dtypes.INT32) -> Tensor:
        if x.sizes[axis] is not None:
            return self.const(x.sizes[axis], dtype)
        return self.size(x.tensor, axis + x.is_stacked, dtype)

    def join(self, *vectors: Any) -> Tensor:
        return self.op("ConcatV2", list(vectors), 0)

    def batch_shape(self, row_shape: Tensor) -> Tensor:
        count = self.op("Pack", [self.count(row_shape.dtype)])
        return self.join(count, self.op("Reshape", row_shape, [-1]))

    def stacked(self, x: Value) -> Tensor:
        """With a batch axis, even if it is shared."""
        if x.is_stacked:
            return x.tensor
        if is_opaque(x.dtype):
            raise Declined("a list or a resource would differ between elements")
        return self.op("BroadcastTo", x, self.batch_shape(self.row_shape(x)))

    def widened(self, x: Tensor, axes: int, at: int = 1) -> Tensor:
        """With more axes of size 1."""
        for _ in range(axes):
            x = self.op("ExpandDims", x, at)
        return x

    def aligned(self, values: Sequence[Value]) -> list[Tensor]:
        """Such that broadcasting never matches the batch axis with an axis of a row."""
        rank = max(x.rank for x in values)
        return [self.widened(x.tensor, rank - x.rank) if x.is_stacked else x.tensor for x in values]

    def shared(self, x: Value, what: str) -> Tensor:
        if x.is_stacked:
            raise Declined(f"its {what} may differ between elements")
        return x.tensor

    def known(self, x: Value, what: str) -> Any:
        """As a Python number or list."""
        if (array := self.constant(self.shared(x, what))) is None:
            raise Declined(f"its {what} is not a constant")
        return array.tolist()

    def shifted(self, axes: Value, x: Value) -> Tensor:
        """Axes of a row of `x`, as axes of the batch."""
        given = self.shared(axes, "axis")
        if (known := self.constant(given)) is not None:
            moved = [shift(axis, x.rank) for axis in known.ravel().tolist()]
            return self.const(moved if known.ndim else moved[0], given.dtype)
        # An axis too far below zero would be the batch's: send it out of range as well.
        moved_up = self.op("GreaterEqual", given, 0)
        moved_down = self.op("Less", given, -x.rank)
        given = self.op("AddV2", given, self.cast(moved_up, given.dtype))
        return self.op("Sub", given, self.cast(moved_down, given.dtype))

    def all(self, condition: Tensor) -> Tensor:
        return self.op("All", self.op("Reshape", condition, [-1]), 0)

    def check(self, condition: Tensor, message: str) -> None:
        """Fail the batch unless it is true throughout. The rule's later nodes wait for this."""
        self.ops("Assert", self.all(condition), [message.encode()])
        self.keep_last()
        self.controls = (self.must_run[-1],)


def shift(axis: int, rank: int) -> int:
    """An axis of a row, as an axis of the batch."""
    if not -rank <= axis < rank:
        raise Declined(f"axis {axis} is out of range")
    return axis % rank + 1
