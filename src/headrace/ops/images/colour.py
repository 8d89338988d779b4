"""Colour spaces, and changes of contrast, hue and saturation."""

from __future__ import annotations

from headrace import dtypes
from headrace.errors import FailedPreconditionError, InvalidArgumentError
from headrace.ir.core import Value
from headrace.ops.arrays.checks import require_rank
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering


def _require_axes(images: Value, rank: int) -> None:
    if images.rank < rank:
        raise InvalidArgumentError(f"the images need {rank} axes or more: {list(images.shape)}")


def _channels(b: OpBuilder, images: Value, rank: int = 1) -> list[Value]:
    _require_axes(images, rank)
    if images.shape[-1] != 3:
        error = FailedPreconditionError if "HSV" in b.node_op else InvalidArgumentError
        raise error(f"the images must have 3 channels: {list(images.shape)}")
    return [b.widen(images)[..., channel] for channel in range(3)]


def _analyse(b: OpBuilder, red: Value, green: Value, blue: Value) -> tuple[Value, Value, Value]:
    """The hue in sixths of a turn, the chroma and the value."""
    value = b.maximum(b.maximum(red, green), blue)
    chroma = value - b.minimum(b.minimum(red, green), blue)
    is_red, is_green = b.equal(red, value), b.equal(green, value)
    lean = b.select(is_red, green - blue, b.select(is_green, blue - red, red - green)) / chroma
    hue = b.select(
        is_red, b.select(lean < 0, lean + 6, lean), b.select(is_green, lean + 2, lean + 4)
    )
    return b.select(chroma > 0, hue, 0), chroma, value


def _compose(b: OpBuilder, hue: Value, chroma: Value, value: Value) -> Value:
    pure = b.abs(hue - 3) - 1, 2 - b.abs(hue - 2), 2 - b.abs(hue - 4)
    return b.stack([value - chroma + chroma * b.clip(share, 0, 1) for share in pure], -1)


def _saturation(b: OpBuilder, chroma: Value, value: Value) -> Value:
    return b.select(value > 0, chroma / value, 0)


@lowering("RGBToHSV")
def rgb_to_hsv(b: OpBuilder, images: Value) -> Value:
    hue, chroma, value = _analyse(b, *_channels(b, images))
    return b.convert(b.stack([hue / 6, _saturation(b, chroma, value), value], -1), images.dtype)


@lowering("HSVToRGB")
def hsv_to_rgb(b: OpBuilder, images: Value) -> Value:
    hue, saturation, value = _channels(b, images)
    return b.convert(_compose(b, hue * 6, saturation * value, value), images.dtype)


@lowering("AdjustHue")
def adjust_hue(b: OpBuilder, images: Value, delta: Value) -> Value:
    require_rank(delta, 0, "delta")
    hue, chroma, value = _analyse(b, *_channels(b, images, 3))
    hue = hue + delta * 6
    return b.convert(_compose(b, hue - b.floor(hue / 6) * 6, chroma, value), images.dtype)


@lowering("AdjustSaturation")
def adjust_saturation(b: OpBuilder, images: Value, scale: Value) -> Value:
    require_rank(scale, 0, "scale")
    hue, chroma, value = _analyse(b, *_channels(b, images, 3))
    saturation = b.clip(_saturation(b, chroma, value) * scale, 0, 1)
    return b.convert(_compose(b, hue, saturation * value, value), images.dtype)


def _with_contrast(b: OpBuilder, images: Value, factor: Value) -> Value:
    _require_axes(images, 3)
    require_rank(factor, 0, "contrast_factor")
    x = b.convert(images, dtypes.FLOAT32)
    mean = b.sum(x, [-3, -2], keep_dims=True) / (x.shape[-3] * x.shape[-2])
    return (x - mean) * factor + mean


@lowering("AdjustContrastv2")
def adjust_contrast(b: OpBuilder, images: Value, factor: Value) -> Value:
    return b.convert(_with_contrast(b, images, factor), images.dtype)


@lowering("AdjustContrast")
def adjust_contrast_and_clip(
    b: OpBuilder, images: Value, factor: Value, least: Value, most: Value
) -> Value:
    require_rank(least, 0, "min_value")
    require_rank(most, 0, "max_value")
    return b.maximum(b.minimum(_with_contrast(b, images, factor), most), least)
