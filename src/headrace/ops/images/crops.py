"""Parts of images at places that tensors give: resized crops and glimpses."""

from __future__ import annotations

from typing import NamedTuple

from headrace import dtypes
from headrace.dtypes import DType
from headrace.errors import InvalidArgumentError, OutOfRangeError
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.sizes import Shape, Size
from headrace.ops.arrays.checks import require_rank, require_shape
from headrace.ops.builder import OpBuilder
from headrace.ops.images.resampling import as_float, as_index, require_pixels, target_size
from headrace.ops.maths.common import round_half_away
from headrace.ops.networks.window import shape_input
from headrace.ops.random import distributions
from headrace.ops.random.philox import reserve
from headrace.ops.registry import lowering


class Grid(NamedTuple):
    """Where crops sample. The first four broadcast to [boxes, height, width]."""

    image: Value
    y: Value
    x: Value
    inside: Value

    def nearest(self, b: OpBuilder) -> list[Value]:
        return [self.image, *(as_index(b, round_half_away(b, at)) for at in (self.y, self.x))]

    def corners(self, b: OpBuilder) -> list[list[Value]]:
        """Top left, top right, bottom left and bottom right."""
        ys, xs = ([as_index(b, b.floor(at)), as_index(b, b.ceil(at))] for at in (self.y, self.x))
        return [[self.image, y, x] for y in ys for x in xs]

    def shares(self, b: OpBuilder) -> list[Value]:
        """Of the bottom and of the right, with an axis for the channels."""
        return [(at - b.floor(at))[..., None] for at in (self.y, self.x)]


def _line(b: OpBuilder, start: Value, end: Value, length: Size, count: Size) -> Value:
    """[boxes, count]"""
    last, steps = as_float(b, length - 1), as_float(b, count - 1)
    spread = start * last + b.iota(count, dtypes.FLOAT32) * ((end - start) * last / steps)
    return b.select(steps > 0, spread, (start + end) * 0.5 * last)


def _grid(b: OpBuilder, images: Shape, boxes: Value, owners: Value, crop: Shape) -> Grid:
    if boxes.size == 0 and owners.size == 0:
        boxes, owners = b.zeros((0, 4), boxes.dtype), b.zeros((0,), owners.dtype)
    require_rank(owners, 1, "box_ind")
    require_shape(boxes.shape, (owners.shape[0], 4), "boxes")
    in_batch = b.all((owners >= 0) & (owners < images[0]))
    b.check(in_batch, "box_ind has values outside the batch", error=OutOfRangeError)
    y = _line(b, boxes[:, 0:1], boxes[:, 2:3], images[1], crop[0])[:, :, None]
    x = _line(b, boxes[:, 1:2], boxes[:, 3:4], images[2], crop[1])[:, None, :]
    inside = ((y >= 0) & (y <= images[1] - 1)) & ((x >= 0) & (x <= images[2] - 1))
    return Grid(owners[:, None, None], y, x, inside)


@lowering("CropAndResize")
def crop_and_resize(
    b: OpBuilder,
    images: Value,
    boxes: Value,
    owners: Value,
    crop_size: Value,
    *,
    method: str,
    extrapolation_value: float,
) -> Value:
    require_pixels(images)
    grid = _grid(b, images.shape, boxes, owners, tuple(target_size(b, crop_size)))
    b.check(b.all(b.abs(boxes) < float("inf")), "the boxes must be finite")
    if method == "nearest":
        crops = as_float(b, b.gather(images, *grid.nearest(b)))
    else:
        p, q, r, s = (as_float(b, b.gather(images, *corner)) for corner in grid.corners(b))
        down, right = grid.shares(b)
        top, bottom = p + (q - p) * right, r + (s - r) * right
        crops = top + (bottom - top) * down
    return b.select(grid.inside[..., None], crops, extrapolation_value)


def _grid_of_gradient(
    b: OpBuilder, gradient: Value, images: Shape, boxes: Value, owners: Value
) -> Grid:
    require_pixels(gradient)
    grid = _grid(b, images, boxes, owners, gradient.shape[1:3])
    require_shape(gradient.shape, (*grid.inside.shape, images[3]), "the gradient")
    return grid


@lowering("CropAndResizeGradImage")
def crop_and_resize_grad_image(
    b: OpBuilder,
    gradient: Value,
    boxes: Value,
    owners: Value,
    image_size: Value,
    *,
    T: DType,
    method: str,
) -> Value:
    total = b.zeros(shape_input(b, image_size, 4, "image_size"), dtypes.FLOAT32)
    require_pixels(total)
    grid = _grid_of_gradient(b, gradient, total.shape, boxes, owners)
    grid = grid._replace(image=b.select(grid.inside, grid.image, -1))  # which scatter drops
    if method == "nearest":
        return b.convert(b.scatter("add", total, gradient, *grid.nearest(b)), T)
    down, right = grid.shares(b)
    parts = [gradient * y * x for y in (1 - down, down) for x in (1 - right, right)]
    for corner, part in zip(grid.corners(b), parts):
        total = b.scatter("add", total, part, *corner)
    return b.convert(total, T)


@lowering("CropAndResizeGradBoxes")
def crop_and_resize_grad_boxes(
    b: OpBuilder, gradient: Value, images: Value, boxes: Value, owners: Value
) -> Value:
    require_pixels(images)
    grid = _grid_of_gradient(b, gradient, images.shape, boxes, owners)
    p, q, r, s = (as_float(b, b.gather(images, *corner)) for corner in grid.corners(b))
    down, right = grid.shares(b)
    slopes = (1 - right) * (r - p) + right * (s - q), (1 - down) * (q - p) + down * (s - r)
    starts, ends = [], []
    for axis, slope in enumerate(slopes, 1):
        pull = b.select(grid.inside, b.sum(slope * gradient, [3]), 0) * (images.shape[axis] - 1)
        steps = as_float(b, gradient.shape[axis] - 1)
        along = b.select(steps > 0, b.positions(pull.shape, axis, dtypes.FLOAT32) / steps, 0.5)
        starts.append(b.sum(pull * (1 - along), [1, 2]))
        ends.append(b.sum(pull * along, [1, 2]))
    return b.stack([*starts, *ends], 1)


def _noise(b: OpBuilder, images: Value, shape: Shape, kind: str) -> Value:
    """What fills a glimpse outside its image: noise with that image's range, or its moments."""
    if kind == "zero":
        return b.zeros(shape, images.dtype)
    stream = reserve(b, 0, 0, sizes.product(shape))
    axes = [1, 2, 3] if kind == "uniform" else [1, 2]
    least, most = (b.reduce(end, images, axes, keep_dims=True) for end in ("min", "max"))
    if kind == "uniform":
        return least + distributions.uniform(stream, shape, images.dtype) * (most - least)
    pixels = images.shape[1] * images.shape[2]
    mean = b.sum(images, axes, keep_dims=True) / pixels
    spread = b.sqrt(b.sum((images - mean) * (images - mean), axes, keep_dims=True) / pixels)
    return b.clip(mean + distributions.normal(stream, shape, images.dtype) * spread, least, most)


@lowering("ExtractGlimpse", "ExtractGlimpseV2")
def extract_glimpse(
    b: OpBuilder,
    images: Value,
    size: Value,
    offsets: Value,
    *,
    centered: bool,
    normalized: bool,
    uniform_noise: bool,
    noise: str,
) -> Value:
    noise = noise or ("uniform" if uniform_noise else "gaussian")
    if noise not in ("uniform", "gaussian", "zero") or (uniform_noise and noise != "uniform"):
        raise InvalidArgumentError(f"noise {noise!r} with uniform_noise={uniform_noise}")
    require_rank(images, 4, "the images")
    require_shape(offsets.shape, (images.shape[0], 2), "the offsets")
    is_v2, lines = b.node_op.endswith("V2"), []
    for axis, extent in enumerate(shape_input(b, size, 2, "the size")):
        at, length = offsets[:, axis : axis + 1], as_float(b, images.shape[1 + axis])
        if normalized:
            at = at * length
        if centered:
            at = (at if is_v2 and not normalized else at / 2) + length / 2
        if not is_v2 or (centered and normalized):
            at = at - as_float(b, extent) / 2
        lines.append(as_index(b, at) + b.iota(extent))
    y, x = lines[0][:, :, None], lines[1][:, None, :]
    inside = ((y >= 0) & (y < images.shape[1])) & ((x >= 0) & (x < images.shape[2]))
    glimpses = b.gather(images, b.iota(images.shape[0])[:, None, None], y, x)
    return b.select(inside[..., None], glimpses, _noise(b, images, glimpses.shape, noise))
