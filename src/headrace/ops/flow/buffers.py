"""Reads, writes and grows buffers by rows. The callers have checked that the rows exist."""

from __future__ import annotations

from headrace import dtypes
from headrace.errors import InvalidArgumentError
from headrace.ir import sizes
from headrace.ir.builder import Builder
from headrace.ir.core import Value
from headrace.ir.sizes import Size
from headrace.ops.flow import carry


def _can_have_a_row(b: Builder, buffer: Value) -> Value:
    """A check has failed by the time that an empty buffer is used, but the code must be valid."""
    count = buffer.shape[0]
    if sizes.computed(count) or sizes.hint(count) or count != 0:
        return buffer
    return b.zeros((1, *buffer.shape[1:]), buffer.dtype)


def _corner(b: Builder, buffer: Value, start: Value | Size, count: Size) -> list[Value]:
    room = buffer.shape[0]
    if not sizes.computed_in((room, count)) and count > room:
        raise InvalidArgumentError(f"{count} rows do not fit in {room}")
    first = b.convert(b.operand(start, dtypes.INT64), dtypes.INT64)
    return [first, *[b.const(0, dtypes.INT64)] * (buffer.rank - 1)]


def row_of(b: Builder, buffer: Value, index: Value) -> Value:
    row, buffer = buffer.shape[1:], _can_have_a_row(b, buffer)
    taken = b.emit("dynamic_slice", [buffer, *_corner(b, buffer, index, 1)], shape=(1, *row))
    return b.emit("reshape", [taken], shape=row)


def with_rows(b: Builder, buffer: Value, start: Value | Size, rows: Value) -> Value:
    return b.emit("dynamic_update_slice", [buffer, rows, *_corner(b, buffer, start, rows.shape[0])])


def with_row(b: Builder, buffer: Value, index: Value, row: Value) -> Value:
    if _can_have_a_row(b, buffer) is not buffer:
        return buffer
    return with_rows(b, buffer, index, b.emit("reshape", [row], shape=(1, *buffer.shape[1:])))


def first_rows(b: Builder, buffer: Value, count: Size) -> Value:
    if not sizes.computed_in((buffer.shape, count)):
        return b.slice_axis(buffer, 0, 0, count)
    starts, steps = (0,) * buffer.rank, (1,) * buffer.rank
    return b.emit("slice", [buffer], starts=starts, shape=(count, *buffer.shape[1:]), steps=steps)


def with_room(b: Builder, buffer: Value, count: Size) -> Value:
    """With at least so many rows. It doubles when it is full, so T appends cost O(T)."""
    room, none = buffer.shape[0], (0,) * buffer.rank

    def padded(to: Size) -> Value:
        extra = sizes.maximum(to - room, 0), *none[1:]
        return b.emit(
            "pad", [buffer, b.zeros((), buffer.dtype)], low=none, high=extra, interior=none
        )

    if sizes.low(room - count) >= 0 or not sizes.computed_in((room, count)):
        return buffer if sizes.low(room - count) >= 0 else padded(count)
    is_full = b.convert(b.const(count - room, dtypes.INT64) > 0, dtypes.INT32)
    doubled = sizes.maximum(count, 2 * room)
    grown: Value = carry.choose(b, is_full, [lambda: [buffer], lambda: [padded(doubled)]])[0]
    return grown
