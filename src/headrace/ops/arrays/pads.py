"""Padding with a constant or with a mirror image."""

from __future__ import annotations

from headrace.errors import InvalidArgumentError
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.sizes import Size
from headrace.ops.arrays.checks import require_rank, require_shape
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering


def _amounts(b: OpBuilder, x: Value, paddings: Value) -> tuple[list[Size], list[Size]]:
    require_shape(paddings.shape, [x.rank, 2], "paddings")
    amounts = b.sizes(paddings)
    return amounts[::2], amounts[1::2]


@lowering("Pad", "PadV2")
def pad(b: OpBuilder, x: Value, paddings: Value, fill: Value | None = None) -> Value:
    fill = b.zeros((), x.dtype) if fill is None else require_rank(fill, 0, "constant_values")
    return b.pad(x, *_amounts(b, x, paddings), fill)


def _require_reflectable(size: Size, low: Size, high: Size, mode: str) -> int:
    """Returns how many elements at each edge have no image."""
    edge = int(mode == "REFLECT")
    if not (0 <= low <= size - edge and 0 <= high <= size - edge):
        raise InvalidArgumentError(f"cannot pad {size} elements by {low} and {high} in mode {mode}")
    return edge


@lowering("MirrorPad")
def mirror_pad(b: OpBuilder, x: Value, paddings: Value, *, mode: str) -> Value:
    for axis, (low, high) in enumerate(zip(*_amounts(b, x, paddings))):
        size = x.shape[axis]
        edge = _require_reflectable(size, low, high, mode)
        before = b.reverse(b.slice_axis(x, axis, edge, low), [axis])
        after = b.reverse(b.slice_axis(x, axis, size - edge - high, high), [axis])
        x = b.concat([before, x, after], axis)
    return x


@lowering("MirrorPadGrad")
def mirror_pad_grad(b: OpBuilder, grad: Value, paddings: Value, *, mode: str) -> Value:
    def placed(part: Value, axis: int, start: Size, size: Size) -> Value:
        low: list[Size] = [0] * part.rank
        high = list(low)
        low[axis], high[axis] = start, size - start - part.shape[axis]
        return b.pad(b.reverse(part, [axis]), low, high)

    x = b.widen(grad)
    for axis, (low, high) in enumerate(zip(*_amounts(b, x, paddings))):
        size = x.shape[axis] - low - high
        edge = _require_reflectable(size, low, high, mode)
        if sizes.same(low, 0) and sizes.same(high, 0):
            continue
        before = placed(b.slice_axis(x, axis, 0, low), axis, edge, size)
        after = placed(b.slice_axis(x, axis, low + size, high), axis, size - edge - high, size)
        x = b.slice_axis(x, axis, low, size) + before + after
    return b.convert(x, grad.dtype)
