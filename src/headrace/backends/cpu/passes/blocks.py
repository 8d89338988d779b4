"""Computes one block of a value from blocks of what it is made of, and loops over such blocks.

A block may reach past the end of an axis. Its elements there are copies of others, or made from
such copies, so whoever asks for them has to drop or mask them.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from typing import NamedTuple, TypeAlias

from headrace.dtypes import INT64, DType
from headrace.ir import axes, sizes
from headrace.ir.builder import Builder
from headrace.ir.core import Value
from headrace.ir.sizes import Shape, Size


class Range(NamedTuple):
    start: Value
    length: Size
    is_inside: bool


Ranges: TypeAlias = Mapping[int, Range]
"""By axis. The other axes are whole."""


def operand_axes(x: Value, axis: int) -> list[int | None] | None:
    """As in `ir/axes.py`, and through the primitives of a softmax that it stops at."""
    if x.op == "reduce":
        return [[i for i in range(x.operands[0].rank) if i not in x.attrs["axes"]][axis]]
    if x.op == "stretch":
        return [axis] if sizes.same(x.operands[0].shape[axis], x.shape[axis]) else None
    return axes.checked_operand_axes(x, axis)


class Blocks:
    """Values that are `remade` are computed block by block. The others are read from the whole."""

    def __init__(self, b: Builder, new: Mapping[Value, Value], remade: Container[Value]) -> None:
        self._b, self._new, self._remade = b, new, remade
        self._made: dict[tuple[object, ...], Value] = {}

    def of(self, x: Value, ranges: Ranges) -> Value:
        if not ranges:
            return self._new[x]
        key = x, *((axis, r.start, str(r.length)) for axis, r in sorted(ranges.items()))
        if key not in self._made:
            outer = self._b.node
            self._b.node = x.producer.node if x.producer else outer
            made = self._remake(x, ranges) if x in self._remade or x.op == "broadcast" else None
            self._made[key] = self._read(self._new[x], ranges) if made is None else made
            self._b.node = outer
        return self._made[key]

    def _read(self, whole: Value, ranges: Ranges) -> Value:
        b, inside = self._b, {axis: each for axis, each in ranges.items() if each.is_inside}
        if inside:
            zero = b.const(0, INT64)
            starts = [inside[i].start if i in inside else zero for i in range(whole.rank)]
            whole = b.emit("dynamic_slice", [whole, *starts], shape=_shape(whole, inside))
        for axis, each in (item for item in ranges.items() if item[0] not in inside):
            rows = b.emit("gather", [b.move_axis(whole, axis, 0), self._positions(each)])
            whole = b.move_axis(rows, 0, axis)
        return whole

    def _positions(self, along: Range) -> Value:
        start = self._b.emit("broadcast", [along.start], shape=(along.length,), axes=())
        return self._b.emit("add", [self._b.iota(along.length, INT64), start])

    def _remake(self, x: Value, ranges: Ranges) -> Value | None:
        if x.op == "conv":
            return self._conv(x, ranges)
        if x.op == "pad":
            return self._pad(x, ranges)
        inner: list[dict[int, Range]] = [{} for _ in x.operands]
        for axis, each in ranges.items():
            if (found := operand_axes(x, axis)) is None:
                return None
            for own, position in zip(inner, found):
                own.update({} if position is None else {position: each})
        attrs = axes.resized(x, {axis: each.length for axis, each in ranges.items()})
        return self._b.emit(x.op, [*map(self.of, x.operands, inner)], **attrs)

    def _conv(self, x: Value, ranges: Ranges) -> Value:
        """Along the images and the rows."""
        (source, filters), (start, length, is_inside) = x.operands, ranges[1]
        stride, reach = x.attrs["strides"][0], (filters.shape[0] - 1) * x.attrs["dilations"][0]
        rows = Range(start * stride, (length - 1) * stride + reach + 1, is_inside)
        operands = [self.of(source, {**ranges, 1: rows}), self._new[filters]]
        return self._b.emit("conv", operands, **x.attrs)

    def _pad(self, x: Value, ranges: Ranges) -> Value:
        """With no interior padding. Rows of the border are computed, and then replaced."""
        b, (source, fill), rows = self._b, x.operands, ranges[1]
        low, high = (list(x.attrs[side]) for side in ("low", "high"))
        rows = Range(rows.start - low[1], rows.length, is_inside=False)
        block, positions = self.of(source, {**ranges, 1: rows}), self._positions(rows)
        is_inside = (positions >= 0) & (positions < b.const(source.shape[1], INT64))
        kept = b.emit("broadcast", [is_inside], shape=block.shape, axes=(1,))
        border = b.emit("broadcast", [self._new[fill]], shape=block.shape, axes=())
        low[1] = high[1] = 0
        attrs = {**x.attrs, "low": tuple(low), "high": tuple(high)}
        return b.emit("pad", [b.emit("select", [kept, block, border]), self._new[fill]], **attrs)


def _shape(x: Value, ranges: Ranges) -> Shape:
    return tuple(ranges[i].length if i in ranges else n for i, n in enumerate(x.shape))


def stacked(
    b: Builder, count: Size, shape: Shape, dtype: DType, make: Callable[[Value], Value]
) -> Value:
    """`make(i)` for each `i` below `count`, in a loop whose iterations threads can share."""
    zero = b.const(0, INT64)

    def step(i: Value, whole: Value) -> list[Value]:
        block = b.emit("reshape", [make(i)], shape=(1, *shape))
        return [i + 1, b.emit("dynamic_update_slice", [whole, block, i, *[zero] * len(shape)])]

    nothing = b.emit("broadcast", [b.const(0, dtype)], shape=(count, *shape), axes=())
    return b.while_loop(lambda i, _: i < b.const(count, INT64), step, [zero, nothing])[1]
