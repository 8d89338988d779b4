"""Projective transforms, which are behind Keras's random rotation, zoom and translation."""

from __future__ import annotations

from headrace import dtypes
from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value
from headrace.ops.arrays.checks import require_rank
from headrace.ops.builder import OpBuilder
from headrace.ops.images.resampling import as_float, as_index, target_size
from headrace.ops.maths.common import round_half_away
from headrace.ops.registry import lowering


def _check_modes(*, interpolation: str, fill_mode: str) -> None:
    if interpolation not in ("NEAREST", "BILINEAR"):
        raise InvalidArgumentError(f"interpolation {interpolation!r} is not NEAREST or BILINEAR")
    if fill_mode not in ("CONSTANT", "NEAREST", "REFLECT", "WRAP"):
        raise InvalidArgumentError(f"{fill_mode!r} is not CONSTANT, NEAREST, REFLECT or WRAP")


def _bring_inside(b: OpBuilder, at: Value, length: Value, fill_mode: str) -> Value:
    if fill_mode == "CONSTANT":
        return at
    last = length - 1
    if fill_mode == "REFLECT":
        period = length * 2
        rest = b.abs(at) - period * b.floor(b.abs(at) / period)
        before = b.select(rest > length, period - rest, rest - 1)
        at = b.select(at < 0, before, b.select(rest >= length, period - rest - 1, rest))
    elif fill_mode == "WRAP":
        # TensorFlow counts the turns by one length and takes them off by another.
        turns = b.floor(b.abs(at) / b.maximum(last, 1))
        at = b.select(
            at < 0, at + length * (turns + 1), b.select(at > last, at - length * turns, at)
        )
    return b.clip(at, 0, last)


@lowering("ImageProjectiveTransformV2", "ImageProjectiveTransformV3", validate=_check_modes)
def projective_transform(
    b: OpBuilder,
    images: Value,
    transforms: Value,
    output_shape: Value,
    fill_value: Value | None = None,
    *,
    interpolation: str,
    fill_mode: str,
) -> Value:
    require_rank(images, 4, "the images")
    batch, height, width, _ = images.shape
    if transforms.rank != 2 or transforms.shape[0] not in (batch, 1) or transforms.shape[1] != 8:
        raise InvalidArgumentError(f"transforms {list(transforms.shape)} are not [batch or 1, 8]")
    fill_value = as_float(b, 0) if fill_value is None else fill_value
    require_rank(fill_value, 0, "fill_value")
    fill = b.convert(fill_value, images.dtype)
    rows, columns = (b.iota(n, dtypes.FLOAT32) for n in target_size(b, output_shape))
    t = [transforms[:, i, None, None] for i in range(8)]
    depth = t[6] * columns + t[7] * rows[:, None] + 1
    x, y = ((t[i] * columns + t[i + 1] * rows[:, None] + t[i + 2]) / depth for i in (0, 3))
    y, x = (_bring_inside(b, at, as_float(b, n), fill_mode) for at, n in ((y, height), (x, width)))

    def read(y: Value, x: Value) -> Value:
        inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
        pixels = b.gather(images, b.iota(batch)[:, None, None], as_index(b, y), as_index(b, x))
        return b.select(inside[..., None], pixels, fill)

    def along_row(row: Value) -> Value:
        left = b.floor(x)
        first, second = as_float(b, read(row, left)), as_float(b, read(row, left + 1))
        return (left + 1 - x)[..., None] * first + (x - left)[..., None] * second

    if interpolation == "NEAREST":
        result = read(round_half_away(b, y), round_half_away(b, x))
    else:
        top = b.floor(y)
        mixed = (top + 1 - y)[..., None] * along_row(top) + (y - top)[..., None] * along_row(
            top + 1
        )
        result = b.convert(mixed, images.dtype)
    return b.select(b.equal(depth, 0)[..., None], fill, result)
