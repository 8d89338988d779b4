"""Resizing by nearest neighbour, bilinear, bicubic and area interpolation.

Coordinates are computed in float32 in TensorFlow's order, since a last bit can pick another pixel.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from headrace import dtypes
from headrace.errors import InvalidArgumentError
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.sizes import Size
from headrace.ops.arrays.checks import require_rank
from headrace.ops.builder import OpBuilder
from headrace.ops.images.resampling import (
    Taps,
    as_float,
    as_index,
    require_gradient_of,
    require_pixels,
    resample,
    resample_gradient,
    target_size,
)
from headrace.ops.maths.common import round_half_away
from headrace.ops.registry import lowering

_CUBIC_STEPS = 1024  # TensorFlow looks the cubic weights up in a table of this resolution


def _check_alignment(*, align_corners: bool, half_pixel_centers: bool) -> None:
    if align_corners and half_pixel_centers:
        raise InvalidArgumentError("align_corners and half_pixel_centers exclude each other")


def _require_channels(images: Value) -> None:
    require_pixels(images)
    if images.shape[3] < 1:
        raise InvalidArgumentError(f"images of shape {list(images.shape)} have no channels")


def cubic(b: OpBuilder, distance: Value, sharpness: float) -> Value:
    """Keys's kernel, for distances up to 2."""
    x, a = distance, sharpness
    near = ((a + 2) * x - (a + 3)) * x * x + 1
    return b.select(x < 1, near, (x - 1) * (x - 2) * (x - 2) * a)


@dataclass(frozen=True)
class Axis:
    """How the output positions along one axis map to the input."""

    b: OpBuilder
    source: Size
    target: Size
    align_corners: bool
    half_pixel_centers: bool = False

    def scale(self) -> Value:
        source, target = as_float(self.b, self.source), as_float(self.b, self.target)
        if not self.align_corners:
            return source / target
        has_corners = (source > 1) & (target > 1)
        return self.b.select(has_corners, (source - 1) / (target - 1), source / target)

    def coordinates(self) -> Value:
        at = self.b.iota(self.target, dtypes.FLOAT32)
        return (at + 0.5) * self.scale() - 0.5 if self.half_pixel_centers else at * self.scale()

    def nearest(self) -> Value:
        b, at = self.b, self.b.iota(self.target, dtypes.FLOAT32)
        at = (at + 0.5 if self.half_pixel_centers else at) * self.scale()
        whole = round_half_away(b, at) if self.align_corners else b.floor(at)
        return b.minimum(as_index(b, whole), self.source - 1)

    def neighbours(self) -> tuple[Value, Value, Value]:
        """The pixels on either side, which may lie outside, and the share of the second."""
        b, at = self.b, self.coordinates()
        return as_index(b, b.floor(at)), as_index(b, b.ceil(at)), at - b.floor(at)

    def linear_taps(self) -> Taps:
        low, high, share = self.neighbours()
        return Taps(self.b.stack([low, high]), self.b.stack([1 - share, share]))

    def cubic_taps(self) -> Taps:
        b, (low, _, share) = self.b, self.neighbours()
        offsets = b.iota(4)[:, None] - 1
        distance = b.abs(as_float(b, offsets) - b.round(share * _CUBIC_STEPS) / _CUBIC_STEPS)
        indices = low + offsets
        if not self.half_pixel_centers:
            return Taps(indices, cubic(b, distance, -0.75))
        weights = b.select((indices >= 0) & (indices < self.source), cubic(b, distance, -0.5), 0)
        return Taps(indices, weights / b.sum(weights, [0]))

    def area_taps(self) -> Taps:
        b, scale, at = self.b, self.scale(), self.b.iota(self.target, dtypes.FLOAT32)
        start, end = at * scale, (at + 1) * scale
        steps = sizes.maximum(self.target - self.align_corners, 1)
        # One more for a span that starts inside a pixel, and one for rounding.
        cells = (
            b.floor(start) + b.iota(sizes.ceildiv(self.source, steps) + 2, dtypes.FLOAT32)[:, None]
        )
        covered = b.minimum(cells + 1, end) - b.maximum(cells, start)
        covered = b.select((cells < start) & (cells + 1 > end), scale, covered)
        return Taps(as_index(b, cells), covered / scale, cells < b.ceil(end))


def _likely_shrinks(source: Size, target: Size) -> bool:
    """Photos of any size are mostly larger than the fixed size that a network takes."""
    is_photo = bool(sizes.computed(source)) and not sizes.computed(target)
    return is_photo or sizes.hint(source) > sizes.hint(target)


def bilinear(
    b: OpBuilder, images: Value, size: Value, align_corners: bool, half_pixel_centers: bool
) -> Value:
    _require_channels(images)
    target, (batch, height, width, _) = target_size(b, size), images.shape
    if sizes.same_shape(target, (height, width)):
        return as_float(b, images)
    (top, bottom, down), (left, right, across) = (
        Axis(b, *lengths, align_corners, half_pixel_centers).neighbours()
        for lengths in zip((height, width), target)
    )

    def mixed(pixels_at: Callable[[Value], Value], low: Value, high: Value, share: Value) -> Value:
        first, second = as_float(b, pixels_at(low)), as_float(b, pixels_at(high))
        return first + (second - first) * share[..., None]

    def rows_at(rows: Value) -> Value:
        if not _likely_shrinks(height, target[0]):  # rows are used many times, so resize each once
            return b.take(mixed(lambda at: b.take(images, at, 2), left, right, across), rows, 1)
        where = b.iota(batch)[:, None, None], rows[:, None]
        return mixed(lambda at: b.gather(images, *where, at, in_range=True), left, right, across)

    return mixed(rows_at, top, bottom, down[:, None])


@lowering("ResizeBilinear", validate=_check_alignment)
def resize_bilinear(
    b: OpBuilder, images: Value, size: Value, *, align_corners: bool, half_pixel_centers: bool
) -> Value:
    return bilinear(b, images, size, align_corners, half_pixel_centers)


@lowering("ResizeNearestNeighbor", validate=_check_alignment)
def resize_nearest(
    b: OpBuilder, images: Value, size: Value, *, align_corners: bool, half_pixel_centers: bool
) -> Value:
    _require_channels(images)
    for axis, target in enumerate(target_size(b, size), 1):
        along = Axis(b, images.shape[axis], target, align_corners, half_pixel_centers)
        images = b.take(images, along.nearest(), axis)
    return images


@lowering("ResizeNearestNeighborGrad", validate=_check_alignment)
def resize_nearest_grad(
    b: OpBuilder, gradient: Value, size: Value, *, align_corners: bool, half_pixel_centers: bool
) -> Value:
    require_rank(gradient, 4, "the gradient")
    (batch, *resized, channels), original = gradient.shape, target_size(b, size)
    rows, columns = (
        Axis(b, source, target, align_corners, half_pixel_centers).nearest()
        for source, target in zip(original, resized)
    )
    zeros = b.zeros((batch, *original, channels), gradient.dtype)
    return b.scatter("add", zeros, gradient, b.iota(batch)[:, None, None], rows[:, None], columns)


@lowering("ResizeBicubic", "ResizeArea")
def resize_by_taps(
    b: OpBuilder,
    images: Value,
    size: Value,
    *,
    align_corners: bool,
    half_pixel_centers: bool = False,
) -> Value:
    _check_alignment(align_corners=align_corners, half_pixel_centers=half_pixel_centers)
    _require_channels(images)
    target = target_size(b, size)

    def taps(axis: int) -> Taps:
        along = Axis(b, images.shape[axis], target[axis - 1], align_corners, half_pixel_centers)
        return along.area_taps() if b.node_op == "ResizeArea" else along.cubic_taps()

    return resample(b, images, taps)


@lowering("ResizeBilinearGrad", "ResizeBicubicGrad", validate=_check_alignment)
def resize_grad(
    b: OpBuilder, gradient: Value, original: Value, *, align_corners: bool, half_pixel_centers: bool
) -> Value:
    require_gradient_of(gradient, original)

    def taps(axis: int) -> Taps:
        lengths = original.shape[axis], gradient.shape[axis]
        along = Axis(b, *lengths, align_corners, half_pixel_centers)
        return along.linear_taps() if b.node_op == "ResizeBilinearGrad" else along.cubic_taps()

    return resample_gradient(b, gradient, original, taps)
