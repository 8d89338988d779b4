"""What the resizing ops share: a weighted sum of pixels along one axis, and its transpose."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from headrace import dtypes
from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value
from headrace.ir.sizes import Size
from headrace.ops.arrays.checks import require_rank
from headrace.ops.builder import OpBuilder
from headrace.ops.networks.window import shape_input


def as_float(b: OpBuilder, x: Value | Size) -> Value:
    return b.convert(b.operand(x, dtypes.FLOAT32), dtypes.FLOAT32)


def as_index(b: OpBuilder, x: Value) -> Value:
    return b.convert(x, dtypes.INT32)


def require_pixels(images: Value) -> None:
    require_rank(images, 4, "the images")
    if any(size < 1 for size in images.shape[1:3]):
        raise InvalidArgumentError(f"images of shape {list(images.shape)} have no pixels")


def target_size(b: OpBuilder, size: Value) -> list[Size]:
    """A height and a width."""
    target = shape_input(b, size, 2, "the size")
    if any(n < 1 for n in target):
        raise InvalidArgumentError(f"the size must be positive, but is {target}")
    return target


@dataclass(frozen=True)
class Taps:
    """For each output position, the input positions that it sums. All are [taps, outputs]."""

    indices: Value
    weights: Value
    used: Value | None = None
    """Unused taps are left out, not weighted by zero, which would spread a NaN."""
    count: Value | None = None
    """How many of the taps matter, where that is known only at run time."""

    def _weigh(self, b: OpBuilder, rows: Value) -> Value:
        terms = rows * self.weights[..., None, None, None]
        return terms if self.used is None else b.select(self.used[..., None, None, None], terms, 0)

    def _fold(self, b: OpBuilder, initial: Value, step: Callable[[Value, Taps], Value]) -> Value:
        count = self.count
        assert count is not None

        def advance(tap: Value, total: Value) -> list[Value]:
            def row(x: Value) -> Value:
                return b.dynamic_slice(x, [tap, 0], (1, x.shape[1]))

            used = None if self.used is None else row(self.used)
            return [tap + 1, step(total, Taps(row(self.indices), row(self.weights), used))]

        return b.while_loop(
            lambda tap, _: tap < count, advance, [b.const(0, count.dtype), initial]
        )[1]

    def apply(self, b: OpBuilder, images: Value, axis: int) -> Value:
        x = b.move_axis(images, axis, 0)

        def summed(taps: Taps) -> Value:
            return b.sum(taps._weigh(b, b.gather(x, taps.indices)), [0])

        if self.count is None:
            return b.move_axis(summed(self), 0, axis)
        zeros = b.zeros((self.indices.shape[1], *x.shape[1:]), x.dtype)
        return b.move_axis(self._fold(b, zeros, lambda total, taps: total + summed(taps)), 0, axis)

    def apply_transposed(self, b: OpBuilder, gradient: Value, axis: int, length: Size) -> Value:
        dy = b.move_axis(gradient, axis, 0)

        def add(total: Value, taps: Taps) -> Value:
            at = b.clip(taps.indices, 0, length - 1)
            return b.scatter("add", total, taps._weigh(b, dy), at)

        zeros = b.zeros((length, *dy.shape[1:]), dy.dtype)
        dx = add(zeros, self) if self.count is None else self._fold(b, zeros, add)
        return b.move_axis(dx, 0, axis)


def resample(b: OpBuilder, images: Value, taps: Callable[[int], Taps]) -> Value:
    """`taps` takes the axis: 1 for the rows and 2 for the columns."""
    return taps(2).apply(b, taps(1).apply(b, as_float(b, images), 1), 2)


def resample_gradient(
    b: OpBuilder, gradient: Value, original: Value, taps: Callable[[int], Taps]
) -> Value:
    dx = as_float(b, gradient)
    for axis in (2, 1):
        dx = taps(axis).apply_transposed(b, dx, axis, original.shape[axis])
    return b.convert(dx, original.dtype)


def require_gradient_of(gradient: Value, original: Value) -> None:
    require_rank(gradient, 4, "the gradient")
    require_pixels(original)
    if gradient.shape[::3] != original.shape[::3]:
        shapes = f"{list(gradient.shape)} does not fit images of {list(original.shape)}"
        raise InvalidArgumentError(f"a gradient of shape {shapes}")
