"""Random crops that cover enough of an object, as used to train image classifiers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError
from headrace.ir.core import NotCompilable, Value
from headrace.ops.builder import OpBuilder
from headrace.ops.random import distributions, philox
from headrace.ops.registry import lowering

Box = tuple[int, int, int, int]
"""Top, left, bottom and right, in pixels."""

_f32 = np.float32  # a last bit can change which pixel a border rounds to


def _check_attrs(
    *, aspect_ratio_range: Sequence[float], area_range: Sequence[float], max_attempts: int
) -> None:
    if len(aspect_ratio_range) != 2 or min(aspect_ratio_range) <= 0:
        raise InvalidArgumentError("aspect_ratio_range must be two positive numbers")
    if len(area_range) != 2 or min(area_range) <= 0 or max(area_range) > 1:
        raise InvalidArgumentError("area_range must be two numbers above 0 and at most 1")
    if max_attempts < 1:
        raise InvalidArgumentError("max_attempts must be positive")


def _propose(
    words: Iterator[int], image: tuple[int, int], aspects: Sequence[float], areas: Sequence[float]
) -> Box | None:
    unit = _f32((next(words) & 0x7FFFFF) * 2.0**-23)
    aspect = unit * (_f32(aspects[1]) - _f32(aspects[0])) + _f32(aspects[0])
    least, most = (_f32(share) * image[1] * image[0] for share in areas)
    if least > most:
        return None

    def width_at(height: int) -> int:
        return round(float(height * aspect))

    shortest, tallest = (round(float(np.sqrt(area / aspect))) for area in (least, most))
    if width_at(tallest) > image[1]:
        tallest = int((image[1] + 0.5 - 1e-7) / float(aspect))
        tallest -= width_at(tallest) > image[1]
    height = min(tallest, image[0])
    if shortest < height:
        height = shortest + next(words) % (height - shortest + 1)
    height += bool(height * width_at(height) < least)
    height -= bool(height * width_at(height) > most)
    size = height, width_at(height)
    if not least <= size[0] * size[1] <= most or not all(0 < a <= n for a, n in zip(size, image)):
        return None
    top, left = (next(words) % (n - a) if a < n else 0 for a, n in zip(size, image))
    return top, left, top + size[0], left + size[1]


def _covers(crop: Box, objects: Array, share: Array) -> bool:
    common = np.minimum(objects[:, 2:], crop[2:]) - np.maximum(objects[:, :2], crop[:2])
    areas = (objects[:, 2:] - objects[:, :2]).prod(1).astype(_f32)
    return bool(((areas >= 1) & (common.clip(0).prod(1).astype(_f32) / areas >= share)).any())


@lowering(
    "SampleDistortedBoundingBox",
    "SampleDistortedBoundingBoxV2",
    "StatelessSampleDistortedBoundingBox",
    validate=_check_attrs,
)
def sample_box(
    b: OpBuilder,
    image_size: Value,
    boxes: Value,
    least_covered: Value | None = None,
    seed_input: Value | None = None,
    *,
    seed: int = 0,
    seed2: int = 0,
    min_object_covered: float = 0,
    aspect_ratio_range: Sequence[float],
    area_range: Sequence[float],
    max_attempts: int,
    use_image_if_no_bounding_boxes: bool,
) -> tuple[Value, ...]:
    if not b.eager:
        raise NotCompilable("each attempt decides how many random numbers it uses")
    share = np.array(min_object_covered, _f32) if least_covered is None else b.array(least_covered)
    if share.ndim or not share >= 0:
        raise InvalidArgumentError("min_object_covered must be a scalar, and not negative")
    if image_size.shape != (3,) or min(b.integers(image_size)[:2]) < 0:
        raise InvalidArgumentError("image_size must be a height, a width and a depth")
    corners, (height, width, _) = b.array(boxes), b.integers(image_size)
    if corners.shape[2:] != (4,) or not ((corners >= 0) & (corners <= 1)).all():
        raise InvalidArgumentError("the boxes must be [batch, count, 4], with values in [0, 1]")
    if not corners.size and not use_image_if_no_bounding_boxes:
        raise InvalidArgumentError("there are no boxes, and use_image_if_no_bounding_boxes is off")
    scale = np.array([height, width] * 2, _f32)
    objects = (
        ((corners if corners.size else np.array([0, 0, 1, 1])) * scale).astype(int).reshape(-1, 4)
    )

    if seed_input is None:
        stream = philox.reserve(b, seed, seed2, max_attempts)
    else:
        stream = philox.from_seed(b, seed_input)
    words = iter(b.integers(distributions.full_range(stream, (4 * max_attempts,), dtypes.UINT32)))
    attempts = (
        _propose(words, (height, width), aspect_ratio_range, area_range)
        for _ in range(max_attempts)
    )
    good = (crop for crop in attempts if crop and _covers(crop, objects, share))
    top, left, bottom, right = crop = next(good, (0, 0, height, width))
    begin, size = [top, left, 0], [bottom - top, right - left, -1]
    relative = b.const(np.array([[crop]], _f32) / scale)
    return b.from_sizes(begin, image_size.dtype), b.from_sizes(size, image_size.dtype), relative
