"""Views as index arithmetic: where in its operand an element of a view lies."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from headrace.backends.cpu.schedule.loops import Loop
from headrace.ir import primitives, sizes
from headrace.ir.core import Value
from headrace.ir.sizes import Atom, Shape, Size

STATIC_VIEWS = primitives.VIEWS - {"dynamic_slice"}


def loops_over(shape: Shape, stem: str, ordered: Collection[int] = ()) -> tuple[list[Loop], Shape]:
    """A loop for each axis that is not of size 1, and the index along every axis."""
    loops: list[Loop] = []
    index: list[Size] = []
    for axis, size in enumerate(shape):
        if not sizes.same(size, 1):
            loops.append(Loop(f"{stem}{len(loops)}", size, axis in ordered))
        index.append(0 if sizes.same(size, 1) else loops[-1].index)
    return loops, tuple(index)


def flatten(index: Sequence[Size], shape: Shape) -> Size:
    offset: Size = 0
    for position, size in zip(index, shape, strict=True):
        offset = offset * size + position
    if "mod(" not in str(offset):
        return offset
    # Parts of one number that a reshape split, and that are together again, cancel this way.
    joined = sizes.map_atoms(offset, _mod_by_division)
    return joined if len(str(joined)) < len(str(offset)) else offset


def _mod_by_division(atom: Atom) -> Size | None:
    if atom.function != "mod":
        return None
    dividend, divisor = atom.arguments
    return dividend - divisor * sizes.floordiv(dividend, divisor)


def unflatten(offset: Size, shape: Shape) -> list[Size]:
    index: list[Size] = []
    for size in shape[:0:-1]:
        index.append(sizes.mod(offset, size))
        offset = sizes.floordiv(offset, size)
    return [offset, *reversed(index)] if shape else []


def reshaped(index: Sequence[Size], shape: Shape, new_shape: Shape) -> Shape:
    """The same element's index under another shape. Only axes that mix get a division."""
    old = [(position, n) for position, n in zip(index, shape) if not sizes.same(n, 1)]
    new = [axis for axis, n in enumerate(new_shape) if not sizes.same(n, 1)]
    result: list[Size] = [0] * len(new_shape)
    while new:
        taken, given = _first_group([n for _, n in old], [new_shape[axis] for axis in new])
        offset = flatten(
            [position for position, _ in old[:taken]], tuple(n for _, n in old[:taken])
        )
        for axis, position in zip(new, unflatten(offset, tuple(new_shape[a] for a in new[:given]))):
            result[axis] = position
        old, new = old[taken:], new[given:]
    return tuple(result)


def _first_group(old: list[Size], new: list[Size]) -> tuple[int, int]:
    """The lengths of the shortest prefixes that certainly hold equally many elements."""
    prefixes = {str(sizes.product(new[:count])): count for count in range(len(new), 0, -1)}
    for count in range(1, len(old)):
        if (found := prefixes.get(str(sizes.product(old[:count])))) and found < len(new):
            return count, found
    return len(old), len(new)


def operand_index(view: Value, index: Shape) -> Shape:
    attrs, operand = view.attrs, view.operands[0]
    if view.op == "broadcast":
        return tuple(index[axis] for axis in attrs["axes"])
    if view.op == "stretch":  # the stride is 0 along an axis of size 1
        pairs = zip(index, operand.shape, view.shape)
        return tuple(
            i if sizes.same(n, wanted) else i * sizes.minimum(sizes.maximum(n - 1, 0), 1)
            for i, n, wanted in pairs
        )
    if view.op == "reshape":
        return reshaped(index, view.shape, operand.shape)
    if view.op == "transpose":
        return tuple(index[attrs["order"].index(axis)] for axis in range(view.rank))
    if view.op == "slice":
        return tuple(a + i * step for a, i, step in zip(attrs["starts"], index, attrs["steps"]))
    count = len(attrs["window"])
    steps = zip(index[1:], attrs["strides"], index[1 + count :], attrs["dilations"])
    spatial = (position * stride + tap * dilation for position, stride, tap, dilation in steps)
    return (index[0], *spatial, *index[1 + 2 * count :])


def view_index(view: Value, index: Shape) -> Shape:
    """The inverse of `operand_index`, for a reshape or a transpose."""
    if view.op == "reshape":
        return reshaped(index, view.operands[0].shape, view.shape)
    return tuple(index[axis] for axis in view.attrs["order"])


def locate(value: Value, index: Shape) -> tuple[Value, Size]:
    """The value under a chain of views, and an element's flat offset in it."""
    while value.op in STATIC_VIEWS:
        if value.op == "reshape" and value.operands[0].op not in STATIC_VIEWS:
            return value.operands[0], flatten(index, value.shape)
        value, index = value.operands[0], operand_index(value, index)
    return value, flatten(index, value.shape)


def base_of(value: Value) -> Value:
    while value.op in STATIC_VIEWS:
        value = value.operands[0]
    return value
