"""Follows an axis of a result back to its operands."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from headrace.ir import primitives, sizes
from headrace.ir.core import Value
from headrace.ir.sizes import Size


def operand_axes(value: Value, axis: int) -> list[int | None] | None:
    """For each operand the axis that runs along with this one, or None if it has no such axis.

    Position `i` of the result then follows from position `i` of these alone, in the same way for
    every `i`. The whole answer is None if that is not so.
    """
    if sizes.computed_in(tuple(x.shape for x in (value, *value.operands))):
        return None  # such shapes may fit each other only thanks to a check
    return checked_operand_axes(value, axis)


def checked_operand_axes(value: Value, axis: int) -> list[int | None] | None:
    """The same, for a pass that moves no work ahead of the checks on run-time sizes."""
    op, operands, attrs = value.op, value.operands, value.attrs
    if op in primitives.ELEMENTWISE or (op == "concat" and axis != attrs["axis"]):
        return [axis] * len(operands)
    if op == "transpose":
        return [attrs["order"][axis]]
    if op == "broadcast":
        return [attrs["axes"].index(axis) if axis in attrs["axes"] else None]
    if op == "reshape":
        return _through_reshape(value, axis)
    if op == "slice":
        is_whole = sizes.same(value.shape[axis], operands[0].shape[axis])
        return [axis] if is_whole and attrs["steps"][axis] == 1 else None
    if op == "gather":
        count, rank = len(operands) - 1, operands[1].rank
        return [None, *[axis] * count] if axis < rank else [axis - rank + count, *[None] * count]
    if op == "dot":
        batch, contract = attrs["batch"], attrs["contract"]
        outer = operands[0].rank - contract
        if axis < outer:
            return [axis, axis if axis < batch else None]
        return [None, axis - outer + batch + contract]
    return None


def _through_reshape(value: Value, axis: int) -> list[int | None] | None:
    before, source = sizes.product(value.shape[:axis]), value.operands[0].shape
    for found, size in enumerate(source):
        if sizes.same(size, value.shape[axis]) and sizes.same(
            sizes.product(source[:found]), before
        ):
            return [found]
    return None


def resized(value: Value, lengths: Mapping[int, Size]) -> dict[str, Any]:
    """The attrs of the same primitive, where axes that it only runs along have other lengths."""
    if "shape" not in value.attrs:
        return value.attrs
    return value.attrs | {"shape": tuple(lengths.get(i, n) for i, n in enumerate(value.shape))}
