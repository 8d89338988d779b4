"""Stacks and joins the elements of a ragged column, with the checks that their shapes need."""

from __future__ import annotations

from dataclasses import dataclass

from headrace import dtypes
from headrace.errors import ResourceExhaustedError
from headrace.ir import sizes
from headrace.ir.core import SIZE_LIMIT, Value
from headrace.ir.sizes import Shape, Size
from headrace.ops.builder import OpBuilder
from headrace.ops.flow.columns import Partial, Ragged
from headrace.ops.flow.element_shapes import describe


@dataclass(frozen=True)
class Selection:
    """Some of a column's elements, in some order."""

    b: OpBuilder
    column: Ragged
    entries: Value
    """Their rows of the column's table."""
    are_set: Value

    def _range(self, axis: int) -> tuple[Value, Value]:
        """The least and the greatest size of those that are set. With none, the second is -1."""
        b, found = self.b, self.entries[:, 2 + axis]
        least = b.reduce("min", b.select(self.are_set, found, SIZE_LIMIT))
        return least, b.maximum(b.reduce("max", b.select(self.are_set, found, -1)), -1)

    def _common_size(self, shape: Partial, axis: int) -> Size:
        b, stated, (least, most) = self.b, shape[axis], self._range(axis)
        if stated is None:
            unknown = f"the element shape {describe(shape)} is not fully known"
            b.check(most >= 0, f"no element is set, and {unknown}")
        wanted = most if stated is None else b.const(stated, dtypes.INT64)
        other = b.select(b.equal(least, wanted), most, least)
        problem = f"element sizes {{}} and {{}} along axis {axis} do not match"
        b.check((most < 0) | b.equal(other, wanted), problem, other, wanted)
        known = self.column.shape[axis] if stated is None else stated
        return b.as_size(most, hint=16) if known is None else known

    def common_shape(self, shape: Partial, first_axis: int = 0) -> Shape:
        """`shape`, completed by those that are set. They must all be of that shape."""
        return tuple(self._common_size(shape, axis) for axis in range(first_axis, len(shape)))

    def stacked(self, shape: Partial) -> Value:
        return self.column.runs(self.b, self.entries[:, 0], self.are_set, self.common_shape(shape))

    def joined(self, shape: Partial, leading: Value | None) -> tuple[Value, Value]:
        """As `TensorList.concat`."""
        b, row = self.b, self.common_shape(shape, 1)
        lengths = b.select(self.are_set, self.entries[:, 2], self._unset_lengths(shape, leading))
        at_fault = b.reduce("max", b.select(lengths < 0, b.iota(lengths.size), -1))
        b.check(at_fault < 0, "element {} is not set, and its size is unknown", at_fault)
        ends = b.cumulative("add", b.minimum(lengths, SIZE_LIMIT), 0)
        total = b.sum(b.minimum(lengths, SIZE_LIMIT))
        b.check(total < SIZE_LIMIT, "{} rows are too many", total, error=ResourceExhaustedError)
        count = b.as_size(total)
        # A row belongs to the first element that does not end at it or before it.
        marks = b.zeros([count + 1], dtypes.INT32)
        marks = b.scatter("add", marks, b.const(1, dtypes.INT32), ends, in_range=True)
        owners = b.slice_axis(b.cumulative("add", marks, 0), 0, 0, count)
        width = sizes.product(row)
        origins = self.entries[:, 0] - (ends - lengths) * width
        starts = b.gather(origins, owners, in_range=True) + b.iota(count, dtypes.INT64) * width
        are_set = b.gather(self.are_set, owners, in_range=True)
        return self.column.runs(b, starts, are_set, row), lengths

    def _unset_lengths(self, shape: Partial, leading: Value | None) -> Value:
        """Negative where nothing tells."""
        b, count = self.b, self.are_set.size
        if shape[0] is None:
            least, most = self._range(0)
            usual = b.select(b.equal(least, most), most, -1)
        else:
            usual = b.const(self._common_size(shape, 0), dtypes.INT64)
        if leading is None:
            return usual
        stated = b.concat([b.reshape(leading, [leading.size]), b.expand_dims(usual, 0)])
        return b.gather(stated, b.iota(count))
