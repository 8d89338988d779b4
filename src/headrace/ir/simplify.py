"""Algebraic simplification, as each primitive is built. It is exact, also for NaN and -0."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from headrace import dtypes
from headrace.dtypes import DType
from headrace.ir import primitives, sizes
from headrace.ir.core import Value
from headrace.ir.sizes import Shape, Size

if TYPE_CHECKING:
    from headrace.ir.builder import Builder

Ints = tuple[int, ...]


def simplify(
    b: Builder, op: str, operands: Sequence[Value], attrs: dict[str, Any], shape: Shape
) -> Value | None:
    """An existing or cheaper value that equals the primitive's result, if one is known."""
    if (op in primitives.VIEWS or op == "gather") and _is_splat(operands[0]):
        return b.emit("broadcast", operands[0].operands, shape=shape, axes=())
    if op in _RULES and (result := _RULES[op](b, *operands, **attrs)) is not None:
        return result
    if op in primitives.ELEMENTWISE and all(x.op == "broadcast" for x in operands):
        return _compute_before_broadcast(b, op, operands, attrs)
    return None


def _is_splat(x: Value) -> bool:
    return x.op == "broadcast" and not x.attrs["axes"]


def splat(x: Value) -> Any:
    """The number that every element of `x` is known to be, or None."""
    scalar = x.operands[0] if _is_splat(x) else x
    return scalar.constant.item() if scalar.constant is not None and not scalar.shape else None


def _compute_before_broadcast(
    b: Builder, op: str, operands: Sequence[Value], attrs: dict[str, Any]
) -> Value | None:
    shape = operands[0].shape
    axes = tuple(sorted({axis for x in operands for axis in x.attrs["axes"]}))
    if len(axes) == len(shape):
        return None
    small = tuple(shape[axis] for axis in axes)
    narrowed = [
        b.emit("broadcast", x.operands, shape=small, axes=tuple(map(axes.index, x.attrs["axes"])))
        for x in operands
    ]
    return b.emit("broadcast", [b.emit(op, narrowed, **attrs)], shape=shape, axes=axes)


def _is_zero(x: Value, sign: float) -> bool:
    number = splat(x)
    return number == 0 and (dtypes.is_integer(x.dtype) or math.copysign(1, number) == sign)


def _add(b: Builder, x: Value, y: Value) -> Value | None:
    return x if _is_zero(y, -1) else y if _is_zero(x, -1) else None


def _logical(neutral: bool) -> Callable[[Builder, Value, Value], Value | None]:
    def rule(b: Builder, x: Value, y: Value) -> Value | None:
        for known, other in (x, y), (y, x):
            if x.dtype == dtypes.BOOL and splat(known) is not None:
                return other if splat(known) == neutral else known
        return None

    return rule


def _pow(b: Builder, x: Value, y: Value) -> Value | None:
    """Small whole powers as products, which changes only rounding."""
    exponent = splat(y)
    if exponent not in (1, 2, 3, 4):
        return None
    return x if exponent == 1 else x * x * x if exponent == 3 else b.pow(x * x, exponent // 2)


def _select(b: Builder, condition: Value, x: Value, y: Value) -> Value | None:
    known = splat(condition)
    return x if x is y or known else None if known is None else y


def _convert(b: Builder, x: Value, *, dtype: DType) -> Value | None:
    if x.dtype == dtype:
        return x
    if x.op == "convert" and (x.operands[0].dtype, x.dtype) == (dtypes.INT32, dtypes.INT64):
        return b.emit("convert", x.operands, dtype=dtype)
    return None


def _broadcast(b: Builder, x: Value, *, shape: Shape, axes: Ints) -> Value | None:
    if len(axes) == len(shape):  # not just x, whose sizes may be equal only by a guard
        return b.emit("reshape", [x], shape=shape)
    if x.op == "broadcast" and not sizes.computed_in(x.shape):
        inner = tuple(axes[axis] for axis in x.attrs["axes"])
        return b.emit("broadcast", x.operands, shape=shape, axes=inner)
    return None


def _reshape(b: Builder, x: Value, *, shape: Shape) -> Value | None:
    if sizes.same_shape(x.shape, shape):
        return x
    if sizes.computed_in(x.shape) and not sizes.same(x.size, sizes.product(shape)):
        return None  # a check has made the counts equal, and only this keeps the result behind it
    if x.op == "reshape" or (x.op == "broadcast" and sizes.same(x.size, x.operands[0].size)):
        return b.emit("reshape", x.operands, shape=shape)
    return None


def _transpose(b: Builder, x: Value, *, order: Ints) -> Value | None:
    if x.op == "transpose":
        return b.emit("transpose", x.operands, order=tuple(x.attrs["order"][i] for i in order))
    moved = [axis for axis in order if not sizes.same(x.shape[axis], 1)]
    if moved == sorted(moved):
        return b.emit("reshape", [x], shape=tuple(x.shape[axis] for axis in order))
    return None


def _slice(b: Builder, x: Value, *, starts: Shape, shape: Shape, steps: Ints) -> Value | None:
    if sizes.same_shape(x.shape, shape) and all(step == 1 for step in steps):
        return x
    if x.op == "concat" and steps[axis := x.attrs["axis"]] == 1:
        start = starts[axis]
        for part in x.operands:
            if sizes.low(start) >= 0 and sizes.low(part.shape[axis] - start - shape[axis]) >= 0:
                within = (*starts[:axis], start, *starts[axis + 1 :])
                return b.emit("slice", [part], starts=within, shape=shape, steps=steps)
            start = start - part.shape[axis]
    return None


def _pad(
    b: Builder, x: Value, fill: Value, *, low: Shape, high: Shape, interior: Ints
) -> Value | None:
    if all(sizes.same(amount, 0) for amount in (*low, *high, *interior)):
        return x
    if x.op == "pad" and x.operands[1] is fill and not any(interior):
        low = tuple(outer + inner for outer, inner in zip(low, x.attrs["low"]))
        high = tuple(outer + inner for outer, inner in zip(high, x.attrs["high"]))
        return b.emit("pad", x.operands, low=low, high=high, interior=x.attrs["interior"])
    return None


def _concat(b: Builder, *parts: Value, axis: int) -> Value | None:
    filled = [part for part in parts if not sizes.same(part.shape[axis], 0)] or [parts[0]]
    if len(filled) == 1:
        return filled[0]
    if _are_parts_in_order(filled, axis):
        return filled[0].operands[0]
    return b.emit("concat", filled, axis=axis) if len(filled) < len(parts) else None


def _are_parts_in_order(parts: Sequence[Value], axis: int) -> bool:
    """Whether they are the slices that one value was split into."""
    if any(x.op != "slice" or x.operands != parts[0].operands for x in parts):
        return False
    whole = parts[0].operands[0]
    starts: list[Size] = [0] * whole.rank
    for part in parts:
        if set(part.attrs["steps"]) != {1} or not sizes.same_shape(part.attrs["starts"], starts):
            return False
        starts[axis] += part.shape[axis]
    shape = parts[0].shape
    return sizes.same_shape(whole.shape, (*shape[:axis], starts[axis], *shape[axis + 1 :]))


def _dynamic_slice(b: Builder, x: Value, *starts: Value, shape: Shape) -> Value | None:
    known = [splat(start) for start in starts]
    if None in known:
        return None
    clamped = tuple(
        sizes.maximum(0, sizes.minimum(start, whole - part))
        for start, whole, part in zip(known, x.shape, shape)
    )
    return b.emit("slice", [x], starts=clamped, shape=shape, steps=(1,) * x.rank)


def _update_slice(b: Builder, x: Value, update: Value, *starts: Value) -> Value | None:
    return update if sizes.same_shape(x.shape, update.shape) else None


def _reduce(b: Builder, x: Value, *, kind: str, axes: Ints) -> Value | None:
    changes_one = kind in primitives.ARG_REDUCTIONS or kind == "max_number"
    if not axes or (not changes_one and all(sizes.same(x.shape[axis], 1) for axis in axes)):
        return b.squeeze(x, axes)
    return None


_RULES: dict[str, Callable[..., Value | None]] = {
    "add": _add,
    "sub": lambda b, x, y: x if _is_zero(y, 1) else None,
    "mul": lambda b, x, y: x if splat(y) == 1 else y if splat(x) == 1 else None,
    "div": lambda b, x, y: x if splat(y) == 1 else None,
    "and": _logical(neutral=True),
    "or": _logical(neutral=False),
    "pow": _pow,
    "select": _select,
    "convert": _convert,
    "bitcast": lambda b, x, *, dtype: x if x.dtype == dtype else None,
    "real": lambda b, x: x.operands[0] if x.op == "complex" else None,
    "imag": lambda b, x: x.operands[1] if x.op == "complex" else None,
    "broadcast": _broadcast,
    "reshape": _reshape,
    "transpose": _transpose,
    "slice": _slice,
    "pad": _pad,
    "concat": _concat,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _update_slice,
    "reduce": _reduce,
}
